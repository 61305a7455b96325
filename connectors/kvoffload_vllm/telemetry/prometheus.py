"""The cache's metrics on vLLM's `/metrics`."""

from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics

from kvoffload.connector.metrics import Metrics, MetricTypes

PREFIX = "vllm:kvoffload_"  # vLLM unregisters its own prefix when a second engine starts in the process


class PromMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(
        self, vllm_config: Any, metric_types: dict[Any, Any], labelnames: list[str], engines: dict[int, list[object]]
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, engines)
        kinds = MetricTypes(*(metric_types[kind] for kind in (Counter, Gauge, Histogram)))
        self._metrics = Metrics(PREFIX, kinds, labelnames, engines.values())

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._metrics.observe(transfer_stats_data, self.per_engine_labelvalues[engine_idx])
