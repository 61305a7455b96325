"""Follows the loads on a device's stream by their events: how fast they cross the bus, and when they will have.

The host's clock cannot tell. A load first waits for the engine's step in flight, which may take ten times as long.
"""

import contextlib
import math
import threading
from collections import deque
from typing import Any, NamedTuple

_MOST_SAMPLES = 64


class _Batch(NamedTuple):
    began: Any
    ended: Any
    nbytes: int
    is_last: bool  # of its load


class BusMeter:
    """Call it on the stream's device, from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._under_way: deque[_Batch] = deque()
        self._queued_bytes = self._arrived_bytes = 0
        self._sampled_bytes = 0  # the position at which the last load ended
        self._fastest = math.inf  # seconds a byte, of the batches since
        self._recent_bytes = self._recent_seconds = 0.0
        self._samples: deque[tuple[int, float]] = deque(maxlen=_MOST_SAMPLES)

    def add(self, began: Any, ended: Any, nbytes: int, *, is_last: bool) -> int:
        """Note the stream's newest batch, between two timed events. Return its position, for `seconds_until`."""
        with self._lock:
            self._collect()
            self._under_way.append(_Batch(began, ended, nbytes, is_last))
            self._queued_bytes += nbytes
            return self._queued_bytes

    def seconds_until(self, position: int) -> float | None:
        """Return how long the bus will take up to this position, or None before its rate is known."""
        with self._lock:
            self._collect()
            left = max(0, position - self._arrived_bytes)
            return left * self._recent_seconds / self._recent_bytes if self._recent_bytes else None

    def take_samples(self) -> list[tuple[int, float]]:
        """Return the bytes and the seconds of each load that has ended since the last call."""
        with self._lock:
            self._collect()
            return [self._samples.popleft() for _ in range(len(self._samples))]

    def _collect(self) -> None:
        while self._under_way and self._under_way[0].ended.query():
            began, ended, nbytes, is_last = self._under_way.popleft()
            self._arrived_bytes += nbytes
            # A batch also counts the time for which its thread waited for the GIL, so the fastest speaks for its load.
            with contextlib.suppress(RuntimeError):  # with confidential computing, events cannot be timed
                self._fastest = min(self._fastest, began.elapsed_time(ended) / 1e3 / nbytes)
            if is_last:
                self._add_sample(self._arrived_bytes - self._sampled_bytes)

    def _add_sample(self, nbytes: int) -> None:
        if 0 < (seconds := nbytes * self._fastest) < math.inf:
            self._samples.append((nbytes, seconds))
            self._recent_bytes = self._recent_bytes / 2 + nbytes
            self._recent_seconds = self._recent_seconds / 2 + seconds
        self._sampled_bytes, self._fastest = self._arrived_bytes, math.inf
