"""What a policy says of a use: how long its blocks are worth keeping. A tier turns that into ranks.

Each tier has a clock that advances by `CAPACITY` while as much enters it as it holds. A use raises each of its blocks'
rank to the clock plus the block's lifetime, and the lowest rank is evicted first. Lifetimes never grow along a chain,
so no parent ranks below its child. With one lifetime for all, that is LRU.

Blocks with no lifetime rank far below the clock, so they are evicted before all that have one, however old.
"""

from typing import NamedTuple

CAPACITY = 2**32
ALL_BLOCKS = 2**62
FIRST_PERCENTILE = -1.0  # of what is written whatever the budget
FIRST_TO_GO = 0.0  # as a lifetime
LEAST_LIFETIME = 1 / 16  # of all others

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
    spared_share: float = 0.5  # of the tier, up to which a prompt is evicted last while it is being saved

    def ranks(self, clock: int) -> Ranks:
        return tuple((end, clock + int(life * CAPACITY) if life else lowest_rank(clock)) for end, life in self.levels)

    @property
    def refuses(self) -> bool:
        """Whether the chain's last blocks are the first to go."""
        return self.levels[-1].lifetime == FIRST_TO_GO

    def is_fresh(self, began: int, clock: int) -> bool:
        """Return whether a prompt's further saves may have the ranks of its first, at which the clock was `began`."""
        return began + int((self.levels[-1].lifetime or LEAST_LIFETIME) * CAPACITY) > clock

    def spares(self, nbytes: int, capacity: int) -> bool:
        """Return whether a prompt of this size is evicted last while it is being saved."""
        return nbytes <= capacity * self.spared_share


LRU = Verdict()
FETCHED = Verdict()  # for blocks from another tier, until their load is judged


def ticks(nbytes: int, capacity: int) -> int:
    """How far a tier's clock advances when these bytes enter it."""
    return min(CAPACITY, nbytes * CAPACITY // max(1, capacity))


def lowest_rank(clock: int) -> int:
    """The rank of blocks that are the first to go. It grows with the clock, so the oldest of them go first."""
    return clock // 64


def rank_at(ranks: Ranks, block: int) -> int:
    return next(rank for end, rank in ranks if block < end)
