"""The cache's Prometheus metrics, which are the same on every engine's `/metrics` but for their prefix."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvoffload.connector.auditor import OUTCOMES
from kvoffload.connector.refusals import REMEDIES
from kvoffload.connector.stats import GAUGES
from kvoffload.tiers.measured import LOAD_WAIT, PREFILL_SAVED
from kvoffload.tiers.tier import TIERS


class Family(NamedTuple):
    """The store's counters `family.value`, as one metric with a label."""

    metric: str
    label: str
    meaning: str
    # A series that first appears above zero shows no increase, so an alert would miss the first fault.
    starting_at_zero: tuple[str, ...]


FAMILIES = {
    "requests": Family("requests", "result", "Requests looked up in the store", ("hit", "miss")),
    "prompt_tokens": Family("prompt_tokens", "stage", "Prompt tokens of those requests", ("looked_up",)),
    "hit_tokens": Family("hit_tokens", "tier", "Tokens loaded and not computed", ("ram", "disk", "shared")),
    "declined_loads": Family("declined_loads", "tier", "Hits that were computed, because that was sooner", TIERS),
    "overlapped_loads": Family(
        "overlapped_loads", "tier", "Hits whose front was computed while their back was read", TIERS[1:]
    ),
    "audits": Family("audits", "result", "Hits whose last block was computed again and compared", OUTCOMES),
    "bytes": Family(
        "bytes", "operation", "Bytes moved to and from the tiers", ("read", "written", "downloaded", "uploaded")
    ),
    "saved": Family("saved", "unit", "What was written to the store", ("blocks",)),
    "uploaded": Family("uploaded", "unit", "What was sent to the shared tier", ("blocks",)),
    "shared_requests": Family("shared_requests", "operation", "Requests made to the shared tier", ()),
    "dropped_uploads": Family("dropped_uploads", "reason", "Uploads that were given up", ("queue_full", "error")),
    "evicted_blocks": Family("evicted_blocks", "reason", "Blocks that the service evicted", ()),
    "late_copies": Family(
        "late_copies", "result", "Blocks that RAM left to the engine, by whether it got them back", ("made", "lost")
    ),
    "miss": Family(
        "misses",
        "reason",
        "Lookups and loads that gave less than the store should have",
        (
            "no_service",
            "damaged",
            "timeout",
            "lookup_timeout",
            "lookup_error",
            "slow_tier",
            "error",
            "shared_down",
            "shared_timeout",
        ),
    ),
    "bypass": Family(
        "bypasses",
        "reason",
        "Requests, loads and saves that went around the cache",
        (*REMEDIES, "unsupported", "mode_off"),
    ),
    "dropped_saves": Family(
        "dropped_saves",
        "reason",
        "Saves that were given up",
        ("queue_full", "shed", "reused", "stalled", "disk_full", "error"),
    ),
    "errors": Family(
        "errors",
        "kind",
        "Faults, none of which failed a request",
        ("damaged_packs", "damaged_shared_packs", "index", "load", "scheduler", "service_lost"),
    ),
}
OTHER = Family("other", "name", "Counters that have no metric of their own", ())

LEVELS = {
    family.metric: family
    for family in (
        Family("time_saved_seconds", "tier", "Estimated prefill time that hits saved, less their loads' time", TIERS),
        Family("load_tokens_per_second", "tier", "Measured speed of loads", ()),
        Family("prefill_tokens_per_second", "", "Measured speed of prefill, which a tier must beat", ()),
        Family(
            "stopped",
            "reason",
            "1 while the engine serves uncached until it restarts",
            ("audit", "error", "identity", "unsupported"),
        ),
    )
}

TIMINGS = {
    "lookup": "Seconds from a request's first lookup to the answer",
    "load": "Seconds until a load's KV was in the engine's pages, on the slowest rank",
    "save": "Seconds that a worker's step spent on starting its saves",
}
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class MetricTypes(NamedTuple):
    """`prometheus_client`'s classes, or an engine's stand-ins for them."""

    counter: Callable[..., Any]
    gauge: Callable[..., Any]
    histogram: Callable[..., Any]


class Metrics:
    def __init__(
        self, prefix: str, types: MetricTypes, labelnames: Sequence[str], engines: Iterable[Sequence[object]]
    ) -> None:
        """Create the metrics. `engines` has each engine's values for `labelnames`."""
        self._counters = {
            family: types.counter(
                name=prefix + family.metric, documentation=f"{family.meaning}.", labelnames=[*labelnames, family.label]
            )
            for family in (*FAMILIES.values(), OTHER)
        }
        self._gauges = {
            name: types.gauge(
                name=prefix + name,
                documentation=f"{family.meaning}.",
                labelnames=[*labelnames, *filter(None, [family.label])],
                multiprocess_mode="mostrecent",
            )
            for name, family in LEVELS.items()
        }
        self._histograms = {
            timing: types.histogram(
                name=f"{prefix}{timing}_seconds", documentation=f"{meaning}.", labelnames=labelnames, buckets=_BUCKETS
            )
            for timing, meaning in TIMINGS.items()
        }
        for labels in engines:
            for family, counter in self._counters.items():
                for value in family.starting_at_zero:
                    counter.labels(*labels, value)
            for name, gauge in self._gauges.items():
                for value in LEVELS[name].starting_at_zero:
                    gauge.labels(*labels, value).set(0)
            for histogram in self._histograms.values():
                histogram.labels(*labels)

    def observe(self, stats: Mapping[str, Any], labels: Sequence[object]) -> None:
        """Add the result of `StatsTap.take` to the metrics with these labels."""
        for name, value in stats.items():
            if name in self._histograms:
                histogram = self._histograms[name].labels(*labels)
                for seconds in value:
                    histogram.observe(seconds)
            elif name == GAUGES:
                for gauge, level in value.items():
                    metric, *label = gauge.split(".")
                    self._gauges[metric].labels(*labels, *label).set(level)
            elif not name.startswith((PREFILL_SAVED, LOAD_WAIT)):  # whose difference is a gauge
                prefix, _, rest = name.partition(".")
                family = FAMILIES.get(prefix, OTHER)
                self._counters[family].labels(*labels, name if family is OTHER else rest).inc(value)
