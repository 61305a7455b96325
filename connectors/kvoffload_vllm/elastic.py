"""kvcached's `ElasticBlockPool`, which gives a block's memory back to the device once it is neither held nor cached.

Such a block reads as zeros, or as another model's KV. So the scheduler forgets a block as it is released, and tells
the workers with its next step. They start copies only within a step, and never of such a block.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvoffload_vllm import hooks
from kvoffload_vllm.hooks import Around


def is_elastic(pool: Any) -> bool:
    return type(pool).__name__ == "ElasticBlockPool"


def watch_releases(pool: Any, on_release: Callable[[Sequence[int]], None]) -> None:
    """Every eviction, reset and freeing of an uncached block ends in this one call of kvcached's allocator."""

    def note_and_free(free: Around, block_ids: Sequence[int]) -> Any:
        on_release(block_ids)
        return free(block_ids)

    hooks.wrap("ElasticAllocator.free", note_and_free, pool.kv_cache_manager)


def await_gathers(device: torch.device) -> None:
    """Unless steps are queued ahead, kvcached may unmap a page after this step without waiting for the device."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
