"""Audits: a hit is loaded one block short, and each rank compares the block that the engine computes in its place.

Whatever is computed on top of that hit stays unsaved until all have.
"""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.auditing import CHECKPOINT_SECONDS, AuditEnd, Comparisons, OpenAudit
from kvoffload.connector.auditor import Auditor
from kvoffload.connector.choosing import Hit
from kvoffload.connector.geometry import block_layout
from kvoffload.keys import Chain
from kvoffload.service.audits import Computed
from kvoffload.settings import tier_options
from kvoffload_sglang import versions
from kvoffload_sglang.attempt import Attempt
from kvoffload_sglang.pools import Pools


@dataclass
class _Audit(OpenAudit):
    attempt: Attempt


class Auditing:
    def __init__(self, store: WorkerStore, pools: Pools, part: int | None, ranks: int, count: Callable[[str], None]):
        """`part` is the first KV group's, or None if this rank stores nothing. `ranks` counts those that store."""
        self._store, self._pools, self._part, self._ranks, self._count = store, pools, part, ranks, count
        places, is_untested = tier_options(store.settings), versions.is_untested(versions.installed())
        self.auditor = Auditor(lambda: store.settings.audit, count, places, is_untested=is_untested)
        self._numbers = itertools.count()
        self._open: dict[int, _Audit] = {}
        self.comparisons = Comparisons(store)

    @property
    def is_open(self) -> bool:
        """Whether any audit is unfinished, which is the same on all ranks."""
        return bool(self._open)

    def holds(self, chain: Chain) -> bool:
        """Return whether saves of this chain must wait for an open audit."""
        return any(audit.suspect.is_in(chain) for audit in self._open.values())

    def consider(self, attempt: Attempt, hit: Hit, stop: int) -> bool:
        """Decide whether this rank would audit the hit up to `stop`. Return False while that is not known yet."""
        if attempt.is_audit_due is None:
            attempt.is_audit_due = self.auditor.take_turn()
        attempt.can_audit = self._pools.groups[0].kind == "full"
        if attempt.is_audit_due and attempt.can_audit and hit.has_checkpoints and stop - 1 > hit.local:
            found = self._store.probe(hit.chain.head(stop - 1))
            attempt.can_audit = found == stop - 1
            return found is not None or time.monotonic() > attempt.arrived_at + CHECKPOINT_SECONDS
        return True

    def open(self, attempt: Attempt, stop: int) -> None:
        """Open an audit of the block before `stop`. All ranks must call it."""
        assert attempt.chain is not None
        attempt.audit = next(self._numbers)
        # SGLang's tree does not tell which blocks of its own hit were loaded for an earlier request.
        self._open[attempt.audit] = _Audit(replace(attempt.chain.head(stop), tokens=None), 0, attempt)

    def block_of(self, number: int) -> int:
        return len(self._open[number].chain) - 1

    def withdraw(self, attempt: Attempt) -> None:
        """Close the audit of a request that will not compute its block, and pass its turn on. All ranks call it."""
        if attempt.audit is not None:
            del self._open[attempt.audit]
            attempt.audit = None
            self.auditor.give_back_turn()

    def withdraw_of(self, handle: object) -> None:
        """Withdraw the audits of a request that has ended."""
        for audit in [audit for audit in self._open.values() if audit.attempt.handle == handle]:
            self.withdraw(audit.attempt)

    def take_computed(self, attempt: Attempt, blocks: int) -> int | None:
        """Return the number of the attempt's audit if its block is among the first `blocks`. `compare` must follow."""
        if (number := attempt.audit) is None or self.block_of(number) >= blocks:
            return None
        attempt.audit = None
        return number

    def compare(self, number: int, page_ids: list[int] | None) -> None:
        """Start comparing the block in these pages, or skip it. All ranks call it once, unless it is withdrawn."""
        if self._part is not None:
            chain, group = self._open[number].chain, self._pools.groups[0]
            gather = functools.partial(self._pools.copier.gather, group.pages, page_ids or [])
            computed = Computed(self._part, block_layout(chain.namespace, group.describe()), lambda it: gather([it]))
            self.comparisons.start(number, chain, [computed] if page_ids else [])

    def apply(self, end: AuditEnd) -> Chain | None:
        """Record one rank's finding. Return the audited chain if that was the last finding and the audit failed."""
        audit = self._open[end.number]
        audit.findings.append(end.finding)
        if len(audit.findings) < self._ranks:
            return None
        del self._open[end.number]
        return audit.chain if audit.close(self.auditor) else None
