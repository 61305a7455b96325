"""Tensors as vLLM's own code lays them out."""

import pytest
import torch

from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm.versions import installed
from tests.transfer.support import check_move, host_for, noise

pytestmark = pytest.mark.slow

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
PAGED_LAYOUTS = ["LBHNC", "LBNHC", "BLHNC", "BLNHC"]  # those in which a page is contiguous, and so can be padded
LAYERS = 3


@pytest.fixture(scope="module")
def interface():
    from vllm.v1 import kv_cache_interface

    return kv_cache_interface


def attention(interface, dtype=torch.bfloat16, **changes):
    return interface.AttentionSpec(block_size=32, num_kv_heads=2, head_size=8, dtype=dtype, **changes)


def cache_of(interface, spec, layout_name, kernel_block_size=None):
    layout = interface.KVCacheLayout[layout_name]

    def make(num_blocks, seed):
        raw = noise(LAYERS * num_blocks * spec.page_size_bytes, seed).view(torch.int8)
        strides = interface.compute_layout_strides(spec, num_blocks, LAYERS, layout)
        placement = interface.KVCacheTensor(len(raw), [f"layer{n}" for n in range(LAYERS)], strides[0], strides[1])
        return [raw], interface.create_kv_cache_views(raw, spec, num_blocks, layout, placement, kernel_block_size)

    return make


def test_every_layout_is_listed(interface):
    assert [layout.name for layout in interface.KVCacheLayout] == LAYOUTS


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("engine_blocks", [1, 2])
def test_attention(interface, layout, dtype, engine_blocks):
    spec = attention(interface, dtype)
    pages = check_move(cache_of(interface, spec, layout), [5, 1, 2, 0], [0, 6, 3, 4], engine_blocks)
    assert pages.block_bytes == LAYERS * spec.page_size_bytes * engine_blocks


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC"])
@pytest.mark.parametrize("padded", [None, 2560])
def test_kernel_blocks_smaller_than_scheduler_blocks(interface, layout, padded):
    if padded and installed() == (0, 32):
        pytest.skip("this release does not split padded pages")
    spec = attention(interface, page_size_padded=padded)
    pages = check_move(cache_of(interface, spec, layout, kernel_block_size=8), [3, 1], [0, 2])
    assert pages.block_bytes == LAYERS * spec.unpadded_page_size_bytes


@pytest.mark.parametrize("layout", PAGED_LAYOUTS)
def test_padded_mla_pages(interface, layout):
    spec = interface.MLAAttentionSpec(block_size=16, num_kv_heads=1, head_size=41, dtype=torch.uint8, alignment=576)
    assert spec.page_size_bytes > 16 * 41
    assert check_move(cache_of(interface, spec, layout), [3, 1], [0, 2]).block_bytes == LAYERS * 16 * 41


@pytest.mark.parametrize("layout", PAGED_LAYOUTS)
def test_mamba_state_padded_to_the_attention_page_it_overlays(interface, layout):
    page = attention(interface).page_size_bytes
    shapes, dtypes = ((3, 11), (2, 5, 7)), (torch.bfloat16, torch.float32)
    spec = interface.MambaSpec(block_size=32, shapes=shapes, dtypes=dtypes, page_size_padded=page)
    assert check_move(cache_of(interface, spec, layout), [3, 1], [0, 2]).block_bytes == LAYERS * (66 + 280)


@pytest.mark.parametrize("layout", ["LHBNC", "LBNHC"])
@pytest.mark.parametrize("capacity", [8, 11])
def test_a_growable_cache_whose_tensors_span_more_blocks_than_it_has(interface, layout, capacity):
    from kvoffload.connector.refusals import UnsupportedError
    from kvoffload_vllm.geometry import pages_of

    def pages(spec, kernel_block_size=None):
        _, layers = cache_of(interface, spec, layout, kernel_block_size)(capacity, 0)
        return layers, pages_of(dict.fromkeys(range(LAYERS), spec), dict(enumerate(layers)), 4)

    layers, grown = pages(attention(interface))
    found, right = host_for(grown, 2), host_for(whole := PagedKV(layers, capacity), 2)
    Copier([grown]).save(grown, [3, 1], found)()
    Copier([whole]).save(whole, [3, 1], right)()
    assert right.any() and found.tolist() == right.tolist()
    if layout == "LBNHC":
        with pytest.raises(UnsupportedError, match="no-enable-extensible-kv-cache"):
            pages(attention(interface), kernel_block_size=8)


def test_token_major_and_head_major_pages_are_told_apart(interface):
    layouts = [check_move(cache_of(interface, attention(interface), name), [1], [0]).layout for name in LAYOUTS[:2]]
    assert layouts[0] != layouts[1]
