"""Counts and timings on their way from the scheduler and the workers to vLLM's log line and `/metrics`."""

import copy
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats

from kvoffload.store.store import Counters

Timing = Literal["lookup", "load", "save"]
GAUGES = "gauges"


@dataclass
class Stats(KVConnectorStats):  # type: ignore[misc]
    """`data` maps a counter's name to its increase, a timing's name to a list of seconds, and `GAUGES` to values."""

    def __post_init__(self) -> None:
        # Every logger is given the same payload, and each adds to its own.
        self.data: dict[str, Any] = {name: copy.copy(value) for name, value in self.data.items()}

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        for name, value in other.data.items():
            known = self.data.get(name, type(value)())
            self.data[name] = known | value if name == GAUGES else known + value
        return self

    def reduce(self) -> dict[str, int | float]:
        line: dict[str, int | float] = {}
        for name, value in sorted(self.data.items()):
            if isinstance(value, list):
                line[f"{name}.median_ms"] = round(statistics.median(value) * 1e3, 1)
                line[f"{name}.max_ms"] = round(max(value) * 1e3, 1)
            elif name != GAUGES:
                line[name] = value
        return line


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

    def take(self) -> Stats | None:
        if not (self._seconds or self._changed_gauges) and self._version == self._counters.version:
            return None
        self._version, counts = self._counters.version, self._counters.snapshot()
        stats = Stats({**(counts - self._taken), **self._seconds})
        if self._changed_gauges:
            stats.data[GAUGES] = self._changed_gauges
        self._taken, self._seconds, self._changed_gauges = counts, {}, {}
        return stats
