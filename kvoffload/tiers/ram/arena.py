"""The host memory behind staging and the RAM tier: segments of equal slots, under one budget.

A slot holds one block. A segment belongs to one namespace, rank and block size, so any free slot of a pool serves any
save into it, and a worker maps only its own model's KV. A slot is free again only when the last reference to it is
gone, so a late read or a slow copy can never write into bytes that have been given to another block.
"""

import collections
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kvoffload.format.header import PACK_BYTES
from kvoffload.keys import Namespace
from kvoffload.tiers.ram.mapping import Mapping, create_shared_memory
from kvoffload.tiers.ram.slots import SlotRun, SlotSet
from kvoffload.transfer.host import HostBlocks, ScatteredBlocks
from kvoffload.units import MIB

_USUAL_SEGMENT_BYTES = 128 * MIB  # at most, since a segment is pinned, and emptied for another pool, as a whole
_MOST_SEGMENTS = 4096  # each takes a descriptor
_MOST_SLOTS = 2**16  # of a segment


class Pool(NamedTuple):
    """Names the segments whose slots can stand in for each other."""

    namespace: str
    rank: int
    block_bytes: int

    @classmethod
    def of(cls, namespace: Namespace, part: int) -> "Pool":
        return cls(namespace.id, namespace.parts[part].rank, namespace.parts[part].block_bytes)


