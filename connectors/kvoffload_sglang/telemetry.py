"""The cache's metrics on SGLang's `/metrics`, which collects them from the files of all its processes."""

import functools
from collections.abc import Mapping
from typing import Any

from sglang.srt.runtime_context import get_observability, get_parallel, get_serving

from kvoffload.connector.metrics import Metrics, MetricTypes

PREFIX = "sglang:kvoffload_"


class Telemetry:
    def __init__(self) -> None:
        parallel = get_parallel()
        self.is_first_rank = parallel.attn_tp_rank == 0
        labels = {
            "model_name": get_serving().served_model_name,
            "tp_rank": parallel.tp_rank,
            "dp_rank": parallel.dp_rank or 0,
        }
        self._labels, self._metrics = list(labels.values()), None
        if get_observability().enable_metrics:
            # SGLang sets the folder of those files first. A linker that is attached again must not register twice.
            from prometheus_client import Counter, Gauge, Histogram

            types = MetricTypes(*(functools.partial(kind, registry=None) for kind in (Counter, Gauge, Histogram)))
            self._metrics = Metrics(PREFIX, types, list(labels), [self._labels])

    def publish(self, stats: Mapping[str, Any] | None) -> None:
        if self._metrics and stats:
            self._metrics.observe(stats, self._labels)
