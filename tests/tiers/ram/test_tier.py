"""RAM as a tier of its own: with no disk, with a dead one, and under the rules that hold for the disk."""

import contextlib
import os
import random
import threading
import time

import numpy as np
import pytest
import torch

import kvoffload as kv
from kvoffload.tiers.records import Pin
from tests.tiers import kit
from tests.tiers.faults import Hang
from tests.tiers.kit import BLOCK_BYTES, BLOCK_TOKENS, NS, chain, kv_for, load, open_store, save, wait_for

ROOM = 128  # blocks in 1 MiB


def ram_only(path, **settings):
    return open_store(path, **{"disk_size": 0, "ram_size": "1MiB"} | settings)


def test_with_no_store_it_hits_and_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ram_only(None) as store:
        assert save(store, chain((1, 40)))
        assert (store.probe(chain((1, 50))), store.lookup(chain((1, 50))), load(store, chain((1, 50)))) == (40, 40, 40)
        assert store.counters.snapshot()["hit_tokens.ram"] == 40 * BLOCK_TOKENS
        assert store.path is None
    assert os.listdir(tmp_path) == []


def test_disk_size_0_is_for_one_process_and_leaves_the_disk_alone(path):
    with open_store(path, disk_size="8MiB") as store:
        save(store, chain((1, 8)))
    before = kit.snapshot(path / "packs"), (path / "kvoffload.toml").read_text()
    with ram_only(path) as store:
        assert save(store, chain((2, 8)))
        wait_for(lambda: (path / "counters.json").exists() and store._runtime.housekeeping.upkeep.request().wait())
        assert (store.settings.disk_size, load(store, chain((1, 8))), load(store, chain((2, 8)))) == (0, 0, 8)
    assert before == (kit.snapshot(path / "packs"), (path / "kvoffload.toml").read_text())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "disk_size=0 for RAM only"),
        ({"disk_size": 0, "ram_size": 0}, "nowhere to keep"),
        ({"disk_size": 0, "shared": "file:///nowhere"}, "shared needs a store"),
    ],
)
def test_settings_that_leave_no_tier_are_refused(settings, cause):
    with pytest.raises(kv.InputError, match=cause):
        kv.Store(**settings)


def test_a_store_cannot_be_given_a_lasting_size_of_0(store):
    done = kit.run_cli("config", "--store", store.path, "disk_size=0")
    assert done.returncode == 2 and "for one process" in done.stderr


def test_ram_holds_more_than_the_disk(path):
    chains = [chain((token, 100)) for token in range(8)]
    with open_store(path, disk_size="2MiB", ram_size="8MiB") as store:
        assert all(save(store, prompt) for prompt in chains)
        assert [load(store, prompt) for prompt in chains] == [100] * 8
        assert store.counters.snapshot()["hit_tokens.disk"] == 0
    assert kit.allocated(path) < 2.3 * 2**20
    kit.check_store(path)


@pytest.mark.parametrize("fault", ["hung write", "held lock"])
def test_a_dead_disk_sheds_writes_and_ram_goes_on(path, monkeypatch, fault):
    with open_store(path, ram_size="1MiB", staging_size="1MiB") as store, contextlib.ExitStack() as stack:
        save(store, chain((99, 1)))
        if fault == "hung write":
            stack.callback(Hang(monkeypatch, os, "pwritev").wake)
        else:
            stack.enter_context(stack.enter_context(kit.catalog_of(path, writable=True)).write_lock.held())
        for token in range(60):
            buffer = store.reserve(NS, 0, 16)
            buffer.array[:] = kv_for(chain((token, 16)))
            store.submit_save(chain((token, 16)), 0, 0, buffer)
            assert store.probe(chain((token, 16))) == 16
        assert [load(store, chain((token, 16))) for token in range(52, 60)] == [16] * 8
        assert store.counters.snapshot()["dropped_saves.shed"] >= 40
        assert not store.flush(timeout=0.05)
        stack.close()
        assert not store.flush() and store.flush()
    with open_store(path) as store:
        assert load(store, chain((59, 16))) == 16
    kit.check_store(path)


def test_a_block_is_no_hit_before_its_copy_has_landed(path):
    with ram_only(path) as store:
        buffer, landed = store.reserve(NS, 0, 4), threading.Event()
        buffer.array[:] = kv_for(chain((1, 4)))
        store.submit_save(chain((1, 4)), 0, 0, buffer, landed.wait)
        assert (store.lookup(chain((1, 4))), load(store, chain((1, 4))), store.flush(0.01)) == (0, 0, False)
        landed.set()
        assert store.flush() and load(store, chain((1, 4))) == 4


def test_a_sink_cannot_change_ram(path):
    def vandal(first, rows):
        for attempt in (
            lambda: rows.fill(0),
            lambda: rows.setflags(write=True),
            lambda: rows[:1].base.setflags(write=True),
            lambda: memoryview(rows).cast("B").__setitem__(0, 0),
            lambda: memoryview(rows.base),
        ):
            with pytest.raises((ValueError, TypeError)):
                attempt()

    with ram_only(path) as store:
        save(store, chain((1, 4)))
        assert store.submit_load(chain((1, 4)), 0, 0, 4, vandal).wait() == 4
        assert load(store, chain((1, 4))) == 4


