"""Tells the workers which of the engine's blocks stay in its prefix cache, and which it is about to reuse.

RAM may drop the former. The workers copy the latter out again a step ahead, so that no step waits for that. Only a
request that would take more blocks than are ready waits, for a step or two. No reference to a block is held.
"""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kvoffload_vllm import elastic, hooks, multi_connector
from kvoffload_vllm.groups import Group, with_tables
from kvoffload_vllm.hooks import Around
from kvoffload_vllm.messages import CacheChanges, LateCopyState, Run, Transfer
from kvoffload_vllm.scheduler.provenance import Provenance

_BATCH_TOKENS = 256  # that are announced at once while the engine only decodes, since each copy costs a step some time
_SPARE_SHARE = 8  # of a step's blocks, for the requests that take some without being asked
_GROUP_ID_BYTES = 4  # at the end of a block's hash


class FreeQueue:
    def __init__(
        self, config: Any, manager: Any, executor: Any, groups: Sequence[Group], provenance: Provenance
    ) -> None:
        self._manager, self._pool, self._groups, self._provenance = manager, manager.block_pool, groups, provenance
        self._step_blocks = self._blocks_for(config.scheduler_config.max_num_batched_tokens)
        self._spare = self._step_blocks // _SPARE_SHARE
        self._batch = min(self._blocks_for(_BATCH_TOKENS), self._spare)
        self._changes = CacheChanges(number=1, step_blocks=self._step_blocks + self._spare)
        self._kept: set[int] = set()  # the blocks that the workers may answer for
        self._announced: dict[int, int] = {}  # blocks that are about to be reused, with the number of that news
        self._loading: dict[str, list[int]] = {}  # blocks, by their request, until it runs
        self._freed: list[tuple[int, dict[int, int]]] = []  # as `CacheChanges.kept`, but this step may reuse them
        self._ranks: dict[int, LateCopyState] = {}
        self._wanted = 0  # blocks, by a request that waits for them
        self._awaited: dict[str, int] = {}  # by such a request, the number of the news that announces them
        self._free_at_step = 0  # after the last step was planned, less those that loads have taken since
        self._unscanned = 0  # blocks that have left the front of the queue since it was examined
        self._call_workers = executor.collective_rpc  # before it is watched for calls that change the model

    @classmethod
    def watch(
        cls, config: Any, manager: Any, executor: Any, groups: Sequence[Group], provenance: Provenance
    ) -> "FreeQueue | None":
        """Return None for a pool that cannot tell in time when it will give a block up.

        kvcached unmaps blocks when another process needs memory, and a small pool turns over within two steps.
        """
        pool = manager.block_pool
        if executor is None or elastic.is_elastic(pool) or not config.cache_config.enable_prefix_caching:
            return None
        queue = cls(config, manager, executor, groups, provenance)
        if pool.num_gpu_blocks < 2 * queue._step_blocks:
            return None
        hooks.wrap("KVCacheManager.reset_prefix_cache", queue._copy_and_reset, manager)
        return queue

    @property
    def needs_steps(self) -> bool:
        return any(it.is_copying or (it.has_dropped and self._provenance.has_evicted) for it in self._ranks.values())

    def apply(self, states: Iterable[LateCopyState]) -> None:
        self._ranks.update((state.rank, state) for state in states)

    def note_lookup(self, request: Any) -> None:
        """A request that is looked up again has had its load fail, and may write to those blocks."""
        self._changes.disowned += self._loading.pop(request.request_id, ())

    def must_wait(self, request: Any, own_tokens: int, loaded_tokens: int) -> bool:
        """Whether the request would now take blocks whose KV the workers have yet to copy out."""
        if not any(rank.has_dropped for rank in self._ranks.values()):
            return False
        if loaded_tokens:
            count = self._blocks_for(loaded_tokens, is_load=True) + self._spare
        else:
            budget = self._step_blocks - max(0, self._free_at_step - self._pool.get_num_free_blocks())
            count = min(self._blocks_for(request.num_tokens - own_tokens), max(0, budget))
        # Steps that only load follow each other faster than a worker gets new slots, so they need its word.
        copied, announced = self._copied_through() if loaded_tokens else self._changes.number, self._announced
        own = set(request.block_hashes[: own_tokens // self._pool.hash_block_size])
        must_wait, passed = False, 0
        for block in self._front():
            if count <= 0:
                break
            passed += 1
            if block.block_hash is None or block.block_hash[:-_GROUP_ID_BYTES] not in own:
                count -= 1
                must_wait = must_wait or block.block_id in self._kept or announced.get(block.block_id, 0) > copied
        if must_wait and loaded_tokens:  # only once, or other requests' prefills could keep it waiting for good
            must_wait = copied < self._awaited.setdefault(request.request_id, self._changes.number)
        if must_wait:
            self._wanted = max(self._wanted, passed)
        return must_wait

    def note_load(self, load: Transfer) -> None:
        """Whether the engine caches a loaded window or state is known only when the request starts."""
        ids = self._loading[load.request_id] = [block_id for run in load.runs for block_id in run.block_ids]
        while load.request_id in self._awaited:  # it takes the blocks that those behind it have waited for too
            self._awaited.popitem()
        self._free_at_step -= len(ids)
        full = {group.index for group in self._groups if group.window is None}
        depths = dict(pair for run in load.runs if run.group in full for pair in _depths(run))
        self._changes.kept.append((time.time_ns(), depths))

    def note_start(self, request: Any) -> None:
        self._loading.pop(request.request_id, None)
        self._unscanned = self._batch  # its own hit may have come from the front
        self._changes.kept.append((time.time_ns(), self._cached_blocks_of(request)))

    def note_save(self, save: Transfer, began_at: int) -> None:
        if not save.is_partial:
            self._changes.kept.append((began_at, self._cached(pair for run in save.runs for pair in _depths(run))))

    def note_finish(self, request: Any, *, has_run: bool) -> None:
        if has_run:
            self._freed.append((time.time_ns(), depths := self._cached_blocks_of(request)))
            self._kept.update(depths)
            self._unscanned = self._batch
        self._loading.pop(request.request_id, None)
        self._awaited.pop(request.request_id, None)

    def take_changes(self, reused: Sequence[int] | None) -> CacheChanges | None:
        """Call it once in each step, after the engine has taken its blocks. `reused` are those, or None for all."""
        changes, free = self._changes, self._pool.get_num_free_blocks()
        changes.disowned += self._provenance.take_evicted()
        if reused is None:
            self._forget_all()
        for block_id in itertools.chain(reused or (), changes.disowned):
            self._kept.discard(block_id)
            self._announced.pop(block_id, None)
        if self._freed and reused is not None:
            gone = {*reused, *changes.disowned}
            changes.kept[:0] = ((at, {it: ids[it] for it in ids.keys() - gone}) for at, ids in self._freed)
        self._freed.clear()
        for _, depths in changes.kept:
            self._kept.update(depths)
        self._unscanned += len(reused or ())
        if self._kept and (self._wanted or self._unscanned >= self._batch or free < changes.step_blocks):
            count = max(changes.step_blocks, self._wanted + self._batch)
            front = (block.block_id for block in itertools.islice(self._front(), count))
            changes.leaving = list(filter(self._kept.__contains__, front))
            self._kept.difference_update(changes.leaving)
            self._announced.update(dict.fromkeys(changes.leaving, changes.number))
            self._unscanned = 0
        self._wanted, self._free_at_step = 0, free
        if not (changes.kept or changes.leaving or changes.disowned):
            return None
        self._changes = CacheChanges(changes.number + bool(changes.leaving), changes.step_blocks)
        return changes

    def _cached_blocks_of(self, request: Any) -> dict[int, int]:
        tables = with_tables(self._groups, self._manager.get_blocks(request.request_id).blocks)
        return self._cached((it.block_id, at // group.span) for group, table in tables for at, it in enumerate(table))

    def _cached(self, depths: Iterable[tuple[int, int]]) -> dict[int, int]:
        """The engine reuses a block that it has not cached as soon as it is freed, with no time for a copy."""
        blocks, producer_of = self._pool.blocks, self._provenance.of
        return {
            block_id: depth
            for block_id, depth in depths
            if blocks[block_id].block_hash is not None
            and (producer := producer_of(block_id))
            and not producer.is_purged
        }

    def _front(self) -> Iterator[Any]:
        queue = self._pool.free_block_queue
        block = queue.fake_free_list_head
        while (block := block.next_free_block) is not queue.fake_free_list_tail:
            yield block

    def _blocks_for(self, tokens: int, *, is_load: bool = False) -> int:
        """The most blocks that so many tokens take. A load takes only the window at its end."""

        def of_group(group: Group) -> int:
            if group.kind == "recurrent":
                return 2
            return -(-(min(tokens, group.reach or tokens) if is_load else tokens) // group.engine_tokens)

        return sum(map(of_group, self._groups))

    def _copied_through(self) -> int:
        return min((rank.copied_through for rank in self._ranks.values() if rank.has_dropped), default=0)

    def _forget_all(self) -> None:
        self._kept.clear()
        self._announced.clear()

    def _copy_and_reset(self, reset: Around, *args: Any, **kwargs: Any) -> Any:
        """The store keeps its contents through a reset and through sleep, so it first gets back what it has dropped."""
        is_idle = self._pool.get_num_free_blocks() == self._pool.num_gpu_blocks - 1  # or vLLM refuses the reset
        if is_idle and (self._kept or self._announced):
            self._call_workers(_copy_hottest, args=(self._provenance.untold_changes(),))
            self._forget_all()
        return reset(*args, **kwargs)


def _depths(run: Run) -> Iterator[tuple[int, int]]:
    """Each engine block of a run, with the depth of its stored block."""
    each = -(-len(run.block_ids) // (run.stop - run.start))
    return ((block_id, run.stop - 1 - at // each) for at, block_id in enumerate(reversed(run.block_ids)))


def _copy_hottest(worker: Any, changed: list[int] | None) -> None:
    if side := multi_connector.newest("WORKER").worker:
        side.copy_hottest(changed)
