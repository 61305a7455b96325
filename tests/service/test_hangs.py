"""A tier that blocks for ever and then wakes, and memory that is reused."""

import os
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest

import kvoffload as kv
from kvoffload.tiers import probes
from kvoffload.tiers.disk.queues import io_depth
from kvoffload.tiers.disk.search import Search
from tests.tiers import kit
from tests.tiers.faults import Hang
from tests.tiers.kit import BLOCK_BYTES, NS, chain, kv_for, load, open_store, save, wait_for


def test_a_hung_read_is_a_miss_and_lands_in_no_reused_buffer(path, monkeypatch):
    with open_store(path) as store:
        save(store, chain((1, 30)))
    with open_store(path, load_timeout=1, ram_size="1MiB", staging_size="1MiB") as store:
        hang, out = Hang(monkeypatch, os, "preadv", calls=1), np.zeros((30, BLOCK_BYTES), np.uint8)
        assert store.load(chain((1, 30)), out) == 0
        assert store.counters.snapshot()["miss.timeout"] == 1
        for token in range(2, 12):  # more than the whole arena
            save(store, chain((token, 30)))
        hang.wake()
        assert not out.any()
        assert [load(store, chain((token, 30))) for token in (11, 10, 9, 1)] == [30] * 4
        assert store.counters.snapshot()["hit_tokens.ram"] >= 60 * kit.BLOCK_TOKENS


def test_once_every_reader_hangs_loads_miss_at_once_until_one_returns(path, monkeypatch):
    with open_store(path, load_timeout=1) as store:
        save(store, chain((1, 4)))
        hang = Hang(monkeypatch, os, "preadv", calls=io_depth(path))

        def submit():
            return store.submit_load(chain((1, 4)), 0, 0, 4, lambda *_: None)

        wait_for(lambda: submit().poll() == 0)
        hang.wake()
        wait_for(lambda: submit().wait() == 4)


