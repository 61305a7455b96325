"""A worker's share of each audit: its own parts of the block, copied out after the step that computes them."""

import functools
import time
from collections.abc import Mapping, Sequence
from concurrent import futures

from kvoffload.audit.auditor import Finding, report
from kvoffload.audit.comparison import BlockLayout
from kvoffload.keys import Chain, Namespace
from kvoffload.settings import tier_options
from kvoffload.store.store import Computed, WorkerStore, start_audit
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.host import Copy, HostBlocks
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm.geometry import block_layout
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import AuditEnd, Rank, Run, Transfer


class Auditing:
    def __init__(
        self, store: WorkerStore, copier: Copier, pages: Mapping[int, PagedKV], rank: Rank, identity: WorkerIdentity
    ) -> None:
        self._store, self._copier, self._pages, self._rank, self._identity = store, copier, pages, rank, identity
        self._layouts: dict[int, BlockLayout] = {}
        self._started: dict[int, tuple[Chain, futures.Future[Finding]]] = {}

    def start(self, audits: Sequence[Transfer], *, has_pages: bool) -> None:
        for audit in audits if self._rank.saves else ():
            namespace, parts = audit.chain.namespace, []
            try:
                if has_pages and not self._identity.is_unconfirmed and self._identity.allows(audit.claim, saving=False):
                    parts = [self._computed(namespace, run) for run in audit.runs if run.group in self._pages]
                future = start_audit(self._store, audit.chain, parts)
            except Exception as error:
                self._store.counters.warn("errors.audit", f"KV could not be copied out for an audit: {error!r}")
                future = start_audit(self._store, audit.chain, [])
            self._started[audit.number] = (audit.chain, future)

    def take_ended(self) -> list[AuditEnd]:
        ends = [AuditEnd(number, future.result()) for number, (_, future) in self._started.items() if future.done()]
        for end in ends:
            del self._started[end.number]
        return ends

    def finish(self, deadline: float) -> list[int]:
        """No scheduler will hear of these any more, so they are reported here. Return those that did not fail."""
        futures.wait([future for _, future in self._started.values()], max(0.0, deadline - time.monotonic()))
        chains, ends = {number: chain for number, (chain, _) in self._started.items()}, self.take_ended()
        for number, finding in ends:
            if self._rank.stored == 0 or finding.outcome == "failed":
                report(chains[number], finding, self._store.counters.add, tier_options(self._store.settings))
        return [number for number, finding in ends if finding.outcome != "failed"]

    def _computed(self, namespace: Namespace, run: Run) -> Computed:
        if run.group not in self._layouts:
            pages = namespace.traits["geometry"][f"stage{self._rank.stage}_group{run.group}"]
            self._layouts[run.group] = block_layout(namespace, pages)
        part = self._rank.part(namespace, run.group)
        return Computed(part, self._layouts[run.group], functools.partial(self._fill, run))

    def _fill(self, run: Run, block: HostBlocks) -> Copy:
        return self._copier.gather(self._pages[run.group], run.block_ids, [block])
