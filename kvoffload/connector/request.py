"""A request's state machine, which the vLLM and SGLang connectors both drive.

An engine's connector says what has happened. This file says what may follow, and what a failed load means for the next.
"""

import enum
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvoffload.connector.loading import LoadResult

MAX_FAILED_LOADS = 2  # the second tries the valid blocks before the damage


class Phase(enum.Enum):
    QUEUED = "the engine has not asked about it"
    LOOKING_UP = "the engine has asked, and the store's answer is not in"
    WAITING = "for its prefetch, for another request's load of the same prefix, or for room"
    OFFERED = "the engine has been told how much to load, and has set no blocks aside yet"
    LOADING = "its hit is being copied into the engine's blocks"
    LOADED = "it waits for its first step, with its hit in place"
    NO_LOAD = "it waits for its first step, after a miss, a bypass, or a load that was declined or has failed"
    RUNNING = "the engine computes, and what it completes is saved"
    FINISHED = "it has ended or was aborted"


# The phases that may follow each one. Besides, a request may be FINISHED at any time.
# vLLM asks again in each step until it admits a request, and after a failed load or a preemption: hence LOOKING_UP.
# An engine may run a request on whatever it has, except while a load writes to its blocks: hence RUNNING.
TRANSITIONS: Mapping[Phase, set[Phase]] = {
    Phase.QUEUED: {Phase.LOOKING_UP, Phase.RUNNING},
    Phase.LOOKING_UP: {Phase.WAITING, Phase.OFFERED, Phase.NO_LOAD, Phase.RUNNING},
    Phase.WAITING: {Phase.OFFERED, Phase.NO_LOAD, Phase.LOOKING_UP, Phase.RUNNING},
    Phase.OFFERED: {Phase.LOADING, Phase.NO_LOAD, Phase.LOOKING_UP, Phase.RUNNING},
    Phase.LOADING: {Phase.LOADED, Phase.NO_LOAD},
    Phase.LOADED: {Phase.RUNNING, Phase.LOOKING_UP},
    Phase.NO_LOAD: {Phase.RUNNING, Phase.LOOKING_UP, Phase.LOADING},  # SGLang says only by a load that it found pages
    Phase.RUNNING: {Phase.LOOKING_UP},
}


@dataclass(eq=False, kw_only=True)
class TrackedRequest:
    """What both connectors know of a request. Each adds its engine's own fields in a subclass."""

    mode: str
    is_warmup: bool = False
    phase: Phase = Phase.QUEUED
    arrived_at: float = field(default_factory=time.monotonic)
    miss_reason: str | None = None  # the counter of a bypass, or of a miss that has a cause
    is_audit_due: bool | None = None  # None until the request has a hit
    prefetched_bytes: Mapping[str, int] = field(default_factory=dict)  # of one rank, by the tier that they came from
    failed_loads: int = 0
    was_late: bool = False  # a load was given up as slower than computing, so the next takes only what RAM has
    first_bad: int | None = None  # the block at which a load failed. No later hit goes past it.

    @property
    def has_given_up(self) -> bool:
        """Whether the request is to be computed without a further load."""
        return self.failed_loads >= MAX_FAILED_LOADS

    def move_to(self, phase: Phase) -> None:
        """Enter a phase. News of a finished request, such as the end of its load, changes nothing."""
        if self.phase in (phase, Phase.FINISHED):
            return
        if phase is not Phase.FINISHED and phase not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"a request cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase

    def begin_lookup(self) -> None:
        # The engine found no room for the load that followed a failed one. It may never: vLLM counts the request's own
        # reservation against it, and holds up all behind it meanwhile. Computing needs no such room.
        if self.phase is Phase.OFFERED and self.failed_loads:
            self.failed_loads = MAX_FAILED_LOADS
        self.move_to(Phase.LOOKING_UP)

    def end_load(self, result: LoadResult) -> None:
        """Leave LOADING. After a failure, decide whether there is another load, and how far it may go."""
        self.move_to(Phase.LOADED if result.first_bad is None else Phase.NO_LOAD)
        if result.timed_out:
            self.failed_loads = MAX_FAILED_LOADS
        elif result.first_bad is not None:
            self.failed_loads, self.was_late = self.failed_loads + 1, result.late_at is not None
            # A late load says nothing against the blocks. Nor does a refusal, which fails at block 0.
            self.first_bad = None if self.was_late else result.first_bad or None

    def inherit_failures(self, earlier: "TrackedRequest") -> None:
        """Go on from another record of the same request, for a connector that makes one for each lookup."""
        self.failed_loads, self.was_late, self.first_bad = earlier.failed_loads, earlier.was_late, earlier.first_bad

    def count_outcome(
        self, count: Callable[[str, int], None], wanted_tokens: int, *, is_hit: bool, declined: str | None
    ) -> None:
        """Count the request as it starts to run. One that the engine's own cache served in full is no hit and no miss.

        `wanted_tokens` are in whole blocks beyond the engine's own hit. `declined` is the tier of blocks that are
        computed because that is sooner.
        """
        if self.miss_reason and self.miss_reason.startswith("bypass."):
            count(self.miss_reason, 1)
        elif self.is_warmup:
            count("requests.warmup", 1)
        else:
            if self.miss_reason or declined not in (None, "ram"):
                count(self.miss_reason or "miss.slow_tier", 1)
            if declined:
                count(f"declined_loads.{declined}", 1)
            if wanted_tokens or is_hit:
                count("requests.hit" if is_hit else "requests.miss", 1)
                count("prompt_tokens.looked_up", wanted_tokens)
