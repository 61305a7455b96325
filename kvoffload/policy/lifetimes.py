"""How often each class of blocks is reused at each age, and the lifetimes that get the most hits from a tier.

Ages and sizes are in capacities of the tier: a block's age is 1 once as much has been saved as the tier holds.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

AGES = tuple(2 ** (step / 2) / 16 for step in range(17))  # where each band of ages ends
_WIDTHS = tuple(end - start for start, end in itertools.pairwise((0.0, *AGES)))
_PRIOR_USES = 8.0  # that a class's own counts must outweigh
_HOT_PRIOR_USES, _HOT_PRIOR_CHANCE = 2.0, 0.9
HOT_PRIOR_AGES = (4.0, AGES[-1])  # up to which each hot class is presumed to come back
_INSURED_ROOM = 0.02
_LEAST_GAIN, _FULL_GAIN = (
    0.02,
    0.15,
)  # over LRU. A small one may be noise, and is not worth the risk that traffic shifts

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_ByAge = Annotated[list[_Amount], msgspec.Meta(min_length=len(AGES), max_length=len(AGES))]


class Tally(msgspec.Struct, array_like=True):
    """How much of one class of blocks was reused, or not, in each band of ages. Old counts fade."""

    uses: _Amount = 0.0
    size: _Amount = 0.0
    reused: _ByAge = msgspec.field(default_factory=lambda: [0.0] * len(AGES))
    unused: _ByAge = msgspec.field(default_factory=lambda: [0.0] * len(AGES))  # and so entered the next band

    def chance(self, band: int, presumed: float, prior_uses: float) -> float:
        weight = max(prior_uses * self.size / max(self.uses, 1e-9), 1e-12)  # counts may have faded to next to nothing
        return (self.reused[band] + weight * presumed) / (self.reused[band] + self.unused[band] + weight)

    def fade(self, kept: float) -> None:
        self.uses, self.size = self.uses * kept, self.size * kept
        self.reused, self.unused = [it * kept for it in self.reused], [it * kept for it in self.unused]


class Outlook(NamedTuple):
    """How long one class of blocks is worth keeping."""

    lifetime: float
    longer: float  # for `longer_share` of its uses: in a cycle that does not fit, keeping some beats losing all
    longer_share: float
    chance: float  # of reuse within the tier's reach


class _Curve(NamedTuple):
    """What a class takes of the tier and what it gains, for a lifetime of 0 and of each of `AGES`."""

    rooms: list[float]
    hits: list[float]

    def hull(self) -> list[tuple[float, int]]:
        """Return each step to a longer lifetime that is worth taking whole: its hits for the room, and its end."""
        steps: list[tuple[float, int]] = []
        for end in range(1, len(self.rooms)):
            while True:
                start = steps[-1][1] if steps else 0
                worth = (self.hits[end] - self.hits[start]) / max(self.rooms[end] - self.rooms[start], 1e-15)
                if not steps or worth < steps[-1][0]:
                    break
                steps.pop()
            steps.append((worth, end))
        return steps


def plan(tallies: Sequence[Tally], hot_from: int, elapsed: float) -> list[Outlook]:
    """An outlook for each class. Those from `hot_from` on are presumed to come back until they have failed to.

    `elapsed` is the time over which the tallies were counted.
    """
    ordinary = tallies[:hot_from]
    typical = sum(it.size for it in ordinary) / max(sum(it.uses for it in ordinary), 1e-9)
    pooled = []
    for band in range(len(AGES)):
        reused, unused = sum(it.reused[band] for it in ordinary), sum(it.unused[band] for it in ordinary)
        pooled.append(reused / (reused + unused + _PRIOR_USES * typical + 1e-12))
    chances = [
        _chances(tally, pooled) if number < hot_from else _hot_chances(tally, HOT_PRIOR_AGES[number - hot_from])
        for number, tally in enumerate(tallies)
    ]
    curves = [_curve(its, max(tally.size, 1e-9) / elapsed) for its, tally in zip(chances, tallies, strict=True)]
    worth = [curve.hits[-3] * elapsed / max(it.size, 1e-9) for curve, it in zip(curves, tallies, strict=True)]
    learned, hits = _fill(curves)
    gain = hits / max(_hits_of_lru(curves), 1e-12) - 1
    trust, outlooks = min(1.0, max(0.0, (gain - _LEAST_GAIN) / (_FULL_GAIN - _LEAST_GAIN))), []
    for number, (lifetime, longer, share) in enumerate(learned):
        power = 1.0 if number >= hot_from and lifetime > 1 else trust  # towards 1, which for all is LRU
        least = _insured(chances[number], curves[number], lifetime) if number >= hot_from else 0.0
        outlooks.append(Outlook(max(least, lifetime**power), max(least, longer**power), share, worth[number]))
    return outlooks


def _chances(tally: Tally, pooled: Sequence[float]) -> list[float]:
    """Return the chance of reuse within each band of ages, for blocks that reach it."""
    return [tally.chance(band, presumed, _PRIOR_USES) for band, presumed in enumerate(pooled)]


def _hot_chances(tally: Tally, until: float) -> list[float]:
    """A hot prefix is seldom idle for long, so each band borrows from the one before."""
    chances = [_HOT_PRIOR_CHANCE]
    for band, age in enumerate(AGES):
        presumed = min(chances[-1], _HOT_PRIOR_CHANCE) if age <= until else 0.0
        chances.append(tally.chance(band, presumed, _HOT_PRIOR_USES))
    return chances[1:]


def _insured(chances: Sequence[float], curve: _Curve, lifetime: float) -> float:
    """The age up to which a hot class is likely to come back, as far as keeping it takes next to no room."""
    room = curve.rooms[bisect.bisect(AGES, lifetime)] + _INSURED_ROOM
    bands = zip(AGES, chances, curve.rooms[1:], strict=True)
    return max((age for age, chance, its_room in bands if chance >= 0.5 and its_room <= room), default=0.0)


def _curve(chances: Sequence[float], rate: float) -> _Curve:
    curve, waiting = _Curve([0.0], [0.0]), rate
    for chance, width in zip(chances, _WIDTHS, strict=True):
        curve.rooms.append(curve.rooms[-1] + waiting * width * (1 - chance / 2))
        curve.hits.append(curve.hits[-1] + waiting * chance)
        waiting *= 1 - chance
    return curve


def _fill(curves: Sequence[_Curve]) -> tuple[list[tuple[float, float, float]], float]:
    """Lengthen whichever lifetime gains the most for its room, until the tier is full. Also return the hits."""
    steps = sorted((-worth, end, number) for number, curve in enumerate(curves) for worth, end in curve.hull())
    ages, ends, room, hits = (AGES[0], *AGES), [0] * len(curves), 1.0, 0.0
    partly: dict[int, tuple[float, float]] = {}
    for loss, end, number in steps:
        if not loss:
            break
        (rooms, gains), start = curves[number], ends[number]
        share = min(1.0, room / max(rooms[end] - rooms[start], 1e-15))
        room, hits = room - (rooms[end] - rooms[start]), hits + share * (gains[end] - gains[start])
        if share < 1:
            partly[number] = (ages[end], share)
            break
        ends[number] = end
    return [(ages[end], *partly.get(number, (ages[end], 0.0))) for number, end in enumerate(ends)], hits


def _hits_of_lru(curves: Sequence[_Curve]) -> float:
    """Return the hits of LRU: of the one lifetime for all classes that fills the tier."""
    rooms, hits = ([sum(column) for column in zip(*table, strict=True)] for table in zip(*curves, strict=True))
    end = min(bisect.bisect(rooms, 1.0), len(AGES))
    share = min(1.0, (1 - rooms[end - 1]) / max(rooms[end] - rooms[end - 1], 1e-15))
    return hits[end - 1] + share * (hits[end] - hits[end - 1])
