"""The warning that prompts are computed and none could be a hit, over a real store."""

import pytest

from kvoffload import Namespace, Part
from kvoffload.connector import silence
from tests.rig import wait_until
from tests.service.node import Worker

SIZE = 512
HYBRID = Namespace(
    "model", "ab" * 16, SIZE, parts=[Part(block_shape=(64,)), Part(block_shape=(64,), group=1, window=1)]
)


def warnings_after(tmp_path, caplog, tokens, parts, *, hit_at=None):
    """Compute prompts that never repeat, and save these parts of each."""
    clock = [0.0]
    with Worker(tmp_path, ns=HYBRID) as worker:
        store = worker.store
        watch = silence.SilenceWatch(store, SIZE, lambda: clock[0])
        for number in range(silence.PROMPTS + 3):
            chain = HYBRID.chain([number] * tokens)
            for part in parts:
                worker.save(chain, part)
            if number == hit_at:
                watch.note_hit()
            elif watch.wants(tokens):
                watch.note_computed(chain)
        store.flush()
        watch.poll()
        assert not caplog.messages
        clock[0] += silence.SETTLE_SECONDS
        was_checking = not watch.wants(SIZE)
        wait_until(lambda: watch.poll() or len(watch._prompts) < silence.PROMPTS)
        assert watch.wants(SIZE) != was_checking  # it rests after a check
    return caplog.messages


@pytest.mark.parametrize(
    ("tokens", "parts", "reason"),
    [(2 * SIZE, [0], "no recurrent state"), (2 * SIZE, [], "in no tier"), (SIZE - 1, [], "block of 512 tokens")],
)
def test_the_reason_is_given(tmp_path, caplog, tokens, parts, reason):
    (warning,) = warnings_after(tmp_path, caplog, tokens, parts)
    assert reason in warning


@pytest.mark.parametrize(
    ("tokens", "parts", "hit_at"),
    [(2 * SIZE, [0, 1], None), (20, [], None), (2 * SIZE, [], 5)],
    ids=["stored but never repeated", "health checks", "hits among them"],
)
def test_a_working_cache_is_quiet(tmp_path, caplog, tokens, parts, hit_at):
    assert warnings_after(tmp_path, caplog, tokens, parts, hit_at=hit_at) == []
