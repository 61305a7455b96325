"""The copy path on the simulated GPU, where a byte takes 4,096 times as long as on the real bus."""

import logging
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvoffload.transfer.copier import Copier
from kvoffload.transfer.host import HostBlocks
from kvoffload.transfer.on_device import MOST_COPIES_AT_ONCE
from kvoffload.transfer.paged import PagedKV
from kvoffload.transfer.pinning import pin
from tests.transfer.support import check_move, noise

LAYERS, BLOCKS, PAGE = 2, 32, 32768
SLOW = {"scale": 4096, "pin_rate": 1e15}  # a block crosses in 5 ms
FORWARD_SECONDS = 0.2


def engine(staging_blocks=8, blocks=BLOCKS, page=PAGE):
    cache = noise(LAYERS * blocks * page).view(LAYERS, blocks, page)
    pages = PagedKV(list(cache), blocks)
    host = np.frombuffer(mmap.mmap(-1, cache.numel()), np.uint8).reshape(blocks, -1)
    return cache, pages, Copier([pages], staging_blocks * pages.block_bytes), host


def packed(cache):
    return cache.transpose(0, 1).flatten(1).numpy().copy()


def overwrite(gpu, cache, blocks):
    """Queue a kernel that zeroes these blocks."""
    targets = [layer[block].data_ptr() for layer in cache for block in blocks]
    gpu.zeros = np.zeros(cache.shape[-1], np.uint8)
    gpu.compute.launch(0.001, targets, [gpu.zeros.ctypes.data] * len(targets), [len(gpu.zeros)] * len(targets))


@pytest.mark.parametrize(
    ("may_read_late", "reused", "waits"),
    [(True, [], False), (True, [0], False), (True, [BLOCKS - 1], True), (True, None, True), (False, None, True)],
)
def test_a_save_larger_than_staging_holds_up_only_a_step_that_reuses_its_blocks(simulate, may_read_late, reused, waits):
    gpu = simulate(**SLOW)
    cache, pages, copier, host = engine()
    pin(host)
    before, waited = packed(cache), gpu.compute.waited
    gpu.compute.launch(FORWARD_SECONDS)
    copy = copier.gather(pages, range(BLOCKS), [HostBlocks.of(0, host)], may_read_late=may_read_late)
    if may_read_late:
        copier.before_reuse(reused)
    overwrite(gpu, cache, range(BLOCKS) if reused is None else reused)
    copy.wait()
    gpu.compute.synchronize()
    assert np.array_equal(host, before)
    assert (gpu.compute.waited > waited) == waits


@pytest.mark.parametrize("seed", range(3))
def test_saves_on_either_stream_share_the_ring(simulate, seed):
    gpu, rng = simulate(scale=256, pin_rate=1e15), np.random.default_rng(seed)
    cache, pages, copier, _ = engine()
    hosts = np.zeros((20, BLOCKS, pages.block_bytes), np.uint8)
    pin(hosts)
    saves = [(rng.permutation(BLOCKS)[: rng.integers(1, 12)], host) for host in hosts]
    gpu.compute.launch(FORWARD_SECONDS)
    for ids, host in saves:
        copier.gather(pages, ids, [HostBlocks.of(0, host[: len(ids)])], may_read_late=bool(rng.integers(2)))
    copier.drain()
    assert all(np.array_equal(host[: len(ids)], packed(cache)[ids]) for ids, host in saves)


