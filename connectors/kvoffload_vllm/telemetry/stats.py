"""Counts and timings on their way from the scheduler and the workers to vLLM's log line and `/metrics`."""

import copy
import statistics
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats

from kvoffload.connector.stats import GAUGES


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
