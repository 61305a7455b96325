"""Where the bytes of a block lie in an engine's paged tensors, and how to move many blocks in one operation.

A stored block is its engine blocks in order. An engine block is its layers' pages, with layers of one shape kept
together, and a page is its bytes in memory order without padding. None of this depends on addresses or on the
number of blocks, so a restarted engine with another capacity reads what this one wrote.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvoffload.errors import InputError, KVOffloadError

WIDEST_WORD = 16
# Indexing kernels move one element at a time, so the widest element that alignment allows is the fastest.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, WIDEST_WORD: torch.complex128}


class _Page(NamedTuple):
    """One layer's share of an engine block. Strides are in bytes."""

    dtype: str
    shape: tuple[int, ...]  # kernel blocks, then the layer's own axes
    order: tuple[int, ...]  # the axes longer than one, outermost in memory first
    strides: tuple[int, ...]
    itemsize: int
    block_stride: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def runs(self) -> tuple[list[int], list[int]]:
        """Sizes and strides with adjoining axes merged. The last axis counts contiguous bytes."""
        sizes, strides = [self.itemsize], [1]
        for axis in reversed(self.order):
            if self.strides[axis] == sizes[0] * strides[0]:
                sizes[0] *= self.shape[axis]
            else:
                sizes.insert(0, self.shape[axis])
                strides.insert(0, self.strides[axis])
        return sizes, strides


def _page_of(layer: torch.Tensor, num_blocks: int) -> _Page:
    if layer.ndim < 2 or not layer.numel() or layer.shape[0] % num_blocks:
        raise InputError(f"A KV tensor of shape {tuple(layer.shape)} is not divided into {num_blocks} blocks.")
    split = layer.shape[0] // num_blocks
    shape = (split, *layer.shape[1:])
    strides = tuple(stride * layer.itemsize for stride in layer.stride())
    order = sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[axis])
    dtype = str(layer.dtype).removeprefix("torch.")
    return _Page(dtype, shape, tuple(order), strides, layer.itemsize, strides[0] * split)


class _Place(NamedTuple):
    """Where a region lies among packed blocks, in bytes."""

    start: int
    stride: int


