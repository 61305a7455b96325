"""What an engine's process has counted and timed, on its way to the engine's log and `/metrics`."""

from collections import Counter
from typing import Any, Literal

from kvoffload.tiers.counters import Counters

Timing = Literal["lookup", "load", "save"]
GAUGES = "gauges"


class StatsTap:
    """Hands over what one process has counted and timed since it was last asked. For the engine's thread."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._taken: Counter[str] = Counter()
        self._version = 0
        self._seconds: dict[str, list[float]] = {}
        self._gauges: dict[str, float] = {}
        self._changed_gauges: dict[str, float] = {}

    def observe(self, timing: Timing, seconds: float) -> None:
        self._seconds.setdefault(timing, []).append(seconds)

    def set(self, gauge: str, value: float) -> None:
        if self._gauges.get(gauge, 0) != value:
            self._gauges[gauge] = self._changed_gauges[gauge] = value

    def take(self) -> dict[str, Any] | None:
        """Return counters' increases and timings' seconds by name, and changed gauges under `GAUGES`; or None."""
        if not (self._seconds or self._changed_gauges) and self._version == self._counters.version:
            return None
        self._version, counts = self._counters.version, self._counters.snapshot()
        stats: dict[str, Any] = {**(counts - self._taken), **self._seconds}
        if self._changed_gauges:
            stats[GAUGES] = self._changed_gauges
        self._taken, self._seconds, self._changed_gauges = counts, {}, {}
        return stats
