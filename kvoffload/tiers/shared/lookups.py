"""Lookups in the shared tier: for a caller that waits, and for a scheduler that asks again."""

import functools
import time
from collections.abc import Callable

from kvoffload.errors import KVOffloadError
from kvoffload.keys import Chain
from kvoffload.threads import ThreadPool
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.probes import Probes, Timing
from kvoffload.tiers.shared.finding import Finding
from kvoffload.tiers.shared.key_ids import Mismatches
from kvoffload.tiers.shared.reading import Reader
from kvoffload.tiers.tier import Found, Searchable

PROBE_SECONDS = 2.0
# A probe ends by its own deadline with what it has found. A request that waits for room is asked about at every step.
_TIMING = Timing(give_up=PROBE_SECONDS + 0.5, uncollected=10.0, reused=1.0)
_PROBERS = 16


class Lookups:
    def __init__(self, disk: DiskTier, local: Searchable, reader: Reader, is_up: Callable[[], bool]) -> None:
        self._disk, self._reader, self._is_up = disk, reader, is_up
        self._local, self._mismatches = local, Mismatches(reader.link, reader.keyring)
        pool = ThreadPool("shared-probe", _PROBERS)
        self._probes = Probes(lambda: disk.counters.add("miss.queue_full"), pool, _TIMING)

    def lookup(self, chain: Chain, local: int) -> int:
        """Return the hit with the shared tier's blocks. `local` is what the local tiers have by themselves."""
        if local == len(chain) or self._is_down():
            return local
        finding = Finding(self._local, self._reader, chain, local, time.monotonic() + self._disk.settings.load_timeout)
        self._run(chain, finding, trips=True)
        return finding.blocks

    def probe(self, chain: Chain, local: int) -> int | None:
        """Return the hit, or None until the answer is in. At the deadline, what has been found so far counts."""
        if local == len(chain) or self._is_down():
            return local
        found = self._probes.ask(chain, functools.partial(self._answer, chain, local))
        return None if found is None else max(local, found)

    def close(self) -> None:
        self._probes.pool.close()

    def _answer(self, chain: Chain, local: int, asked_at: float) -> Found:
        seconds = min(PROBE_SECONDS, self._disk.settings.load_timeout)
        finding = Finding(self._local, self._reader, chain, local, asked_at + seconds)
        # One that spent its time in our own queue says nothing about the tier.
        self._run(chain, finding, trips=time.monotonic() - asked_at < seconds / 2)
        return Found(finding.blocks, 0)

    def _run(self, chain: Chain, finding: Finding, *, trips: bool) -> None:
        try:
            finding.run()
            if finding.blocks < len(chain) and self._mismatches.is_due(chain.namespace.id):
                self._probes.pool.submit(functools.partial(self._mismatches.explain, chain.namespace.id))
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
