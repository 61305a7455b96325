"""The host memory behind staging and the RAM tier: one mapping, so that it is bounded and pinned once.

Memory goes back to the arena only when the last reference to it is gone. A late read, a slow copy or a careless caller
can therefore never write into bytes that have been given to another block.
"""

import bisect
import collections
import contextlib
import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from kvoffload.format.buffers import Bytes
from kvoffload.format.header import round_up
from kvoffload.transfer.host import HostBlocks

_MADV_POPULATE_WRITE = 23  # Linux 5.14
_libc = ctypes.CDLL(None)


class Extent:
    """Bytes of an arena, which go back to it when this object dies."""

    __slots__ = ("_arena", "_halves", "address", "size")

    def __init__(self, arena: "Arena", address: int, size: int) -> None:
        self._arena, self.address, self.size = arena, address, size
        self._halves: tuple[Extent, Extent] | None = None

    def split(self, address: int) -> tuple["Extent", "Extent"]:
        """Two extents that go back on their own, once nobody refers to this one either. It can be split once."""
        assert self._halves is None
        before = address - self.address
        self._halves = Extent(self._arena, self.address, before), Extent(self._arena, address, self.size - before)
        return self._halves

    def array(self, size: int) -> Bytes:
        return HostBlocks(0, 1, min(size, self.size), self.address, self).rows(writable=True)[0]  # type: ignore[no-any-return]

    def __del__(self) -> None:
        # This runs wherever the last reference dies, perhaps under the arena's own lock, so it only appends.
        if self._halves is None and self.size:
            self._arena.returned.append((self.address, self.address + self.size))


class Arena:
    def __init__(self, size: int, *, shareable: bool = False) -> None:
        """If it is `shareable`, other processes can map the same memory through `descriptor`."""
        self.size, self.descriptor = round_up(size), -1
        if shareable:
            self.descriptor = os.memfd_create("kvoffload")
            weakref.finalize(self, os.close, self.descriptor)
            os.ftruncate(self.descriptor, self.size)
        self._memory = mmap.mmap(self.descriptor, self.size, mmap.MAP_SHARED if shareable else mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.address = self.whole().ctypes.data
        self.returned: collections.deque[tuple[int, int]] = collections.deque()
        self._free = [(self.address, self.address + self.size)]  # (start, stop), in order
        self._used = 0
        self._highest = self._touched = self.address  # the ends of what was ever handed out, and faulted in
        self._lock = threading.Lock()

    def whole(self) -> Bytes:
        return np.frombuffer(self._memory, np.uint8)

    def used(self) -> int:
        with self._lock:
            self._merge_returned()
            return self._used

    def take(self, size: int) -> Extent | None:
        """Whole pages, or None when no gap is large enough. The lowest gap is used, so few pages are touched."""
        with self._lock:
            self._merge_returned()
            size = round_up(size)
            large = (place for place, (start, stop) in enumerate(self._free) if stop - start >= size)
            place = next((it for it in large if self._free[it][1] - round_up(self._free[it][0]) >= size), None)
            if place is None:
                return None
            start, stop = self._free[place]
            address = round_up(start)
            self._free[place : place + 1] = [
                gap for gap in ((start, address), (address + size, stop)) if gap[0] < gap[1]
            ]
            self._used, self._highest = self._used + size, max(self._highest, address + size)
            return Extent(self, address, size)

    def claim_untouched(self, size: int) -> Callable[[], None] | None:
        """A call that faults in the next `size` bytes that were never used, unless half of them are in already.

        That takes longer than copying into them will.
        """
        start, stop = max(self._highest, self._touched), min(self._highest + round_up(size), self.address + self.size)
        if stop - start < max(1, size // 2):
            return None
        self._touched = stop
        return functools.partial(self._touch, start, stop)

    def _touch(self, start: int, stop: int) -> None:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_POPULATE_WRITE)

    def _merge_returned(self) -> None:
        while self.returned:
            start, stop = self.returned.popleft()
            self._used -= stop - start
            low = high = bisect.bisect(self._free, (start, stop))
            if low and self._free[low - 1][1] == start:
                low, start = low - 1, self._free[low - 1][0]
            if high < len(self._free) and self._free[high][0] == stop:
                high, stop = high + 1, self._free[high][1]
            self._free[low:high] = [(start, stop)]
