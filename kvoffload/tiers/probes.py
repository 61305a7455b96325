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
_FRESH_SECONDS = 1.0
_YOUNG_SECONDS = 0.005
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
    earlier: "_Probe | None" = None  # whose answer serves until this one's is in
    collected_at: float = math.inf

    def is_usable(self, now: float, timing: Timing) -> bool:
        is_fresh = now - self.asked_at <= timing.uncollected and now <= self.collected_at + timing.reused
        return self.answered.is_set() and is_fresh


class Probes:
    """Questions that a scheduler asks again until they are answered, of the local tiers or of the shared one."""

    def __init__(self, on_timeout: Callable[[], None], pool: ThreadPool, timing: Timing) -> None:
        self._on_timeout, self.pool, self._timing = on_timeout, pool, timing
        self._probes: OrderedDict[tuple[str, bytes], _Probe] = OrderedDict()
        self._newest: _Probe | None = None
        self._lock = threading.Lock()

    def ask(self, chain: Chain, lookup: _Lookup) -> int | None:
        """The answer, or None while it is not in."""
        now = time.monotonic()
        with self._lock:
            probe = self._probes.get(_key(chain))
            for known in (probe, probe and probe.earlier):
                if known and known.is_usable(now, self._timing):
                    known.collected_at = min(known.collected_at, now)
                    return known.found.blocks
            if probe is None or probe.answered.is_set():
                probe = self._start(chain, lookup, None)
        if probe and now - probe.asked_at <= self._timing.give_up and not self.pool.is_stuck(self._timing.give_up):
            return None
        self._on_timeout()
        return 0

    def _start(self, chain: Chain, lookup: _Lookup, earlier: _Probe | None) -> _Probe | None:
        probe = _Probe(earlier=earlier)

        def answer() -> None:
            try:
                probe.found = lookup(probe.asked_at)
            finally:
                probe.answered.set()
                probe.earlier = None

        is_busy = self.pool.is_stuck(self._timing.give_up) or self.pool.backlog() >= _MAX_PENDING
        if is_busy or not self.pool.submit(answer):
            return None
        self._newest = self._probes[_key(chain)] = probe
        if len(self._probes) > _MAX_PENDING:
            self._probes.popitem(last=False)
        return probe


class LocalProbes(Probes):
    """An answer stays until it is forgotten, and can be asked for ahead of time."""

    def __init__(self, find: Callable[[Chain], Found], counters: Counters) -> None:
        why = "the index does not answer, so requests go on without the disk"
        super().__init__(lambda: counters.warn("miss.lookup_timeout", why), ThreadPool("probe", 1), Timing())
        self._find = find
        self._collected: tuple[tuple[str, bytes] | None, int] = (None, 0)

    def expect(self, chain: Chain) -> threading.Event | None:
        """Have a fresh answer ready for a question that will come. Return the event of its arrival."""
        with self._lock:
            probe = self._probes.get(_key(chain))
            if probe is None or (probe.answered.is_set() and time.monotonic() - probe.asked_at > _FRESH_SECONDS):
                probe = self._start(chain, lambda _: self._find(chain), probe)
        return probe.answered if probe else None

    def has_young_question(self) -> bool:
        newest = self._newest
        return bool(newest and not newest.answered.is_set() and time.monotonic() - newest.asked_at < _YOUNG_SECONDS)

    def forget(self, chain: Chain) -> None:
        with self._lock:
            probe = self._probes.pop(_key(chain), None)
        self._collected = (_key(chain), (probe.earlier or probe).found.branch if probe else 0)

    def branch(self, chain: Chain) -> int:
        """Return `Found.branch` of the answer that was forgotten last, if that was about this chain."""
        key, branch = self._collected
        return branch if key == _key(chain) else 0


def _key(chain: Chain) -> tuple[str, bytes]:
    return chain.namespace.id, chain.hashes[-1]
