"""Decides how much of a hit an engine loads, and tells what that saved. It knows no engine, and does no I/O.

Until it has measured both the engine and a tier, it loads from that tier.
"""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvoffload.policy.speeds import LONG_STEP_TOKENS, SAMPLES_TO_JUDGE, PrefillSpeed, TierSpeed
from kvoffload.tiers.rates import Sample
from kvoffload.tiers.tier import TIERS

_MARGIN = 0.03  # of the time to the first token, within which a load wins: it leaves the engine free
_IDLE_STEP_SECONDS = {"ram": 0.001, "disk": 0.006, "shared": 0.006}  # the empty steps and messages around a load
_LEAST_GRACE_SECONDS, _GRACE = 0.012, 0.12
_GRACE_BEFORE_OVERLAP = 0.03  # a load that is given up then goes on beside the engine, so little is lost
_LEAST_LOOKUP_SECONDS, _LOOKUP_SHARE = 0.05, 0.25
_TRIAL_SECONDS = {
    "ram": 5.0,
    "disk": 1.0,
    "shared": 4.0,
}  # the least between two, since the shared tier's traffic may be billed
_LONGEST_TRIAL_PAUSE_SECONDS = 2.0
_NOTICEABLE_SECONDS = 0.025
_LOADS_WITHOUT_ESTIMATE = 32
_MOST_PREFILL_TRIALS = 4


