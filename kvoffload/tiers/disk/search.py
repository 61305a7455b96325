"""Finds a chain's blocks in the index, with one read per pack."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvoffload.format.header import CHECKPOINT_PACK_BLOCKS, PAGE_BYTES, longest_pack, round_up
from kvoffload.keys import Chain
from kvoffload.policy.verdict import Ranks, rank_at
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.entry import Entry, entry_key
from kvoffload.tiers.tier import Holdings


class Run(NamedTuple):
    """Blocks [start, stop) of a chain, all in one pack."""

    entry: Entry
    start: int
    stop: int

    @property
    def positions(self) -> tuple[int, int]:
        """The run's range, counted from the beginning of its pack."""
        return self.start - self.entry.header.depth, self.stop - self.entry.header.depth

    @property
    def file_range(self) -> tuple[int, int, int]:
        """The offset of the file's page in which its bytes begin, how far into that page, and how many they are."""
        begin, end = (self.entry.payload_offset + self.entry.header.payload_bytes(blocks) for blocks in self.positions)
        return begin - begin % PAGE_BYTES, begin % PAGE_BYTES, end - begin

    @property
    def page_bytes(self) -> int:
        """The size of a direct read of its bytes."""
        return round_up(sum(self.file_range[1:]))


class Search(Holdings):
    """What the index holds of one chain, within one snapshot."""

    def __init__(self, tables: Tables, chain: Chain, visible: Callable[[Entry], int]) -> None:
        """`visible` says how many leading blocks of a pack may be served."""
        super().__init__(chain)
        self._tables, self._visible = tables, visible
        self._found: dict[tuple[int, int], Run | None] = {}
        self._walks_from: dict[int, int] = {}  # by part, where that is not the chain's first block

    def skip_used(self, used_at: int, ranks: Ranks, block: int, stride: int) -> None:
        """Begins each later walk at a pack shortly before `block` that has this time and rank, or a later and higher.

        The caller knows that such a pack has all its parents. A long prompt's packs then cost the same as a short's.
        """
        for part in range(len(self._parts)):
            for run in self._shortly_before(part, block, stride) or ():
                head, rank = run.entry.ranked()[0]
                if head.used_at >= used_at and rank >= rank_at(ranks, run.start):
                    self._walks_from[part] = run.start
                    break

    def guess_missing(self, part: int, start: int, stop: int) -> int:
        """Return the first missing block from `start` on, taking those before it for granted."""
        if self._pack(part, start):
            self._walks_from[part] = start
        elif (nearby := self._shortly_before(part, start + 1, stop - start)) is not None:
            self._walks_from[part] = next((run.start for run in nearby), start)
        return max(start, self.first_missing(part, start, stop))

    def first_missing(self, part: int, start: int, stop: int) -> int:
        start = 0 if self._parts[part].window is None else start
        runs = self.runs(part, start, stop)
        return runs[-1].stop if runs else start

    def runs(self, part: int, start: int, stop: int) -> list[Run]:
        """The unbroken runs of this part from `start` towards `stop`."""
        is_sparse = self._parts[part].window is not None
        runs, position = [], start if is_sparse else self._walks_from.get(part, 0)
        while position < stop:
            if not (run := self._covering(part, position) if is_sparse else self._pack(part, position)):
                break
            if run.stop > start:
                runs.append(Run(run.entry, max(position, start), min(run.stop, stop)))
            position = run.stop
        return runs

    def run_end(self, part: int, depth: int) -> int:
        return run.stop if (run := self._pack(part, depth)) else depth

    def needed(self, blocks: int) -> list[Run]:
        """The runs of all parts that a hit of this many blocks reads, as far as they exist."""
        starts = [self._chain.first_read(part, blocks) for part in range(len(self._parts))]
        return [run for part, start in enumerate(starts) for run in self.runs(part, start, blocks)]

    def _pack(self, part: int, depth: int) -> Run | None:
        """The run in the pack that begins at this block, as it was when this search first asked."""
        if (part, depth) not in self._found:
            self._found[part, depth] = self._read_pack(part, depth)
        return self._found[part, depth]

    def _read_pack(self, part: int, depth: int) -> Run | None:
        entry = self._tables.entry(entry_key(self._chain.hashes[depth], self._chain.namespace.id, part))
        if entry is None or (entry.header.depth, entry.header.block_bytes) != (depth, self._parts[part].block_bytes):
            return None
        blocks = min(entry.matching(self._chain.hashes), self._visible(entry))
        return Run(entry, depth, depth + blocks) if blocks else None

    def _shortly_before(self, part: int, block: int, stride: int) -> Iterator[Run] | None:
        """The packs that begin within a pack's length before it, the nearest first. None if a walk takes less.

        `stride` is the likely length of a pack.
        """
        spec = self._parts[part]
        longest = longest_pack(spec)
        if spec.window is not None or block <= longest * min(longest, max(1, stride)):
            return None
        return filter(None, (self._pack(part, depth) for depth in reversed(range(block - longest, block))))

    def _covering(self, part: int, position: int) -> Run | None:
        for depth in range(position, max(-1, position - CHECKPOINT_PACK_BLOCKS), -1):
            if (run := self._pack(part, depth)) and run.stop > position:
                return run
        return None
