"""Lookups for a scheduler. The index is a mapped file, and a page fault on a hung disk must not hang the engine."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvoffload.keys import Chain
from kvoffload.store.counters import Counters
from kvoffload.store.pipeline.threads import ThreadPool

_INLINE_SECONDS = 0.01
_GIVE_UP_SECONDS = 2.0
_MAX_PENDING = 4096


@dataclass(eq=False)
class _Probe:
    asked_at: float = field(default_factory=time.monotonic)
    answered: threading.Event = field(default_factory=threading.Event)
    blocks: int = 0


class Probes:
    def __init__(self, lookup: Callable[[Chain], int], counters: Counters) -> None:
        self._lookup, self._counters = lookup, counters
        self._pool = ThreadPool("probe", 1)
        self._pending: dict[tuple[str, bytes], _Probe] = {}
        self._unanswered: set[_Probe] = set()
        self._lock = threading.Lock()

    def ask(self, chain: Chain) -> int | None:
        key, now = (chain.namespace.id, chain.hashes[-1]), time.monotonic()
        with self._lock:
            is_hung = self._pool.is_stuck(_GIVE_UP_SECONDS)
            probe, timeout = self._pending.pop(key, None), 0.0
            # An answer that lay uncollected is out of date.
            if probe is None or (probe.answered.is_set() and now - probe.asked_at > _GIVE_UP_SECONDS):
                if is_hung or len(self._unanswered) >= _MAX_PENDING:
                    return self._give_up()
                # Behind another slow lookup, waiting would only add up over the requests of a step.
                timeout = 0.0 if self._unanswered else _INLINE_SECONDS
                probe = self._start(chain)
        if probe.answered.wait(timeout):
            return probe.blocks
        if is_hung or now - probe.asked_at > _GIVE_UP_SECONDS:
            return self._give_up()
        with self._lock:
            self._pending[key] = probe
            if len(self._pending) > _MAX_PENDING:
                del self._pending[next(iter(self._pending))]
        return None

    def close(self) -> None:
        self._pool.close()

    def _start(self, chain: Chain) -> _Probe:
        probe = _Probe()

        def answer() -> None:
            try:
                probe.blocks = self._lookup(chain)
            finally:
                self._unanswered.discard(probe)
                probe.answered.set()

        self._unanswered.add(probe)
        if not self._pool.submit(answer):
            self._unanswered.discard(probe)
            probe.answered.set()
        return probe

    def _give_up(self) -> int:
        self._counters.warn("miss.lookup_timeout", "the index does not answer, so requests go on without the cache")
        return 0
