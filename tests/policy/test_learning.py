"""Eviction by expected reuse, on real tiers."""

import itertools
import random
import time

import pytest

from benchmarks import workloads
from kvoffload.tiers.records import Pin
from tests.release import RELEASES, run_release
from tests.tiers import kit
from tests.tiers.kit import TWO_RANKS, chain, check_store, load, open_store, save

TIERS = {"disk": {"disk_size": "4MiB"}, "ram": {"disk_size": 0, "ram_size": "4MiB"}}
ROOM = 512  # blocks


def serve(store, prompt):
    """As an engine would. Returns the blocks that hit."""
    parts = range(len(prompt.namespace.parts))
    hit = min(load(store, prompt, part) for part in parts)
    assert hit == len(prompt) or all(save(store, prompt, part, hit) for part in parts)
    return hit


def scan(store, blocks, first_token=1000):
    for token in range(first_token, first_token + blocks // 16):
        assert serve(store, chain((token, 16))) == 0


def of_ids(ids, **more):
    return chain(*((block % 2**31, 1) for block in ids), **more)


def ranks_on_disk(path):
    """By part and block."""
    return {
        (entry.header.part, entry.header.hash_at(at)): next(rank for it, rank in entry.ranked() if it.end > at)
        for entry in kit.entries(path)
        for at in range(entry.blocks)
    }


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(("eviction", "kept"), [("auto", 20), ("lru", 0)])
@pytest.mark.parametrize("suffix_blocks", [0, 2])
def test_a_hot_prefix_outlasts_a_scan_of_twice_the_capacity(path, tier, eviction, kept, suffix_blocks):
    with open_store(path, eviction=eviction, **TIERS[tier]) as store:
        for token in range(2, 30):
            serve(store, chain((1, 20), (token, suffix_blocks)))
        scan(store, 2 * ROOM)
        assert load(store, chain((1, 20))) == kept
        assert load(store, chain((1000 + 2 * ROOM // 16 - 1, 16))) == 16


@pytest.mark.parametrize("tier", TIERS)
def test_a_hot_prefix_outlasts_long_prompts_that_come_all_at_once(path, tier, monkeypatch):
    monkeypatch.setattr(time, "time_ns", itertools.count(time.time_ns(), 1000).__next__)
    with open_store(path, **TIERS[tier]) as store:
        for token in range(2, 30):
            serve(store, chain((1, 20), (token, 2)))
        for token in range(1000, 1000 + 2 * ROOM // 64):
            assert serve(store, chain((token, 64))) == 0
        assert load(store, chain((1, 20))) == 20


def test_a_hot_prefix_outlasts_a_scan_also_where_other_traffic_is_worth_much():
    with open_store(None, **TIERS["ram"]) as store:
        for number, ids in enumerate(workloads.bursts(900)):
            serve(store, of_ids(ids))
            serve(store, chain((1, 20), (2 + number, 1)))
        scan(store, 2 * ROOM, first_token=5000)
        assert load(store, chain((1, 20))) == 20


@pytest.mark.parametrize("tier", TIERS)
def test_hot_prefixes_that_fill_the_tier_keep_no_new_prompt_out(path, tier):
    with open_store(path, **TIERS[tier]) as store:
        for token in [*range(40)] * 3:
            for _ in range(4):
                serve(store, chain((token, 16)))
        assert all(save(store, chain((99, 100)).head(start + 10), start=start) for start in range(0, 100, 10))
        assert load(store, chain((99, 100))) == 100


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
def test_it_beats_lru_on_popular_documents_and_knows_that_after_a_restart(tmp_path, tier):
    requests = [of_ids(ids) for ids in workloads.documents(1000)]

    def hits(eviction, folder, prompts):
        with open_store(tmp_path / folder, eviction=eviction, **TIERS[tier]) as store:
            return sum(serve(store, prompt) for prompt in prompts)

    assert hits("auto", "taught", requests) > 1.15 * hits("lru", "lru", requests)
    (tmp_path / "heir").mkdir()
    open_store(tmp_path / "heir").close()
    (tmp_path / f"taught/reuse-{tier}.json").rename(tmp_path / f"heir/reuse-{tier}.json")
    others = [of_ids(ids) for ids in workloads.documents(1000, seed=7)[:120]]
    assert hits("auto", "heir", others) > hits("auto", "novice", others)


@pytest.mark.parametrize("content", ["", "[", '{"capacity": 4194304, "elapsed": 1e999, "tallies": []}'])
def test_a_damaged_file_of_what_was_learned_is_a_fresh_start(path, content):
    open_store(path).close()
    (path / "reuse-disk.json").write_text(content)
    with open_store(path, **TIERS["disk"]) as store:
        assert [serve(store, chain((1, 4))) for _ in range(2)] == [0, 4]


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
def test_no_child_is_stranded_and_no_rank_parted(path, tier):
    requests = [of_ids(ids[:40], ns=TWO_RANKS) for ids in workloads.shifting(450)]
    with open_store(path, **TIERS[tier]) as store:
        assert sum(serve(store, prompt) for prompt in requests)
        assert store.counters.snapshot()["evicted_blocks.size" if tier == "disk" else "evicted_blocks.ram_size"]
        ranks = ranks_on_disk(path)
        has = (lambda *key: key in ranks) if ranks else (lambda *key: store._runtime.ram.has(TWO_RANKS.id, *key))
        held = [[[has(part, it) for it in prompt.hashes] for part in (0, 1)] for prompt in requests]
    assert all(blocks == sorted(blocks, reverse=True) for parts in held for blocks in parts)
    if tier == "disk":
        assert all(ranks[1 - part, block] == rank for (part, block), rank in ranks.items())
        check_store(path)
    else:  # which cuts one slot at a time
        assert len({prompt.hashes[-1] for prompt, (a, b) in zip(requests, held, strict=True) if a != b}) < 20


def test_ranks_with_policies_of_their_own_give_a_block_one_rank(path):
    rng, prompt = random.Random(0), chain((1, 8), (2, 8), ns=TWO_RANKS)
    with open_store(path, **TIERS["disk"]) as first, open_store(path, eviction="lru") as second:
        assert save(first, prompt, 0)
        for _ in range(12):
            first.touch(prompt.head(8))
            save(first, chain((rng.randrange(10**6), 1)))
        assert save(second, prompt, 1)
    ranks = ranks_on_disk(path)
    assert [ranks[0, it] for it in prompt.hashes] == [ranks[1, it] for it in prompt.hashes]
    assert ranks[1, prompt.hashes[0]] > ranks[1, prompt.hashes[-1]]


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_index_is_kept_and_its_blocks_are_evicted_in_their_turn(path, release):
    code = """
import sys, numpy as np, kvoffload as kv
assert sys.argv[2] in kv.__file__
ns = kv.Namespace("test", "ab", 4, (8192,), "uint8")
with kv.Store(sys.argv[1], ram_size=0, staging_size="16MiB", min_free=0) as store:
    for token in range(24):
        store.save(ns.chain([token] * 64), np.zeros((16, 8192), np.uint8))
        assert store.flush()
    store.touch(ns.chain([0] * 64))
"""
    run_release(release, "-c", code, path, release)
    inode = (path / "index/data.mdb").stat().st_ino
    check_store(path)
    with open_store(path, **TIERS["disk"]) as store:
        assert [store.lookup(chain((token, 16))) for token in range(24)] == [16] * 24
        scan(store, ROOM // 2)
        assert [store.lookup(chain((token, 16))) for token in (1, 23, 0, 1000)] == [0, 16, 16, 16]
        assert (path / "index/data.mdb").stat().st_ino == inode
        scan(store, ROOM, first_token=3000)
        assert store.lookup(chain((23, 16))) == 0
    check_store(path)


@pytest.mark.parametrize("tier", TIERS)
def test_a_pin_holds_until_it_expires_and_is_never_shortened(path, tier, monkeypatch):
    with open_store(path, **TIERS[tier]) as store, kit.catalog_of(path, writable=True) as catalog:
        pins = catalog.records.pins
        for token, lengths in {1: [3600], 2: [None, 3600], 3: [3600, 9000, 60]}.items():
            for seconds in lengths:
                pins.keep(Pin.of(chain((token, 8))), seconds)
                store.lookup(chain((token, 8)))
            assert save(store, chain((token, 8)))
        scan(store, 2 * ROOM)
        assert [store.lookup(chain((token, 8))) for token in (1, 2, 3)] == [8, 8, 8]
        monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + 4000 * 10**9)
        store.lookup(chain((1, 8)))
        scan(store, ROOM, first_token=2000)
        assert [store.lookup(chain((token, 8))) for token in (1, 2, 3)] == [0, 8, 8]
        assert len(pins.all()) == 2
    assert len(list((path / "pins").iterdir())) == 2


def test_leases_hold_a_bounded_share_until_they_end(monkeypatch):
    with open_store(None, tenant_share="25%", **TIERS["ram"]) as store:
        ram, greedy = store._runtime.ram, chain((3, ROOM), cache_salt="acme")
        assert (ram.retain("a", chain((1, 20)), 60), ram.retain("b", chain((2, 20)), 600)) == (20, 20)
        assert ram.retain("a", greedy, 600) == ROOM // 8
        assert ram.retain("c", chain((4, ROOM)), 600) == ROOM // 2 - ROOM // 8 - 40
        assert all(save(store, it) for it in (chain((1, 30)), chain((2, 30)), greedy))
        ram.release(greedy.tenant, "b")  # which is not theirs

        def after_a_scan(first_token):
            scan(store, 2 * ROOM, first_token)
            return [store.lookup(it) for it in (chain((1, 30)), chain((2, 30)), greedy)]

        assert after_a_scan(1000) == [20, 20, ROOM // 8]
        ram.release(None, "b")
        monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 61)
        ram.sweep()
        assert after_a_scan(2000) == [0, 0, ROOM // 8]
