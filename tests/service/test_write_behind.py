"""Group commit, and what becomes of a chain when one of its packs fails."""

import errno
import itertools
import os

import pytest

from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.queues import io_depth
from tests.tiers import kit
from tests.tiers.faults import route_through_os
from tests.tiers.kit import chain, kv_for, load, open_store, save

PACK = 4


@pytest.fixture(autouse=True)
def small_packs(monkeypatch):
    monkeypatch.setattr("kvoffload.format.header.PACK_BLOCKS", PACK)
    monkeypatch.setattr("kvoffload.service.write_queue.LINGER_SECONDS", 60)
    monkeypatch.setattr("kvoffload.service.write_queue.QUIET_SECONDS", 60)


def fail_the_write_of(monkeypatch, block):
    real, marker, failures = os.pwritev, block.tobytes(), itertools.count()

    def pwritev(descriptor, buffers, offset):
        if any(marker in bytes(buffer) for buffer in buffers) and not next(failures):
            raise OSError(errno.EIO, "Input/output error")
        return real(descriptor, buffers, offset)

    route_through_os(monkeypatch.setattr)
    monkeypatch.setattr(os, "pwritev", pwritev)


def test_packs_and_uses_that_are_ready_together_share_one_transaction(store, monkeypatch, routines):
    assert save(store, chain((9, 1)))
    changes, change = [], Catalog.change
    monkeypatch.setattr(Catalog, "change", lambda *arguments: changes.append(1) or change(*arguments))
    for token in range(3):
        store.save(chain((token, 3 * PACK)), kv_for(chain((token, 3 * PACK))))
        store.touch(chain((9, 1)))
    assert store.flush()
    assert (len(changes), len(kit.entries(store.path))) == (1, 10)
    assert load(store, chain((2, 3 * PACK))) == 3 * PACK
    kit.check_store(store.path)


def test_the_packs_after_a_failed_one_are_kept_and_one_write_restores_the_chain(store, monkeypatch, routines):
    prompt = chain((1, 5 * PACK))
    fail_the_write_of(monkeypatch, kv_for(prompt)[PACK])
    assert not save(store, prompt)
    assert store.counters.snapshot()["dropped_saves.error"] == 1
    assert (load(store, prompt), len(kit.entries(store.path))) == (PACK, 4)
    assert save(store, prompt)
    assert (load(store, prompt), store.counters.snapshot()["saved.blocks"]) == (5 * PACK, 5 * PACK)
    kit.check_store(store.path)


@pytest.mark.parametrize("then", ["next pack", "hit", "longer prompt"])
def test_ram_fills_the_gap_that_a_failed_write_left(path, monkeypatch, then):
    prompt, longer = chain((1, 5 * PACK)), chain((1, 6 * PACK))
    with open_store(path, ram_size="1MiB") as store:
        fail_the_write_of(monkeypatch, kv_for(prompt)[PACK if then == "next pack" else -1])
        assert not save(store, prompt)
        if then == "hit":
            assert load(store, prompt) == 5 * PACK
        elif then == "longer prompt":
            assert save(store, longer, start=5 * PACK)
    with open_store(path) as store:
        assert load(store, longer) == (6 if then == "longer prompt" else 5) * PACK
    kit.check_store(path)


def test_a_prompt_that_is_saved_twice_in_a_moment_is_written_once(store, monkeypatch):
    written, real = [], os.pwritev
    route_through_os(monkeypatch.setattr)
    monkeypatch.setattr(os, "pwritev", lambda *arguments: written.append(1) or real(*arguments))
    store.save(chain((1, 2 * PACK)), kv_for(chain((1, 2 * PACK))))
    assert save(store, chain((1, 2 * PACK)))
    assert (len(written), load(store, chain((1, 2 * PACK)))) == (2, 2 * PACK)


def test_a_hung_disk_is_waited_for_once(path, monkeypatch):
    monkeypatch.setattr("kvoffload.service.saves.STALL_SECONDS", 0.3)
    with open_store(path, ram_size="1MiB", staging_size="1MiB") as store:
        with kit.catalog_of(path, writable=True) as other, other.write_lock.held():
            waits, wait = [], store._runtime.saves._wait
            monkeypatch.setattr(store._runtime.saves, "_wait", lambda *it: waits.append(wait(*it)) or waits[-1])
            for token in range(40):
                store.save(chain((token, 16)), kv_for(chain((token, 16))))
            assert waits.count(False) == 1 and load(store, chain((39, 16))) == 16
        assert not store.flush(30)


@pytest.mark.parametrize(
    ("drives", "requests", "cores", "depth"), [(1, 64, 64, 4), (1, 1023, 64, 16), (4, 1023, 64, 64), (4, 1023, 4, 12)]
)
def test_the_depth_of_io_follows_the_drives_and_the_cores(tmp_path, drives, requests, cores, depth):
    device = tmp_path.stat().st_dev
    for drive in range(drives):
        queue = tmp_path / f"{os.major(device)}:{os.minor(device)}" / "slaves" / f"nvme{drive}n1" / "queue"
        queue.mkdir(parents=True)
        (queue / "nr_requests").write_text(f"{requests}\n")
    assert io_depth(tmp_path, cores, tmp_path) == depth
