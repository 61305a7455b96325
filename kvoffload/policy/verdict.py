"""What a policy says of a use: how long its blocks are worth keeping. A tier turns that into ranks.

Each tier has a clock that advances by `CAPACITY` while as much enters it as it holds. A use raises each of its blocks'
rank to the clock plus the block's lifetime, and the lowest rank is evicted first. Lifetimes never grow along a chain,
so no parent ranks below its child. With one lifetime for all, that is LRU.
"""

from typing import NamedTuple

CAPACITY = 2**32
ALL_BLOCKS = 2**62
FIRST_PERCENTILE = -1.0  # of what is written whatever the budget

Ranks = tuple[tuple[int, int], ...]
"""The rank of a chain's blocks before each end. The last end is `ALL_BLOCKS`."""


class Level(NamedTuple):
    """The chain's blocks before `end` are worth keeping for this many capacities."""

    end: int
    lifetime: float


class Verdict(NamedTuple):
    levels: tuple[Level, ...] = (Level(ALL_BLOCKS, 1.0),)  # each with a later end and a shorter lifetime
    reuse_percentile: float = 0.0  # the share of all traffic that is more likely to be reused than this use's blocks
    shared: int = 0  # the leading blocks that are not its own: several prompts have left from them
    is_repeat: bool = False  # it goes on from a chain that was seen before

    def ranks(self, clock: int) -> Ranks:
        return tuple((end, clock + int(lifetime * CAPACITY)) for end, lifetime in self.levels)


LRU = Verdict()


def ticks(nbytes: int, capacity: int) -> int:
    """How far a tier's clock advances when these bytes enter it."""
    return min(CAPACITY, nbytes * CAPACITY // max(1, capacity))


def rank_at(ranks: Ranks, block: int) -> int:
    return next(rank for end, rank in ranks if block < end)
