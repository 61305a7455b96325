"""Lookups in the shared tier: for a caller that waits, and for a scheduler that asks again."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from kvoffload.errors import KVOffloadError
from kvoffload.keys import Chain
from kvoffload.store.disk.tier import DiskTier
from kvoffload.store.shared.finding import Finding
from kvoffload.store.shared.reading import Reader
from kvoffload.store.shared.recent import Recent
from kvoffload.store.tier import Searchable
from kvoffload.threads import ThreadPool

PROBE_SECONDS = 2.0
ANSWER_SECONDS = 1.0  # a request that waits for room in the engine is asked about at every step
_UNCOLLECTED_SECONDS = 10.0
_PROBERS = 16
_MAX_PROBES = 4096


@dataclass
class _Probe:
    finding: Finding
    deadline: float
    answered_at: float | None = None


class Lookups:
    def __init__(self, disk: DiskTier, local: Searchable, reader: Reader, is_up: Callable[[], bool]) -> None:
        self._disk, self._reader, self._is_up = disk, reader, is_up
        self._local = local
        self._pool = ThreadPool("shared-probe", _PROBERS)
        self._probes: Recent[_Probe] = Recent(_MAX_PROBES, _UNCOLLECTED_SECONDS)
        self._lock = threading.Lock()

    def lookup(self, chain: Chain, local: int) -> int:
        """`local` is what the local tiers have by themselves."""
        if local == len(chain) or self._is_down():
            return local
        finding = Finding(self._local, self._reader, chain, local, time.monotonic() + self._disk.settings.load_timeout)
        self._run(finding, trips=True)
        return finding.blocks

    def probe(self, chain: Chain, local: int) -> int | None:
        """None until the answer is in, or until its deadline, when what has been found so far counts."""
        if local == len(chain) or self._is_down():
            return local
        key, now = (chain.namespace.id, chain.hashes[-1]), time.monotonic()
        with self._lock:
            if (probe := self._probes.get(key)) is None or now > (probe.answered_at or now) + ANSWER_SECONDS:
                if self._pool.backlog() >= _MAX_PROBES // 2:
                    self._disk.counters.add("miss.queue_full")
                    return local
                self._probes.put(key, probe := self._start(chain, local))
            # An answer's time runs from when it is first collected, however long the engine's step was.
            if probe.answered_at is None and now >= probe.deadline:
                probe.answered_at = now
            return None if probe.answered_at is None else max(local, probe.finding.blocks)

    def close(self) -> None:
        self._pool.close()

    def _start(self, chain: Chain, local: int) -> _Probe:
        seconds = min(PROBE_SECONDS, self._disk.settings.load_timeout)
        deadline = time.monotonic() + seconds
        probe = _Probe(Finding(self._local, self._reader, chain, local, deadline), deadline)

        def answer() -> None:
            # One that spent its time in our own queue says nothing about the tier.
            self._run(probe.finding, trips=deadline - time.monotonic() > seconds / 2)
            probe.deadline = 0.0

        if not self._pool.submit(answer):
            probe.deadline = 0.0
        return probe

    def _run(self, finding: Finding, *, trips: bool) -> None:
        try:
            finding.run()
        except TimeoutError:
            self._disk.counters.add("miss.shared_timeout")
            if trips and not finding.has_heard:
                self._reader.link.breaker.trip("it does not answer in time")
        except (OSError, KVOffloadError) as error:
            self._disk.counters.warn("miss.shared_error", f"a lookup in the shared tier failed: {error}")

    def _is_down(self) -> bool:
        if not (is_up := self._is_up()):
            self._disk.counters.add("miss.shared_down")
        return not is_up
