"""Copies for an engine on an accelerator. They cross the bus on side streams, and each ends with one event.

A save is gathered into device memory on the engine's stream, since the next step may overwrite its blocks. A load goes
straight into the pages if their contiguous pieces are large, and is otherwise scattered from device memory.
"""

import contextlib
import logging
import mmap
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvoffload.errors import KVOffloadError
from kvoffload.transfer.driver import BatchCopy, cuda_batch_copy
from kvoffload.transfer.host import Copy, HostBlocks, block_addresses
from kvoffload.transfer.paged import WIDEST_WORD, PagedKV
from kvoffload.transfer.pinning import note_gpu, pin
from kvoffload.units import KIB, MIB

logger = logging.getLogger("kvoffload.transfer")

STAGING_BYTES = 288 * MIB
DIRECT_BYTES = 28 * KIB  # vLLM measured that below this, a kernel moves scattered pieces faster than the copy engine
_INBOX_SHARE = 4  # of staging, for loads that are scattered
_MOST_COPIES_AT_ONCE = 8192  # a longer list keeps the driver, and so the caller, busy for milliseconds

_set_aside: dict[torch.device, torch.Tensor] = {}


def set_staging_aside(device: torch.device) -> None:
    """Take the next `Copier`'s staging now, before an engine gives all free memory to its own cache."""
    with torch.inference_mode(False):
        staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
    _set_aside[staging.device] = staging


class _DeviceCopy:
    def __init__(self, backend: Any, device: torch.device, event: Any) -> None:
        self._backend, self._device, self._event = backend, device, event

    def has_ended(self) -> bool:
        # A new thread starts on device 0, where a call from another rank would create a context and take its memory.
        with self._backend.device(self._device):
            return bool(self._event.query())

    def wait(self) -> None:
        with self._backend.device(self._device):
            self._event.synchronize()


