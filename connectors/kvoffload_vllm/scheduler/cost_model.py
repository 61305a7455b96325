"""Declines loads while the store has been measured to be slower than computing."""

import time
from collections.abc import Callable

SLOW_LOADS_TO_DECLINE = 3  # one slow load is noise
MARGIN_SECONDS = 0.25  # a load also leaves the accelerator free, so it may take this much longer
TRIAL_SECONDS = 5.0
SHORTEST_PREFILL_TOKENS = 128  # shorter ones measure the cost of a step, not of a token
DECAY = 0.8


class _Rate:
    """Seconds a token, with long and recent samples weighing most."""

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self._tokens = self._tokens * DECAY + tokens
        self._seconds = self._seconds * DECAY + seconds

    def seconds(self, tokens: int) -> float | None:
        return tokens * self._seconds / self._tokens if self._tokens else None


class CostModel:
    """After a few slow loads in a row, one load every few seconds is let through, and a fast one ends the matter."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._prefill = _Rate()
        self._slow_loads = 0
        self._next_trial = 0.0

    def computed(self, tokens: int, seconds: float) -> None:
        if tokens >= SHORTEST_PREFILL_TOKENS:
            self._prefill.add(tokens, seconds)

    def load_began(self) -> None:
        self._next_trial = self._clock() + TRIAL_SECONDS

    def load_ended(self, tokens: int, seconds: float, timed_out: bool) -> None:
        computing = self._prefill.seconds(tokens)
        if timed_out or (computing is not None and seconds > computing + MARGIN_SECONDS):
            self._slow_loads += 1
            self._next_trial = self._clock() + TRIAL_SECONDS
        else:
            self._slow_loads = 0

    def declines(self) -> bool:
        return self._slow_loads >= SLOW_LOADS_TO_DECLINE and self._clock() < self._next_trial
