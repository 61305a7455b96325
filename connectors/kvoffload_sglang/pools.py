"""SGLang's device pools as KV groups, and how their pages line up with stored blocks."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import mamba_checkpoint_grid

from kvoffload.connector.geometry import block_shape
from kvoffload.connector.refusals import UnsupportedError
from kvoffload.keys import Part
from kvoffload.keys.part import DTYPE_BYTES, dtype_name
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV

LEAST_BLOCK_TOKENS = 16  # a key, a lookup and a place in the RAM tier for each token would cost more than they save


class Group(NamedTuple):
    kind: str  # full, sliding or recurrent
    name: Any  # in SGLang's transfers
    component: Any  # in its tree
    pages: PagedKV
    page_slots: int  # of SGLang's indices in one page
    kept: int  # pages in one stored block
    window: int | None  # in stored blocks

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "page_bytes": self.pages.block_bytes, "layout": self.pages.layout}

    def part(self, rank: int, group: int) -> Part:
        shape, dtype = block_shape(self.describe(), self.kept)
        return Part(rank=rank, group=group, block_shape=shape, dtype=dtype, window=self.window)


class PageIds:
    """Copies the page numbers of SGLang's indices to the host, without waiting for the step under way."""

    def __init__(self, indices: Sequence[tuple[Group, torch.Tensor]], forward_stream: Any = None) -> None:
        """With `forward_stream`, they are ready only once the steps under way have also filled the pages."""
        self._ids = [
            (it[:: group.page_slots] // group.page_slots).to("cpu", non_blocking=True) for group, it in indices
        ]
        self._events = []
        if indices and (device := indices[0][0].pages.device).type != "cpu":
            backend = torch.get_device_module(device)
            streams = [backend.current_stream(device), *([forward_stream] if forward_stream else [])]
            self._events = [stream.record_event() for stream in streams]

    def is_ready(self, *, waits: bool = False) -> bool:
        for event in self._events if waits else ():
            event.synchronize()
        return all(event.query() for event in self._events)

    def __getitem__(self, number: int) -> list[int]:
        return self._ids[number].tolist()


class Pools:
    def __init__(self, tree: Any, params: Any, forward_stream: Any) -> None:
        """Raises `UnsupportedError` unless all that a prefix needs can be restored."""
        self.forward_stream, self.page_tokens = forward_stream, (page := int(tree.page_size))
        allocator = params.token_to_kv_pool_allocator
        full, sliding = _token_pools(allocator.get_kvcache())
        windows = [tree.components[slot] for slot in tree.window_slots()]
        has_state = ComponentType.MAMBA in tree.components
        if len(windows) != (sliding is not None) or not params.swa_gates_prefix_match or params.request_mamba_only:
            raise UnsupportedError("this model keeps windows or states outside SGLang's radix cache")
        self.block_tokens = page * -(-LEAST_BLOCK_TOKENS // page)
        if has_state:  # without the extra buffer, a state is kept wherever a request happens to end
            self.block_tokens = mamba_checkpoint_grid(page) if params.enable_mamba_extra_buffer else page
        if windows and self.block_tokens != page:
            raise UnsupportedError(
                f"SGLang keeps a sliding window by pages, and these are too small: set --page-size {self.block_tokens}"
            )
        self.groups: list[Group] = []
        if full.layer_num:
            kept = self.block_tokens // page
            self.groups += [Group("full", PoolName.KV, ComponentType.FULL, _pages(full, page), page, kept, None)]
        for window in windows:
            blocks = math.ceil(window.sliding_window_size / page)
            pages = _pages(sliding, page)
            self.groups += [Group("sliding", window.pool_name, window.component_type, pages, page, 1, blocks)]
        if has_state:
            self.groups += [Group("recurrent", PoolName.MAMBA, ComponentType.MAMBA, _states(allocator.state), 1, 1, 1)]
        # A latent has no heads to divide among the ranks.
        self.is_replicated = type(full).__name__ == "MLATokenToKVPool" and len(self.groups) == 1
        self.has_checkpoints = any(group.window for group in self.groups)
        self.copier = Copier([group.pages for group in self.groups])

    def after_steps(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context whose loads run after the steps under way, which may still use freed pages."""
        device = self.groups[0].pages.device
        is_ordered = device.type == "cpu" or self.forward_stream is None
        return contextlib.nullcontext() if is_ordered else torch.get_device_module(device).stream(self.forward_stream)


def _token_pools(cache: Any) -> tuple[Any, Any]:
    """Return the pools of full attention and of sliding windows. A subclass, with its own buffers, is refused."""
    kind = type(cache).__name__
    full = cache.full_kv_pool if kind in ("SWAKVPool", "HybridLinearKVPool") else cache
    sliding = cache.swa_kv_pool if kind == "SWAKVPool" else None
    for pool in (full, sliding or full):
        if type(pool).__name__ not in ("MHATokenToKVPool", "MLATokenToKVPool"):
            raise UnsupportedError(f"kvoffload cannot restore a {type(pool).__name__}")
        if any(value is not None for name, value in vars(pool).items() if name.endswith("scale_buffer")):
            raise UnsupportedError("kvoffload cannot restore a KV cache that has scales for each token")
    return full, sliding


def _pages(pool: Any, page: int) -> PagedKV:
    count = pool.size // page + 1  # the first takes the writes of padding
    layers = pool.kv_buffer if hasattr(pool, "kv_lora_rank") else [*pool.k_buffer, *pool.v_buffer]
    rows = count * page if getattr(pool, "kv_cache_layout", "nhd") == "nhd" else count
    if any(not rows <= len(layer) < rows + page for layer in layers):
        raise UnsupportedError(f"the tensors of this {type(pool).__name__} are not divided into its {count} pages")
    # 8-bit floats lie in tensors of plain bytes, which an audit could not read.
    is_named = pool.dtype.itemsize == 1 and dtype_name(pool.dtype) in DTYPE_BYTES
    return PagedKV([layer[:rows].view(pool.dtype) if is_named else layer[:rows] for layer in layers], count)


def _states(state: Any) -> PagedKV:
    from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import _mamba_device_pool_entry

    try:
        layers = _mamba_device_pool_entry(state, start_layer=0).kv_buffer
    except ValueError as error:
        raise UnsupportedError(f"this model's recurrent state cannot be restored: {error}") from None
    return PagedKV(layers, len(layers[0]))
