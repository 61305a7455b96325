"""A worker's late copies: RAM drops blocks that the engine has cached, and gets them back before their reuse.

Only pages that this worker has itself saved or loaded are copied, under the keys that they had then, and only until
the scheduler names them as reused or disowned. A copy starts before a step's forward pass, and runs beside it.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.held_blocks import STALL_SECONDS, HeldBlocks, LateRun
from kvoffload.keys import Chain
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import CacheChanges, LateCopyState, Rank, Run, Transfer
from kvoffload_vllm.worker.cached_blocks import CachedBlock, CachedBlocks, consecutive


class _Due(NamedTuple):
    """Why a block is to be copied."""

    number: int  # of the `CacheChanges` that wait for it
    is_for_disk: bool = False  # too, as a new save
    must_be_written: bool = False


class LateCopies:
    def __init__(
        self, store: WorkerStore, copier: Copier, pages: Mapping[int, PagedKV], rank: Rank, identity: WorkerIdentity
    ) -> None:
        self._store, self._pages, self._rank, self._identity = store, pages, rank, identity
        self._held, self._blocks = HeldBlocks(store, copier), CachedBlocks()
        self._kept: dict[int, int] = {}  # the engine blocks that stay in its cache, each with its stored block's depth
        self._used_at: dict[int, int] = {}
        self._due: dict[CachedBlock, _Due] = {}  # in the order in which the engine reuses them
        self._number = self._step_blocks = 0  # as of the scheduler's last news
        self._moved_at = 0.0
        self._page_losses = identity.page_losses
        self._is_in_doubt = False  # a save was refused after its copy. Any thread may set it.
        self._told = LateCopyState(rank.stored, False, 0, False)

    def note_stored(self, transfer: Transfer, run: Run) -> None:
        """These pages have been saved or loaded under the transfer's keys. A partial block is written on later."""
        if not (self._step_blocks and run.group in self._pages):
            return
        chain = transfer.chain
        part = self._rank.part(chain.namespace, run.group)
        each = chain.namespace.parts[part].block_bytes // self._pages[run.group].block_bytes
        ids = run.block_ids[len(run.block_ids) % each :]  # a window may begin inside a stored block
        start, stop = run.stop - len(ids) // each, min(run.stop, len(chain) - transfer.is_partial)
        hashes = chain.hashes[start:stop]
        self._held.note_stored(part, hashes)
        self._forget({*self._blocks.with_ids(run.block_ids), *self._blocks.with_hashes(part, hashes)})
        if hashes:
            self._hold(self._blocks.add(chain, transfer.claim, run.group, part, start, stop, ids[: len(hashes) * each]))

    def heeding(self, is_valid: Callable[[], bool] | None) -> Callable[[], bool] | None:
        """Wrap the check that may still refuse a save once it has landed, so that no late copy makes up for that."""
        if is_valid is None:
            return None

        def check() -> bool:
            if not (result := is_valid()):
                self._is_in_doubt = True
            return result

        return check

    def forget(self, block_ids: Collection[int] | None) -> None:
        """Hear that these engine blocks, or all, are about to hold something else or are not to be trusted."""
        if block_ids is None or self._is_in_doubt or self._page_losses != self._identity.page_losses:
            self._page_losses, self._is_in_doubt = self._identity.page_losses, False
            self._held.release_all()
            self._blocks, self._kept, self._used_at, self._due = CachedBlocks(), {}, {}, {}
        elif self._step_blocks:
            self._forget(self._blocks.with_ids(block_ids))
            for block_id in block_ids:
                self._kept.pop(block_id, None)
                self._used_at.pop(block_id, None)

    def follow(self, changes: CacheChanges | None) -> None:
        """Take in what the scheduler and the service have said. Call it after `forget`."""
        if changes and self._rank.saves:
            self._step_blocks = changes.step_blocks
            self._held.step_bytes = changes.step_blocks * max(it.engine_block_bytes for it in self._pages.values())
            self.forget(changes.disowned)
            for used_at, depths in changes.kept:
                self._keep(used_at, depths)
            self._store.receive()  # a busy engine would keep the GIL from the thread that does
        self._follow_service()
        if changes and changes.leaving:
            self._number = changes.number
            for block_id in changes.leaving:
                self._kept.pop(block_id, None)
            self._recall(self._blocks.with_ids(changes.leaving), _Due(self._number))

    def is_ready_for(self, load: Transfer) -> bool:
        """Whether RAM has got back all of a load's blocks that it left to this engine. If not, they are now due.

        A hybrid's engine may hold a prompt's attention blocks and not its state, and then counts none as its own hit.
        """
        blocks: list[CachedBlock] = []
        for run in load.runs if self._held.has_dropped else ():
            if run.group in self._pages:
                part = self._rank.part(load.chain.namespace, run.group)
                blocks += self._blocks.with_hashes(part, load.chain.hashes[run.start : run.stop])
        self._recall(blocks, _Due(self._number + 1))
        return not any(map(self._is_dropped, blocks))

    def give_back(self, chain: Chain) -> None:
        """Return to RAM what it has dropped of a chain, since a lease keeps only what is there."""
        for group in self._pages if self._held.has_dropped else ():
            blocks = self._blocks.with_hashes(self._rank.part(chain.namespace, group), chain.hashes)
            self._recall(blocks, _Due(self._number + 1))

    def copy_due(self, *, may_read_late: bool) -> None:
        """Start the copies that are due, as far as there are slots. More than a step's would take those from RAM."""
        if not self._due:
            return
        now, blocks = time.monotonic(), list(itertools.islice(self._due, self._step_blocks))
        try:
            runs = [self._late_run(run, self._due[run[0]]) for run in self._allowed(consecutive(blocks))]
            if self._held.copy(runs, may_read_late=may_read_late):
                self._moved_at = now
        except Exception as error:
            self._store.counters.warn("dropped_saves.error", f"KV could not be copied out: {error!r}")
            self._give_up(blocks)
        for block in itertools.filterfalse(self._is_dropped, blocks):
            self._due.pop(block, None)
        if now > self._moved_at + STALL_SECONDS:
            self._give_up(list(self._due))

    def copy_hottest(self, *, is_final: bool, deadline: float = math.inf) -> None:
        """Give back the most recently used of what RAM has dropped, since the engine is about to lose all blocks."""

        def hottest() -> Iterator[LateRun]:
            ordered = sorted((it for it in self._blocks if it.was_held), key=lambda it: (-self._last_use(it), it.depth))
            for _, alike in itertools.groupby(ordered, self._last_use):
                yield from (self._late_run(run, _Due(0)) for run in self._allowed(consecutive(alike)))

        self.forget(())
        try:
            self._held.copy_hottest(hottest(), is_final=is_final, deadline=deadline)
        except Exception as error:
            self._store.counters.warn("dropped_saves.error", f"KV could not be copied out: {error!r}")
        self.forget(None)

    def take_state(self) -> list[LateCopyState]:
        """Return what the scheduler must know to hold requests back, if that has changed."""
        waiting = min((due.number for due in self._due.values()), default=self._number + 1)
        state = LateCopyState(
            self._rank.stored, self._held.has_dropped, min(waiting - 1, self._number), bool(self._due)
        )
        if state == self._told or not (state.has_dropped or self._told.has_dropped):
            return []
        self._told = state
        return [state]

    def _keep(self, used_at: int, depths: Mapping[int, int]) -> None:
        self._kept.update(depths)
        self._used_at.update(dict.fromkeys(depths, used_at))
        blocks = self._blocks.with_ids(depths)
        for block in self._due.keys() & blocks:
            if not self._due[block].is_for_disk and self._is_kept(block):
                del self._due[block]
        self._hold(blocks)

    def _is_kept(self, block: CachedBlock) -> bool:
        """The engine may move a state's block to another place in its request, and cache what it then writes there."""
        return all(self._kept.get(block_id) == block.depth for block_id in block.ids)

    def _hold(self, blocks: Iterable[CachedBlock]) -> None:
        held = self._held.held
        for run in consecutive(it for it in blocks if it.hash not in held(it.part) and self._is_kept(it)):
            for block in run:
                block.was_held = True
            self._held.hold(run[0].keys.labels.namespace, run[0].part, run[0].depth, [it.hash for it in run])

    def _follow_service(self) -> None:
        crossed, wanted = self._held.follow()
        for part, hashes in crossed.items():
            # Other pages may have got those blocks since, and only what the engine has cached stays as it is.
            blocks = [it for it in self._blocks.with_hashes(part, hashes) if it.was_held]
            self._held.release(part, hashes - {it.hash for it in blocks})
            self._recall(blocks, _Due(self._number))
        for notice in wanted:
            blocks = self._blocks.with_hashes(notice.part, notice.chain.hashes[notice.start :])
            self._recall(blocks, _Due(self._number + 1, True, notice.chain.must_be_written))

    def _recall(self, blocks: Collection[CachedBlock], due: _Due) -> None:
        """Stop answering for these blocks, once those that RAM has dropped have been copied."""
        self._moved_at = self._moved_at if self._due else time.monotonic()
        for part, hashes in _hashes_by_part(blocks).items():
            self._held.release_undropped(part, hashes)
        for block in filter(self._is_dropped, blocks):
            earlier = self._due.get(block, due)
            self._due[block] = (due if due.is_for_disk else earlier)._replace(number=min(due.number, earlier.number))

    def _allowed(self, runs: Iterable[Sequence[CachedBlock]]) -> Iterator[Sequence[CachedBlock]]:
        for run in runs:
            if self._identity.allows_late_copy(run[0].keys.claim):
                yield run
            else:
                self._give_up(run)

    def _late_run(self, run: Sequence[CachedBlock], due: _Due) -> LateRun:
        first, ids = run[0], [block_id for block in run for block_id in block.ids]
        used_at = 0 if due.is_for_disk else self._last_use(run[-1])
        chain = replace(first.keys.chain(), last_used_at=used_at, must_be_written=due.must_be_written)
        return LateRun(chain, first.part, first.depth, first.depth + len(run), self._pages[first.group], ids)

    def _last_use(self, block: CachedBlock) -> int:
        return self._used_at.get(block.ids[0], block.keys.labels.computed_at)

    def _is_dropped(self, block: CachedBlock) -> bool:
        return block.hash in self._held.dropped(block.part)

    def _give_up(self, blocks: Collection[CachedBlock]) -> None:
        for part, hashes in _hashes_by_part(blocks).items():
            self._held.release(part, hashes)
        for block in blocks:
            self._due.pop(block, None)

    def _forget(self, blocks: Collection[CachedBlock]) -> None:
        self._give_up(blocks)
        self._blocks.remove(blocks)


def _hashes_by_part(blocks: Iterable[CachedBlock]) -> dict[int, list[bytes]]:
    by_part: defaultdict[int, list[bytes]] = defaultdict(list)
    for block in blocks:
        by_part[block.part].append(block.hash)
    return by_part
