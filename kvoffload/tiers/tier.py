"""What a local tier holds of one chain, and the hit that follows from it. RAM and the disk answer alike."""

import bisect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple, Protocol, TypeVar

from kvoffload.keys import Chain

TIERS = ("ram", "disk", "shared")  # from the nearest to the farthest

_Result = TypeVar("_Result")


class Found(NamedTuple):
    blocks: int  # of the hit
    branch: int  # how far the full-attention parts go, which is further if no checkpoint ends there


class Holdings(ABC):
    def __init__(self, chain: Chain) -> None:
        self._chain, self._parts = chain, chain.namespace.parts

    @abstractmethod
    def first_missing(self, part: int, start: int, stop: int) -> int:
        """Where this part runs out, up to `stop`. A full-attention part may run out before `start`."""

    @abstractmethod
    def run_end(self, part: int, depth: int) -> int:
        """The end of a run of blocks that is found by this one, or else `depth`. Every run is found by its first."""

    def hit(self, ranks: Container[int] | None = None) -> int:
        """The most leading blocks for which every part has what it needs, or every part of these ranks."""
        return self.find(ranks).blocks

    def find(self, ranks: Container[int] | None = None) -> Found:
        blocks, tails = len(self._chain), self._chain.tails
        parts = [(index, part) for index, part in enumerate(self._parts) if ranks is None or part.rank in ranks]
        for index, part in parts:
            if part.window is None:
                blocks = self.first_missing(index, 0, blocks)
        agreed, branch = None, blocks if any(part.window is None for _, part in parts) else 0
        for index, part in parts:
            if tails.get(part.group, blocks) < blocks:
                blocks = self.first_missing(index, tails[part.group], blocks)
        windows = [(index, part.window) for index, part in parts if part.window and part.group not in tails]
        while blocks != agreed:
            agreed = blocks
            for index, window in windows:
                blocks = self.deepest_checkpoint(index, window, blocks)
        return Found(blocks, branch)

    def deepest_checkpoint(self, part: int, window: int, blocks: int) -> int:
        """The deepest end, up to `blocks`, of a whole window of this part."""
        present = bytearray(blocks)
        for depth in reversed(range(blocks)):
            if (stop := min(self.run_end(part, depth), blocks)) > depth:
                present[depth:stop] = b"\1" * (stop - depth)
                if window <= blocks - depth and (start := present.rfind(b"\1" * window, depth)) >= 0:
                    return start + window
        # A hit shorter than the window needs only the blocks that it has.
        return len(present) - len(present.lstrip(b"\1"))


class Searchable(Protocol):
    def search(self, chain: Chain, query: Callable[[Holdings], _Result]) -> _Result:
        """Run a query on what is held of the chain now. It may wait for a disk."""


class BlocksInRam(Protocol):
    def reach(self, chain: Chain, part: int, start: int, stop: int) -> int:
        """The first block from `start` on that may not be served, up to `stop`. It neither waits nor does I/O."""


class RamRuns(NamedTuple):
    """The runs of one chain's blocks that RAM held at one moment."""

    by_part: list[list[tuple[int, int]]]  # start and stop, in order, with gaps between them

    def reach(self, chain: Chain, part: int, start: int, stop: int) -> int:
        runs = self.by_part[part]
        after = bisect.bisect(runs, start, key=operator.itemgetter(0))
        return max(start, min(stop, runs[after - 1][1])) if after else start

    def count_within(self, part: int, start: int, stop: int) -> int:
        return sum(max(0, min(stop, end) - max(start, first)) for first, end in self.by_part[part])

    def add(self, part: int, runs: Iterable[tuple[int, int]]) -> None:
        joined: list[tuple[int, int]] = []
        for start, stop in sorted([*self.by_part[part], *runs]):
            if joined and start <= joined[-1][1]:
                start, stop = joined[-1][0], max(stop, joined.pop()[1])
            joined.append((start, stop))
        self.by_part[part] = joined


class LocalHoldings(Holdings):
    """What RAM and the disk hold between them. The disk has the parents of all its blocks, and RAM need not."""

    def __init__(self, chain: Chain, ram: BlocksInRam, disk: Holdings | None = None, start: int = 0) -> None:
        """The caller has the full-attention blocks before `start`."""
        super().__init__(chain)
        self._ram, self._disk, self._start = ram, disk, start

    def first_missing(self, part: int, start: int, stop: int) -> int:
        position, before = min(self._start, stop) if self._parts[part].window is None else start, -1
        while before < position < stop:
            before = position = self._ram.reach(self._chain, part, position, stop)
            if self._disk and position < stop:
                position = max(position, self._disk.first_missing(part, position, stop))
        return position

    def run_end(self, part: int, depth: int) -> int:
        in_ram = self._ram.reach(self._chain, part, depth, depth + 1)
        return max(in_ram, self._disk.run_end(part, depth)) if self._disk else in_ram
