"""Blocks in host memory, and what a load needs of the place that they go to. It leaves torch unimported."""

import functools
import mmap
import os
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from kvoffload import native
from kvoffload.native.workers import Task, Workers
from kvoffload.threads import usable_cores

Bytes: TypeAlias = NDArray[np.uint8]

_MOST_COPYING_THREADS = 8  # these fill a socket's memory channels
_LARGE_BLOCK_BYTES = 512 * 1024


class HostBlocks:
    """Blocks [start, stop) of a chain, back to back at an address that is valid while `owner` lives."""

    __slots__ = ("address", "block_bytes", "owner", "start", "stop")

    def __init__(self, start: int, stop: int, block_bytes: int, address: int, owner: Any) -> None:
        self.start, self.stop, self.block_bytes, self.address, self.owner = start, stop, block_bytes, address, owner

    @classmethod
    def of(cls, start: int, rows: Bytes) -> "HostBlocks":
        """Wrap `rows` of the shape [blocks, block_bytes]. They are copied only if they are not contiguous."""
        rows = np.ascontiguousarray(rows)
        return cls(start, start + len(rows), rows.shape[1], rows.ctypes.data, rows)

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.block_bytes

    def between(self, start: int, stop: int) -> "HostBlocks":
        address = self.address + (start - self.start) * self.block_bytes
        return HostBlocks(start, stop, self.block_bytes, address, self.owner)

    def rows(self, *, writable: bool = False) -> Bytes:
        """An array over the same memory. Unless it is `writable`, numpy refuses to make it or any view of it so."""
        return np.asarray(_Exporter(self, writable))


class ScatteredBlocks:
    """Consecutive blocks of a chain, in one piece or several."""

    __slots__ = ("block_bytes", "pieces", "start", "stop")

    def __init__(self, pieces: Sequence[HostBlocks]) -> None:
        self.pieces = pieces
        self.start, self.stop, self.block_bytes = pieces[0].start, pieces[-1].stop, pieces[0].block_bytes

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return len(self) * self.block_bytes

    def between(self, start: int, stop: int) -> "ScatteredBlocks":
        """Return some of the blocks, at least one."""
        within = (it for it in self.pieces if it.start < stop and it.stop > start)
        return ScatteredBlocks([it.between(max(start, it.start), min(stop, it.stop)) for it in within])

    def for_disk(self) -> list["ScatteredBlocks"]:
        """Cut the blocks into those that take one read or write each. Small ones are worth a copy to keep together."""
        return [ScatteredBlocks([it]) for it in self.pieces] if self.block_bytes >= _LARGE_BLOCK_BYTES else [self]

    def fill_from(self, rows: Bytes) -> None:
        """Copy in as many leading blocks as `rows` has."""
        for piece in self.pieces:
            if len(own := rows[piece.start - self.start : piece.stop - self.start]):
                native.copy(piece.rows(writable=True)[: len(own)], own)

    def joined(self) -> HostBlocks:
        """Return the blocks in one piece that starts on a page, as direct I/O needs. They are copied if need be."""
        if len(self.pieces) == 1 and self.pieces[0].address % mmap.PAGESIZE == 0:
            return self.pieces[0]
        rows = aligned_bytes(self.nbytes).reshape(len(self), self.block_bytes)
        for piece in self.pieces:
            native.copy(rows[piece.start - self.start : piece.stop - self.start], piece.rows())
        return HostBlocks.of(self.start, rows)


def aligned_bytes(size: int) -> Bytes:
    """Return page-aligned bytes from the heap, as direct I/O needs them."""
    room = np.empty(size + mmap.PAGESIZE, np.uint8)
    start = -room.ctypes.data % mmap.PAGESIZE
    return room[start : start + size]


class _Exporter:
    """The base of every view of an array. It offers no buffer, and so no way around the array's flag."""

    __slots__ = ("__array_interface__", "__weakref__", "_owner")

    def __init__(self, blocks: HostBlocks, writable: bool) -> None:
        self._owner = blocks.owner
        shape, data = (len(blocks), blocks.block_bytes), (blocks.address, not writable)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": shape, "data": data}


class Copy(Protocol):
    """A copy under way. Whoever started it keeps its host memory alive until it has ended."""

    def has_ended(self) -> bool:
        """Return whether the copy has ended, without waiting."""

    def wait(self) -> None:
        """Wait for the end, and raise if the copy failed."""


@runtime_checkable
class Target(Protocol):
    """Where a load puts its blocks."""

    def start_copy(self, pieces: Sequence[HostBlocks], may_wait: bool) -> Copy | None:
        """Start one copy of all the pieces. Unless it `may_wait`, it returns None in place of waiting."""


class FinishedCopy:
    def has_ended(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class HostCopy:
    """Copies within host memory, on threads that need no GIL."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._count, self._batch = len(tasks), compute_workers().start(tasks)

    def has_ended(self) -> bool:
        return self._batch.wait(0)

    def wait(self) -> None:
        self._batch.wait(None)
        for index in range(self._count):
            if error := self._batch.outcome(index).error:
                raise error


@functools.cache
def compute_workers() -> Workers:
    """The process's threads for copies and checksums, which never wait for a disk."""
    return Workers("compute", min(_MOST_COPYING_THREADS, usable_cores()))


def block_addresses(pieces: Sequence[HostBlocks]) -> NDArray[np.int64]:
    """The address of each block of the pieces, which all have blocks of one size."""
    counts, size = np.array([len(piece) for piece in pieces]), pieces[0].block_bytes
    bases = np.array([piece.address for piece in pieces]) - (counts.cumsum() - counts) * size
    return np.asarray(bases.repeat(counts) + np.arange(counts.sum()) * size, np.int64)


os.register_at_fork(after_in_child=compute_workers.cache_clear)
