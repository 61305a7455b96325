import sys
import threading

import pytest

from kvoffload.store.pipeline import gil
from tests.store.kit import chain, fork, join, save


@pytest.fixture
def held_load(store):
    """Starts a load that goes on until the call that it returns."""
    usual, prompt, ends = sys.getswitchinterval(), chain((1, 2)), []
    assert save(store, prompt)

    def start():
        gate = threading.Event()
        load = store.submit_load(prompt, 0, 0, 2, lambda *_: gate.wait())
        ends.append(lambda: gate.set() or load.wait())
        return ends[-1]

    yield start
    for end in ends:
        end()
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("seconds", [0.005, 0.000249, 0.00001])
def test_it_is_short_until_the_last_load_ends_and_then_as_it_was(held_load, seconds):
    sys.setswitchinterval(seconds)
    before = sys.getswitchinterval()
    end_one, end_other = held_load(), held_load()
    assert end_one() == 2
    assert sys.getswitchinterval() == pytest.approx(min(before, gil.PROMPT_SECONDS))
    assert end_other() == 2
    assert sys.getswitchinterval() == before


def test_one_that_the_program_sets_meanwhile_stays(held_load):
    end = held_load()
    sys.setswitchinterval(0.25)
    end()
    assert sys.getswitchinterval() == 0.25


def test_a_child_forked_during_a_load_has_the_usual_one(held_load):
    before = sys.getswitchinterval()
    held_load()

    def check():
        assert sys.getswitchinterval() == before

    assert join(fork(check)) == 0


def test_an_interrupt_while_a_load_starts_leaves_it_as_it_was(store, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = sys.getswitchinterval()
    monkeypatch.setattr("kvoffload.store.pipeline.loads.Loads._run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.submit_load(chain((1, 2)), 0, 0, 2, print)
    assert sys.getswitchinterval() == before


def test_a_signals_handler_may_end_a_load_while_another_begins(monkeypatch):
    before, set_interval = sys.getswitchinterval(), gil._set_interval
    monkeypatch.setattr(gil, "_set_interval", lambda to: gil.prompt_switching.end("other") or set_interval(to))
    gil.prompt_switching.begin("load")
    gil.prompt_switching.end("load")
    assert sys.getswitchinterval() == before
