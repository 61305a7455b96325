import threading

import pytest

from kvoffload.tiers.records import Pin
from tests.tiers import kit
from tests.tiers.kit import BLOCK_BYTES, BLOCK_TOKENS, NS, TWO_RANKS, chain, open_store, wait_for

HOT, WARM, COLD, PINNED = (chain((token, 8)) for token in range(4))


@pytest.fixture
def path(tmp_path):
    with open_store(tmp_path, compression="off") as store:
        for each in (PINNED, HOT, WARM, COLD, chain((1, 8), ns=kit.namespace(weights="cd"))):
            assert kit.save(store, each)
        for each in (HOT, HOT, WARM.head(4)):
            store.touch(each)
    with kit.catalog_of(tmp_path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(PINNED))
    return tmp_path


def finish(store):
    store._runtime.preload.wait(60)
    return store.counters.snapshot().get("bytes.preloaded", 0) // BLOCK_BYTES


def tier(store, each, part=0):
    load = store.submit_load(each, part, 0, len(each), lambda first, blocks: None)
    assert load.wait() == len(each)
    return "+".join(load.tiers)


def test_pinned_and_hottest_blocks_fill_the_tier_and_count_as_no_use(path):
    before = kit.entries(path)
    with open_store(path, ram_size=20 * BLOCK_BYTES) as store:
        store.preload(NS)
        assert finish(store) == 20
        store.flush()
        assert kit.entries(path) == before
        assert not [name for name in store.counters.snapshot() if name.startswith(("hit", "miss", "requests"))]
        assert kit.load(store, HOT) == 8
        assert store.counters.snapshot()["hit_tokens.ram"] == 8 * BLOCK_TOKENS
        assert [tier(store, each) for each in (PINNED, WARM.head(4), COLD)] == ["ram", "ram", "disk"]


def test_it_waits_for_live_loads_and_displaces_nothing_of_theirs(path):
    release, entered = threading.Event(), threading.Event()
    with open_store(path, ram_size=16 * BLOCK_BYTES, load_timeout=600) as store:
        live = store.submit_load(COLD, 0, 0, 8, lambda first, blocks: (entered.set(), release.wait(60)))
        assert entered.wait(60)
        store.preload(NS)
        store._runtime.preload.wait(0.2)
        assert "bytes.preloaded" not in store.counters.snapshot()
        release.set()
        assert live.wait() == 8 and finish(store) == 8
        assert [tier(store, each) for each in (COLD, PINNED, HOT)] == ["ram", "ram", "disk"]


def test_damaged_blocks_are_not_preloaded_or_served(path):
    entry = next(entry for entry in kit.entries(path) if entry.header.root == HOT.hashes[0])
    kit.flip(kit.pack_path(path, entry), entry.payload_offset + 3 * BLOCK_BYTES)
    with open_store(path, ram_size="1MiB") as store:
        store.preload(NS)
        assert finish(store) == 3 + 3 * 8
        assert kit.load(store, HOT) == 3


def test_a_rank_preloads_its_own_part_and_nothing_purged(tmp_path):
    kept, purged = chain((1, 4), ns=TWO_RANKS), chain((2, 4), ns=TWO_RANKS, cache_salt="gone")
    with open_store(tmp_path) as store:
        assert all(kit.save(store, each, part) for each in (kept, purged) for part in (0, 1))
    kit.purge_tenant(tmp_path, "gone")
    with open_store(tmp_path, ram_size="1MiB") as store:
        store.preload(TWO_RANKS, parts=[1])
        assert finish(store) == 4
        assert [tier(store, kept, part) for part in (0, 1)] == ["disk", "ram"]


def test_closing_ends_it(path):
    store = open_store(path, ram_size="1MiB")
    store._runtime.preload._is_loading = lambda: True
    store.preload(NS)
    store.close()
    wait_for(lambda: all(thread.name != "kvoffload-preload" for thread in threading.enumerate()))
    assert "bytes.preloaded" not in store.counters.snapshot()
