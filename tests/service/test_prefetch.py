"""`Store.prefetch`, and the fetches behind it."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvoffload as kv
from kvoffload.service.fetch import Fetch, Priority
from tests.tiers import kit
from tests.tiers.faults import Hang
from tests.tiers.kit import BLOCK_BYTES, chain, load, namespace, open_store, save, wait_for

RAM_BLOCKS = 256


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """Stores these chains, and gives a store that has none of them in RAM."""
    monkeypatch.setattr("kvoffload.format.header.PACK_BLOCKS", 2)
    opened = []

    def with_chains(*chains, **settings):
        with open_store(tmp_path / "cold") as first:
            assert all(save(first, it, part) for it in chains for part in range(len(it.namespace.parts)))
        opened.append(open_store(tmp_path / "cold", **{"ram_size": RAM_BLOCKS * BLOCK_BYTES} | settings))
        return opened[-1]

    yield with_chains
    for store in opened:
        store.close()


def count(store, name):
    return store.counters.snapshot()[name]


def in_ram(store, prompt):
    return store._runtime.local.hit_in_ram(prompt)


def test_the_load_that_follows_reads_nothing_and_the_prefetch_is_no_hit(cold, routines):
    store = cold(chain((1, 100)))
    assert store.prefetch(chain((1, 100), (2, 5))).wait() == 100
    assert not any(name.startswith(("hit", "miss")) for name in store.counters.snapshot())
    assert load(store, chain((1, 100))) == 100
    assert (count(store, "bytes.read"), count(store, "hit_tokens.ram")) == (100 * BLOCK_BYTES, 400)


def test_of_a_checkpoint_only_the_last_window_comes(cold, monkeypatch):
    monkeypatch.undo()
    store = cold(prompt := chain((1, 20), ns=kit.HYBRID))
    assert store.prefetch(prompt).wait() == 20
    assert count(store, "bytes.read") == 21 * BLOCK_BYTES


def test_unused_prefetches_displace_half_of_ram_at_most_and_then_each_other(cold):
    prompts, hot = [chain((token, 50)) for token in range(8)], chain((9, RAM_BLOCKS // 2))
    store = cold(hot, *prompts)
    assert load(store, hot) == len(hot)
    assert [store.prefetch(prompt).wait() for prompt in prompts] == [50] * 8
    assert [in_ram(store, prompt) for prompt in (hot, *prompts[:5], *prompts[6:])] == [len(hot), *[0] * 5, 50, 50]


def test_blocks_that_a_load_has_used_are_not_taken_back(cold):
    store = cold(used := chain((1, 100)), other := chain((2, 100)))
    assert store.prefetch(used).wait() == load(store, used) == store.prefetch(other).wait() == in_ram(store, used)


def test_of_a_hit_that_is_too_long_the_leading_blocks_come(cold):
    store = cold(prompt := chain((1, RAM_BLOCKS)))
    assert store.prefetch(prompt).wait() == RAM_BLOCKS // 2


def test_a_cancelled_prefetch_reads_no_more(cold, monkeypatch):
    store = cold(first := chain((1, 100)), second := chain((2, 100)))
    hang = Hang(monkeypatch, os, "preadv")
    prefetches = store.prefetch(first), store.prefetch(second)
    wait_for(lambda: hang.entered)
    assert prefetches[0].poll() is None
    for prefetch in prefetches:
        prefetch.cancel()
    assert [prefetch.wait() for prefetch in prefetches] == [0, 0]
    wait_for(lambda: not store._runtime.loads._reads._staged)
    hang.wake()
    assert len(hang.entered) <= store._runtime.depth
    assert load(store, first) == 100


def test_a_load_takes_over_from_a_prefetch_and_nothing_is_read_twice(cold, monkeypatch):
    store = cold(prompt := chain((1, 100)))
    hang = Hang(monkeypatch, os, "preadv")
    prefetch = store.prefetch(prompt)
    wait_for(lambda: hang.entered)
    with ThreadPoolExecutor() as pool:
        loaded = pool.submit(load, store, prompt)
        wait_for(lambda: len(store._runtime.loads._under_way) == 2)
        hang.wake()
        assert loaded.result() == prefetch.wait() == 100
    assert count(store, "bytes.read") == 100 * BLOCK_BYTES


def test_damage_a_purge_and_the_off_switch_hold(cold):
    damaged, purged = chain((1, 10)), chain((2, 10), cache_salt="acme")
    store = cold(damaged, purged)
    entry = next(it for it in kit.entries(store.path) if it.header.depth == 4 and not it.header.tenant)
    kit.flip(kit.pack_path(store.path, entry), entry.payload_offset)
    assert store.prefetch(damaged).wait() == load(store, damaged) == 4
    assert store.prefetch(purged).wait() == 10
    kit.purge_tenant(store.path, "acme")
    assert store.prefetch(purged).wait() == load(store, purged) == 0
    with open_store(store.path, ram_size="1MiB", mode="off") as off:
        assert (off.prefetch(damaged).wait(), count(off, "bytes.read")) == (0, 0)


def test_with_no_ram_tier_nothing_is_read_and_a_wrong_argument_is_named(cold):
    store = cold(chain((1, 10)), ram_size=0)
    assert (store.prefetch(chain((1, 10))).wait(), count(store, "bytes.read")) == (0, 0)
    with pytest.raises(kv.InputError, match="chain must come from"):
        store.prefetch([1, 2])


@pytest.mark.parametrize(("ram_size", "advice"), [("200KiB", "takes at least 256.0 KiB"), (0, None), ("256KiB", None)])
def test_a_ram_tier_that_holds_no_block_gets_one_warning(tmp_path, caplog, ram_size, advice):
    prompt = chain((1, 2), ns=namespace(256 << 10))
    with caplog.at_level(logging.WARNING, "kvoffload"), open_store(tmp_path, ram_size=ram_size) as store:
        assert save(store, prompt) and load(store, prompt) == 2
    assert [advice in record.getMessage() for record in caplog.records] == [True] * bool(advice)


def fetch_backward(store, prompt, start=0):
    """Return the prefetch, and the list of the first blocks of the runs that it has brought."""
    arrived = []
    fetch = Fetch(
        prompt, [0], start, Priority.BACKWARD, len, lambda _, pieces: arrived.extend(it.start for it in pieces)
    )
    return store._runtime.fetcher.start(fetch), arrived


def held(store, prompt):
    return store._runtime.ram.runs_of(prompt, None).by_part[0]


def test_a_backward_fetch_begins_with_the_last_block_and_brings_the_end_of_a_hit_that_is_too_long(cold):
    store = cold(prompt := chain((1, RAM_BLOCKS)))
    prefetch, arrived = fetch_backward(store, prompt, 10)
    assert prefetch.wait() == 0
    assert arrived[0] == RAM_BLOCKS - 2
    assert held(store, prompt) == [(RAM_BLOCKS // 2, RAM_BLOCKS)]


def test_a_backward_fetch_leaves_out_what_the_engine_has_computed_meanwhile(cold, monkeypatch):
    store = cold(prompt := chain((1, 128)))
    store._runtime.fetcher._slice_packs = 16
    hang = Hang(monkeypatch, os, "preadv")
    prefetch, _ = fetch_backward(store, prompt)
    wait_for(lambda: hang.entered)
    prefetch._skip_to(70)
    hang.wake()
    prefetch.wait()
    assert (held(store, prompt), count(store, "bytes.read")) == ([(70, 128)], 58 * BLOCK_BYTES)


def test_a_backward_fetch_ends_at_damage_and_keeps_what_lies_behind_it(cold):
    store = cold(prompt := chain((1, 20)), load_timeout="1h")
    entry = next(it for it in kit.entries(store.path) if it.header.depth == 8)
    kit.flip(kit.pack_path(store.path, entry), entry.payload_offset)
    assert fetch_backward(store, prompt)[0].wait(30) == 0
    assert held(store, prompt) == [(10, 20)]


def test_a_load_of_blocks_that_a_backward_fetch_is_reading_reads_none_twice(cold, monkeypatch):
    store = cold(prompt := chain((1, 100)))
    hang = Hang(monkeypatch, os, "preadv")
    prefetch, _ = fetch_backward(store, prompt)
    wait_for(lambda: hang.entered)
    with ThreadPoolExecutor() as pool:
        loaded = pool.submit(load, store, prompt)
        wait_for(lambda: len(store._runtime.loads._under_way) == 2)
        hang.wake()
        assert loaded.result() == prefetch.wait() == 100
    assert count(store, "bytes.read") == 100 * BLOCK_BYTES


def test_fetches_are_served_by_priority(cold, monkeypatch):
    prompts, begun = [chain((token, 10)) for token in range(4)], []
    store = cold(*prompts)
    hang = Hang(monkeypatch, os, "preadv")
    started = [store.prefetch(prompts[0])]
    wait_for(lambda: hang.entered)
    real = store._runtime.loads.fetch
    monkeypatch.setattr(
        store._runtime.loads, "fetch", lambda it, *a, **k: (begun.append(it.chain), real(it, *a, **k))[1]
    )
    for prompt, priority in zip(prompts[1:], (Priority.TRIAL, Priority.FORWARD, Priority.BACKWARD), strict=True):
        started.append(store._runtime.fetcher.start(Fetch(prompt, [0], 0, priority)))
    hang.wake()
    assert all(prefetch.wait() for prefetch in started)
    assert begun == prompts[:0:-1]