def test_a_process_at_its_limit_of_threads_misses_and_recovers(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread")))
        assert (save(store, chain((1, 4))), load(store, chain((1, 4))), store.probe(chain((1, 4)))) == (False, 0, 0)
        store.submit_save(chain((1, 4)), 0, 0, store.reserve(NS, 0, 4), wait_for_the_copy := mock.Mock())
        assert wait_for_the_copy.called and not store.flush()
    assert save(store, chain((1, 4))) and load(store, chain((1, 4))) == 4


def test_a_buffer_collected_under_the_arenas_lock_does_not_deadlock(store):
    buffers, arena = [store.reserve(NS, 0, 1)], store._runtime.ram.arena
    with arena._lock:
        engine = threading.Thread(target=store.reserve, args=(NS, 0, 1))
        engine.start()
        engine.join(0.05)
        collector = threading.Thread(target=buffers.clear)
        collector.start()
        collector.join(30)
        assert not collector.is_alive()
    engine.join()


def test_one_threads_flush_does_not_hide_anothers_dropped_save(store):
    store.save(chain((1, 8)), kv_for(chain((1, 8)), start=4), start=4)
    other = threading.Thread(target=store.flush)
    other.start()
    other.join()
    assert [store.flush(), store.flush()] == [False, True]


def test_a_load_does_not_end_while_its_sink_runs(store):
    save(store, chain((1, 4)))
    entered, leave = threading.Event(), threading.Event()
    job = store.submit_load(chain((1, 4)), 0, 0, 4, lambda *_: (entered.set(), leave.wait(60)))
    assert entered.wait(60)
    canceller = threading.Thread(target=job.cancel)
    canceller.start()
    assert job.wait(0.1) is None and canceller.is_alive()
    leave.set()
    canceller.join()
    assert job.poll() is not None


def test_a_failing_sink_or_device_copy_costs_only_that_call(store):
    save(store, chain((1, 4)))
    job = store.submit_load(chain((1, 4)), 0, 0, 4, lambda *_: 1 / 0)
    assert (job.wait(), job.shortfall) == (0, "error")
    store.submit_save(chain((2, 4)), 0, 0, store.reserve(NS, 0, 4), ready=lambda: 1 / 0)
    assert not store.flush()
    assert (load(store, chain((1, 4))), store.lookup(chain((2, 4)))) == (4, 0)


def test_behind_a_hung_write_the_queue_is_bounded_and_close_returns(path, monkeypatch):
    store = open_store(path, staging_size="2MiB")
    save(store, chain((1, 8)))
    hang, queued = Hang(monkeypatch, os, "pwritev"), 0
    for token in range(2, 100):
        if buffer := store.reserve(NS, 0, 8):
            buffer.array[:] = kv_for(chain((token, 8)))
            store.submit_save(chain((token, 8)), 0, 0, buffer)
            queued += 1
    assert queued * 8 * BLOCK_BYTES == 1 << 20
    assert store.counters.snapshot()["dropped_saves.queue_full"] == 98 - queued
    assert load(store, chain((1, 8))) == 8
    assert not store.flush(timeout=0.05)
    store.close(timeout=0.05)
    hang.wake()
    wait_for(lambda: store.counters.snapshot()["dropped_saves.closed"] == queued)
    kit.check_store(path)


def test_a_process_exits_although_its_disk_hangs(path):
    script = (
        "import sys, threading; from tests.tiers.kit import *; from tests.tiers.faults import *\n"
        "route_through_os(); store = open_store(sys.argv[1]); os.pwritev = lambda *_: threading.Event().wait()\n"
        "store.save(chain((1, 4)), kv_for(chain((1, 4)))); store.close(timeout=0.1)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=60)


def test_a_hung_index_postpones_a_probe_then_misses_then_recovers(store, monkeypatch):
    save(store, chain((1, 4)))
    hang = Hang(monkeypatch, Search, "first_missing", calls=1)
    assert store.probe(chain((1, 4))) is None
    with monkeypatch.context() as patch:
        patch.setattr(probes, "_GIVE_UP_SECONDS", 0.05)
        wait_for(lambda: store.probe(chain((1, 4))) == 0)
        wait_for(lambda: store.probe(chain((1, 3))) == 0)
    assert store.counters.snapshot()["miss.lookup_timeout"] == 2
    hang.wake()
    wait_for(lambda: store.probe(chain((1, 4))) == 4)


def test_a_frozen_writer_does_not_hold_up_reads_and_a_frozen_commit_is_a_miss(path):
    with open_store(path, load_timeout=1) as store, kit.catalog_of(path, writable=True) as other:
        save(store, chain((1, 4)))
        with other.write_lock.held():
            assert store.lookup(chain((1, 4))) == 4
        with other.index._read_lock.held():
            assert store.lookup(chain((1, 4))) == 0
        assert store.lookup(chain((1, 4))) == 4


def test_a_buffer_is_submitted_once_and_a_forgotten_one_comes_back(path):
    with open_store(path, staging_size="1MiB") as store:
        assert all(store.reserve(NS, 0, 32) for _ in range(20))
        array = (buffer := store.reserve(NS, 0, 1)).array
        store.submit_save(chain((1, 1)), 0, 0, buffer)
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 0
        with pytest.raises(kv.KVOffloadError, match="already submitted"):
            store.submit_save(chain((2, 1)), 0, 0, buffer)


def test_the_ram_tier_is_bounded_and_an_evicted_key_never_gets_a_later_blocks_bytes(path):
    with open_store(path, ram_size="1MiB", staging_size="1MiB") as store:
        for token in range(20):
            save(store, chain((token, 30)))
        assert [load(store, chain((token, 30))) for token in reversed(range(20))] == [30] * 20
        assert store.counters.snapshot()["hit_tokens.ram"] == (1 << 20) // BLOCK_BYTES * kit.BLOCK_TOKENS
