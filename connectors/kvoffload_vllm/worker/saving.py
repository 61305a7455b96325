"""A worker's saves: all that a step completes in one KV group leaves the engine's pages in one gather.

What finds no room stays in the pages, and is copied in later steps unless the engine reuses its blocks first. So is
KV that stands on a hit whose audit is still open.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.saving import run_to_save, save_pages
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm.identity.adapters import Claim
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import BacklogChange, Rank, Run, Transfer
from kvoffload_vllm.worker.late_copies import LateCopies

STALL_SECONDS = 10.0  # with no room for this long, the backlog is given up
_RETRY_SECONDS = 0.002

_Runs = list[tuple[Transfer, Run]]


class Saving:
    def __init__(
        self,
        store: WorkerStore,
        copier: Copier,
        pages: Mapping[int, PagedKV],
        rank: Rank,
        identity: WorkerIdentity,
        late_copies: LateCopies,
    ) -> None:
        self._late_copies = late_copies
        self._store, self._copier, self._pages, self._rank, self._identity = store, copier, pages, rank, identity
        self._backlog: _Runs = []
        self._open_audits: frozenset[int] = frozenset()
        self._has_told_backlog = False
        self._moved_at = self._tried_at = 0.0
        self._page_losses = identity.page_losses
        self.may_read_late = False  # as in `Copier.gather`

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def forget_reused(self, block_ids: Sequence[int] | None) -> None:
        """Hear that these engine blocks, or all, are about to hold something else."""
        if not self._backlog or block_ids == []:
            return
        reused, kept = set(block_ids or ()), []
        for transfer, run in self._backlog if block_ids else ():
            if not reused.isdisjoint(run.block_ids):
                self._store.counters.add("dropped_saves.reused")
                first = next(at for at, block_id in enumerate(run.block_ids) if block_id in reused)
                run = _between(run, run.start, run.start + first // _kept(run))
            kept += [(transfer, run)] if run.block_ids else []
        self._store.counters.add("dropped_saves.reused", 0 if block_ids else len(self._backlog))
        self._backlog = kept

    def follow_audits(self, still_open: frozenset[int], failed: Collection[int]) -> None:
        if still_open != self._open_audits:
            self._open_audits, self._tried_at, self._moved_at = still_open, 0.0, time.monotonic()
        if failed:
            kept = [(transfer, run) for transfer, run in self._backlog if transfer.audits.isdisjoint(failed)]
            self._store.counters.add("dropped_saves.audit_failed", len(self._backlog) - len(kept))
            self._backlog = kept

    def save(self, transfers: Sequence[Transfer]) -> list[BacklogChange]:
        """Copy the backlog and then these, as far as there is room."""
        now = time.monotonic()
        if self._page_losses != self._identity.page_losses:
            self._page_losses = self._identity.page_losses
            self.forget_reused(None)
        new = [(it, run) for it in transfers if self._rank.saves for run in it.runs if run.group in self._pages]
        put_off: _Runs = []
        if new or (self._backlog and now >= self._tried_at + _RETRY_SECONDS):
            self._tried_at, self._moved_at = now, self._moved_at if self._backlog else now
            self._backlog = self._copy([*self._backlog, *new])
            fresh = set(map(id, transfers))
            put_off = [(transfer, run) for transfer, run in self._backlog if id(transfer) in fresh]
            crowded_out = sum(not self._is_held(transfer) for transfer, _ in put_off)
            self._store.counters.add("dropped_saves.queue_full", crowded_out)
            if all(self._is_held(transfer) for transfer, _ in self._backlog):
                self._moved_at = now
            elif now > self._moved_at + STALL_SECONDS:
                self._store.counters.warn("dropped_saves.stalled", "the disk takes nothing, so saves are given up")
                self._backlog, put_off = [], []
        if not put_off and self._has_told_backlog == bool(self._backlog):
            return []
        self._has_told_backlog = bool(self._backlog)
        return [BacklogChange(self._rank.stored, [block_id for _, run in put_off for block_id in run.block_ids])]

    def finish(self, deadline: float, passed_audits: Collection[int]) -> None:
        """Copy the backlog of an engine that will take no more steps. It waits for room."""
        self.follow_audits(frozenset(), self._open_audits.difference(passed_audits))
        while self._backlog and time.monotonic() < deadline:
            self.save([])
            time.sleep(_RETRY_SECONDS)

    def _is_held(self, transfer: Transfer) -> bool:
        return not transfer.audits.isdisjoint(self._open_audits)

    def _copy(self, runs: _Runs) -> _Runs:
        """Return what is left."""
        held = [(transfer, run) for transfer, run in runs if self._is_held(transfer)]
        runs = [(transfer, run) for transfer, run in runs if not self._is_held(transfer)]
        claims = {claim for claim in {it.claim for it, _ in runs} if self._identity.allows(claim, saving=True)}
        # An adapter whose files must be looked at once more gets a gather of its own, which that look may refuse.
        gathers: defaultdict[tuple[bool, int, Claim | None], _Runs] = defaultdict(list)
        for transfer, run in runs:
            if transfer.claim in claims:
                claim = transfer.claim if self._identity.has_peers else None
                gathers[run.is_spare, run.group, claim].append((transfer, run))
        left: _Runs = []
        spared = {transfer.request_id for transfer, _ in runs}
        for (is_spare, group, claim), its_runs in sorted(gathers.items(), key=lambda item: item[0][0]):
            try:
                is_behind = is_spare and any(not run.is_spare for _, run in left)
                left += its_runs if is_behind else self._gather(group, its_runs, claim, spared)
            except Exception as error:
                self._store.counters.warn("dropped_saves.error", f"KV could not be copied out: {error!r}")
        return left + held if self._store.mode == "on" else []

    def _gather(self, group: int, runs: _Runs, claim: Claim | None, spared: Collection[object]) -> _Runs:
        part = self._rank.part(runs[0][0].chain.namespace, group)
        wanted = [run_to_save(self._store, it.chain, part, run.start, run.stop, it.request_id) for it, run in runs]
        sources = [(it, run.block_ids) for it, (_, run) in zip(wanted, runs, strict=True)]
        pages, is_valid = self._pages[group], self._late_copies.heeding(self._identity.recheck(claim))
        ends = save_pages(self._store, self._copier, pages, sources, is_valid, spared, may_read_late=self.may_read_late)
        reached = list(zip(runs, ends, strict=True))
        for (transfer, run), block in reached:
            if block > run.start:
                self._moved_at = self._tried_at
                self._late_copies.note_stored(transfer, _between(run, run.start, block))
        return [(transfer, _between(run, block, run.stop)) for (transfer, run), block in reached if block < run.stop]


def _kept(run: Run) -> int:
    """The engine blocks in each of a save's stored blocks."""
    return len(run.block_ids) // (run.stop - run.start)


def _between(run: Run, start: int, stop: int) -> Run:
    first, last = ((block - run.start) * _kept(run) for block in (start, stop))
    return run._replace(start=start, stop=stop, block_ids=run.block_ids[first:last])