class LoadPlan(NamedTuple):
    """One way to a first token: load a prompt up to token `stop`, with these bytes from each tier."""

    stop: int
    nbytes: Mapping[str, int]

    @property
    def tier(self) -> str:
        """The farthest that it reads."""
        return next((tier for tier in reversed(TIERS) if self.nbytes.get(tier)), "ram")

    @property
    def share_in_ram(self) -> float:
        return self.nbytes.get("ram", 0) / sum(self.nbytes.values())

    def tokens_by_tier(self, tokens: int) -> dict[str, int]:
        """Divide a load's tokens as its bytes are divided."""
        if not (total := sum(self.nbytes.values())):
            return {}
        nearer = {tier: tokens * nbytes // total for tier, nbytes in self.nbytes.items() if tier != self.tier}
        return {tier: count for tier, count in (nearer | {self.tier: tokens - sum(nearer.values())}).items() if count}


class Budget(NamedTuple):
    """The time after which a load has turned out slower than computing."""

    grace: float  # the seconds by which it may fall behind
    worth: float  # the seconds of prefill that it replaces
    keeps_progress: bool  # whether the blocks that it has read still serve after it is given up
    head_start: float = 0.0  # the share that is in RAM already, and says nothing of the tier

    def is_spent(self, seconds: float, progress: float) -> bool:
        """Return whether the load should be given up. `progress` runs from 0 to 1."""
        progress = self.beyond_ram(progress)
        is_behind = seconds > self.grace + progress * self.worth
        return is_behind and (self.keeps_progress or seconds * (1 - progress) > progress * self.worth)

    def beyond_ram(self, progress: float) -> float:
        return max(0.0, progress - self.head_start) / (1 - self.head_start)


class _Job(NamedTuple):
    nbytes: Mapping[str, int]
    number: int  # in the order of their beginning


class _TierQueue:
    """The loads or the prefetches that read from one tier, the oldest first."""

    def __init__(self) -> None:
        self.jobs: dict[object, tuple[int, int]] = {}  # the number and the bytes of each
        self.nbytes = 0

    def add(self, name: object, number: int, nbytes: int) -> None:
        self.jobs[name] = (number, nbytes)
        self.nbytes += nbytes

    def remove(self, name: object) -> None:
        self.nbytes -= self.jobs.pop(name, (0, 0))[1]


class CostModel:
    def __init__(
        self,
        saturating_bytes: int,
        batch_tokens: int,
        prefill: PrefillSpeed,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Bytes are those of one rank. `batch_tokens` is the most that the engine computes in a step."""
        self.prefill = prefill
        self.tiers = {tier: TierSpeed(saturating_bytes) for tier in TIERS}
        self._saturating_bytes, self.batch_tokens, self._clock = saturating_bytes, batch_tokens, clock
        self._jobs: dict[object, _Job] = {}
        self._loads, self._prefetches = ({tier: _TierQueue() for tier in TIERS} for _ in range(2))
        self._numbers = itertools.count()
        self._served_since = dict.fromkeys(TIERS, 0.0)
        self._loads_end_at = dict.fromkeys(TIERS, 0.0)
        self._loads_seconds = dict.fromkeys(TIERS, 0.0)  # that all loads so far were expected to take
        self._next_trial = dict.fromkeys(TIERS, 0.0)
        self._prefill_trials = 0

    def add_sample(self, sample: Sample) -> None:
        self.tiers[sample.tier].add(sample.nbytes, sample.seconds)
        pause = min(3 * sample.seconds, _LONGEST_TRIAL_PAUSE_SECONDS)
        self._next_trial[sample.tier] = max(self._next_trial[sample.tier], self._clock() + pause)

    def note_late(self, way: LoadPlan, seconds: float, progress: float) -> None:
        """A load overran its budget, so what was known of its tier is out of date."""
        speed = self.tiers[way.tier]
        speed.doubt()
        speed.add(way.nbytes[way.tier], seconds / max(progress, 0.01))
        self._next_trial[way.tier] = 0.0

    def begin_job(self, name: object, nbytes: Mapping[str, int], *, is_prefetch: bool = False) -> None:
        """Count a load or a prefetch in the tiers' queues, until `end_job`."""
        self.end_job(name)
        job = self._jobs[name] = _Job(nbytes, next(self._numbers))
        for tier, size in nbytes.items():
            if not self._is_busy(tier):
                self._served_since[tier] = self._clock()
            if size:
                (self._prefetches if is_prefetch else self._loads)[tier].add(name, job.number, size)
            if not is_prefetch:
                seconds = size * self.tiers[tier].seconds_per_byte
                self._loads_end_at[tier] = max(self._loads_end_at[tier], self._clock()) + seconds
                self._loads_seconds[tier] += seconds

    def resize_prefetch(self, name: object, nbytes: Mapping[str, int]) -> None:
        """Note what a prefetch has left to read. It keeps its turn."""
        for tier, size in nbytes.items():
            queue = self._prefetches[tier]
            if name in queue.jobs and size != (before := queue.jobs[name][1]):
                queue.jobs[name], queue.nbytes = (queue.jobs[name][0], size), queue.nbytes + size - before
                self._served_since[tier] = self._clock()

    def end_job(self, name: object) -> None:
        for tier in self._jobs.pop(name).nbytes if name in self._jobs else ():
            self._served_since[tier] = self._clock()
            self._loads[tier].remove(name)
            self._prefetches[tier].remove(name)
            left = self._loads[tier].nbytes * self.tiers[tier].seconds_per_byte
            early = max(0.0, self._loads_end_at[tier] - self._clock() - left)
            self._loads_end_at[tier] -= early
            self._loads_seconds[tier] -= early

    def seconds_on_loads(self, tier: str) -> float:
        """Estimate how long a tier has worked on this engine's loads, in all. Its prefetches wait meanwhile."""
        return self._loads_seconds[tier] - max(0.0, self._loads_end_at[tier] - self._clock())

    def computing_seconds(self, start: int, stop: int) -> float | None:
        """The best estimate that there is for these tokens of a prompt, however rough."""
        if not (prefill := self.prefill.estimate()):
            return None
        return prefill.seconds(start, stop) + prefill.step * (max(0, stop - start) // self.batch_tokens)

    def loading_seconds(self, way: LoadPlan, job: object = None) -> float:
        """Return a load's time, with the wait for the jobs before it. `job` names its own, if it has one."""
        return sum(
            self.tiers[tier].seconds(nbytes) + self._queued_seconds(tier, job)
            for tier, nbytes in way.nbytes.items()
            if nbytes and self.tiers[tier].is_known
        )

    def lag_seconds(self, tier: str, nbytes: int) -> float:
        """Return by how much deliveries trail a tier's rate, as it reads several packs at once, of these bytes."""
        return self.tiers[tier].seconds_per_byte * min(nbytes, self._saturating_bytes / 4)

    def can_judge(self, way: LoadPlan) -> bool:
        return self.prefill.is_known and self.tiers[way.tier].is_known

    def choose(
        self, start: int, ways: Sequence[LoadPlan], slack: Callable[[], float], *, is_stepping: bool, job: object = None
    ) -> LoadPlan | None:
        """Return the soonest of the ways, which run from the shortest to the longest, or None if computing is.

        `slack` gives the seconds that the request would queue for anyway. In an engine that `is_stepping` for other
        requests, a load ends only with a step.
        """
        if not (self.can_judge(ways[-1]) and (prefill := self.prefill.estimate())):
            return ways[-1]
        worths = [self.computing_seconds(start, way.stop) or 0.0 for way in ways]
        waits = [self.loading_seconds(way, job) for way in ways]
        waits = [
            max(wait + prefill.step / 2, prefill.step) if is_stepping else wait + _IDLE_STEP_SECONDS[way.tier]
            for way, wait in zip(ways, waits, strict=True)
        ]
        margin = _MARGIN * (worths[-1] + prefill.step)
        for find_slack in (float, slack):  # finding it takes time, and most loads win without it
            free = find_slack()
            gains = [worth - max(0.0, wait - free) for worth, wait in zip(worths, waits, strict=True)]
            if gains[-1] >= (enough := max(0.0, *gains) - margin):
                break
        return next((way for way, gain in zip(ways[::-1], gains[::-1], strict=True) if gain >= enough), None)

    def budget(
        self,
        start: int,
        way: LoadPlan,
        slack: float,
        *,
        keeps_progress: bool,
        job: object = None,
        can_overlap: bool = False,
    ) -> Budget | None:
        """Return the time allowed to a load from beyond RAM, whose tier may have slowed down since it was measured."""
        if way.tier == "ram" or not (self.can_judge(way) and (prefill := self.prefill.estimate())):
            return None
        if (worth := self.computing_seconds(start, way.stop) or 0.0) < _NOTICEABLE_SECONDS:
            return None
        # Reads that run side by side end together, so the first show late.
        first_bytes = min(way.nbytes[way.tier], max(self._saturating_bytes, way.nbytes[way.tier] // 8))
        first = 1.25 * self.loading_seconds(LoadPlan(way.stop, {way.tier: first_bytes}), job)
        if can_overlap and slack:  # a busy engine's loads share the tier, and its steps are needed for other prompts
            slack += self.loading_seconds(way, job)
        grace = max(
            _LEAST_GRACE_SECONDS,
            (_GRACE_BEFORE_OVERLAP if can_overlap else _GRACE) * (worth + prefill.step),
            first,
            slack,
        )
        return Budget(grace, worth * (1 - way.share_in_ram), keeps_progress, way.share_in_ram)

    def hand_over_budget(self, way: LoadPlan, job: object) -> Budget | None:
        """Return the time allowed to the load of a back that is mostly in RAM. To give it up costs two more steps."""
        if way.tier == "ram" or not (prefill := self.prefill.estimate()):
            return None
        expected = self.loading_seconds(way, job) + self.lag_seconds(way.tier, way.nbytes[way.tier])
        grace = _LEAST_GRACE_SECONDS + 2 * (expected + prefill.step)
        return Budget(grace, 0.0, keeps_progress=True, head_start=way.share_in_ram)

    def may_await_lookup(self, start: int, stop: int, waited: float, slack: Callable[[], float]) -> bool:
        """Whether a request should wait on for an answer about these tokens, which may well be a miss."""
        if waited < _LEAST_LOOKUP_SECONDS or not self.prefill.is_own:
            return True
        return waited < _LOOKUP_SHARE * (self.computing_seconds(start, stop) or 0.0) + slack()

    def wants_prefill_trial(self, start: int, way: LoadPlan) -> bool:
        """Whether to compute tokens that could be loaded, since nothing else would tell how fast the engine is."""
        if self.prefill.is_own or self._prefill_trials >= _MOST_PREFILL_TRIALS or way.stop - start < LONG_STEP_TOKENS:
            return False
        computing = self.computing_seconds(start, way.stop)
        if computing is None and self.tiers[way.tier].samples >= _LOADS_WITHOUT_ESTIMATE:
            return True
        surely_faster = (computing or 0.0) / 4 if self.prefill.is_known else 0.0
        return way.tier != "ram" and self.loading_seconds(way) > max(_NOTICEABLE_SECONDS, surely_faster)

    def note_prefill_trial(self) -> None:
        self._prefill_trials += 1

    def take_trial(self, tier: str) -> bool:
        """Return whether a tier whose load was declined is due to be measured, by a read that no request waits for."""
        if self._is_busy(tier) or self._clock() < self._next_trial[tier]:
            return False
        self._next_trial[tier] = self._clock() + _TRIAL_SECONDS[tier]
        self.tiers[tier].doubt()
        if tier == "ram":  # a copy needs the engine's blocks, so the next load is the trial
            self.tiers[tier].samples = SAMPLES_TO_JUDGE - 1
        return tier != "ram"

    def _is_busy(self, tier: str) -> bool:
        return bool(self._loads[tier].jobs or self._prefetches[tier].jobs)

    def _queued_seconds(self, tier: str, own: object) -> float:
        """Return the wait for all other loads, and for the prefetches that began before the job `own`."""
        loads, prefetches, each = self._loads[tier], self._prefetches[tier], self.tiers[tier].seconds_per_byte
        now, began = self._clock(), self._jobs[own].number if own in self._jobs else math.inf
        # In long steps the end of a load is reported late, so loads count as served at the tier's rate.
        waiting = max(0.0, self._loads_end_at[tier] - now - loads.jobs.get(own, (0, 0))[1] * each)
        if not (first := [job for job in itertools.islice(prefetches.jobs.values(), 1) if job[0] < began]):
            return waiting
        earlier = itertools.takewhile(lambda job: job[0] < began, prefetches.jobs.values())
        nbytes = prefetches.nbytes if began == math.inf else sum(size for _, size in earlier)
        served = max(0.0, now - max(self._served_since[tier], self._loads_end_at[tier]))
        return waiting + nbytes * each - min(served, first[0][1] * each)
