"""What a job has done so far."""

import copy
import threading
import time
from collections.abc import Callable
from typing import Literal

import msgspec

from kvoffload.warmup.prompt import Problem

_MAX_KEPT_PROBLEMS = 100


class Planned(msgspec.Struct, frozen=True):
    """A prompt or prefix that a dry run would warm."""

    where: str
    requests: int  # how many in the log begin with it, or how often it was hit in the old namespace
    tokens: int
    new_tokens: int  # neither stored nor planned before
    bytes: int  # of the new tokens' KV, uncompressed


class Summary(msgspec.Struct):
    """A job's counts. Each of `prompts` is warmed, cached, failed or skipped, unless the job stopped in its midst."""

    prompts: int = 0
    tokens: int = 0  # of those warmed or cached
    warmed: int = 0  # in a dry run, would be
    cached: int = 0  # stored already
    failed: int = 0
    skipped: dict[str, int] = {}  # by reason
    cached_tokens: int = 0
    bytes: int = 0  # of the new KV, uncompressed; 0 where the engine does not say
    pinned: int = 0
    log_requests: int = 0  # read from the log, whose shared prefixes are then the prompts
    namespace: str | None = None
    confirmed: bool = False  # whether `warmed` counts only what was seen in the store
    dry_run: bool = False
    seconds: float = 0.0
    stopped: Literal["budget", "deadline", "cancelled"] | None = None
    error: str | None = None  # what ended the job early
    problems: list[Problem] = []  # the first hundred

    @property
    def ok(self) -> bool:
        return not self.failed and self.error is None and self.stopped in (None, "budget")


Event = Problem | Planned | Summary
Listener = Callable[[Event], object]


class WarmupProgress:
    """The summary, changed from several threads. The listener hears one event at a time, and none after `close`."""

    def __init__(self, listener: Listener | None, dry_run: bool) -> None:
        self.summary = Summary(dry_run=dry_run)
        self._listener = listener
        self._began = time.monotonic()
        self._lock = threading.RLock()

    def add(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                setattr(self.summary, name, getattr(self.summary, name) + amount)

    def skip(self, reason: str) -> None:
        with self._lock:
            self.summary.skipped[reason] = self.summary.skipped.get(reason, 0) + 1

    def fail(self, problem: Problem) -> None:
        with self._lock:
            self.summary.failed += 1
            if len(self.summary.problems) < _MAX_KEPT_PROBLEMS:
                self.summary.problems.append(problem)
            self.tell(problem)

    def tell(self, event: Event) -> None:
        with self._lock:
            if self._listener:
                self._listener(event)

    def snapshot(self) -> Summary:
        with self._lock:
            self.summary.seconds = round(time.monotonic() - self._began, 3)
            return copy.deepcopy(self.summary)

    def close(self) -> Summary:
        with self._lock:
            self._listener = None
            return self.snapshot()
