"""Saves what a request has put into SGLang's radix tree. The nodes stay locked until their copy has started."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.saving import run_to_save, save_pages
from kvoffload.keys import Chain
from kvoffload_sglang.attempt import Attempt
from kvoffload_sglang.auditing import Auditing
from kvoffload_sglang.late_copies import LateCopies
from kvoffload_sglang.pools import Group, PageIds, Pools

HOLD_SECONDS = 2.0  # that a save keeps pages from the engine while it gets nowhere


class Span(NamedTuple):
    """Blocks [start, stop) of one KV group, and SGLang's indices of them."""

    group: int
    start: int
    stop: int
    indices: Any


@dataclass(eq=False)
class _Save:
    attempt: Attempt
    chain: Chain
    node_id: int  # at the end of its path
    spans: list[Span]
    ids: PageIds
    audit: int | None
    unlocked: Future[None]
    reached: dict[int, int] = field(default_factory=dict)  # for each span, the next block to copy
    moved_at: float = field(default_factory=time.monotonic)


def lock_new_blocks(tree: Any, pools: Pools, request: Any, before: int, unlocked: Future[None]) -> list[Span]:
    """Lock the nodes of an insert that began at token `before`, and return their spans.

    All ranks lock alike, and SGLang unlocks once `unlocked` is done on all. Full attention's span is the whole path,
    since the store may lack more than is new to the engine.
    """
    size, end = pools.block_tokens, request.kv.cache_protected_len
    spans, nodes = [], {request.last_node: None}
    path = tree.tree_core.collect_path_info([request.last_node])[0] if pools.has_checkpoints else ()
    for index, group in enumerate(pools.groups):
        if group.window is None:
            indices = tree.path_device_indices(request.last_node)[: end // size * size]
            spans.append(Span(index, 0, len(indices) // size, indices))
        for node in path if group.window else ():
            is_wanted = node.path_end > min(before, end - (group.window or 0) * size) and not node.path_end % size
            value = tree.tree_core.get_component_device_value(node.node_id, group.component) if is_wanted else None
            if value is not None and len(value) >= group.page_slots:
                stop = node.path_end // size
                spans.append(Span(index, stop - len(value) // group.page_slots, stop, value))
                nodes[node.node_id] = None
    for node_id in nodes:
        tree.linker.pending_publications.append((node_id, tree.inc_lock_ref(node_id).to_dec_params(), unlocked))
    return spans


class Saving:
    def __init__(
        self,
        store: WorkerStore,
        pools: Pools,
        parts: list[int],
        auditing: Auditing,
        late_copies: LateCopies,
        may_save: Callable[[], bool],
    ) -> None:
        """`parts` has one for each KV group, or none if another rank saves the same KV."""
        self._store, self._pools, self._parts, self._auditing, self._may_save = store, pools, parts, auditing, may_save
        self._late_copies = late_copies
        self._saves: list[_Save] = []
        self._is_stalled = False  # nothing has found room since a save was given up

    @property
    def has_work(self) -> bool:
        return bool(self._saves)

    def add(
        self, attempt: Attempt, chain: Chain, node_id: int, spans: list[Span], audit: int | None, unlocked: Future[None]
    ) -> None:
        ids = PageIds([(self._pools.groups[it.group], it.indices) for it in spans], self._pools.forward_stream)
        self._saves.append(_Save(attempt, chain, node_id, spans, ids, audit, unlocked))

    def poll(self, *, waits: bool = False) -> bool:
        """Start the copies that there is room for. Return whether there was any to try."""
        ready = []
        for save in list(self._saves):
            if not save.ids.is_ready(waits=waits):
                break
            if save.audit is not None:
                audit, save.audit = save.audit, None
                block, kept = self._auditing.block_of(audit), self._pools.groups[0].kept
                self._auditing.compare(audit, save.ids[0][block * kept : (block + 1) * kept])
            if not (self._parts and save.attempt.mode == "on" and self._may_save()):
                self._end(save)
            elif save.attempt.on_node is not None and not self._auditing.holds(save.chain):
                ready.append(save)
            elif time.monotonic() > save.moved_at + HOLD_SECONDS:
                self._end(save, "stalled")
        unfinished = {
            save for index, group in enumerate(self._pools.groups) for save in self._copy(ready, index, group)
        }
        for save in ready:
            if save not in unfinished:
                self._late_copies.note_saved(save.attempt, self._auditing.auditor.trusted(save.chain), save.node_id)
                self._end(save)
            elif self._is_stalled or time.monotonic() > save.moved_at + HOLD_SECONDS:
                self._is_stalled = True
                self._end(save, "stalled")
        return bool(ready)

    def drop(self, is_affected: Callable[[Chain], bool], reason: str) -> None:
        for save in [save for save in self._saves if is_affected(save.chain)]:
            self._end(save, reason)

    def _end(self, save: _Save, dropped: str | None = None) -> None:
        self._saves.remove(save)
        save.unlocked.set_result(None)
        if save.audit is not None:
            self._auditing.compare(save.audit, None)
        if dropped:
            self._store.counters.add(f"dropped_saves.{dropped}")

    def _copy(self, saves: list[_Save], index: int, group: Group) -> list[_Save]:
        """Copy the saves' spans of one KV group with one gather. Return the saves that did not fit in full."""
        runs, owners = [], []
        for save in saves:
            attempt, chain, part = save.attempt, self._auditing.auditor.trusted(save.chain), self._parts[index]
            # A warm-up also sends on what only RAM has.
            stored = 0 if attempt.is_warmup else (attempt.on_node or 0) if group.window else attempt.saved_to
            for number, span in enumerate(save.spans):
                start, stop = max(span.start, save.reached.get(number, 0)), min(span.stop, len(chain))
                if group.window is None:
                    start = max(start, stored)
                if span.group == index and start < stop and not (group.window and stop == stored):
                    ids = save.ids[number][(start - span.start) * group.kept : (stop - span.start) * group.kept]
                    runs.append((run_to_save(self._store, chain, part, start, stop, attempt), ids))
                    owners.append((save, number))
        if not runs:
            return []
        spared = {save.attempt for save in saves}
        reached = save_pages(self._store, self._pools.copier, group.pages, runs, None, spared)
        for (run, _), (save, number), block in zip(runs, owners, reached, strict=True):
            save.reached[number] = block
            self._late_copies.note_copied(run.part, run.chain.hashes[run.start : block])
            if group.window is None:
                save.attempt.saved_to = max(save.attempt.saved_to, block)
            if block > run.start:
                self._is_stalled = False
                for each in saves:  # they all wait for the same room
                    each.moved_at = time.monotonic()
        return [save for (run, _), (save, _), block in zip(runs, owners, reached, strict=True) if block < run.stop]
