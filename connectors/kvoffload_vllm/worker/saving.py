"""A worker's saves: all that a step completes in one KV group leaves the engine's pages in one gather."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kvoffload.store.store import Wanted, WorkerStore
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.host import Copy, HostBlocks
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm.identity.adapters import Claim
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import DroppedSave, Rank, Run, Transfer

_Runs = list[tuple[Transfer, Run]]


class Saving:
    def __init__(
        self, store: WorkerStore, copier: Copier, pages: Mapping[int, PagedKV], rank: Rank, identity: WorkerIdentity
    ) -> None:
        self._store, self._copier, self._pages, self._rank, self._identity = store, copier, pages, rank, identity

    def save(self, transfers: Sequence[Transfer], *, has_pages: bool) -> list[DroppedSave]:
        """Return the runs that may be tried again, each from its first block that was not taken."""
        dropped: list[DroppedSave] = []
        # An adapter whose files must be looked at once more gets a gather of its own, which that look may refuse.
        gathers: defaultdict[tuple[int, Claim | None], _Runs] = defaultdict(list)
        for transfer in transfers if self._rank.saves else ():
            runs = [run for run in transfer.runs if run.group in self._pages]
            if runs and not (has_pages and self._identity.allows(transfer.claim, saving=True)):
                dropped += [DroppedSave(transfer.request_id, run.group, run.start) for run in runs]
                continue
            for run in runs:
                gathers[run.group, transfer.claim if self._identity.has_peers else None].append((transfer, run))
        for (group, claim), its_runs in gathers.items():
            try:
                dropped += self._gather(group, its_runs, claim)
            except Exception as error:
                self._store.counters.warn("dropped_saves.error", f"KV could not be copied out: {error!r}")
        return dropped

    def _gather(self, group: int, runs: _Runs, claim: Claim | None) -> list[DroppedSave]:
        namespace = runs[0][0].chain.namespace
        part = self._rank.part(namespace, group)
        step = self._store.run_blocks(namespace, part)
        wanted = [Wanted(transfer.chain, part, run.start, run.stop, step) for transfer, run in runs]
        reached = self._store.gather(wanted, functools.partial(self._fill, runs), self._identity.recheck(claim))
        return [
            DroppedSave(transfer.request_id, group, block)
            for (transfer, run), block in zip(runs, reached, strict=True)
            if block < run.stop
        ]

    def _fill(self, runs: _Runs, pieces: list[list[HostBlocks]]) -> Copy:
        ids: list[int] = []
        for (_, run), its_pieces in zip(runs, pieces, strict=True):
            if its_pieces:
                kept = len(run.block_ids) // (run.stop - run.start)
                ids += run.block_ids[
                    (its_pieces[0].start - run.start) * kept : (its_pieces[-1].stop - run.start) * kept
                ]
        return self._copier.gather(self._pages[runs[0][1].group], ids, [piece for some in pieces for piece in some])