@pytest.mark.parametrize("page", [PAGE, PAGE // 8], ids=["direct", "scattered"])
def test_a_load_is_timed_without_its_wait_for_the_step_in_flight(simulate, page):
    gpu = simulate(**SLOW)
    _, pages, copier, host = engine(page=page)
    pin(host)
    gpu.compute.launch(FORWARD_SECONDS)
    copier.sink(pages, range(4))(0, host[:4])
    ((nbytes, seconds),) = copier.take_samples()
    assert nbytes == 4 * pages.block_bytes and SLOW["scale"] * nbytes / 53e9 <= seconds < FORWARD_SECONDS / 2


def test_a_thread_that_is_held_up_between_a_loads_batches_does_not_make_the_bus_look_slow(simulate):
    simulate(**SLOW)
    _, pages, copier, host = engine(page=PAGE // 8)
    pin(host)
    copy, pauses = copier.path.batch_copy, [FORWARD_SECONDS]
    copier.path.batch_copy = lambda *arguments: (copy(*arguments), time.sleep(pauses.pop() if pauses else 0))
    copier.sink(pages, range(16))(0, host[:16])
    ((nbytes, seconds),) = copier.take_samples()
    assert nbytes == 16 * pages.block_bytes and seconds < FORWARD_SECONDS


def test_compute_can_follow_a_load_whose_copies_are_all_queued(simulate):
    gpu = simulate(**SLOW)
    cache, pages, copier, host = engine()
    pin(host)
    copier.sink(pages, [0])(0, host[:1])  # which measures the bus
    gpu.compute.launch(FORWARD_SECONDS)
    sink = copier.sink(pages, range(8))
    for _ in range(2):  # the same half twice is not the whole
        sink.start_copy([HostBlocks.of(4, host[4:8])], may_wait=False)
        assert sink.seconds_left() is None
    sink.start_copy([HostBlocks.of(0, host[:4])], may_wait=False)
    assert sink.seconds_left() >= 12 * SLOW["scale"] * pages.block_bytes / 53e9 and cache[:, 1:8].any()
    sink.hold_up_compute()
    gpu.compute.synchronize()
    assert not cache[:, :8].any() and sink.seconds_left() == 0


def test_a_long_load_leaves_the_engines_thread_and_goes_in_short_batches(simulate, monkeypatch):
    monkeypatch.setattr("kvoffload.transfer.on_device.DIRECT_BYTES", 64)
    gpu, blocks = simulate(), 2 * MOST_COPIES_AT_ONCE
    cache, pages, copier, host = engine(blocks=blocks, page=64)
    pin(host)
    host[:] = packed(cache)[::-1]
    sink, pieces, before = copier.sink(pages, range(blocks)), [HostBlocks.of(0, host)], gpu.counts()
    assert sink.start_copy(pieces, may_wait=False) is None and gpu.counts() == before
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: sink.start_copy(pieces, may_wait=True).wait()).result()
    counts = gpu.counts()
    assert ((counts - before)["batches"], counts["longest_batch"], counts["stray_calls"]) == (4, MOST_COPIES_AT_ONCE, 0)
    assert np.array_equal(packed(cache), host)


@pytest.mark.parametrize("page", [PAGE, PAGE // 8], ids=["direct", "scattered"])
def test_neighbours_that_are_pinned_apart_are_copied_apart(simulate, page):
    gpu = simulate()
    cache, pages, copier, host = engine(staging_blocks=32, page=page)
    pieces, before = [HostBlocks.of(first, host[first : first + 2]) for first in (0, 2)], packed(cache)
    for piece in pieces:
        pin(piece.owner)
    copier.gather(pages, range(4), pieces).wait()
    copier.sink(pages, range(4, 8)).start_copy(pieces, may_wait=True).wait()
    assert np.array_equal(packed(cache)[4:8], before[:4])
    assert copier.path.batch_copy and not gpu.counts()["refusals"] + gpu.counts()["pageable_bytes"]


@pytest.mark.parametrize(
    ("traits", "cause"),
    [({}, None), ({"can_use_host_pointer": False}, "by its host address"), ({"driver_version": 12060}, "CUDA 12.8")],
)
@pytest.mark.parametrize("padding", [0, 16])
def test_batched_copies_are_used_wherever_they_are_safe(simulate, caplog, traits, cause, padding):
    def make(num_blocks, seed):
        raw = noise(LAYERS * num_blocks * 2 * (PAGE + padding), seed)
        return [raw], list(raw.view(LAYERS, num_blocks, 2, -1)[..., :PAGE])

    gpu = simulate(**traits)
    with caplog.at_level(logging.INFO, "kvoffload.transfer"):
        check_move(make, [3, 0, 1], [2, 5, 0], staging_bytes=1 << 20)
    assert cause in caplog.text if cause else not caplog.text
    assert bool(gpu.counts()["batches"]) == (cause is None) and not gpu.counts()["refusals"]
