"""Segments of equal slots: nothing fragments, no byte is handed out twice, and memory moves between pools."""

import mmap
import random
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvoffload.tiers.ram.arena import Arena, Pool
from tests.tiers import kit
from tests.tiers.kit import BLOCK_BYTES, chain, kv_for, load, open_store, save, wait_for

POOLS = [Pool("a", 0, 4096), Pool("b", 0, 3000)]


def evicted(store):
    return store.counters.snapshot()["evicted_blocks.ram_size"]


def scatter_free_slots(store, count, ns=kit.NS):
    """Fill the tier with single blocks, and use them in another order than they lie in."""
    short = [chain((token, 1), ns=ns) for token in range(count)]
    for prompt in short:
        store.save(prompt, kv_for(prompt))
    random.Random(1).shuffle(short)
    for prompt in short:
        store.touch(prompt)
    return short


@given(st.lists(st.tuples(st.sampled_from(POOLS), st.integers(1, 9), st.integers(0, 10))))
def test_it_never_hands_out_bytes_that_a_view_still_holds_and_stays_within_its_size(steps):
    arena, held = Arena(64 << 10, 64 << 10), {}
    for number, (pool, count, place) in enumerate(steps):
        held.pop(place, None)
        if runs := arena.take(pool, count):
            blocks = arena.blocks_in(runs, 0)
            blocks.fill_from(np.full((count, pool.block_bytes), number % 256, np.uint8))
            held[place] = ([piece.rows() for piece in blocks.pieces[number % 2 :]], number % 256)
        blocks = None
        assert all((view == value).all() for views, value in held.values() for view in views)
        assert arena.mapped <= arena.size
    held.clear()
    assert arena.used() == 0 and arena.take(POOLS[0], 28)


def test_a_save_into_scattered_slots_evicts_only_its_own_size_and_makes_whole_packs(path):
    with open_store(path, ram_size="4MiB", staging_size="1MiB", eviction="lru") as store:
        scatter_free_slots(store, 512)
        long = [chain((1000 + token, 32)) for token in range(12)]
        for prompt in long:
            before = evicted(store)
            assert save(store, prompt) and evicted(store) - before == 32
        assert len(store._runtime.ram.find(long[-1], 0, 0, 32)) > 8, "its slots are no neighbours"
        buffer = store.reserve(kit.NS, 0, 16)
        buffer.array[:] = kv_for(last := chain((2000, 16)))
        store.submit_save(last, 0, 0, buffer)
        assert store.flush() and [load(store, prompt) for prompt in (*long, last)] == [32] * 12 + [16]
        assert store.counters.snapshot()["hit_tokens.disk"] == 0
    assert sum(entry.blocks == 32 for entry in kit.entries(path)) == 12
    with open_store(path, ram_size="4MiB", staging_size="1MiB", eviction="lru") as store:
        scatter_free_slots(store, 512)
        assert [load(store, prompt) for prompt in long * 2] == [32] * 24
        assert store.counters.snapshot()["hit_tokens.disk"] == 12 * 32 * kit.BLOCK_TOKENS


def test_a_new_namespace_gets_memory_by_moving_blocks_and_not_by_evicting_hot_ones():
    other = kit.namespace(2 * BLOCK_BYTES, weights="cd")
    with open_store(None, disk_size=0, ram_size="4MiB", staging_size="2MiB", eviction="lru") as store:
        short = scatter_free_slots(store, 512)
        new = [chain((token, 8), ns=other) for token in range(24)]
        assert all(save(store, prompt) for prompt in new)
        assert [load(store, prompt) for prompt in new] == [8] * 24
        assert [load(store, prompt) for prompt in short] == [0] * 384 + [1] * 128
        assert store._runtime.ram.arena.mapped <= 6 << 20


def test_spare_slots_take_no_memory_from_another_pool_and_give_way_to_it():
    arena, (first, second) = Arena(3 << 20, 1 << 20), POOLS
    arena.give_back(arena.take(second, 500))
    others = set(arena.segments.values())
    assert sum(it.slots for it in arena.keep_free(first, 100)) == 128
    assert arena.keep_free(first, 10**6) and others < set(arena.segments.values()) and arena.mapped <= arena.size
    assert arena.used() == 0 and arena.take(second, 1300)


def test_a_smaller_size_gives_memory_back():
    with open_store(None, disk_size=0, ram_size="8MiB", staging_size="1MiB", eviction="lru") as store:
        short = scatter_free_slots(store, 1024)
        store._runtime.resize(1 << 20, 1 << 20)
        wait_for(lambda: store._runtime.ram.arena.mapped <= 2 << 20)
        assert [load(store, prompt) for prompt in short[-129:]] == [0] + [1] * 128


def test_a_forked_child_does_not_get_the_tiers_memory():
    def check(address):
        starts = {int(line.partition("-")[0], 16) for line in Path("/proc/self/maps").read_text().splitlines()}
        assert address // mmap.PAGESIZE * mmap.PAGESIZE not in starts
        assert (load(store, chain((1, 4))), save(store, chain((2, 4))), load(store, chain((2, 4)))) == (0, True, 4)

    with open_store(None, disk_size=0, ram_size="1MiB") as store:
        save(store, chain((1, 4)))
        (segment,) = store._runtime.ram.arena.segments.values()
        assert kit.join(kit.fork(check, segment.memory.address)) == 0
        assert load(store, chain((1, 4))) == 4
