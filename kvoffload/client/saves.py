"""A worker's saves: it copies blocks into the empty slots that it holds, and tells the service what is there."""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

import msgspec

from kvoffload.client.connection import Connection
from kvoffload.client.segments import Segments
from kvoffload.format.comparison import Finding
from kvoffload.keys import Chain
from kvoffload.service import protocol
from kvoffload.service.audits import Computed
from kvoffload.service.saves import SaveRange
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.ram.arena import Pool
from kvoffload.tiers.ram.slots import SlotRun, SlotSet
from kvoffload.transfer.host import Copy, HostBlocks

Fill = Callable[[list[list[HostBlocks]]], Copy]
"""Starts one copy into each run's pieces."""


class Saves:
    def __init__(self, connection: Connection, segments: Segments, landing: ThreadPool, counters: Counters) -> None:
        """`landing` is one thread, which waits for copies in the order in which they were started."""
        self._connection, self._segments, self._landing, self._counters = connection, segments, landing, counters
        self.namespace_id: str | None = None  # whose slots it holds
        self._slots: defaultdict[Pool, SlotSet] = defaultdict(SlotSet)
        self._most_held: Counter[Pool] = Counter()
        self._unpinned: list[SlotRun] = []
        self._unlanded = 0
        connection.on(protocol.EmptySlots, self._receive_slots)
        connection.on(protocol.TooManySlots, self._give_back_excess)

    def gather(
        self,
        wanted: Sequence[SaveRange],
        fill: Fill,
        is_valid: Callable[[], bool] | None,
        spared: Collection[object],
        ram_size: int,
        keep_tokens: bool,
        may_shed: bool,
    ) -> list[int]:
        """Save with one copy. Return how far there were slots for each run.

        `is_valid` is asked on another thread once the blocks have landed, and may still refuse them all. `may_shed`
        gives up queued writes for room, but no `spared` owner's, so that a prompt's end does not cost its beginning.
        """
        connection, sizes = self._connection, [run.chain.namespace.parts[run.part].block_bytes for run in wanted]
        with connection.lock:
            connection.receive()
            if not connection.is_open:
                return [run.start for run in wanted]
            runs, pieces, reached = self._plan(wanted)
            connection.hold()
        try:
            copy = fill(pieces) if runs else None
        except BaseException:
            connection.send(protocol.GiveBack([slots for run in runs for slots in run.slots]))
            connection.let_go()
            raise
        has_landed = copy is None or not (is_valid or self._unlanded or not self._has_ended_well(copy))
        used = sorted({run.chain for run in runs})
        for run in runs:
            run.chain = used.index(run.chain)
        message = protocol.Save(
            next(connection.numbers),
            [connection.wire(wanted[place].chain, with_tokens=keep_tokens) for place in used],
            runs,
            has_landed,
            wanted_bytes=sum((run.stop - run.start) * size for run, size in zip(wanted, sizes, strict=True)),
            may_shed=may_shed and any(at * size < ram_size for at, size in zip(reached, sizes, strict=True)),
            spared=[hash(owner) for owner in spared],
        )
        connection.send(message)
        if has_landed or copy is None:
            connection.let_go()
        else:
            with connection.lock:
                self._unlanded += 1
            self._landing.submit(lambda: self._land(message.number, copy, is_valid, pieces))
        return reached

    def start_audit(self, chain: Chain, parts: Sequence[Computed]) -> Future[Finding]:
        """Copy the chain's last block out, and have the service compare it with the stored one."""
        connection, future = self._connection, Future[Finding]()
        parts = [it for it in parts if it.layout.is_readable]
        pools = [Pool.of(chain.namespace, it.part) for it in parts]
        with connection.lock:
            connection.receive()
            self._admit_pinned()
            if not (parts and connection.is_open and all(self._slots[it].count >= pools.count(it) for it in pools)):
                future.set_result(Finding())
                return future
            slots = [self._slots[pool].take(1)[0] for pool in pools]
            blocks = [self._segments.blocks_in(slot, len(chain) - 1) for slot in slots]
            connection.hold()
        copies: list[Copy] = []

        def note_reply(reply: Future[object]) -> None:
            future.set_result(msgspec.convert(reply.result(), Finding) if reply.result() else Finding())

        def send() -> None:
            try:
                if [self._has_ended_well(copy, waits=True) for copy in copies] == [True] * len(blocks):
                    named = [(it.part, it.layout, slot) for it, slot in zip(parts, slots, strict=True)]
                    wire = connection.wire(chain)
                    connection.call(lambda number: protocol.Audit(number, wire, named)).add_done_callback(note_reply)
                else:
                    connection.send(protocol.GiveBack(slots))
                    future.set_result(Finding())
            finally:
                connection.let_go()

        try:
            for computed, block in zip(parts, blocks, strict=True):
                copies.append(computed.fill(block))
        finally:
            self._landing.submit(send)
        return future

    def await_landings(self, seconds: float | None) -> bool:
        landed = threading.Event()
        return not self._unlanded or (self._landing.submit(landed.set) and landed.wait(seconds))

    def _plan(self, wanted: Sequence[SaveRange]) -> tuple[list[protocol.SavedRun], list[list[HostBlocks]], list[int]]:
        self._admit_pinned()
        runs, reached = [], [run.stop for run in wanted]
        pieces: list[list[HostBlocks]] = [[] for _ in wanted]
        left_out: set[tuple[int, bytes]] = set()
        for place, (chain, part, start, stop, step, owner) in enumerate(wanted):
            # The disk takes no block before its parent.
            is_chained = chain.namespace.parts[part].window is None
            if is_chained and any(at <= start and chain.hashes[at] == it for at, it in left_out):
                reached[place] = start
                continue
            held = self._slots[pool := Pool.of(chain.namespace, part)]
            for first in range(start, stop, step := max(1, min(step, self._most_held[pool]))):
                if held.count < (count := min(step, stop - first)):
                    reached[place] = first
                    left_out.add((first, chain.hashes[first]))
                    break
                runs.append(protocol.SavedRun(place, part, first, slots := held.take(count), hash(owner)))
                firsts = itertools.accumulate((it.stop - it.start for it in slots), initial=first)
                pieces[place] += map(self._segments.blocks_in, slots, firsts)
                pieces[place][-1].owner.expect_copies()
        return runs, pieces, reached

    def _land(self, number: int, copy: Copy, is_valid: Callable[[], bool] | None, memory: object) -> None:
        """`memory` stays mapped until the copy has ended."""
        is_good = False
        try:
            is_good = self._has_ended_well(copy, waits=True) and (not is_valid or is_valid())
        finally:
            with self._connection.lock:
                self._connection.send(protocol.Landed(number, is_good))
                self._unlanded -= 1
            self._connection.let_go()

    def _has_ended_well(self, copy: Copy, *, waits: bool = False) -> bool:
        try:
            if not (waits or copy.has_ended()):
                return False
            copy.wait()
        except Exception as error:
            if waits:
                self._counters.warn("dropped_saves.error", f"a save failed: {error}")
            return False
        return True

    def _receive_slots(self, message: protocol.EmptySlots) -> None:
        if message.namespace != self.namespace_id:
            unused = [*self._unpinned, *(run for held in self._slots.values() for run in held.take(held.count))]
            self._connection.send(protocol.GiveBack(unused))
            self.namespace_id, self._unpinned = message.namespace, []
            self._slots.clear()
            self._most_held.clear()
        self._unpinned += message.slots
        self._admit_pinned()

    def _give_back_excess(self, message: protocol.TooManySlots) -> None:
        held = self._slots[pool := message.pool]
        unpinned = [run for run in self._unpinned if self._segments[run.segment].pool == pool]
        self._unpinned = [run for run in self._unpinned if self._segments[run.segment].pool != pool]
        self._most_held[pool] = min(self._most_held[pool], message.keep)
        self._connection.send(protocol.GiveBack([*unpinned, *held.take(held.count - message.keep)]))

    def _admit_pinned(self) -> None:
        waiting = []
        for run in self._unpinned:
            if (segment := self._segments[run.segment]).is_ready.is_set():
                (held := self._slots[segment.pool]).add(run)
                self._most_held[segment.pool] = max(self._most_held[segment.pool], held.count)
            else:
                waiting.append(run)
        self._unpinned = waiting
        self._segments.are_ready(self._segments[run.segment] for run in waiting)
