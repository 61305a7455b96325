"""A wrong argument raises `InputError` and leaves the store as it was."""

import math
import threading

import pytest

import kvoffload as kv
from tests.tiers.kit import NS, chain, load, open_store, save

PROMPT = chain((1, 4))


def test_wrong_arguments_are_refused_and_the_store_goes_on(path):
    with open_store(path) as store:
        assert save(store, PROMPT)
        for call, *arguments in [
            (store.probe, [1]),
            (store.touch, [1]),
            (store.reserve, NS, 5, 1),
            (store.reserve, NS, -1, 1),
            (store.reserve, NS, 0, 1.5),
            (store.reserve, PROMPT, 0, 1),
            (store.run_blocks, NS, 5),
            (store.preload, PROMPT),
            (store.preload, NS, [5]),
            (store.preload, NS, 0),
            (store.submit_save, PROMPT, 0, 0, b"bytes"),
            (store.submit_save, PROMPT, 0, "0", store.reserve(NS, 0, 1)),
            (store.submit_save, PROMPT, 0, 0, store.reserve(NS, 0, 1), "ready"),
            (store.submit_load, PROMPT, 0, 0, 2.5, print),
            (store.submit_load, PROMPT, 0, 0, 4, None),
            (store.flush, "soon"),
            (store.close, math.nan),
        ]:
            with pytest.raises(kv.InputError):
                call(*arguments)
        assert load(store, PROMPT) == 4


@pytest.mark.parametrize("timeout", [None, math.inf, 10**400], ids=["none", "infinity", "huge"])
def test_a_wait_without_limit_finishes_the_saves(path, timeout):
    store = open_store(path)
    store.save(PROMPT.head(2), bytes(2 * 8192))
    assert store.flush(timeout)
    store.save(PROMPT, bytes(4 * 8192))
    store.close(timeout)
    with open_store(path) as store:
        assert store.lookup(PROMPT) == 4


@pytest.mark.parametrize("name", ["ram_size", "staging_size"])
def test_more_memory_than_can_be_addressed_is_refused_by_name(name):
    with pytest.raises(kv.InputError, match=name):
        kv.Store(disk_size=0, **{name: 2**63 - 1})


def test_a_sink_may_cancel_its_own_load_and_cannot_wait_for_it(path):
    def sink(first, rows):
        assert submitted.wait(10)
        handle.cancel()
        with pytest.raises(kv.InputError, match="its own load"):
            handle.wait()
        returned.append(first)

    submitted, returned = threading.Event(), []
    with open_store(path) as store:
        assert save(store, PROMPT)
        handle = store.submit_load(PROMPT, 0, 0, 4, sink)
        submitted.set()
        assert handle.wait(10) is not None and (handle.shortfall, returned) == ("cancelled", [0])
