"""kvcached on the CPU, for `Engine(..., **ELASTIC)`: its own pool and its patches of the scheduler, on its own vLLM.

Its allocator of GPU pages is the stand-in. As the real one, it hands out the lowest free block. A released block's
memory is filled with NaN at once, and a copy that the connector starts on such a block is noted.
"""

import os
import sys
import types

allocator = None  # Set in the engine's process.


class Allocator:
    def __init__(self, blocks):
        self.unmapped, self.trespasses, self.allocations = set(range(1, blocks)), [], []

    def available_size(self):
        return len(self.unmapped)

    def alloc(self, count):
        if count > len(self.unmapped):
            return None
        blocks = sorted(self.unmapped)[:count]
        self.unmapped.difference_update(blocks)
        self.allocations += blocks
        _fill(blocks, 0)
        return blocks

    def free(self, blocks):
        assert self.unmapped.isdisjoint(blocks)
        self.unmapped.update(blocks)
        _fill(blocks, float("nan"))


_caches = []


def _fill(blocks, value):
    import torch

    with torch.inference_mode():
        for cache in _caches:
            cache[list(blocks)] = value


def _new_allocator(blocks, *args, **kwargs):
    global allocator
    allocator = Allocator(blocks)
    _fill(allocator.unmapped, float("nan"))
    return allocator


def use_kvcached():
    os.environ |= {"ENABLE_KVCACHED": "true", "KVCACHED_CONTIGUOUS_LAYOUT": "false"}
    import kvcached.integration.vllm as integration
    from kvcached.integration.vllm import patches
    from vllm.v1.core import block_pool, kv_cache_coordinator, kv_cache_manager
    from vllm.v1.worker.cpu_worker import CPUWorker

    from kvoffload.transfer.paged import PagedKV

    integration.interfaces = sys.modules[f"{integration.__name__}.interfaces"] = types.SimpleNamespace(
        get_kv_cache_manager=_new_allocator, get_world_size=lambda: 1, init_kvcached=lambda **unused: None
    )
    assert patches.ElasticBlockPoolPatch().apply(block_pool)
    assert patches.KVCacheCoordinatorPatch().apply(kv_cache_coordinator)
    assert patches.KVCacheManagerAllocateSlotsPatch().apply(kv_cache_manager)
    initialize, check = CPUWorker.initialize_from_config, PagedKV.checked_ids

    def initialize_and_note(worker, cache_config):
        initialize(worker, cache_config)
        _caches.extend(worker.model_runner.kv_caches)

    def check_and_note(pages, block_ids):
        allocator.trespasses += allocator.unmapped.intersection(map(int, block_ids))
        return check(pages, block_ids)

    CPUWorker.initialize_from_config, PagedKV.checked_ids = initialize_and_note, check_and_note


ELASTIC = {"companions": ("vllm-0.30", "kvcached"), "before": use_kvcached}
