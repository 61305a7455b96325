"""A worker's share of each audit: its own parts of the block, copied out after the step that computes them."""

import functools
from collections.abc import Collection, Mapping, Sequence

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.auditing import AuditEnd, Comparisons
from kvoffload.connector.auditor import report
from kvoffload.connector.geometry import block_layout
from kvoffload.format.comparison import BlockLayout
from kvoffload.keys import Namespace
from kvoffload.service.audits import Computed
from kvoffload.settings import tier_options
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.host import Copy, HostBlocks
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import Rank, Run, Transfer


class Auditing:
    def __init__(
        self, store: WorkerStore, copier: Copier, pages: Mapping[int, PagedKV], rank: Rank, identity: WorkerIdentity
    ) -> None:
        self._store, self._copier, self._pages, self._rank, self._identity = store, copier, pages, rank, identity
        self._layouts: dict[int, BlockLayout] = {}
        self._comparisons = Comparisons(store)
        self._cleared: set[int] = set()

    def start(self, audits: Sequence[Transfer], *, has_pages: bool) -> None:
        for audit in audits if self._rank.saves else ():
            namespace, parts = audit.chain.namespace, []
            try:
                if has_pages and self._identity.allows(audit.claim, saving=False):
                    parts = [self._computed(namespace, run) for run in audit.runs if run.group in self._pages]
                self._comparisons.start(audit.number, audit.chain, parts)
            except Exception as error:
                self._store.counters.warn("errors.audit", f"KV could not be copied out for an audit: {error!r}")
                self._comparisons.start(audit.number, audit.chain, [])

    def take_ended(self) -> list[AuditEnd]:
        ends = self._comparisons.take_ended()
        self._cleared.update(number for number, finding in ends if finding.outcome != "failed")
        return ends

    def forget_closed(self, still_open: Collection[int]) -> None:
        if self._cleared:
            self._cleared.intersection_update(still_open)

    def finish(self, deadline: float) -> set[int]:
        """Report the last ones, which no scheduler will hear of. Return the open ones that did not fail."""
        chains = self._comparisons.wait(deadline)
        for number, finding in self.take_ended():
            if self._rank.stored == 0 or finding.outcome == "failed":
                report(chains[number], finding, self._store.counters.add, tier_options(self._store.settings))
        return self._cleared

    def _computed(self, namespace: Namespace, run: Run) -> Computed:
        if run.group not in self._layouts:
            pages = namespace.traits["geometry"][f"stage{self._rank.stage}_group{run.group}"]
            self._layouts[run.group] = block_layout(namespace, pages)
        part = self._rank.part(namespace, run.group)
        return Computed(part, self._layouts[run.group], functools.partial(self._fill, run))

    def _fill(self, run: Run, block: HostBlocks) -> Copy:
        return self._copier.gather(self._pages[run.group], run.block_ids, [block])
