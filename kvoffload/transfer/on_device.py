"""Copies for an engine on an accelerator. They cross the bus on side streams, and each ends with one event.

A save is gathered into a ring of device memory on the engine's stream, since the next step may overwrite its blocks.
What finds the ring full is gathered on the side stream instead, if the engine says when it reuses a block. A load goes
straight into the pages if their contiguous pieces are large, and is otherwise scattered from device memory.
"""

import contextlib
import logging
import mmap
import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvoffload.errors import KVOffloadError
from kvoffload.transfer.bus_meter import BusMeter
from kvoffload.transfer.driver import BatchCopy, cuda_batch_copy
from kvoffload.transfer.host import Copy, HostBlocks, block_addresses
from kvoffload.transfer.paged import PagedKV
from kvoffload.transfer.pinning import note_gpu, pin
from kvoffload.transfer.ring import Ring, aligned
from kvoffload.units import KIB, MIB

logger = logging.getLogger("kvoffload.transfer")

STAGING_BYTES = 288 * MIB
DIRECT_BYTES = 28 * KIB  # vLLM measured that below this, a kernel moves scattered pieces faster than the copy engine
_INBOX_SHARE = 4  # of staging, for loads that are scattered
# In one call of the driver, which then keeps its caller and all launches waiting for a millisecond.
MOST_COPIES_AT_ONCE = 2048

_set_aside: dict[torch.device, torch.Tensor] = {}


def set_staging_aside(device: torch.device) -> None:
    """Take the next `Copier`'s staging now, before an engine gives all free memory to its own cache."""
    with torch.inference_mode(False):
        staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
    _set_aside[staging.device] = staging


class _Mark(NamedTuple):
    """A point in the engine's stream."""

    stream: Any
    event: Any


