"""The host memory behind staging and the RAM tier: one mapping, so that it is bounded and pinned once.

Memory goes back to the arena only when the last view of it is gone. A late read, a slow copy or a careless caller can
therefore never write into bytes that have been given to another block.
"""

import bisect
import collections
import contextlib
import mmap
import threading
import weakref

import numpy as np

from kvoffload.store.format.buffers import Bytes
from kvoffload.store.format.header import round_up


class Arena:
    def __init__(self, size: int) -> None:
        self.size = round_up(size)
        self._memory = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._free = [(0, self.size)]  # (start, stop), in order
        # Finalizers run wherever the last reference dies, perhaps under our own lock, so they only append here.
        self._returned: collections.deque[tuple[int, int]] = collections.deque()
        self._untouched = 0  # nothing from here on has been handed out yet
        self._is_touching = False  # the last gap then begins beyond those pages
        self._lock = threading.Lock()

    def whole(self) -> Bytes:
        return np.frombuffer(self._memory, np.uint8)

    def take(self, size: int) -> Bytes | None:
        """Page-aligned bytes, or None when no gap is large enough. The lowest gap is used, so few pages are touched."""
        with self._lock:
            self._merge_returned()
            length = round_up(size)
            place = next((i for i, (start, stop) in enumerate(self._free) if stop - start >= length), None)
            if place is None:
                return None
            start, stop = self._free[place]
            self._free[place : place + 1] = [(start + length, stop)] if start + length < stop else []
            self._untouched = max(self._untouched, start + length)
        array = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(array, self._returned.append, (start, start + length)).atexit = False
        return array

    def touch_ahead(self, size: int) -> None:
        """Faults in the first `size` bytes of the last gap, which takes longer than copying into them will."""
        with self._lock:
            self._merge_returned()
            start, stop = self._free[-1] if self._free else (0, 0)
            first, last = max(start, self._untouched), start + round_up(size)
            if self._is_touching or first >= last or stop - last < size:  # others must still find room meanwhile
                return
            self._free[-1:] = [gap for gap in ((start, first), (last, stop)) if gap[0] < gap[1]]
            self._untouched, self._is_touching = last, True
        try:
            self.whole()[first:last].fill(0)
        finally:
            self._returned.append((first, last))
            self._is_touching = False

    def _merge_returned(self) -> None:
        while self._returned:
            start, stop = self._returned.popleft()
            low = high = bisect.bisect(self._free, (start, stop))
            if low and self._free[low - 1][1] == start:
                low, start = low - 1, self._free[low - 1][0]
            if high < len(self._free) and self._free[high][0] == stop:
                high, stop = high + 1, self._free[high][1]
            self._free[low:high] = [(start, stop)]
