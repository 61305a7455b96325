"""What the cache is worth to this engine: the time that its loads saved, and its tiers' speeds beside prefill's."""

import time
from collections.abc import Mapping

from kvoffload.client.engine import LookupStore
from kvoffload.connector.cost_model import CostModel, LoadPlan
from kvoffload.connector.request import TrackedRequest
from kvoffload.connector.stats import StatsTap
from kvoffload.keys import Namespace
from kvoffload.tiers.measured import LOAD_WAIT, PREFILL_SAVED, Speeds, time_saved
from kvoffload.tiers.tier import TIERS

_PUBLISH_SECONDS = 1.0
_TYPICAL_TOKENS = 2048  # until a hit has shown what the prompts are like


class TimeSavedMeter:
    def __init__(self, store: LookupStore, model: CostModel, namespace: Namespace, tap: StatsTap) -> None:
        self._store, self._model, self._namespace, self._tap = store, model, namespace, tap
        self._hit_tokens = _TYPICAL_TOKENS
        self._publish_at = 0.0

    def note_load(
        self,
        request: TrackedRequest,
        way: LoadPlan,
        start: int,
        stop: int,
        seconds: float,
        *,
        is_prefetched: bool = True,
    ) -> None:
        """Count the time saved by a load of tokens [start, stop), none if it failed, that took these seconds.

        Unless it `is_prefetched`, the request's prefetch is of other blocks than these.
        """
        if request.is_warmup:
            return
        origins = _origins(way.nbytes, request.prefetched_bytes if is_prefetched else {})
        if (worth := self._model.computing_seconds(start, stop)) is None or not (total := sum(origins.values())):
            return
        tiers = [tier for tier in TIERS if origins.get(tier)]
        for tier in tiers:
            self._store.counters.add(f"{PREFILL_SAVED}.{tier}", round(1e6 * worth * origins[tier] / total))
        self._store.counters.add(f"{LOAD_WAIT}.{tiers[-1]}", round(1e6 * seconds))
        self._hit_tokens, self._publish_at = stop if stop > start else self._hit_tokens, 0.0

    def publish(self, *, at_once: bool = False) -> None:
        """Pass the speeds and the time saved on to the metrics and the store, at most once a second."""
        if time.monotonic() < self._publish_at and not at_once:
            return
        self._publish_at, speeds = time.monotonic() + _PUBLISH_SECONDS, self._speeds()
        if speeds.break_even or speeds.tiers:
            self._store.note_speeds(self._namespace, speeds)
        for tier, seconds in time_saved(self._store.counters.snapshot()).items():
            self._tap.set(f"time_saved_seconds.{tier}", seconds)
        for tier, rate in speeds.tiers.items():
            self._tap.set(f"load_tokens_per_second.{tier}", rate)
        if speeds.break_even:
            self._tap.set("prefill_tokens_per_second", speeds.break_even)

    def _speeds(self) -> Speeds:
        """Estimate prefill's and each tier's tokens per second, for a hit as long as the last one."""
        tokens, prefill = self._hit_tokens, self._model.prefill.estimate()
        blocks = max(1, tokens // self._namespace.block_tokens)
        parts = [part for part in self._namespace.parts if part.rank == 0]
        nbytes = sum(part.block_bytes * min(blocks, part.window or blocks) for part in parts)
        tiers = {
            tier: round(tokens / (speed.latency + nbytes * speed.seconds_per_byte))
            for tier, speed in self._model.tiers.items()
            if speed.seconds_per_byte
        }
        return Speeds(
            self._model.prefill.typical_steps(),
            round(tokens / prefill.seconds(0, tokens)) if prefill else None,
            dict(tiers),
        )


def _origins(loaded: Mapping[str, int], prefetched: Mapping[str, int]) -> dict[str, int]:
    """Return a load's bytes by tier. What a prefetch brought into RAM is credited to the tier that it came from."""
    origins = dict(loaded)
    for tier, nbytes in prefetched.items():
        moved = min(origins["ram"], max(0, nbytes - origins[tier]))
        origins["ram"], origins[tier] = origins["ram"] - moved, origins[tier] + moved
    return origins
