"""Limits how many large reads and checks run at once."""

import contextlib
import os
import threading
from collections.abc import Iterator

from kvoffload.units import MIB

_LARGE_READS_AT_ONCE = 3


class Throttle:
    """Lets few large pieces of work run at once. The wait is short, so that a hung one cannot keep the others out."""

    def __init__(self, places: int, timeout: float) -> None:
        self._places, self._timeout = threading.Semaphore(places), timeout

    @classmethod
    def for_reads(cls) -> "Throttle":
        """Limit concurrent reads, so that verification overlaps with I/O."""
        return cls(_LARGE_READS_AT_ONCE, timeout=0.1)

    @classmethod
    def for_cores(cls) -> "Throttle":
        """Checks and copies leave one core free, on which a read that has ended can start the next."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(max(1, cores - 1), timeout=0.005)

    @contextlib.contextmanager
    def passing(self, size: int) -> Iterator[None]:
        has_place = size >= MIB and self._places.acquire(timeout=self._timeout)
        try:
            yield
        finally:
            if has_place:
                self._places.release()
