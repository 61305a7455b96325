"""A plan to copy blocks, and its execution: tasks are read and written side by side, and published in order."""

import collections
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kvoffload.errors import StoreError
from kvoffload.keys import Chain, Lora
from kvoffload.keys.hashing import TOKEN_BYTES
from kvoffload.maintenance.copy.block_table import COPIED, PRESENT, BlockTable, CopyTask
from kvoffload.maintenance.copy.ends import Destination, Progress, Route, Source
from kvoffload.maintenance.copy.planning import Planner, origin_after
from kvoffload.maintenance.copy.report import CopyReport
from kvoffload.tiers.disk.commit import SaveDroppedError

_TASKS_AT_ONCE = 4


class CopyJob:
    """A planned copy of the hottest blocks that fit from a source to a destination."""

    def __init__(
        self,
        table: BlockTable,
        routes: Sequence[Route],
        source: Source,
        destination: Destination,
        *,
        origin: str | None,
        hottest: int | None = None,
        freed_bytes: int = 0,
    ) -> None:
        """Makes the plan, and changes nothing. `freed_bytes` are those that the caller deletes on the way."""
        self._table, self._routes, self._origin = table, routes, origin
        self._source, self._destination = source, destination
        room = None if (free := destination.room()) is None else free + freed_bytes
        Planner(table, routes, destination, origin=origin, room=room, hottest=hottest).plan()

    def report(self) -> CopyReport:
        """Return what the plan would do or, after `apply`, what was done."""
        totals = self._table.totals()
        (blocks, size), (present, _) = totals.pop(COPIED, (0, 0)), totals.pop(PRESENT, (0, 0))
        dropped = {reason: count for reason, (count, _) in totals.items()}
        return CopyReport(blocks, size, present, dropped, [route.target.id for route in self._routes], self._origin)

    def apply(self, progress: Progress, pause: Callable[[int], None] | None = None, bytes_between: int = 0) -> None:
        """Copy the blocks. Every `bytes_between`, `pause` gets the number of the last task that is published."""
        total, done, paused_at = self.report().bytes, 0, 0
        under_way: collections.deque[Future[int]] = collections.deque()
        hashes_of = functools.lru_cache(1)(lambda tip: tuple(self._table.hashes(tip)[0]))

        def finish(leaving: int) -> None:
            nonlocal done
            while len(under_way) > leaving:
                done += under_way.popleft().result()
                progress(done, total)

        with ThreadPoolExecutor(_TASKS_AT_ONCE, "kvoffload-copy") as pool:
            previous = None
            for number, task in self._table.tasks():
                previous = pool.submit(self._run_task, task, hashes_of(task.tip), previous)
                under_way.append(previous)
                finish(_TASKS_AT_ONCE - 1)
                if pause and done - paused_at >= bytes_between:
                    finish(0)
                    pause(number)
                    paused_at = done
            finish(0)
        # The hottest went first, which would also make them the first to be evicted.
        for tip, stop in self._table.coldest_paths() if done else ():
            self._destination.touch(Chain(self._routes[tip.route].target, hashes_of(tip)[:stop]))

    def _run_task(self, task: CopyTask, hashes: tuple[bytes, ...], previous: Future[int] | None) -> int:
        route, count = self._routes[task.tip.route], task.stop - task.start
        conversion = route.conversions[task.conversion]

        def wait_for_previous() -> None:
            if previous is not None:
                previous.result()

        def wait_for_turn() -> None:
            wait_for_previous()
            parent = self._table.decision(task.tip.route, hashes[task.start - 1]) if task.start else None
            if parent and parent.ends_chain:
                raise SaveDroppedError("no_parent")

        readings = [
            self._source.read(self._table.segment(place.segment), place.position, place.position + count)
            for place in task.sources
        ]
        shortest = min(readings, key=lambda reading: len(reading.blocks))
        valid, reason = len(shortest.blocks), shortest.shortfall
        if valid:
            chain = self._chain(task, hashes[: task.start + valid], readings[0].tokens)
            converted = dict(
                zip(conversion.targets, conversion.convert([r.blocks[:valid] for r in readings]), strict=True)
            )
            try:
                for part in task.targets:
                    self._destination.put(chain, part, task.start, converted[part], wait_for_turn)
            except SaveDroppedError as dropped:
                if dropped.reason == "disk_full":
                    raise StoreError("the filesystem is at its floor of free space: make room and run again") from None
                valid, reason = 0, dropped.reason
        wait_for_previous()
        self._table.mark_dropped(
            task.tip.route, hashes[task.start + valid : task.stop], reason, ends_chain=route.is_chained(conversion)
        )
        return count * sum(route.target.parts[part].block_bytes for part in task.targets)

    def _chain(self, task: CopyTask, hashes: tuple[bytes, ...], segment_tokens: bytes) -> Chain:
        headers = [self._table.segment(place.segment).header for place in task.sources]
        first = headers[0]
        return Chain(
            self._routes[task.tip.route].target,
            hashes,
            lora=Lora(first.adapter or "", first.adapter_digest) if first.adapter_digest else None,
            tenant=first.tenant,
            tokens=bytes(first.depth * first.block_tokens * TOKEN_BYTES) + segment_tokens if segment_tokens else None,
            has_media=first.has_media,
            # Never later than now, or another machine's clock could put it beyond the reach of a purge.
            computed_at=min(time.time_ns(), *(header.computed_at for header in headers)),
            origin=origin_after("+".join(header.origin for header in headers), self._origin),
        )