@pytest.mark.parametrize("view_of", [lambda array: array[:], np.ravel, torch.from_numpy])
@pytest.mark.parametrize("ready", [None, lambda: None])
def test_a_view_kept_from_a_save_changes_no_hit(path, view_of, ready):
    with open_store(path, ram_size="1MiB") as store:
        buffer = store.reserve(NS, 0, 4)
        buffer.array[:] = kv_for(chain((1, 4)))
        view = view_of(buffer.array)
        store.submit_save(chain((1, 4)), 0, 0, buffer, ready)
        wait_for(lambda: store.lookup(chain((1, 4))))
        view[:] = 0
        assert store.flush() and load(store, chain((1, 4))) == 4
    with open_store(path) as store:
        assert load(store, chain((1, 4))) == 4


def test_a_purge_holds_from_its_first_moment_and_frees_the_memory(path):
    with ram_only(path) as store:
        old = chain((1, 8), cache_salt="a")
        assert save(store, old) and save(store, chain((1, 8), cache_salt="b"))
        kit.purge_tenant(path, "a")
        assert store.probe(old) in (None, 0) and load(store, old) == 0
        save(store, old)
        assert (store.lookup(old), load(store, chain((1, 8), cache_salt="b"))) == (0, 8)
        kit.purge_tenant(path, "b")
        wait_for(lambda: store._runtime.ram.used == 0)


def test_what_is_computed_right_after_a_purge_replaces_what_it_covered(path):
    with ram_only(path) as store:
        save(store, chain((1, 8), cache_salt="a"))
        kit.purge_tenant(path, "a")
        assert save(store, chain((1, 8), cache_salt="a")) and load(store, chain((1, 8), cache_salt="a")) == 8


def test_the_off_switch_holds(path):
    with ram_only(path) as store:
        save(store, chain((1, 8)))
        assert kit.run_cli("config", "--store", path, "mode=off").returncode == 0
        wait_for(lambda: store.mode == "off")
        assert (store.probe(chain((1, 8))), load(store, chain((1, 8)))) == (0, 0)


def test_ttl_spares_what_is_used_or_pinned(path, monkeypatch):
    now, real = [0], time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + now[0] * 10**9)
    with ram_only(path, ttl=100) as store, kit.catalog_of(path, writable=True) as catalog:
        assert all(save(store, chain((token, 8))) for token in range(3))
        catalog.records.pins.add(Pin.of(chain((2, 3))))
        now[0] = 60
        assert load(store, chain((1, 5))) == 5
        now[0] = 120
        assert [store.lookup(chain((token, 8))) for token in range(3)] == [0, 5, 3]


def test_a_tenant_over_its_share_loses_its_own_blocks(path):
    with ram_only(path, tenant_share=0.25) as store:
        save(store, chain((0, 30), cache_salt="quiet"))
        for token in range(20):
            save(store, chain((token, 16), cache_salt="loud"))
        assert sum(store.lookup(chain((token, 16), cache_salt="loud")) for token in range(20)) == ROOM // 4
        assert load(store, chain((0, 30), cache_salt="quiet")) == 30


def test_pinned_blocks_stay_and_the_size_holds_all_the_same(path):
    with ram_only(path) as store, kit.catalog_of(path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(chain((0, 20))))
        assert store.lookup(chain((0, 30))) == 0
        assert all(save(store, chain((token, 30))) for token in range(20))
        assert load(store, chain((0, 30))) == 20
        catalog.records.pins.add(Pin.of(chain((50, 2 * ROOM))))
        store.lookup(chain((0, 1)))
        save(store, chain((50, 2 * ROOM)))
        assert store._runtime.ram.used <= ROOM * BLOCK_BYTES and load(store, chain((0, 30))) == 20


def test_a_prompt_larger_than_ram_keeps_its_head():
    with ram_only(None, staging_size="1MiB") as store:
        save(store, chain((1, 5 * ROOM)))
        assert load(store, chain((1, 5 * ROOM))) == ROOM


@pytest.mark.parametrize("seed", range(6))
def test_it_keeps_what_lru_would_and_strands_no_child(seed):
    rng, recency = random.Random(seed), {}
    with ram_only(None, staging_size="4MiB", eviction="lru") as store:
        for _ in range(150):
            prompt = chain(*((rng.randrange(3), rng.choice([2, 7, 20])) for _ in range(rng.randint(1, 3))))
            held = next((at for at, key in enumerate(prompt.keys) if key not in recency), len(prompt))
            assert load(store, prompt) == held
            assert save(store, prompt, start=rng.choice([0, held]) if held < len(prompt) else 0)
            for key in reversed(prompt.keys):
                recency.pop(key, None)
                recency[key] = None
            recency = dict.fromkeys(list(recency)[-ROOM:])
        assert store._runtime.ram.used == len(recency) * BLOCK_BYTES == store._runtime.ram.arena.used()


def test_a_hit_may_lie_partly_in_each_tier(path):
    prompt = chain((1, 3 * ROOM))
    with open_store(path, ram_size="1MiB") as store:
        assert save(store, prompt)
        job = store.submit_load(prompt, 0, 0, len(prompt), lambda *_: None)
        assert (job.wait(), job.tiers) == (3 * ROOM, {"ram": ROOM, "disk": 2 * ROOM})
        assert load(store, prompt) == 3 * ROOM
