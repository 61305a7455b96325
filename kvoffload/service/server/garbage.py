"""When the service collects reference cycles. A collection holds up every engine for as long as it walks the heap."""

import gc
import sys

_GROWTH = 1.5


class GarbageCollector:
    """Collects only once the heap has grown, so a service whose tiers are full and which makes no cycles never does.

    Python's own young generation is no short walk here: evictions free as many objects as saves make, so it grows to
    the whole directory before its count of new objects says that a collection is due.
    """

    def __init__(self) -> None:
        gc.freeze()
        self._collect_at = _GROWTH * sys.getallocatedblocks()
        if self._collect_at:  # or PYTHONMALLOC has chosen an allocator that does not count
            gc.disable()

    def collect_if_due(self) -> None:
        if sys.getallocatedblocks() > self._collect_at:
            gc.collect()
            self._collect_at = _GROWTH * sys.getallocatedblocks()
