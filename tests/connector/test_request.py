"""The state machine that both connectors drive."""

import re
from pathlib import Path

import pytest

from kvoffload.connector.loading import LoadResult
from kvoffload.connector.request import TRANSITIONS, Phase, TrackedRequest

DAMAGED, LATE, TIMED_OUT = LoadResult(1, 7, False, None), LoadResult(1, 7, False, 0.5), LoadResult(1, 7, True, None)


def offered(request=None):
    request = request or TrackedRequest(mode="on")
    request.begin_lookup()
    request.move_to(Phase.OFFERED)
    return request


def after_loads(*results):
    request = TrackedRequest(mode="on")
    for result in results:
        offered(request).move_to(Phase.LOADING)
        request.end_load(result)
    return request


def test_a_request_cannot_run_while_a_load_writes_to_its_blocks():
    (request := offered()).move_to(Phase.LOADING)
    with pytest.raises(RuntimeError, match="from LOADING to RUNNING"):
        request.move_to(Phase.RUNNING)
    request.end_load(LoadResult(1, None, False, None))
    assert (request.phase, request.failed_loads) == (Phase.LOADED, 0)


def test_the_end_of_an_aborted_requests_load_does_not_bring_it_back():
    (request := offered()).move_to(Phase.LOADING)
    request.move_to(Phase.FINISHED)
    request.end_load(DAMAGED)
    assert request.phase is Phase.FINISHED


@pytest.mark.parametrize(
    ("results", "gives_up", "first_bad", "takes_only_ram"),
    [
        ([DAMAGED], False, 7, False),
        ([LATE], False, None, True),
        ([TIMED_OUT], True, None, False),
        ([LATE, DAMAGED], True, 7, False),
    ],
)
def test_a_failed_load_decides_the_next(results, gives_up, first_bad, takes_only_ram):
    request = TrackedRequest(mode="on")
    request.inherit_failures(failed := after_loads(*results))
    assert failed.phase is Phase.NO_LOAD
    assert (request.has_given_up, request.first_bad, request.was_late) == (gives_up, first_bad, takes_only_ram)


def test_a_retry_for_which_the_engine_finds_no_room_is_given_up_but_a_first_load_is_not():
    assert not offered(offered()).has_given_up
    assert not (retried := offered(after_loads(DAMAGED))).has_given_up
    assert offered(retried).has_given_up


def test_the_manual_has_every_phase_and_only_moves_that_the_table_allows():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    rows = dict(re.findall(r"^\| `([A-Z_]+)` \|.*\|(.*)\|$", page, re.MULTILINE))
    assert list(rows) == [phase.name for phase in Phase]
    for name, following in rows.items():
        named = {Phase[it] for it in re.findall(r"`(\w+)`", following)}
        assert named - {Phase.FINISHED} <= TRANSITIONS.get(Phase[name], set())