def slots_by_pool(namespace: Namespace, rank: int | None, nbytes: int) -> dict[Pool, int]:
    """Divide bytes among a rank's pools, so that they last for equally many tokens."""
    pools = collections.Counter(Pool.of(namespace, at) for at, part in enumerate(namespace.parts) if part.rank == rank)
    all_bytes = sum(pool.block_bytes * count for pool, count in pools.items())
    return {pool: max(1, nbytes * count // all_bytes) for pool, count in pools.items()}


class Segment:
    def __init__(self, number: int, pool: Pool, slots: int, *, is_shared: bool) -> None:
        """One that `is_shared` has a `descriptor`, through which other processes map it."""
        self.number, self.pool, self.slots, self.size = number, pool, slots, slots * pool.block_bytes
        self.taken = 0  # slots
        self.retired_at: float | None = None  # from then on it gives out no slot, and goes once all are back
        self.descriptor = create_shared_memory(self.size) if is_shared else -1
        if is_shared:
            weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.memory = Mapping(self.size, self.descriptor)


class Extent:
    """Neighbouring slots, which go back to the arena when this object dies."""

    __slots__ = ("_halves", "_returned", "run", "segment", "size")

    def __init__(self, returned: collections.deque[SlotRun], segment: Segment, run: SlotRun) -> None:
        self._returned, self.segment, self.run = returned, segment, run
        self.size = (run.stop - run.start) * segment.pool.block_bytes
        self._halves: tuple[Extent, Extent] | None = None

    def split(self, slots: int) -> tuple["Extent", "Extent"]:
        """Two extents that go back on their own, once nobody refers to this one either. It can be split once."""
        assert self._halves is None
        number, start, stop = self.run
        self._halves = (
            Extent(self._returned, self.segment, SlotRun(number, start, start + slots)),
            Extent(self._returned, self.segment, SlotRun(number, start + slots, stop)),
        )
        return self._halves

    def __del__(self) -> None:
        # This runs wherever the last reference dies, perhaps under the arena's own lock, so it only appends.
        if self._halves is None:
            self._returned.append(self.run)


class Arena:
    def __init__(self, ram_size: int, staging_size: int, *, is_shared: bool = False) -> None:
        self.segments: dict[int, Segment] = {}
        self.version = 0  # changes when a segment comes or goes
        self.mapped = 0  # bytes
        self.on_new_segment: Callable[[Segment], None] = lambda segment: None
        self._is_shared, self._numbers = is_shared, itertools.count()
        self._free: collections.defaultdict[Pool, SlotSet] = collections.defaultdict(SlotSet)
        self._empty: dict[int, Segment] = {}
        self._returned: collections.deque[SlotRun] = collections.deque()
        self._used = 0
        self._lock = threading.Lock()
        self.resize(ram_size, staging_size)

    def resize(self, ram_size: int, staging_size: int) -> None:
        self.size = ram_size + staging_size
        one_save = min(PACK_BYTES, staging_size // 4)
        self.segment_bytes = max(one_save, min(staging_size // 16, _USUAL_SEGMENT_BYTES), self.size // _MOST_SEGMENTS)

    def used(self) -> int:
        """The bytes of all slots that are taken."""
        with self._lock:
            self._collect()
            return self._used

    def take(self, pool: Pool, count: int, *, may_grow: bool = True) -> list[SlotRun] | None:
        """Take this many slots, in as few runs as the budget allows, or none. They stay taken until `give_back`."""
        with self._lock:
            self._collect()
            if (run := self._free[pool].take_run(count)) is None:
                while may_grow and self._grow(pool) and (run := self._free[pool].take_run(count)) is None:
                    if self._free[pool].count >= count:
                        break
                if not run and self._free[pool].count < count:
                    return None
            runs = [run] if run else self._free[pool].take(count)
            for number, start, stop in runs:
                self.segments[number].taken += stop - start
                self._empty.pop(number, None)
            self._used += count * pool.block_bytes
            return runs

    def keep_free(self, pool: Pool, count: int) -> list[Segment]:
        """Grow until this many slots are free, within what no pool has mapped. Return the segments next in turn."""
        with self._lock:
            self._collect()
            with contextlib.suppress(OSError):  # whoever needs the slots will report that
                while self._free[pool].count < count and self._add_segment(pool):
                    pass
            return [self.segments[number] for number in self._free[pool].next_segments(count)]

    def give_back(self, runs: Iterable[SlotRun]) -> None:
        self._returned.extend(runs)

    def blocks_in(self, runs: Iterable[SlotRun], start: int) -> ScatteredBlocks:
        """Make taken slots the memory of a chain's blocks from `start` on. They give themselves back."""
        pieces = []
        for run in runs:
            segment, stop = self.segments[run.segment], start + run.stop - run.start
            size, extent = segment.pool.block_bytes, Extent(self._returned, segment, run)
            pieces.append(HostBlocks(start, stop, size, segment.memory.address + run.start * size, extent))
            start = stop
        return ScatteredBlocks(pieces)

    def free_bytes(self) -> dict[Pool, int]:
        with self._lock:
            self._collect()
            return {pool: free.count * pool.block_bytes for pool, free in self._free.items() if free.count}

    def retire(self, segment: Segment) -> None:
        """Give out no more of a segment's slots, so that its memory can go to another pool."""
        with self._lock:
            if segment.number in self.segments:
                segment.retired_at = time.monotonic()
                self._free[segment.pool].remove_segment(segment.number)
                if not segment.taken:
                    self._release(segment)

    def release_empty(self, down_to: int) -> None:
        """Let go of segments that hold nothing, until at most this many bytes are mapped."""
        with self._lock:
            self._collect()
            self._release_empty(down_to, None)

    def _grow(self, pool: Pool) -> bool:
        self._release_empty(self.size - self._slots_per_segment(pool) * pool.block_bytes, pool)
        return self._add_segment(pool)

    def _slots_per_segment(self, pool: Pool) -> int:
        return min(max(1, self.segment_bytes // pool.block_bytes), _MOST_SLOTS)

    def _add_segment(self, pool: Pool) -> bool:
        if (slots := min(self._slots_per_segment(pool), (self.size - self.mapped) // pool.block_bytes)) <= 0:
            return False
        segment = Segment(next(self._numbers), pool, slots, is_shared=self._is_shared)
        self.segments[segment.number] = self._empty[segment.number] = segment
        self.mapped, self.version = self.mapped + segment.size, self.version + 1
        self._free[pool].add(SlotRun(segment.number, 0, slots))
        self.on_new_segment(segment)
        return True

    def _release_empty(self, down_to: int, spared: Pool | None) -> None:
        for segment in list(self._empty.values()) if self.mapped > down_to else ():
            if self.mapped > down_to and segment.pool != spared:
                self._release(segment)

    def _release(self, segment: Segment) -> None:
        del self.segments[segment.number]
        self._empty.pop(segment.number, None)
        self._free[segment.pool].remove_segment(segment.number)
        if not self._free[segment.pool].count:
            del self._free[segment.pool]
        self.mapped, self.version = self.mapped - segment.size, self.version + 1

    def _collect(self) -> None:
        while self._returned:
            run = self._returned.popleft()
            segment = self.segments[run.segment]
            segment.taken -= run.stop - run.start
            self._used -= (run.stop - run.start) * segment.pool.block_bytes
            if segment.retired_at is None:
                self._free[segment.pool].add(run)
                if not segment.taken:
                    self._empty[segment.number] = segment
            elif not segment.taken:
                self._release(segment)
