"""The accelerator's code path, on streams that run as late as the waits allow."""

import random

import numpy as np
import pytest
import torch

from kvoffload.transfer.copier import Copier
from kvoffload.transfer.on_device import set_staging_aside
from kvoffload.transfer.paged import PagedKV
from kvoffload.transfer.ring import Ring
from tests.transfer.late import LateDevice
from tests.transfer.support import host_for

BLOCKS = 16


@pytest.fixture(autouse=True, params=["plain", "batched", "direct"])
def method(request, monkeypatch):
    if request.param != "plain":
        monkeypatch.setattr(LateDevice, "batch_copy", LateDevice.copy_in_one_call, raising=False)
    if request.param == "direct":
        monkeypatch.setattr("kvoffload.transfer.on_device.DIRECT_BYTES", 1)
    return request.param


def engine(width=16, staging_bytes=512):
    cache = torch.zeros(2, BLOCKS, width, dtype=torch.uint8)
    pages, device = PagedKV(list(cache), BLOCKS), LateDevice()
    with device:
        copier = Copier([pages], staging_bytes, backend=device)
    assert bool(copier.path.batch_copy) == hasattr(device, "batch_copy")
    device.compute.synchronize()
    device.compute.queue, device.compute.done = [], 0
    copier.path._ring = Ring(copier.path._ring._memory)
    return cache, pages, device, copier


def test_a_save_sees_the_forward_pass_before_it_and_not_the_one_after():
    cache, pages, device, copier = engine()
    host = host_for(pages, 3)
    with device:
        cache.fill_(1)
        ready = copier.save(pages, [4, 2, 9], host)
        cache.fill_(2)
    assert device.compute.done == 0, "the engine's thread waited"
    device.compute.synchronize()
    assert not host.any(), "the copy to the host held up the compute stream"
    ready()
    assert (host == 1).all()


def test_waiting_for_a_save_does_not_wait_for_later_work():
    cache, pages, device, copier = engine()
    host = host_for(pages, 1)
    with device:
        cache.fill_(1)
        ready = copier.save(pages, [4], host)
        cache.fill_(2)
    ready()
    assert (host == 1).all()
    assert (cache == 1).all()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("width", "staging_bytes"), [(16, 512), (7, 300), (64, 100)])
def test_staging_is_not_reused_before_its_bytes_have_left(seed, width, staging_bytes):
    cache, pages, device, copier = engine(width, staging_bytes)
    rng = random.Random(seed)
    hosts = [host_for(pages, rng.randint(1, BLOCKS)) for _ in range(30)]
    with device:
        for step, host in enumerate(hosts, 1):
            cache.fill_(step)
            copier.save(pages, range(len(host)), host)
    device.compute.synchronize()
    copier.drain()
    assert [np.unique(host).tolist() for host in hosts] == [[step] for step in range(1, 31)]


def test_a_load_lands_after_queued_work_on_its_blocks_and_before_it_returns():
    cache, pages, device, copier = engine()
    saved, incoming = host_for(pages, 1), host_for(pages, 9)
    incoming[:] = np.arange(10, 19)[:, None]
    with device:
        cache.fill_(1)  # the blocks' last owner, whose save is queued too
        ready = copier.save(pages, [3], saved)
        copier.sink(pages, range(9))(0, incoming)
    incoming[:] = 0  # the store reuses its buffer
    assert cache[:, :9].unique(dim=0).unique(dim=2).flatten().tolist() == list(range(10, 19))
    device.compute.synchronize()
    ready()
    assert (saved == 1).all()
    assert cache[0, :, 0].tolist() == [*range(10, 19), *[1] * 7]


def test_a_load_that_fails_midway_leaves_nothing_queued(monkeypatch, method):
    if method == "direct":
        pytest.skip("it is one call")
    cache, pages, device, copier = engine()
    scatter = pages.scatter

    def fail_at_the_second_chunk(ids, packed):
        if ids[0]:
            raise RuntimeError("out of memory")
        scatter(ids, packed)

    monkeypatch.setattr(pages, "scatter", fail_at_the_second_chunk)
    incoming = host_for(pages, 9) + 5
    with device, pytest.raises(RuntimeError, match="out of memory"):
        copier.sink(pages, range(9))(0, incoming)
    cache.fill_(9)  # the engine recomputes
    copier.drain()
    assert (cache == 9).all()


def test_a_save_that_fails_midway_writes_nothing_later(monkeypatch):
    _, pages, device, copier = engine()
    gather, host = pages.gather, host_for(pages, 16)

    def fail_at_the_second_chunk(ids, packed):
        if ids[0]:
            raise RuntimeError("out of memory")
        gather(ids, packed)

    monkeypatch.setattr(pages, "gather", fail_at_the_second_chunk)
    with device, pytest.raises(RuntimeError, match="out of memory"):
        copier.save(pages, range(16), host)
    host[:] = 9  # another block's by now
    copier.drain()
    assert (host == 9).all()


@pytest.mark.filterwarnings("error")
def test_a_read_only_array_is_loaded_from_where_it_is(monkeypatch):
    """It may be pinned, and a copy of it would not be."""
    cache, pages, device, copier = engine()
    incoming = host_for(pages, 4) + 5
    incoming.flags.writeable = False
    monkeypatch.delattr(np, "copyto")
    with device:
        copier.sink(pages, range(4))(0, incoming)
    assert cache[0, :, 0].tolist() == [5] * 4 + [0] * 12


@pytest.mark.parametrize("block_bytes", [32, 17 << 20, 96 << 20])
def test_staging_that_was_set_aside_is_all_that_a_copier_takes(monkeypatch, block_bytes):
    cache = torch.ones(2, 1, block_bytes // 2, dtype=torch.uint8)
    pages, host = PagedKV(list(cache), 1), np.zeros((1, block_bytes), np.uint8)
    set_staging_aside(cache.device)
    with monkeypatch.context() as full:
        full.delattr(torch, "empty")
        copier = Copier([pages], backend=LateDevice())
    copier.save(pages, [0], host)()
    assert host.all()