class OnDevice:
    """Copies for pages on a GPU. `ids` are engine blocks, with one in `pieces` each. `backend` is as `torch.cuda`."""

    def __init__(self, groups: Sequence[PagedKV], staging_bytes: int, backend: Any) -> None:
        self._backend, self._device = backend, groups[0].device
        self._is_cuda = hasattr(backend, "cudart")  # or ROCm, which torch gives the same interface
        if self._is_cuda:
            with backend.device(self._device):
                self._index = backend.current_device()
            note_gpu(backend, self._index)
        # A request waits for a load, so its stream goes first.
        self._save_stream, self._load_stream = backend.Stream(self._device), backend.Stream(self._device, priority=-1)
        largest = _aligned(max(pages.engine_block_bytes for pages in groups))
        inbox_bytes = max(_aligned(staging_bytes // _INBOX_SHARE), largest)
        ring_bytes = max(_aligned(staging_bytes - inbox_bytes), largest)
        with torch.inference_mode(False):
            staging = _set_aside.pop(self._device, None)
            if staging is None or len(staging) < ring_bytes + inbox_bytes:
                del staging
                staging = torch.empty(ring_bytes + inbox_bytes, dtype=torch.uint8, device=self._device)
            self._ring, self._inbox = staging[:ring_bytes], staging[ring_bytes : ring_bytes + inbox_bytes]
        self._inbox_lock = threading.Lock()
        self._ring_head = 0  # counts on past the ring's end, as do the starts below
        self._leaving: deque[tuple[int, Any]] = deque()  # (start, event of its copy to the host), oldest first
        self.batch_copy: BatchCopy | None = None
        try:
            self.batch_copy = getattr(backend, "batch_copy", None) or self._driver()
            for pages in groups:
                self._test_batch_copy(pages.scratch(2))
        except Exception as error:
            self.batch_copy = None
            logger.info("kvoffload copies KV a pack at a time, which is slower than batched copies: %s", error)

    def save(self, pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks]) -> Copy:
        compute, size = self._backend.current_stream(self._device), pages.engine_block_bytes
        # What does not fit goes in halves, so that one is gathered while the other crosses the bus.
        step = len(ids) if len(ids) * size <= len(self._ring) else max(1, len(self._ring) // 2 // size)
        with self._leaving_nothing_queued(self._save_stream):
            for first, chunk in _chunks(pieces, step):
                chunk_ids = ids[first : first + step]
                start = self._claim(len(chunk_ids) * size, compute)
                staged = self._ring.narrow(0, start % len(self._ring), len(chunk_ids) * size)
                pages.gather(chunk_ids, staged)
                self._save_stream.wait_event(self._record(compute))
                self._cross(staged, chunk, self._save_stream, to_host=True)
                self._leaving.append((start, self._record(self._save_stream)))
        return _DeviceCopy(self._backend, self._device, self._leaving[-1][1])

    def mark(self) -> Any:
        return self._record(self._backend.current_stream(self._device))

    def load(
        self, pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks], after: Any, may_wait: bool
    ) -> Copy | None:
        is_direct = bool(self.batch_copy) and pages.is_contiguous and pages.spans[:, 3].mean() >= DIRECT_BYTES
        if not may_wait and (len(ids) * len(pages.spans) if is_direct else len(pieces)) > _MOST_COPIES_AT_ONCE:
            return None
        if not (is_direct or self._inbox_lock.acquire(blocking=may_wait)):
            return None
        try:
            with self._backend.device(self._device), self._leaving_nothing_queued(self._load_stream):
                self._load_stream.wait_event(after)
                (self._load_directly if is_direct else self._load_through_inbox)(pages, ids, pieces)
                return _DeviceCopy(self._backend, self._device, self._record(self._load_stream))
        finally:
            if not is_direct:
                self._inbox_lock.release()

    def drain(self) -> None:
        self._save_stream.synchronize()
        self._load_stream.synchronize()

    def _load_directly(self, pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks]) -> None:
        assert self.batch_copy
        addresses, strides, offsets, sizes = pages.spans.T
        sources = block_addresses(pieces)[:, None] + offsets
        self.batch_copy(addresses + ids[:, None] * strides, sources, np.tile(sizes, len(ids)), self._load_stream)

    def _load_through_inbox(self, pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks]) -> None:
        """A stream runs its work in order, so the inbox is free again for whatever is queued next."""
        step = len(self._inbox) // pages.engine_block_bytes
        with self._backend.stream(self._load_stream):
            for first, chunk in _chunks(pieces, step):
                chunk_ids = ids[first : first + step]
                staged = self._inbox[: len(chunk_ids) * pages.engine_block_bytes]
                self._cross(staged, chunk, self._load_stream, to_host=False)
                pages.scatter(chunk_ids, staged)

    def _cross(self, staged: torch.Tensor, pieces: Sequence[HostBlocks], stream: Any, *, to_host: bool) -> None:
        """Copy between the pieces and the same blocks, back to back in device memory."""
        sizes = np.array([piece.nbytes for piece in pieces])
        if self.batch_copy:
            sides = (np.array([piece.address for piece in pieces]), staged.data_ptr() + sizes.cumsum() - sizes)
            targets, sources = sides if to_host else reversed(sides)
            self.batch_copy(targets, sources, sizes, stream)
            return
        with self._backend.stream(stream):
            for piece, on_device in zip(pieces, staged.split(sizes.tolist()), strict=True):
                on_host = torch.from_numpy(piece.rows(writable=True).reshape(-1))
                target, source = (on_host, on_device) if to_host else (on_device, on_host)
                target.copy_(source, non_blocking=True)

    def _driver(self) -> BatchCopy:
        if not self._is_cuda or torch.version.hip:
            raise KVOffloadError("they are used only with CUDA")
        return cuda_batch_copy(self._index)

    def _test_batch_copy(self, scratch: PagedKV) -> None:
        """Move known bytes both ways between pinned memory and two scratch blocks, and compare with torch's view."""
        size, ids = scratch.block_bytes, np.array([1, 0])
        memory = np.frombuffer(mmap.mmap(-1, 4 * size), np.uint8).reshape(2, 2, size)
        (known, back), unpin = memory, pin(memory)
        try:
            for seed, load in enumerate([self._load_through_inbox, self._load_directly][: 1 + scratch.is_contiguous]):
                known[:] = np.random.default_rng(seed).integers(0, 256, known.shape, np.uint8)
                self._load_stream.wait_event(self.mark())
                load(scratch, ids, [HostBlocks.of(block, known[block : block + 1]) for block in range(2)])
                self._load_stream.synchronize()
                scratch.gather(ids, seen := torch.empty(2 * size, dtype=torch.uint8, device=self._device))
                self.save(scratch, ids, [HostBlocks.of(block, back[block : block + 1]) for block in range(2)]).wait()
                if not (np.array_equal(seen.cpu().numpy(), known.reshape(-1)) and np.array_equal(back, known)):
                    raise KVOffloadError("they moved other bytes than they were given")
        finally:
            self.drain()
            unpin()

    @contextlib.contextmanager
    def _leaving_nothing_queued(self, stream: Any) -> Iterator[None]:
        """Drain the stream after an error, since the caller then reuses the memory on both sides."""
        try:
            yield
        except BaseException:
            stream.synchronize()
            raise

    def _claim(self, nbytes: int, compute: Any) -> int:
        """Take the ring's next bytes. If they still hold an earlier save, the stream waits for it, not the host."""
        size = len(self._ring)
        start = self._ring_head
        if start % size + nbytes > size:
            start += -start % size
        self._ring_head = _aligned(start + nbytes)
        copied = None
        while self._leaving and self._leaving[0][0] + size < start + nbytes:
            copied = self._leaving.popleft()[1]
        if copied:
            compute.wait_event(copied)
        return start

    def _record(self, stream: Any) -> Any:
        # Unless told to block, CUDA spins on a core while it waits.
        event = self._backend.Event(blocking=True) if self._is_cuda else self._backend.Event()
        event.record(stream)
        return event


def _chunks(pieces: Sequence[HostBlocks], most: int) -> Iterator[tuple[int, list[HostBlocks]]]:
    """The pieces cut into lists of `most` blocks, each with the number of blocks before it."""
    chunk: list[HostBlocks] = []
    before, room = 0, most
    for piece in pieces:
        while len(piece) >= room:
            yield before, [*chunk, piece.between(piece.start, piece.start + room)]
            piece, chunk, before, room = piece.between(piece.start + room, piece.stop), [], before + most, most
        if len(piece):
            chunk.append(piece)
            room -= len(piece)
    if chunk:
        yield before, chunk


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % WIDEST_WORD
