"""`disk_writes_per_day`, and what is written when the disk falls behind."""

import os
import time

import pytest

from kvoffload.tiers.records import Pin
from tests.tiers import kit
from tests.tiers.faults import Hang
from tests.tiers.kit import BLOCK_BYTES, chain, check_store, cli_json, kv_for, load, open_store, save

BUDGET, HOUR_NS = 4 << 20, 3600 * 10**9


def written(store):
    return store.counters.snapshot()["bytes.written"]


def on_disk(path, prompt):
    with open_store(path, mode="read_only") as reader:
        return load(reader, prompt)


def flood(store, first_token=1000, prompts=150):
    return [save(store, chain((token, 16))) for token in range(first_token, first_token + prompts)]


@pytest.fixture
def store(path):
    with open_store(path, disk_writes_per_day=BUDGET, ram_size="64MiB") as opened:
        yield opened


def test_writes_stay_within_the_budget_across_restarts_and_resume_as_it_refills(path, monkeypatch):
    with open_store(path, disk_writes_per_day=BUDGET) as store:
        assert flood(store, prompts=300)[:7] == [True] * 7
        assert 0.7 * BUDGET < (first := written(store)) <= BUDGET
        assert store.counters.snapshot()["dropped_saves.unlikely_reuse"] > 250
    assert cli_json("stats", "--store", path)["bytes_written_per_day"] == first
    with open_store(path, disk_writes_per_day=BUDGET) as store:
        flood(store, 2000)
        assert first + written(store) <= BUDGET
        monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + 25 * HOUR_NS)
        assert all(flood(store, 3000, prompts=7))
    check_store(path)


def test_what_is_hit_in_ram_is_written_once_with_its_parents(store):
    flood(store, prompts=40)
    prompt = next(it for it in (chain((token, 4)) for token in range(1, 99)) if not save(store, it))
    longer, before = chain((prompt.tokens[0], 4), (7, 2)), written(store)
    assert (on_disk(store.path, prompt), load(store, longer)) == (0, 4)
    assert save(store, longer, start=4)
    assert on_disk(store.path, longer) == 6 and written(store) - before == 6 * BLOCK_BYTES + 2 * 4096


def test_pins_are_written_whatever_the_budget(store):
    with kit.catalog_of(store.path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(chain((1, 600))))
    assert not save(store, chain((1, 610)))
    assert on_disk(store.path, chain((1, 610))) == 600
    assert not save(store, chain((2, 1))) and store.counters.snapshot()["dropped_saves.budget_spent"]
    assert load(store, chain((2, 1))) == 1


def test_a_clean_shutdown_writes_what_was_hit_and_is_only_in_ram(store):
    path = store.path
    with kit.catalog_of(path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(chain((1, 600))))
    assert save(store, chain((1, 600))) and not any(flood(store, prompts=3))
    assert load(store, chain((1001, 16))) == 16 and store.flush()
    assert on_disk(path, chain((1001, 16))) == 0
    store.close()
    assert [on_disk(path, chain((token, 16))) for token in (1000, 1001, 1002)] == [0, 16, 0]


def test_a_clean_shutdown_finds_the_hottest_behind_more_than_a_thousand_later_prompts(store):
    path, hot = store.path, [chain((token, 2)) for token in range(2, 12)]
    with kit.catalog_of(path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(chain((1, 600))))
    assert save(store, chain((1, 600))) and not any(save(store, prompt) for prompt in hot)
    assert all(load(store, prompt) == 2 for prompt in hot) and store.flush()
    for token in range(1000, 2100):
        store.save(prompt := chain((token, 1)), kv_for(prompt))
    assert on_disk(path, hot[0]) == 0
    store.close()
    assert [on_disk(path, prompt) for prompt in hot] == [2] * len(hot)


def test_a_disk_that_falls_behind_keeps_the_write_that_was_seen_before(path, monkeypatch):
    def submit(prompt):
        if buffer := store.reserve(kit.NS, 0, len(prompt)):
            buffer.array[:] = kv_for(prompt)
            store.submit_save(prompt, 0, 0, buffer)

    with open_store(path, ram_size="128KiB", staging_size="2MiB") as store:
        hang = Hang(monkeypatch, os, "pwritev")
        for token in range(1, 23):
            submit(chain((token, 8)))
        store._runtime.behind.policy.hit(chain((50, 4)), None, 4)  # as from before its eviction
        for token in [50, *range(2000, 2040)]:
            submit(chain((token, 8)))
        hang.wake()
        assert not store.flush() and store.counters.snapshot()["dropped_saves.shed"] > 20
    assert on_disk(path, chain((50, 8))) == 8