class DeviceCopy:
    def __init__(self, backend: Any, device: torch.device, event: Any, position: int = 0) -> None:
        """`position` is where a load ends in the `BusMeter`."""
        self._backend, self._device, self.event, self.position = backend, device, event, position

    def has_ended(self) -> bool:
        # A new thread starts on device 0, where a call from another rank would create a context and take its memory.
        with self._backend.device(self._device):
            return bool(self.event.query())

    def wait(self) -> None:
        with self._backend.device(self._device):
            self.event.synchronize()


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
        largest = aligned(max(pages.engine_block_bytes for pages in groups))
        inbox_bytes = max(aligned(staging_bytes // _INBOX_SHARE), largest)
        ring_bytes = max(aligned(staging_bytes - inbox_bytes), largest)
        with torch.inference_mode(False):
            staging = _set_aside.pop(self._device, None)
            if staging is None or len(staging) < ring_bytes + inbox_bytes:
                del staging
                staging = torch.empty(ring_bytes + inbox_bytes, dtype=torch.uint8, device=self._device)
            self._ring, self._inbox = Ring(staging[:ring_bytes]), staging[ring_bytes : ring_bytes + inbox_bytes]
        self._load_lock = threading.Lock()  # loads take turns, with the bus and with the inbox
        self._meter = BusMeter()
        self._reading: deque[tuple[set[int], Any]] = deque()  # the blocks of each gather on the side, and its event
        self.batch_copy: BatchCopy | None = None
        try:
            self.batch_copy = getattr(backend, "batch_copy", None) or self._driver()
            for pages in groups:
                self._test_batch_copy(pages.scratch(2))
        except Exception as error:
            self.batch_copy = None
            logger.info("kvoffload copies KV a pack at a time, which is slower than batched copies: %s", error)

    def save(
        self, pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks], *, may_read_late: bool = False
    ) -> Copy:
        compute, side, size = self._backend.current_stream(self._device), self._save_stream, pages.engine_block_bytes
        # What does not fit goes in halves, so that one is gathered while the other crosses the bus.
        step = len(ids) if len(ids) * size <= self._ring.size else max(1, self._ring.size // 2 // size)
        with self._leaving_nothing_queued(side):
            for first, chunk in _chunks(pieces, step := min(step, MOST_COPIES_AT_ONCE)):
                chunk_ids = ids[first : first + step]
                staged, vacated = self._ring.claim(len(chunk_ids) * size)
                if vacated and may_read_late:
                    side.wait_event(self._record(compute))
                    with self._backend.stream(side):
                        pages.gather(chunk_ids, staged)
                    self._reading.append((set(chunk_ids.tolist()), self._record(side)))
                else:
                    if vacated:
                        compute.wait_event(vacated)
                    pages.gather(chunk_ids, staged)
                    side.wait_event(self._record(compute))
                self._cross(staged, chunk, side, to_host=True)
                self._ring.release_after(copied := self._record(side))
        return DeviceCopy(self._backend, self._device, copied)

    def before_reuse(self, ids: Collection[int] | None) -> None:
        while self._reading and self._reading[0][1].query():
            self._reading.popleft()
        for blocks, gathered in reversed(self._reading):
            if ids is None or not blocks.isdisjoint(ids):
                self._backend.current_stream(self._device).wait_event(gathered)
                return

    def mark(self) -> Any:
        compute = self._backend.current_stream(self._device)
        return _Mark(compute, self._record(compute))

    def is_direct(self, pages: PagedKV) -> bool:
        """Whether loads go straight into these pages."""
        return bool(self.batch_copy and pages.is_contiguous and pages.spans[:, 3].mean() >= DIRECT_BYTES)

    def load(
        self, pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks], after: Any, may_wait: bool
    ) -> Copy | None:
        is_direct, size, stream = self.is_direct(pages), pages.engine_block_bytes, self._load_stream
        copies = len(ids) * len(pages.spans) if is_direct else len(pieces)
        if (copies > MOST_COPIES_AT_ONCE and not may_wait) or not self._load_lock.acquire(blocking=may_wait):
            return None
        step = max(1, MOST_COPIES_AT_ONCE // len(pages.spans)) if is_direct else len(self._inbox) // size
        try:
            with self._backend.device(self._device), self._leaving_nothing_queued(stream):
                stream.wait_event(after.event)
                for first, chunk in _chunks(pieces, step := min(step, MOST_COPIES_AT_ONCE)):
                    chunk_ids, began = ids[first : first + step], self._record(stream, is_timed=True)
                    (self._load_directly if is_direct else self._load_through_inbox)(pages, chunk_ids, chunk)
                    ended = self._record(stream, is_timed=True)
                    position = self._meter.add(began, ended, len(chunk_ids) * size, is_last=first + step >= len(ids))
        finally:
            self._load_lock.release()
        return DeviceCopy(self._backend, self._device, ended, position)

    def seconds_until(self, load: DeviceCopy) -> float | None:
        """Return how long the bus will take to the end of a load, or None before its rate is known."""
        return self._meter.seconds_until(load.position)

    def compute_after(self, load: DeviceCopy, mark: _Mark) -> None:
        """Have the marked stream wait for a load."""
        mark.stream.wait_event(load.event)

    def take_samples(self) -> list[tuple[int, float]]:
        return self._meter.take_samples()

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
        staged = self._inbox[: len(ids) * pages.engine_block_bytes]
        with self._backend.stream(self._load_stream):
            self._cross(staged, pieces, self._load_stream, to_host=False)
            pages.scatter(ids, staged)

    def _cross(self, staged: torch.Tensor, pieces: Sequence[HostBlocks], stream: Any, *, to_host: bool) -> None:
        """Copy between the pieces and the same blocks, back to back in device memory.

        Pieces that adjoin stay apart: they may be pinned apart, and the driver refuses a copy across the two.
        """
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
                self._load_stream.wait_event(self.mark().event)
                pieces = [HostBlocks.of(block, known[block : block + 1]) for block in range(2)]
                for first, chunk in _chunks(pieces, len(self._inbox) // size):
                    load(scratch, ids[first : first + len(chunk)], chunk)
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

    def _record(self, stream: Any, *, is_timed: bool = False) -> Any:
        # Unless told to block, CUDA spins on a core while it waits.
        event = self._backend.Event(enable_timing=is_timed, **({"blocking": True} if self._is_cuda else {}))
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
