"""Lookups for a scheduler. The index is a mapped file, and a page fault on a hung disk must not hang the engine."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvoffload.keys import Chain
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.tier import Found

_GIVE_UP_SECONDS = 2.0
_MAX_PENDING = 4096
_NOTHING = Found(0, 0)
_Lookup = Callable[[float], Found]  # is told when it was asked for


class Timing(NamedTuple):
    give_up: float = _GIVE_UP_SECONDS
    uncollected: float = _GIVE_UP_SECONDS  # after this long from the question, an answer is out of date
    reused: float = math.inf  # and after this long from when it was first collected, however long the engine's step was


@dataclass(eq=False)
class _Probe:
    asked_at: float = field(default_factory=time.monotonic)
    answered: threading.Event = field(default_factory=threading.Event)
    found: Found = _NOTHING
    collected_at: float = math.inf

    def is_usable(self, now: float, timing: Timing) -> bool:
        is_fresh = now - self.asked_at <= timing.uncollected and now <= self.collected_at + timing.reused
        return self.answered.is_set() and is_fresh


class Probes:
    """Questions that a scheduler asks again until they are answered, of the local tiers or of the shared one."""

    def __init__(self, on_timeout: Callable[[], None], pool: ThreadPool, timing: Timing) -> None:
        self._on_timeout, self.pool, self._timing = on_timeout, pool, timing
        self._probes: OrderedDict[tuple[str, bytes], _Probe] = OrderedDict()
        self._lock = threading.Lock()

    def ask(self, chain: Chain, lookup: _Lookup) -> int | None:
        """The answer, or None while it is not in."""
        now = time.monotonic()
        with self._lock:
            probe = self._probes.get(_key(chain))
            if probe and probe.is_usable(now, self._timing):
                probe.collected_at = min(probe.collected_at, now)
                return probe.found.blocks
            if probe is None or probe.answered.is_set():
                probe = self._start(chain, lookup)
        if probe and now - probe.asked_at <= self._timing.give_up and not self.pool.is_stuck(self._timing.give_up):
            return None
        self._on_timeout()
        return 0

    def _start(self, chain: Chain, lookup: _Lookup) -> _Probe | None:
        probe = _Probe()

        def answer() -> None:
            try:
                probe.found = lookup(probe.asked_at)
            finally:
                probe.answered.set()

        is_busy = self.pool.is_stuck(self._timing.give_up) or self.pool.backlog() >= _MAX_PENDING
        if is_busy or not self.pool.submit(answer):
            return None
        self._probes[_key(chain)] = probe
        if len(self._probes) > _MAX_PENDING:
            self._probes.popitem(last=False)
        return probe


class LocalProbes(Probes):
    """An answer stays until it is forgotten."""

    def __init__(self, counters: Counters) -> None:
        why = "the index does not answer, so requests go on without the disk"
        super().__init__(lambda: counters.warn("miss.lookup_timeout", why), ThreadPool("probe", 1), Timing())

    def forget(self, chain: Chain) -> None:
        with self._lock:
            self._probes.pop(_key(chain), None)


def _key(chain: Chain) -> tuple[str, bytes]:
    return chain.namespace.id, chain.hashes[-1]
