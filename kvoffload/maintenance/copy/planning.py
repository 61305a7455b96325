"""Decides for every block at the source whether it is copied, from the hottest chain to the coldest."""

import bisect
import math
from collections.abc import Sequence

import msgspec

from kvoffload.format.header import (
    CHECKPOINT_PACK_BLOCKS,
    MAX_LABEL_LENGTH,
    PACK_BLOCKS,
    PACK_BYTES,
    TAG_BYTES,
    round_up,
)
from kvoffload.keys.hashing import HASH_BYTES, TOKEN_BYTES
from kvoffload.maintenance.copy.block_table import (
    COPIED,
    PRESENT,
    BlockLocation,
    BlockTable,
    ChainEnd,
    CopySide,
    CopyTask,
)
from kvoffload.maintenance.copy.ends import Conversion, Destination, Route

_HEADER_BYTES = 512  # without its blocks and its adapter
_HEADER_BYTES_PER_BLOCK = HASH_BYTES + 8

_Holders = dict[tuple[int, int], BlockLocation]


def origin_after(earlier: str, origin: str | None) -> str:
    """Add a migration to a pack's origin, which names all that it went through so that a purge of any finds it."""
    steps = [step for step in (*earlier.split("+"), origin) if step and step != "engine"]
    return "+".join(dict.fromkeys(steps))[-MAX_LABEL_LENGTH:] or "engine"


class Planner:
    """Fills a `BlockTable` with a decision for each block, and the tasks that copy them."""

    def __init__(
        self,
        table: BlockTable,
        routes: Sequence[Route],
        destination: Destination,
        *,
        origin: str | None,
        room: int | None,
        hottest: int | None,
    ) -> None:
        """`hottest` bounds the KV that is chosen, present or not, so that a second run chooses the same."""
        self._table, self._routes, self._destination, self._origin = table, routes, destination, origin
        self._room = math.inf if room is None else room
        self._hottest = math.inf if hottest is None else hottest
        self._pack_bytes = PACK_BYTES if room is None else min(PACK_BYTES, max(room // 4, PACK_BYTES // 16))
        self._keeps_tokens = destination.keeps_tokens()
        self._open: dict[int, CopyTask] = {}

    def plan(self) -> None:
        for tip in self._table.hottest_chains():
            last = self._table.segment(tip.segment).header.hash_at(tip.stop - 1)
            if self._table.decision(tip.route, last) is None:
                self._plan_chain(tip)

    def _plan_chain(self, tip: ChainEnd) -> None:
        table, route = self._table, self._routes[tip.route]
        hashes, known = table.hashes(tip)
        start = bisect.bisect(
            range(len(hashes)), False, known, key=lambda at: not table.decision(tip.route, hashes[at])
        )
        parent = table.decision(tip.route, hashes[start - 1]) if start > known else None
        is_chained = any(map(route.is_chained, route.conversions))
        inherited = parent.name if parent and parent.ends_chain else "no_parent" if known and is_chained else None
        decisions, stop = [], start
        for depth in range(start, len(hashes)):
            holders = table.holders(tip.route, hashes[depth])
            decision, size = (inherited, 0) if inherited else self._plan_block(tip, depth, holders)
            if decision in (COPIED, PRESENT):
                stop = depth + 1
            elif is_chained:
                inherited = decision
            decisions.append((hashes[depth], decision, size, inherited is not None))
        table.decide(tip.route, decisions)
        while self._open:
            table.add_task(self._open.popitem()[1])
        if stop > start:
            table.add_path(tip, stop)

    def _plan_block(self, tip: ChainEnd, depth: int, holders: _Holders) -> tuple[str, int]:
        route, steps, chosen_bytes = self._routes[tip.route], [], 0
        for number, conversion in enumerate(route.conversions):
            missing = tuple(part for part in conversion.targets if (CopySide.TARGET, part) not in holders)
            places = tuple(place for part in conversion.sources if (place := holders.get((CopySide.SOURCE, part))))
            is_whole = len(places) == len(conversion.sources)
            if missing and not is_whole and route.is_chained(conversion):
                return "incomplete", 0
            if is_whole or not missing:
                chosen_bytes += sum(route.target.parts[part].block_bytes for part in conversion.targets)
            if missing and is_whole:
                steps.append(self._step(CopyTask(tip, number, depth, depth + 1, places, missing), conversion))
        if not chosen_bytes:
            return "incomplete", 0
        if any(task.stop == task.start + 1 and self._is_barred(task) for task, _ in steps):
            return "purged", 0
        # Once a block does not fit, no colder one is taken in its place.
        self._hottest -= chosen_bytes
        if not steps:
            return PRESENT, 0
        if self._hottest < 0:
            return "not_hottest", 0
        self._room -= sum(cost for _, cost in steps)
        if self._room < 0:
            return "no_room", 0
        for task, _ in steps:
            if (earlier := self._open.get(task.conversion)) and earlier.start != task.start:
                self._table.add_task(earlier)
            self._open[task.conversion] = task
        return COPIED, sum(route.target.parts[part].block_bytes for task, _ in steps for part in task.targets)

    def _step(self, block: CopyTask, conversion: Conversion) -> tuple[CopyTask, int]:
        """The conversion's open task with this block added, or else the block alone; and the disk space that adds."""
        route, task = self._routes[block.tip.route], self._open.get(block.conversion)
        if task is not None and (task.stop, task.targets) == (block.start, block.targets):
            blocks = task.stop - task.start
            widest = max(route.target.parts[part].block_bytes for part in task.targets)
            most = min(
                PACK_BLOCKS if route.is_chained(conversion) else CHECKPOINT_PACK_BLOCKS, self._pack_bytes // widest
            )
            pairs = zip(task.sources, block.sources, strict=True)
            if blocks < most and all((a.segment, a.position + blocks) == (b.segment, b.position) for a, b in pairs):
                longer = CopyTask(task.tip, task.conversion, task.start, block.stop, task.sources, task.targets)
                return longer, self._disk_bytes(longer) - self._disk_bytes(task)
        return block, self._disk_bytes(block)

    def _disk_bytes(self, task: CopyTask) -> int:
        header, blocks = self._table.segment(task.sources[0].segment).header, task.stop - task.start
        tokens = TOKEN_BYTES * header.block_tokens if self._keeps_tokens and header.has_tokens else 0
        labels = len(header.adapter or "") + len(header.adapter_digest or "") + len(header.tenant or "")
        head = round_up(_HEADER_BYTES + labels + blocks * (_HEADER_BYTES_PER_BLOCK + tokens))
        parts = self._routes[task.tip.route].target.parts
        tag = TAG_BYTES if self._destination.is_encrypted() else 0
        return sum(head + round_up(blocks * (parts[part].block_bytes + tag)) for part in task.targets)

    def _is_barred(self, task: CopyTask) -> bool:
        target = self._routes[task.tip.route].target
        return any(
            self._destination.bars(
                msgspec.structs.replace(header, namespace=target.id, origin=origin_after(header.origin, self._origin))
            )
            for header in (self._table.segment(place.segment).header for place in task.sources)
        )
