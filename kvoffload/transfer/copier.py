"""Moves runs of blocks between paged tensors and host memory, in the right order with the engine's own work."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvoffload.errors import InputError
from kvoffload.transfer.host import Bytes, Copy, FinishedCopy, HostBlocks
from kvoffload.transfer.on_device import STAGING_BYTES, DeviceCopy, OnDevice
from kvoffload.transfer.on_host import OnHost
from kvoffload.transfer.paged import PagedKV

BlockIds = Sequence[int] | NDArray[np.int64]


class Copier:
    """Saves and loads for the KV groups of one device.

    An accelerator's blocks pass through `staging_bytes` of its memory, allocated here; more only if two blocks do not
    fit. `backend` supplies streams and events, and defaults to torch's module for the device.
    """

    def __init__(self, groups: Sequence[PagedKV], staging_bytes: int = STAGING_BYTES, backend: Any = None) -> None:
        devices = {pages.device for pages in groups}
        if len(devices) != 1:
            raise InputError(f"KV groups must be on one device, got {sorted(map(str, devices))}.")
        device = devices.pop()
        self.path: OnHost | OnDevice = OnHost()
        if backend is not None or device.type != "cpu":
            self.path = OnDevice(groups, staging_bytes, backend or torch.get_device_module(device))

    def gather(
        self, pages: PagedKV, block_ids: BlockIds, pieces: Sequence[HostBlocks], *, may_read_late: bool = False
    ) -> Copy:
        """Start one copy of these engine blocks into the pieces, which they must fill.

        Call it on the engine's thread. The blocks are read after the work that the current stream holds and before
        any that is added later, so the engine may reuse them at once. If a save is larger than staging, that later
        work waits for the bus. With `may_read_late` it does not, and the caller must call `before_reuse`.
        """
        ids, pieces = pages.checked_ids(block_ids).reshape(-1), _in_engine_blocks(pages, pieces)
        if (room := sum(map(len, pieces))) != len(ids):
            raise InputError(f"Host memory for {room} engine blocks cannot take {len(ids)}.")
        return self.path.save(pages, ids, pieces, may_read_late=may_read_late) if len(ids) else FinishedCopy()

    def before_reuse(self, block_ids: Collection[int] | None) -> None:
        """Have the current stream wait for the gathers that still read these engine blocks or, with None, any."""
        if isinstance(self.path, OnDevice):
            self.path.before_reuse(block_ids)

    def save(self, pages: PagedKV, block_ids: BlockIds, host: Bytes) -> Callable[[], None]:
        """As `gather` into an array. Return a call that waits for the bytes, from any thread."""
        _check_shape(host, len(pages.checked_ids(block_ids)), pages)
        if not host.flags.writeable:
            raise InputError("The host array is read-only.")
        piece = HostBlocks.of(0, host)
        copy = self.gather(pages, block_ids, [piece])

        def wait() -> None:
            copy.wait()
            if piece.owner is not host:
                np.copyto(host, piece.owner)

        return wait

    def sink(self, pages: PagedKV, block_ids: BlockIds, start: int = 0) -> "PageSink":
        """The target of a load into these engine blocks, which are those of the chain's blocks `start` and up.

        Call this on the engine's thread: the writes come after the work that the current stream holds now, which may
        still be using these blocks.
        """
        return PageSink(self.path, pages, pages.checked_ids(block_ids).reshape(-1), start)

    def take_samples(self) -> list[tuple[int, float]] | None:
        """Return the bytes and seconds of the loads since the last call, by the device's clock. None on the CPU."""
        return self.path.take_samples() if isinstance(self.path, OnDevice) else None

    def drain(self) -> None:
        """Wait for every copy started so far on the device, and for nothing else there."""
        self.path.drain()


class PageSink:
    """Fills engine blocks, from any thread. The store starts copies, and other callers can use it as a function."""

    def __init__(self, path: OnHost | OnDevice, pages: PagedKV, ids: NDArray[np.int64], start: int) -> None:
        self._path, self._pages, self._ids, self._start = path, pages, ids, start
        self._after = path.mark()
        self._is_queued = np.zeros(len(ids), bool)
        self._queued: list[DeviceCopy] = []

    def start_copy(self, pieces: Sequence[HostBlocks], may_wait: bool) -> Copy | None:
        """Engine blocks before the first are left out: a stored block may begin before a sliding window does."""
        first = self._start * self._pages.engine_blocks
        whole = (it for it in _in_engine_blocks(self._pages, pieces) if it.stop > first)
        if not (pieces := [it if it.start >= first else it.between(first, it.stop) for it in whole]):
            return FinishedCopy()
        starts, counts = np.array([(piece.start - first, len(piece)) for piece in pieces]).T
        places = (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        if places.max() >= len(self._ids):
            raise InputError(f"A load goes on past the {len(self._ids)} engine blocks that it was given.")
        copy = self._path.load(self._pages, self._ids[places], pieces, self._after, may_wait)
        if isinstance(copy, DeviceCopy):
            self._queued.append(copy)
            self._is_queued[places] = True
        return copy

    def seconds_left(self) -> float | None:
        """Return how long the bus will take, once the copies of all blocks are queued on a device. Until then, None."""
        if not (isinstance(self._path, OnDevice) and self._queued and self._is_queued.all()):
            return None
        return self._path.seconds_until(max(self._queued, key=lambda copy: copy.position))

    def hold_up_compute(self) -> None:
        """Have the engine's stream wait for the queued copies, so that its later work may use their blocks."""
        assert isinstance(self._path, OnDevice)
        self._path.compute_after(max(self._queued, key=lambda copy: copy.position), self._after)

    def __call__(self, first_block: int, host: Bytes) -> None:
        """Copy blocks from host memory into the pages. When it returns, the bytes are in place."""
        if first_block < self._start:
            raise InputError(f"Block {first_block} lies before the load's first block, {self._start}.")
        left = len(self._ids) // self._pages.engine_blocks - (first_block - self._start)
        _check_shape(host, max(0, min(len(host), left)), self._pages)
        pieces = [HostBlocks.of(first_block, host)]
        if copy := self.start_copy(pieces, may_wait=True):
            copy.wait()


def _in_engine_blocks(pages: PagedKV, pieces: Sequence[HostBlocks]) -> list[HostBlocks]:
    size, rescaled = pages.engine_block_bytes, []
    for piece in filter(len, pieces):
        each, rest = divmod(piece.block_bytes, size)
        if rest:
            raise InputError(f"A block of {piece.block_bytes} bytes is not made of engine blocks of {size}.")
        start, stop = piece.start * each, piece.stop * each
        rescaled.append(piece if each == 1 else HostBlocks(start, stop, size, piece.address, piece.owner))
    return rescaled


def _check_shape(host: Bytes, blocks: int, pages: PagedKV) -> None:
    if host.dtype != np.uint8 or host.shape != (blocks, pages.block_bytes):
        raise InputError(f"Expected uint8 {(blocks, pages.block_bytes)} in host memory, got {host.dtype} {host.shape}.")