class Region:
    """All layers with one kind of page, seen as a single tensor that has a page starting at every row.

    Layers may be separate allocations, as they are in vLLM's growable cache, so the tensor is laid over the addresses
    from the first to the last. Only rows where a real page starts are ever touched.
    """

    def __init__(self, page: _Page, addresses: list[int], num_blocks: int, device: torch.device, place: _Place) -> None:
        base = min(addresses)
        offsets = [address - base for address in addresses]
        sizes, strides = page.runs()
        row_bytes = math.gcd(page.block_stride, *offsets)
        word = math.gcd(WIDEST_WORD, base, row_bytes, sizes[-1], *strides[:-1], place.start, place.stride)
        last_page = max(offsets) + (num_blocks - 1) * page.block_stride
        page_span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        storage = torch._C._construct_storage_from_data_pointer(base, device, last_page + page_span)
        page_shape = (*sizes[:-1], sizes[-1] // word)
        with torch.inference_mode(False):  # I/O threads write to it, and they are not in inference mode
            self.rows = torch.empty(0, dtype=_WORDS[word], device=device).set_(
                storage,
                0,
                (last_page // row_bytes + 1, *page_shape),
                (row_bytes // word, *(stride // word for stride in strides[:-1]), 1),
            )
        self._layer_rows = np.array(offsets, dtype=np.int64) // row_bytes
        self._rows_per_block = page.block_stride // row_bytes
        self._packed_shape = (len(addresses), *page_shape)
        inner = (math.prod(self._packed_shape[axis + 1 :]) for axis in range(len(self._packed_shape)))
        self._packed_strides = (place.stride // word, *inner)
        self._packed_offset = place.start // word
        self.start, self.page_bytes, self.block_stride = place.start, page.nbytes, page.block_stride
        self.layers = np.array(addresses, np.int64)  # the address of each one's first page
        self.is_contiguous = len(sizes) == 1

    def spans(self) -> list[tuple[int, int, int, int]]:
        """(address in block 0, stride between blocks, offset when packed, size) of each contiguous stretch."""
        spans: list[tuple[int, int, int, int]] = []
        for number, address in enumerate(self.layers.tolist()):
            if spans and spans[-1][0] + spans[-1][3] == address:
                spans[-1] = (*spans[-1][:3], spans[-1][3] + self.page_bytes)
            else:
                spans.append((address, self.block_stride, self.start + number * self.page_bytes, self.page_bytes))
        return spans

    def index(self, block_ids: NDArray[np.int64]) -> torch.Tensor:
        """The row of each block's page in each layer."""
        index = torch.from_numpy(block_ids[:, None] * self._rows_per_block + self._layer_rows)
        if self.rows.device.type == "cpu":
            return index
        # From pageable memory, the upload could make the host wait for the stream.
        return index.pin_memory().to(self.rows.device, non_blocking=True)

    def move_arguments(self, ids: NDArray[np.int64], slots: NDArray[np.int64]) -> tuple[int, ...]:
        """Return the arguments of the C routine `move_pages`. `slots` has the address of each packed engine block."""
        pages = (self.layers.ctypes.data, len(self.layers), self.block_stride, self.page_bytes)
        return *pages, ids.ctypes.data, slots.ctypes.data, len(ids), self.start

    def within(self, packed: torch.Tensor, blocks: int) -> torch.Tensor:
        """Return this region's pages among packed blocks."""
        spare = len(packed) % self.rows.itemsize
        words = (packed[:-spare] if spare else packed).view(self.rows.dtype)
        offset = int(words.storage_offset()) + self._packed_offset
        return words.as_strided((blocks, *self._packed_shape), self._packed_strides, offset)


class PagedKV:
    """The paged tensors of one KV group.

    Axis 0 of each layer counts blocks: `num_blocks`, or a multiple when kernels split them. Strides, padding and
    dtypes are free, and bytes outside the given views are never read or written. One stored block holds
    `engine_blocks` of the engine's.
    """

    def __init__(self, layers: Sequence[torch.Tensor], num_blocks: int, engine_blocks: int = 1) -> None:
        if not layers or num_blocks < 1 or engine_blocks < 1:
            raise InputError(
                f"Paged KV needs layers and blocks, got {len(layers)} layers, num_blocks={num_blocks} "
                f"and engine_blocks={engine_blocks}."
            )
        devices = {layer.device for layer in layers}
        if len(devices) > 1:
            raise InputError(f"The layers of one KV group are on several devices: {sorted(map(str, devices))}.")
        self.device = devices.pop()
        self.num_blocks = num_blocks
        self.engine_blocks = engine_blocks
        self._layers = tuple(layers)  # keeps alive the memory that the regions point into

        addresses: dict[_Page, list[int]] = {}
        for layer in layers:
            alike = addresses.setdefault(_page_of(layer, num_blocks), [])
            if layer.data_ptr() not in alike:  # a layer may reuse another's KV
                alike.append(layer.data_ptr())
        self.engine_block_bytes = sum(page.nbytes * len(alike) for page, alike in addresses.items())
        self.regions = []
        start = 0
        for page, alike in addresses.items():
            place = _Place(start, self.engine_block_bytes)
            self.regions.append(Region(page, alike, num_blocks, self.device, place))
            start += page.nbytes * len(alike)

        self.is_contiguous = all(region.is_contiguous for region in self.regions)
        self.spans = np.array([span for region in self.regions for span in region.spans()], np.int64)

        dtypes = {page.dtype for page in addresses}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else "uint8"
        self.block_bytes = self.engine_block_bytes * engine_blocks
        self.layout: list[dict[str, Any]] = [
            {"layers": len(alike), "dtype": page.dtype, "shape": list(page.shape), "order": list(page.order)}
            for page, alike in addresses.items()
        ]

    def checked_ids(self, block_ids: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
        """A private copy of engine block ids, one row for each stored block."""
        ids = np.array(block_ids, dtype=np.int64).reshape(-1)
        if len(ids) % self.engine_blocks:
            raise InputError(f"{len(ids)} engine blocks do not fill stored blocks of {self.engine_blocks}.")
        if len(ids) and not (ids.min() >= 0 and ids.max() < self.num_blocks):
            raise InputError(f"Block ids run from {ids.min()} to {ids.max()}, in a cache of {self.num_blocks} blocks.")
        return ids.reshape(-1, self.engine_blocks)

    def gather(self, ids: NDArray[np.int64], packed: torch.Tensor) -> None:
        """Copy the blocks with these checked ids into flat, aligned bytes on the same device, on the current stream."""
        for region in self.regions:
            out = region.within(packed, ids.size)
            torch.ops.aten.index.Tensor_out(region.rows, [region.index(ids.reshape(-1))], out=out)

    def scatter(self, ids: NDArray[np.int64], packed: torch.Tensor) -> None:
        """The reverse of `gather`."""
        if self.device.type != "cpu" and torch.are_deterministic_algorithms_enabled():
            # That mode's kernel copies the whole destination out and back, over whatever the engine wrote meanwhile.
            raise KVOffloadError("KV cannot be loaded onto a GPU while torch.use_deterministic_algorithms is on.")
        for region in self.regions:
            region.rows.index_put_((region.index(ids.reshape(-1)),), region.within(packed, ids.size))

    def scratch(self, num_blocks: int) -> "PagedKV":
        """New, zeroed pages that are laid out as those of the first two layers are."""
        layers = []
        for layer in self._layers[:2]:
            shape = (layer.shape[0] // self.num_blocks * num_blocks, *layer.shape[1:])
            # An axis that lies outside the blocks' steps over all of them.
            strides = [it if it <= layer.stride(0) else -(-it * num_blocks // self.num_blocks) for it in layer.stride()]
            layers.append(torch.empty_strided(shape, strides, dtype=layer.dtype, device=self.device).zero_())
        return PagedKV(layers, num_blocks)
