"""How a worker maps and pins the service's memory, and who allocates it."""

import contextlib
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from kvoffload.client import segments
from kvoffload.service.server.loads import WorkerLoads
from kvoffload.tiers.ram.mapping import memory_thread
from tests.rig import engine_environment
from tests.rig.service import NodeService, in_service, this_service
from tests.service.node import Worker
from tests.tiers import kit
from tests.tiers.kit import chain, kv_for, wait_for

PROMPT = chain((1, 40))
SIZES = {"ram_size": "8MiB", "staging_size": "2MiB", "min_free": 0}  # in segments of 64 blocks


def allocated_bytes(pid="self"):
    """For each segment of which a process has a descriptor."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:kvoffload" in os.readlink(link):
                found[link.stat().st_ino] = link.stat().st_blocks * 512
    return found


def await_allocation(service):
    def is_all_allocated():
        every = list(this_service().core.ram.arena.segments.values())
        return bool(every) and all(os.fstat(it.descriptor).st_blocks * 512 == it.size for it in every)

    wait_for(lambda: service.call(is_all_allocated))


@contextlib.contextmanager
def slow_pinning():
    """Workers that join meanwhile pin, as on a GPU, but only once the event is set."""
    may_pin = threading.Event()

    def pin(array):
        may_pin.wait()
        time.sleep(0.05)
        return lambda: None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "pinner", lambda: pin)
        try:
            yield may_pin
        finally:
            may_pin.set()


def test_a_first_read_finds_its_memory_allocated_and_no_other_is(path, monkeypatch):
    def allocated():
        return sum(allocated_bytes(worker.service_pid).values())

    def replace_no_spare_memory():
        WorkerLoads.keep_memory_spare = lambda loads: set()

    monkeypatch.setenv("PYTHONPATH", engine_environment()["PYTHONPATH"])
    with kit.open_store(path) as store:
        assert kit.save(store, PROMPT)
    with Worker(path, ram="64MiB") as worker:
        spare = 2 << 20  # half of staging
        wait_for(lambda: allocated() >= spare)
        in_service(worker.service_pid, replace_no_spare_memory)
        assert (worker.load(PROMPT), worker.tiers, allocated()) == (40, {"disk": 40}, spare)


def test_the_service_and_not_its_engines_allocates_the_memory(path, monkeypatch):
    def hold_up_allocation():
        this_service().may_allocate = threading.Event()
        memory_thread().submit(this_service().may_allocate.wait)

    monkeypatch.setattr(segments, "_ALLOCATION_SECONDS", 60)
    with NodeService(path, **SIZES) as service:
        service.call(hold_up_allocation)
        with Worker(path) as worker:
            assert worker.store.flush()
            time.sleep(0.3)
            untouched = set(allocated_bytes(service.process.pid).values())
            service.call(lambda: this_service().may_allocate.set())
            await_allocation(service)
    assert untouched == {0}


def test_a_worker_keeps_no_file_open_for_the_segments_that_it_has_yet_to_pin(path):
    with NodeService(path, disk_size=0, **SIZES) as service:
        with Worker(path) as first:
            for token in range(12):
                first.save(chain((token, 64)))
        await_allocation(service)
        before, served = allocated_bytes().keys(), allocated_bytes(service.process.pid).keys()
        with slow_pinning() as may_pin, Worker(path, saves=False) as worker:
            assert worker.store.flush()
            assert len(served) >= 12 and not (allocated_bytes().keys() - before) & served
            may_pin.set()
            assert worker.load(chain((3, 64))) == 64


def test_a_load_that_ends_at_a_gap_gets_its_front_while_its_back_is_not_pinned(path):
    with NodeService(path, disk_size=0, **SIZES):
        with Worker(path) as first, Worker(path) as second:  # which hold slots of different segments
            first.save(PROMPT.head(10))
            wait_for(lambda: second.try_save(PROMPT, start=20) == 40)
            second.save(chain((3, 192)))  # so that the pinning of neither begins before the load
            assert first.store.flush() and second.store.flush()
        with slow_pinning() as may_pin, Worker(path, saves=False) as worker:
            load, out = worker.start_load(PROMPT)
            wait_for(lambda: load.shortfall)
            may_pin.set()
            assert (load.wait(), load.shortfall) == (10, "absent")
            assert np.array_equal(out[:10], kv_for(PROMPT)[:10])
