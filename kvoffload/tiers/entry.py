"""What the index knows of a pack: its header, how much of it is left, and when each stretch was last used."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kvoffload.format.header import Header, round_up
from kvoffload.policy.verdict import Ranks, rank_at


class Stretch(NamedTuple):
    """Blocks of a pack, from the end of the stretch before up to position `end`, that share a history."""

    end: int
    used_at: int
    hits: int


class Entry(msgspec.Struct, frozen=True, array_like=True):
    header: Header
    payload_offset: int
    stretches: tuple[Stretch, ...]  # from head to tail, so never getting more recent
    ranks: tuple[int, ...] = ()  # one for each stretch, or none

    def __post_init__(self) -> None:
        end = 0
        for stretch in self.stretches:
            if not (end < stretch.end and 0 <= stretch.used_at < 2**63):
                raise ValueError("its history is out of order")
            end = stretch.end
        if self.ranks and (len(self.ranks) != len(self.stretches) or not all(0 <= it < 2**64 for it in self.ranks)):
            raise ValueError("its ranks do not fit its history")
        if not 0 < end <= self.header.blocks or not 0 <= self.payload_offset < 2**32:
            raise ValueError("it lists blocks that the pack does not have")

    @property
    def key(self) -> bytes:
        return entry_key(self.header.hash_at(0), self.header.namespace, self.header.part)

    @property
    def blocks(self) -> int:
        return self.stretches[-1].end

    def file_bytes(self, blocks: int | None = None) -> int:
        """The length of the file, or what it would be if cut to `blocks`."""
        blocks = self.blocks if blocks is None else blocks
        return self.payload_offset + self.header.payload_bytes(blocks) if blocks else 0

    def disk_bytes(self, blocks: int | None = None) -> int:
        return round_up(self.file_bytes(blocks))

    def used_after(self, time_ns: int) -> int:
        """How many leading blocks were used later than this."""
        return max((stretch.end for stretch in self.stretches if stretch.used_at > time_ns), default=0)

    def ranked(self) -> list[tuple[Stretch, int]]:
        return list(zip(self.stretches, self.ranks or [0] * len(self.stretches), strict=True))

    def ranked_above(self, rank: int) -> int:
        """How many leading blocks rank higher than this."""
        return max((stretch.end for stretch, its in self.ranked() if its > rank), default=0)

    def matching(self, hashes: Sequence[bytes]) -> int:
        """How many leading blocks belong to the chain with these hashes."""
        header = self.header
        most = min(self.blocks, len(hashes) - header.depth)
        # Each hash covers all before it, so blocks match up to some point and never after.
        if most <= 0 or header.hash_at(most - 1) == hashes[header.depth + most - 1]:
            return max(most, 0)
        return bisect.bisect(range(most), False, key=lambda at: header.hash_at(at) != hashes[header.depth + at])

    def cut(self, blocks: int) -> Entry | None:
        """Return the entry with only its first `blocks` blocks, or None for none."""
        if blocks <= 0:
            return None
        return self._with([it for it in self._split_at([blocks]) if it[0].end <= blocks])

    def used(self, blocks: int, time_ns: int, hits: int = 0, ranks: Ranks = ()) -> Entry:
        """Return the entry with its first `blocks` blocks given this time and these ranks, unless theirs are higher."""
        merged: list[tuple[Stretch, int]] = []
        depth = self.header.depth
        for stretch, rank in self._split_at([blocks, *(end - depth for end, _ in ranks if end - depth < blocks)]):
            if stretch.end <= blocks:
                stretch = Stretch(stretch.end, max(stretch.used_at, time_ns), stretch.hits + hits)
                rank = max(rank, rank_at(ranks, depth + stretch.end - 1)) if ranks else rank
            if merged and (merged[-1][0][1:], merged[-1][1]) == (stretch[1:], rank):
                merged.pop()
            merged.append((stretch, rank))
        return self._with(merged)

    def split_at(self, position: int) -> list[Stretch]:
        """Return the stretches, split so that one ends at `position`."""
        return [stretch for stretch, _ in self._split_at([position])]

    def _with(self, ranked: list[tuple[Stretch, int]]) -> Entry:
        stretches, ranks = zip(*ranked, strict=True)
        return Entry(self.header, self.payload_offset, stretches, ranks if any(ranks) else ())

    def _split_at(self, positions: list[int]) -> list[tuple[Stretch, int]]:
        ranked = self.ranked()
        for position in positions:
            place = bisect.bisect_left(ranked, position, key=lambda it: it[0].end)
            if position > 0 and place < len(ranked) and ranked[place][0].end != position:
                ranked.insert(place, (ranked[place][0]._replace(end=position), ranked[place][1]))
        return ranked


def entry_key(first_hash: bytes, namespace: str, part: int) -> bytes:
    """The hash comes first, so that the same prompt in other namespaces is next to it."""
    return first_hash + bytes.fromhex(namespace) + part.to_bytes(2, "big")
