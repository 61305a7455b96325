import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvoffload as kv
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.host import HostBlocks
from kvoffload.transfer.paged import PagedKV
from kvoffload.transfer.pinning import pin
from tests.transfer.support import check_move, noise

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

BLOCKS, PAGE = 64, 1 << 16
HALF_A_SECOND = 10**9  # in GPU clock cycles, roughly


@pytest.fixture
def engine():
    cache = torch.zeros(4, BLOCKS, PAGE, dtype=torch.uint8, device="cuda")
    pages = PagedKV(list(cache), BLOCKS)
    host = np.frombuffer(mmap.mmap(-1, cache.numel()), np.uint8).reshape(BLOCKS, -1)
    unpin = pin(host)
    copier = Copier([pages], staging_bytes=4 * pages.block_bytes)
    copier.save(pages, range(BLOCKS), host)()  # loading a kernel or growing an allocator may wait for the device
    copier.sink(pages, range(BLOCKS))(0, host)
    yield cache, pages, copier, host
    copier.drain()
    unpin()


@pytest.mark.parametrize(("width", "padding"), [(256, 0), (256, 16), (33, 2)])
def test_layers_in_allocations_of_their_own(width, padding):
    def make(num_blocks, seed):
        raws = [noise(num_blocks * 8 * (width + padding), seed + 10 * layer).cuda() for layer in range(5)]
        return raws, [raw.view(num_blocks, 4, 2, -1).transpose(1, 2)[..., :width] for raw in raws]

    check_move(make, [7, 0, 3, 1], [2, 9, 0, 4], engine_blocks=2, staging_bytes=1)


def test_the_fast_path_is_taken(engine):
    _, pages, copier, host = engine
    assert torch.from_numpy(host).is_pinned() and copier.path.is_direct(pages)


def test_a_save_that_is_read_late_is_whole_when_its_blocks_are_reused(engine):
    cache, pages, copier, host = engine
    torch.cuda._sleep(HALF_A_SECOND)
    cache.fill_(1)
    copy = copier.gather(pages, range(BLOCKS), [HostBlocks.of(0, host)], may_read_late=True)
    copier.before_reuse([BLOCKS - 1])
    cache.fill_(2)
    copy.wait()
    assert (host == 1).all()


def test_compute_follows_a_queued_load_whose_time_leaves_out_its_wait(engine):
    cache, pages, copier, host = engine
    host[:] = 7
    copier.take_samples()
    torch.cuda._sleep(HALF_A_SECOND)
    sink = copier.sink(pages, range(BLOCKS))
    sink.start_copy([HostBlocks.of(0, host)], may_wait=False)
    assert sink.seconds_left() > 0
    sink.hold_up_compute()
    assert (cache == 7).all()
    ((nbytes, seconds),) = copier.take_samples()
    assert nbytes == host.nbytes and seconds < 0.1


def test_another_thread_pins_while_a_graph_is_captured(engine):
    cache, memory = engine[0], np.frombuffer(mmap.mmap(-1, PAGE), np.uint8)
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cache.fill_(3)
        unpin = thread.submit(pin, memory).result()
    graph.replay()
    assert (cache == 3).all() and torch.from_numpy(memory).is_pinned()
    unpin()


def test_a_save_larger_than_staging_is_ordered_and_never_waits_on_the_host(engine):
    cache, pages, copier, host = engine
    torch.cuda._sleep(HALF_A_SECOND * 4)
    cache.fill_(1)
    ready = copier.save(pages, range(16), host[:16])
    cache.fill_(2)
    assert not torch.cuda.current_stream().query()
    ready()
    assert (host[:16] == 1).all()


def test_loads_from_several_threads_land_after_queued_work(engine):
    cache, pages, copier, host = engine
    host[:] = np.arange(BLOCKS)[:, None]
    torch.cuda._sleep(HALF_A_SECOND)
    cache.fill_(255)
    sink = copier.sink(pages, range(BLOCKS))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: sink(first, host[first : first + 4]), range(0, BLOCKS, 4)))
    host[:] = 0
    assert (cache == torch.arange(BLOCKS, device="cuda")[:, None]).all()


def test_a_refusal_to_pin_does_not_fail_the_engines_next_kernel(engine, caplog):
    cache, _, _, host = engine
    pin(host)()  # it is pinned already
    assert "Could not page-lock" in caplog.text
    assert cache.add_(1).sum().item() == cache.numel()
    assert torch.from_numpy(host).is_pinned()


def test_pages_beyond_32_bit_offsets():
    blocks, wanted = 5 << 14, [0, (5 << 14) - 1, 4 << 14]
    layers = [torch.zeros(blocks, PAGE + 1, dtype=torch.uint8, device="cuda")[:, 1:] for _ in range(2)]
    pages = PagedKV(layers, blocks)
    copier, host = Copier([pages]), noise(3 * pages.block_bytes).numpy().reshape(3, -1)
    copier.sink(pages, wanted)(0, host)
    assert np.array_equal(torch.cat([layer[wanted] for layer in layers], dim=1).cpu().numpy(), host)
    copier.save(pages, wanted, again := np.zeros_like(host))()
    assert np.array_equal(again, host)


@pytest.mark.parametrize("ram_size", [0, "64MiB"])
def test_blocks_that_a_cuda_graph_overwrites_in_every_step_come_back_from_the_store(engine, tmp_path, ram_size):
    cache, pages, copier, _ = engine
    namespace = kv.Namespace("m", "ab", 4, (pages.block_bytes,), "uint8")
    chains = [namespace.chain([step] * 16) for step in range(15)]
    pattern, step_value = noise(cache[:, :4].numel()).cuda().view(4, 4, PAGE), cache.new_zeros(())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.cuda._sleep(HALF_A_SECOND // 100)
        cache[:, :4] = pattern + step_value.add_(1)

    with kv.Store(tmp_path, ram_size=ram_size) as store:
        for chain in chains:
            graph.replay()
            buffer = store.reserve(namespace, 0, 4)
            store.submit_save(chain, 0, 0, buffer, copier.save(pages, range(4), buffer.array))
        assert store.flush()
        loads = []
        for step, chain in enumerate(chains, start=1):
            loads.append(store.submit_load(chain, 0, 0, 4, copier.sink(pages, range(4 * step, 4 * step + 4))))
            graph.replay()
        assert [(load.wait(), load.tiers) for load in loads] == [(4, {"ram" if ram_size else "disk": 4})] * 15
    assert [step for step in range(1, 16) if not cache[:, 4 * step : 4 * step + 4].equal(pattern + step)] == []
