import math
import threading

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kvoffload.errors import InputError
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from tests.transfer.support import check_move, host_for, noise


def separate_layers(*kinds):
    def make(num_blocks, seed):
        raws = [noise(num_blocks * 2 * width * dtype.itemsize, seed + 10 * n) for n, (dtype, width) in enumerate(kinds)]
        return raws, [raw.view(dtype).view(num_blocks, 2, -1) for raw, (dtype, _) in zip(raws, kinds, strict=True)]

    return make


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    order=st.permutations(range(4)),
    dtype=st.sampled_from([torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32]),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.sampled_from([1, 3, 8, 16])),
    split=st.integers(1, 2),
    padding=st.sampled_from([0, 1, 16]),
    engine_blocks=st.integers(1, 2),
)
def test_any_strided_cache_moves_exactly_its_blocks(routines, order, dtype, sizes, split, padding, engine_blocks):
    layers, heads, tokens, width = sizes

    def make(num_blocks, seed):
        logical = (layers, num_blocks * split, heads, tokens)
        physical = (*(logical[axis] for axis in order), width + padding)
        raw = noise(math.prod(physical) * dtype.itemsize, seed)
        return [raw], list(raw.view(dtype).view(physical).permute(*np.argsort(order), 4)[..., :width])

    pages = check_move(make, [4, 0, 2, 1], [1, 5, 0, 3], engine_blocks)
    assert pages.block_bytes == engine_blocks * split * math.prod(sizes) * dtype.itemsize


@pytest.mark.parametrize("width", [100, 4099, 1 << 14])
def test_moves_large_enough_to_bypass_the_cpus_cache(routines, width):
    blocks = (1 << 20) // (10 * width) + 2
    ids = np.random.default_rng(0).permutation(min(blocks, 400) * 2).reshape(2, -1).tolist()
    layers = 5 * -(-blocks // 400)
    check_move(separate_layers(*[(torch.uint8, width)] * layers), *ids)


def test_layers_of_different_shapes_in_allocations_of_their_own(routines):
    make = separate_layers((torch.bfloat16, 64), (torch.uint8, 33), (torch.bfloat16, 64), (torch.uint8, 33))
    pages = check_move(make, [3, 1, 0], [0, 2, 4])
    assert pages.dtype == "uint8"
    assert [kind["layers"] for kind in pages.layout] == [2, 2]


def test_stored_bytes_are_engine_blocks_then_layers_then_memory_order(routines):
    cache = torch.arange(24, dtype=torch.uint8).view(2, 3, 2, 2)  # layer, block, token, head
    pages = PagedKV([cache[1].transpose(1, 2), cache[0].transpose(1, 2)], 3, engine_blocks=2)
    host = host_for(pages, 1)
    Copier([pages]).save(pages, [2, 0], host)()
    assert host.tolist() == [[20, 21, 22, 23, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3]]
    assert pages.layout == [{"layers": 2, "dtype": "uint8", "shape": [1, 2, 2], "order": [2, 1]}]


def test_a_layer_that_reuses_anothers_kv_is_stored_once():
    layer = torch.zeros(4, 8)
    assert PagedKV([layer, layer[:]], 4).block_bytes == 32


def test_the_number_of_torch_calls_grows_with_neither_layers_nor_blocks(monkeypatch):
    monkeypatch.setattr("kvoffload.native._releasing_gil", None)

    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    def calls(layers, blocks):
        pages = PagedKV([torch.zeros(64, 16) for _ in range(layers)], 64)
        copier, host = Copier([pages]), host_for(pages, blocks)
        with Count() as count:
            copier.save(pages, range(blocks), host)()
            copier.sink(pages, range(blocks))(0, host)
        return count.calls

    assert 0 < calls(1, 1) == calls(30, 62) <= 16


def test_a_cache_made_in_inference_mode_is_filled_from_another_thread_in_pieces():
    with torch.inference_mode():
        layer = torch.zeros(6, 16, dtype=torch.uint8)
        pages = PagedKV([layer], 6)
        sink = Copier([pages]).sink(pages, [5, 0, 3], start=7)
    for first, values in [(8, [2, 3]), (7, [1])]:
        thread = threading.Thread(target=sink, args=(first, np.repeat(np.uint8(values), 16).reshape(-1, 16)))
        thread.start()
        thread.join()
    assert layer[:, 0].tolist() == [2, 0, 0, 3, 0, 1]


@pytest.mark.parametrize("columns", [slice(1, 33), slice(0, 64, 2)], ids=["misaligned", "strided"])
@pytest.mark.parametrize("blocks", [0, 1, 2])
def test_awkward_host_arrays(routines, columns, blocks):
    layer = noise(4 * 32).view(4, 32)
    pages = PagedKV([layer], 4)
    copier, host = Copier([pages]), np.zeros((blocks, 64), np.uint8)[:, columns]
    copier.save(pages, [0, 1][:blocks], host)()
    host.flags.writeable = False
    copier.sink(pages, [2, 3][:blocks])(0, host)
    assert torch.equal(layer[2 : 2 + blocks], noise(4 * 32).view(4, 32)[:blocks])


@pytest.mark.parametrize(
    ("ids", "first", "shape", "cause"),
    [
        ([0, 4], 1, (1, 32), "cache of 4 blocks"),
        ([-1, 0], 1, (1, 32), "cache of 4 blocks"),
        ([0, 1, 2], 1, (1, 32), "do not fill"),
        ([0, 1], 1, (1, 16), r"Expected uint8 \(1, 32\)"),
        ([0, 1], 1, (2, 32), r"Expected uint8 \(1, 32\)"),
        ([0, 1], 2, (1, 32), r"Expected uint8 \(0, 32\)"),
        ([0, 1], 0, (1, 32), "before the load"),
    ],
)
def test_a_bad_load_changes_nothing(ids, first, shape, cause):
    layer = torch.zeros(4, 16, dtype=torch.uint8)
    pages = PagedKV([layer], 4, engine_blocks=2)
    with pytest.raises(InputError, match=cause):
        Copier([pages]).sink(pages, ids, start=1)(first, np.ones(shape, np.uint8))
    assert not layer.any()


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([], "needs layers"),
        ([torch.zeros(64)], "not divided into 4 blocks"),
        ([torch.zeros(2, 4, 8)], "not divided into 4 blocks"),
        ([torch.zeros(4, 8), torch.zeros(4, 8, device="meta")], "several devices"),
    ],
)
def test_tensors_that_are_not_paged_are_refused(layers, cause):
    with pytest.raises(InputError, match=cause):
        PagedKV(layers, 4)
