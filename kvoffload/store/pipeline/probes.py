"""Lookups for a scheduler. The index is a mapped file, and a page fault on a hung disk must not hang the engine."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from kvoffload.keys import Chain
from kvoffload.store.counters import Counters
from kvoffload.store.tier import Found
from kvoffload.threads import ThreadPool

_GIVE_UP_SECONDS = 2.0
_FRESH_SECONDS = 1.0
_YOUNG_SECONDS = 0.005
_MAX_PENDING = 4096
_NOTHING = Found(0, 0)


@dataclass(eq=False)
class _Probe:
    asked_at: float = field(default_factory=time.monotonic)
    answered: threading.Event = field(default_factory=threading.Event)
    found: Found = _NOTHING
    earlier: "_Probe | None" = None  # whose answer serves until this one's is in

    def is_usable(self, now: float) -> bool:
        """An answer that lay uncollected is out of date."""
        return self.answered.is_set() and now - self.asked_at <= _GIVE_UP_SECONDS


class Probes:
    def __init__(self, lookup: Callable[[Chain], Found], counters: Counters) -> None:
        self._lookup, self._counters = lookup, counters
        self.pool = ThreadPool("probe", 1)
        self._probes: OrderedDict[tuple[str, bytes], _Probe] = OrderedDict()
        self._newest: _Probe | None = None
        self._collected: tuple[tuple[str, bytes] | None, int] = (None, 0)
        self._lock = threading.Lock()

    def expect(self, chain: Chain) -> threading.Event | None:
        """Have a fresh answer ready for a question that will come. Return the event of its arrival."""
        with self._lock:
            probe = self._probes.get(_key(chain))
            if probe is None or (probe.answered.is_set() and time.monotonic() - probe.asked_at > _FRESH_SECONDS):
                probe = self._start(chain, probe)
        return probe.answered if probe else None

    def ask(self, chain: Chain) -> int | None:
        """The answer, which stays until `forget`, or None while it is not in."""
        now = time.monotonic()
        with self._lock:
            probe = self._probes.get(_key(chain))
            for known in (probe, probe and probe.earlier):
                if known and known.is_usable(now):
                    return known.found.blocks
            if probe is None or probe.answered.is_set():
                probe = self._start(chain, None)
        if probe and now - probe.asked_at <= _GIVE_UP_SECONDS and not self.pool.is_stuck(_GIVE_UP_SECONDS):
            return None
        self._counters.warn("miss.lookup_timeout", "the index does not answer, so requests go on without the disk")
        return 0

    def has_young_question(self) -> bool:
        newest = self._newest
        return bool(newest and not newest.answered.is_set() and time.monotonic() - newest.asked_at < _YOUNG_SECONDS)

    def forget(self, chain: Chain) -> None:
        with self._lock:
            probe = self._probes.pop(_key(chain), None)
        self._collected = (_key(chain), (probe.earlier or probe).found.branch if probe else 0)

    def branch(self, chain: Chain) -> int:
        """`Found.branch` of the answer that was forgotten last, if that was about this chain."""
        key, branch = self._collected
        return branch if key == _key(chain) else 0

    def _start(self, chain: Chain, earlier: _Probe | None) -> _Probe | None:
        probe = _Probe(earlier=earlier)

        def answer() -> None:
            try:
                probe.found = self._lookup(chain)
            finally:
                probe.answered.set()
                probe.earlier = None

        if self.pool.is_stuck(_GIVE_UP_SECONDS) or self.pool.backlog() >= _MAX_PENDING or not self.pool.submit(answer):
            return None
        self._newest = self._probes[_key(chain)] = probe
        if len(self._probes) > _MAX_PENDING:
            self._probes.popitem(last=False)
        return probe


def _key(chain: Chain) -> tuple[str, bytes]:
    return chain.namespace.id, chain.hashes[-1]
