"""Late copies: RAM drops blocks that SGLang's radix tree holds, and gets them back before their pages are reused.

The tree cannot say what it will evict next. So the least recently used nodes are copied a step ahead, and whatever else
it evicts is copied at that moment. Pages are read from the tree at the time of the copy, and no node is locked for it.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.held_blocks import STALL_SECONDS, HeldBlocks, LateRun
from kvoffload.keys import Chain
from kvoffload.service import protocol
from kvoffload.tiers.records import labels_of
from kvoffload_sglang.attempt import Attempt
from kvoffload_sglang.partitions import Partitions
from kvoffload_sglang.pools import Group, Pools

_STATES_AHEAD = 4
_SECONDS_BETWEEN_LOOKS = 1.0
_MOST_AHEAD = 1 / 4  # of the pool


@dataclass(eq=False)
class _Node:
    """Blocks [start, stop) of one KV group. A node keeps its id and its end when SGLang splits its beginning off."""

    id: int
    chain: Chain
    start: int
    stop: int
    end: int  # of the node, which lies beyond `stop` if its request saved less
    attempt: Attempt | None  # while that may still hold its lock
    is_for_disk: bool = False

    @property
    def hashes(self) -> Sequence[bytes]:
        return self.chain.hashes[self.start : self.stop]


@dataclass(eq=False)
class _Pool:
    """The nodes that have pages of one KV group."""

    group: Group
    part: int
    held: dict[int, _Node] = field(default_factory=dict)  # the least recently used first, and a leaf before its parent
    leaving: dict[int, _Node] = field(default_factory=dict)  # which RAM has, or is to get back now

    def get(self, node_id: int) -> _Node | None:
        return self.held.get(node_id) or self.leaving.get(node_id)

    def pop(self, node_id: int) -> _Node | None:
        return self.held.pop(node_id, None) or self.leaving.pop(node_id, None)

    def nodes(self) -> list[_Node]:
        return [*self.leaving.values(), *self.held.values()]

    def slots(self, node: _Node) -> int:
        return (node.stop - node.start) * self.group.kept * self.group.page_slots


_Checkpoint = tuple[_Pool, _Node, Any]  # with SGLang's indices of it


class LateCopies:
    def __init__(
        self, tree: Any, store: WorkerStore, pools: Pools, parts: list[int], partitions: Partitions, step_tokens: int
    ) -> None:
        """`parts` has one for each KV group, or none if another rank saves the same KV."""
        self._tree, self._store, self._size, self._partitions = tree, store, pools.block_tokens, partitions
        self._held, self._step_tokens = HeldBlocks(store, pools.copier), step_tokens
        self._pools = [_Pool(group, part) for group, part in zip(pools.groups, parts, strict=False)]
        for group in pools.groups:
            pages = _STATES_AHEAD if group.kind == "recurrent" else step_tokens // group.page_slots
            self._held.step_bytes += min(pages, group.pages.num_blocks) * group.pages.engine_block_bytes
        self._partition_count = partitions.count
        self._is_due = False  # RAM may lack blocks of a node that is leaving
        self._moved_at = 0.0
        self._look_at: dict[Any, float] = {}  # for each of SGLang's pools of windows or states
        self._offered_tokens = 0  # of this turn's loads, which have no pages yet

    @property
    def has_work(self) -> bool:
        return self._is_due

    def note_saved(self, attempt: Attempt, chain: Chain, node_id: int) -> None:
        """The path to this node, which is still locked, has been saved under these keys."""
        if not (self._pools and self._is_current(chain)):
            return
        self._follow_partitions()
        chain = replace(chain, last_used_at=time.time_ns(), must_be_written=False)
        chain = chain if self._store.settings.keep_tokens else replace(chain, tokens=None)
        path = self._tree.tree_core.collect_path_info([node_id])[0]
        for pool in self._pools:
            for info in reversed(path):
                start, end = self._blocks_of(pool, info)
                earlier = pool.pop(info.node_id)
                if earlier and earlier.stop > len(chain):  # this request saves less than an earlier one did
                    pool.held[earlier.id] = node = earlier
                elif start < (stop := min(end, len(chain))):
                    pool.held[info.node_id] = node = _Node(info.node_id, chain, start, stop, end, attempt)
                else:
                    continue
                self._held.hold(chain.namespace, pool.part, node.start, node.hashes)

    def note_copied(self, part: int, hashes: Sequence[bytes]) -> None:
        """An ordinary save has given these blocks to RAM."""
        self._held.note_stored(part, hashes)

    def poll(self) -> None:
        """Give RAM back the nodes that the next step may evict. Call it in each turn, after the lookups.

        It must come before the turn's inserts, which may give a node pages that a running step has yet to fill.
        """
        self._make_room(self._offered_tokens)
        self._offered_tokens = 0

    def is_ready_for(self, hit: Chain, start: int) -> bool:
        """Whether a load of a hit from block `start` on can begin, since no late copy must come before it.

        A hybrid's tree may hold a prompt's attention pages and not its state, and then counts none as its own hit.
        """
        for pool in self._pools:
            self._recall(pool, hit.hashes, max(start, hit.first_read(pool.part, len(hit))))
        self._make_room(tokens := self._offered_tokens + (len(hit) - start) * self._size)
        self._offered_tokens = self._offered_tokens if self._is_due else tokens
        return not self._is_due

    def note_eviction(self, node_id: int) -> None:
        """SGLang is about to evict this leaf."""
        self._follow_partitions()
        self._follow_service()
        for pool in self._pools:
            if node := pool.get(node_id):
                self._fit_to_tree(pool, node)
                self._lose(pool, node, self._indices(pool, node) if self._is_dropped(pool, node) else None)

    def checkpoints(self, component: Any) -> list[_Checkpoint]:
        """Call it before SGLang evicts from a pool. It takes windows and states also from inner nodes, unannounced."""
        self._follow_partitions()
        pools = [it for it in self._pools if it.group.window and it.group.component == component]
        # While RAM has them all, it is enough to learn now and then which are gone.
        if not (pools and (self._held.has_dropped or time.monotonic() >= self._look_at.get(component, 0.0))):
            return []
        self._look_at[component] = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return [(pool, node, self._indices(pool, node)) for pool in pools for node in pool.nodes()]

    def note_evicted(self, checkpoints: Iterable[_Checkpoint]) -> None:
        """Call it right after that, while the pages that were freed are still intact."""
        for pool, node, indices in checkpoints:
            if pool.get(node.id) is node and self._indices(pool, node) is None:
                self._follow_service()
                self._lose(pool, node, indices)

    def copy_hottest(self, *, is_final: bool) -> None:
        """Give back the most recently used of what RAM has dropped, since the tree is about to lose all pages."""

        def hottest() -> Iterator[LateRun]:
            nodes = [(pool, node) for pool in self._pools for node in pool.nodes()]
            for pool, node in sorted(nodes, key=lambda it: (-it[1].chain.last_used_at, it[1].start)):
                yield from self._runs(pool, node, self._indices(pool, node))

        try:
            self._follow_partitions()
            self._held.copy_hottest(hottest(), is_final=is_final, deadline=math.inf)
        finally:
            self.forget_all()

    def forget_all(self) -> None:
        self._pools, self._is_due = [_Pool(pool.group, pool.part) for pool in self._pools], False
        self._held.release_all()

    def _make_room(self, load_tokens: int) -> None:
        self._follow_partitions()
        self._follow_service()
        for pool in self._pools:
            self._look_ahead(pool, load_tokens)
        if self._is_due:
            self._copy_leaving()

    def _look_ahead(self, pool: _Pool, load_tokens: int) -> None:
        """SGLang evicts a node whole, so a long one needs a longer notice."""
        group = pool.group
        most = int(_MOST_AHEAD * group.pages.num_blocks * group.page_slots)
        ahead = _STATES_AHEAD if group.kind == "recurrent" else min(self._step_tokens, most)
        ahead = max(ahead, load_tokens if group.window is None else 0)
        ready, leaving = self._tree._pool_available(group.component) + sum(map(pool.slots, pool.leaving.values())), []
        for node in pool.held.values():
            if node.attempt and not node.attempt.is_gone:
                continue
            if ready >= max(ahead, min(pool.slots(node), most)):
                break
            ready += pool.slots(node)
            leaving.append(node)
        for node in leaving:
            self._leave(pool, node)

    def _leave(self, pool: _Pool, node: _Node) -> None:
        self._fit_to_tree(pool, node)
        pool.leaving[node.id], node.attempt = node, None
        pool.held.pop(node.id, None)
        self._held.release_undropped(pool.part, node.hashes)
        if self._is_dropped(pool, node) and not self._is_due:
            self._is_due, self._moved_at = True, time.monotonic()

    def _copy_leaving(self) -> None:
        """More than a step's blocks at once would take their slots from RAM."""
        now, runs = time.monotonic(), list[LateRun]()
        due = [(pool, node) for pool in self._pools for node in pool.leaving.values() if self._is_dropped(pool, node)]
        room = dict.fromkeys(self._pools, max(1, self._step_tokens // self._size))
        for pool, node in due:
            if (indices := self._indices(pool, node)) is None:
                self._lose(pool, node, None)
            for run in self._runs(pool, node, indices) if room[pool] > 0 else ():
                dropped = self._held.dropped(pool.part)
                first = run.start + next((at for at, it in enumerate(run.hashes) if it in dropped), 0)
                runs.append(run.between(first, stop := min(run.stop, first + room[pool])))
                room[pool] -= stop - first
        if self._held.copy(runs):
            self._moved_at = now
        elif now > self._moved_at + STALL_SECONDS:
            for pool, node in due:
                self._held.release(pool.part, node.hashes)
        self._is_due = any(self._is_dropped(pool, node) for pool, node in due)

    def _lose(self, pool: _Pool, node: _Node, indices: Any) -> None:
        """Copy what there are slots for, of pages that the tree gives up."""
        pool.pop(node.id)
        try:
            self._held.copy(self._runs(pool, node, indices) if self._is_dropped(pool, node) else ())
        finally:
            self._held.release(pool.part, node.hashes)

    def _recall(self, pool: _Pool, hashes: Sequence[bytes], start: int, disk: protocol.Wanted | None = None) -> None:
        """Stop answering for the nodes that have any of a chain's blocks from `start` on."""
        if wanted := set(filter(self._held.held(pool.part).__contains__, hashes[start:])):
            for node in pool.nodes():
                if node.stop > start and node.chain.hashes[0] == hashes[0] and not wanted.isdisjoint(node.hashes):
                    if disk:
                        node.chain = replace(node.chain, must_be_written=disk.chain.must_be_written)
                        node.is_for_disk = True
                    self._leave(pool, node)

    def _follow_service(self) -> None:
        crossed, wanted = self._held.follow()
        for pool in self._pools:
            unknown = crossed.get(pool.part, set())
            for node in list(pool.leaving.values()) if unknown else ():
                unknown -= set(node.hashes)
                self._leave(pool, node)
            self._held.release(pool.part, unknown)
            for notice in (it for it in wanted if it.part == pool.part):
                self._recall(pool, notice.chain.hashes, notice.start, notice)

    def _follow_partitions(self) -> None:
        """KV that a purge, an audit, the off switch or new weights have left behind is never copied again."""
        if self._partition_count != self._partitions.count:
            self._partition_count = self._partitions.count
            for pool in self._pools:
                for node in (it for it in pool.nodes() if not self._is_current(it.chain)):
                    self._lose(pool, node, None)

    def _is_current(self, chain: Chain) -> bool:
        return bool(chain) and self._partitions.of(labels_of(chain), is_set_apart=False).began_at == chain.computed_at

    def _is_dropped(self, pool: _Pool, node: _Node) -> bool:
        dropped = self._held.dropped(pool.part)
        return bool(dropped) and any(map(dropped.__contains__, node.hashes))

    def _fit_to_tree(self, pool: _Pool, node: _Node) -> None:
        """Pass the blocks that a split has taken from a node on to its new ancestors."""
        *ancestors, own = self._tree.tree_core.collect_path_info([node.id])[0]
        if pool.group.kind == "recurrent" or (first := min(own.path_start // self._size, node.stop)) <= node.start:
            return
        unclaimed = set(node.chain.hashes[node.start : first])
        for info in reversed(ancestors):
            start, end = self._blocks_of(pool, info)
            start, stop = max(start, node.start), min(end, first)
            if start < stop and not pool.get(info.node_id):
                pool.held[info.node_id] = replace(node, id=info.node_id, start=start, stop=stop, end=end)
            if ancestor := pool.get(info.node_id):
                unclaimed.difference_update(ancestor.hashes)
        self._held.release(pool.part, unclaimed)
        node.start = first

    def _blocks_of(self, pool: _Pool, info: Any) -> tuple[int, int]:
        """A block of attention belongs to the node that has its last token."""
        group, stop = pool.group, info.path_end // self._size
        if group.window is None:
            return info.path_start // self._size, stop
        value = self._tree.tree_core.get_component_device_value(info.node_id, group.component)
        return (stop if value is None or info.path_end % self._size else stop - len(value) // group.page_slots), stop

    def _indices(self, pool: _Pool, node: _Node) -> Any:
        """SGLang's indices of the node's window or state, which may be gone, or of the whole path's attention."""
        if pool.group.window is None:
            return self._tree.path_device_indices(node.id)
        return self._tree.tree_core.get_component_device_value(node.id, pool.group.component)

    def _runs(self, pool: _Pool, node: _Node, indices: Any) -> Iterable[LateRun]:
        if indices is None:
            return ()
        group, each = pool.group, pool.group.kept * pool.group.page_slots
        first = 0 if group.window is None else node.end - len(indices) // each
        if (start := max(node.start, first)) >= node.stop:
            return ()
        own = indices[(start - first) * each : (node.stop - first) * each : group.page_slots]
        chain = replace(node.chain, last_used_at=0) if node.is_for_disk else node.chain
        return [LateRun(chain, pool.part, start, node.stop, group.pages, (own // group.page_slots).tolist())]
