"""Measures a tier: its raw rate, which tells whether compression saves time, and how long whole loads take."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from kvoffload.format import codec
from kvoffload.format.buffers import Bytes
from kvoffload.units import MIB

_MIN_SAMPLE_BYTES = MIB  # smaller transfers measure latency, which compression does not change
_WINDOW_BYTES = 256 * MIB
_FASTER_THAN_ANY_CODEC = 800 * MIB
_THREADS_FOR_REMOTE = 3
_SECONDS_BETWEEN_TRIALS = 60
_SAMPLE_SECONDS = 0.1  # of a tier that is never idle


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


class Sample(NamedTuple):
    """A tier delivered this many bytes in this much time."""

    tier: str
    nbytes: int
    seconds: float


class Meter:
    """Times a tier's loads from end to end. Loads that overlap share the tier, so they are measured together."""

    def __init__(self, tier: str, samples: deque[Sample]) -> None:
        self._tier, self._samples = tier, samples
        self._loads: set[object] = set()
        self._since, self._bytes = 0.0, 0
        self._lock = threading.Lock()

    def begin(self, load: object, began: float) -> None:
        with self._lock:
            if not self._loads:
                self._since, self._bytes = max(self._since, began), 0
            self._loads.add(load)

    def add(self, load: object, nbytes: int) -> None:
        with self._lock:
            self._bytes += nbytes if load in self._loads else 0

    def end(self, load: object, *, is_telling: bool) -> None:
        """A load that was cancelled or met damage tells nothing of the tier's speed."""
        with self._lock:
            if load not in self._loads:
                return
            self._loads.remove(load)
            seconds = time.monotonic() - self._since
            if is_telling and (not self._loads or seconds >= _SAMPLE_SECONDS):
                self._samples.append(Sample(self._tier, self._bytes, seconds))
                self._since, self._bytes = self._since + seconds, 0


class CodecTrials:
    """Tries the codec now and then, on real blocks, and only when a tier is slow enough for it to have a chance."""

    def __init__(self, *, is_remote: bool = False) -> None:
        """A remote tier counts as the slower one until both are measured, and several threads expand what it sends."""
        self._is_remote, self._threads = is_remote, _THREADS_FOR_REMOTE if is_remote else 1
        self._trials: dict[str, tuple[float, codec.Trial | None]] = {}

    def should_compress(self, setting: str, tier_rate: float | None, blocks: Bytes, dtype: str) -> bool:
        if setting != "auto":
            return setting == "zstd"
        if tier_rate is not None and tier_rate > _FASTER_THAN_ANY_CODEC * self._threads:
            return False
        if tier_rate is None or blocks.size < _MIN_SAMPLE_BYTES:
            return self._is_remote
        if dtype not in self._trials or time.monotonic() - self._trials[dtype][0] > _SECONDS_BETWEEN_TRIALS:
            self._trials[dtype] = (time.monotonic(), codec.try_on(blocks, dtype))
        trial = self._trials[dtype][1]
        return trial is not None and trial.saved_bytes / tier_rate > trial.seconds / self._threads
