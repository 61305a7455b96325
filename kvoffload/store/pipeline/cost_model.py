"""Measures a tier's speed, and decides from it whether compression saves time."""

import contextlib
import threading
import time
from collections.abc import Iterator

from kvoffload.store.format import codec
from kvoffload.store.format.buffers import Bytes
from kvoffload.units import MIB

_MIN_SAMPLE_BYTES = MIB  # smaller transfers measure latency, which compression does not change
_WINDOW_BYTES = 256 * MIB
_FASTER_THAN_ANY_CODEC = 800 * MIB
_SECONDS_BETWEEN_TRIALS = 60


class Rate:
    """Recent bytes per second over the time in which at least one transfer was under way."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy_until = self._bytes = self._seconds = 0.0

    @contextlib.contextmanager
    def timing(self, size: int) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.add(size, began, time.monotonic())

    def add(self, size: int, began: float, ended: float) -> None:
        """Count a transfer, by the monotonic clock."""
        if size < _MIN_SAMPLE_BYTES:
            return
        with self._lock:
            self._seconds += max(0.0, ended - max(began, self._busy_until))
            self._busy_until, self._bytes = max(self._busy_until, ended), self._bytes + size
            if self._bytes > _WINDOW_BYTES:
                self._bytes, self._seconds = self._bytes / 2, self._seconds / 2

    def bytes_per_second(self) -> float | None:
        return self._bytes / self._seconds if self._bytes >= 32 * MIB and self._seconds else None


class CodecTrials:
    """Tries the codec now and then, on real blocks, and only when a tier is slow enough for it to have a chance."""

    def __init__(self) -> None:
        self._trials: dict[str, tuple[float, codec.Trial | None]] = {}

    def pays(self, tier_rate: float | None, blocks: Bytes, dtype: str) -> bool:
        if tier_rate is None or tier_rate > _FASTER_THAN_ANY_CODEC or blocks.size < _MIN_SAMPLE_BYTES:
            return False
        if dtype not in self._trials or time.monotonic() - self._trials[dtype][0] > _SECONDS_BETWEEN_TRIALS:
            self._trials[dtype] = (time.monotonic(), codec.try_on(blocks, dtype))
        trial = self._trials[dtype][1]
        return trial is not None and trial.saved_bytes / tier_rate > trial.seconds
