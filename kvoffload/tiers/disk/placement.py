"""Chooses a drive for each new pack, so that the packs of one prompt take turns over all drives."""

import statistics
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvoffload.keys import Chain
from kvoffload.tiers.disk.drive import Drive
from kvoffload.tiers.rates import Rate

_PROMPTS_REMEMBERED = 4096
SLOW = 0.5  # of the typical drive's speed. Smaller differences are mostly noise
_LEAST_WEIGHT = 1 / 32  # so that a drive that has recovered is measured again

_Credits = dict[str, float]  # by tag: the bytes that a drive is owed


class NewPack(NamedTuple):
    """Blocks [start, stop) of a chain's part, which will take `nbytes` on a drive."""

    chain: Chain
    part: int
    start: int
    stop: int
    nbytes: int


class Placement:
    """A weighted round robin for each prompt. One for all would give prompts that are saved in step a drive each."""

    def __init__(self) -> None:
        self.read_rates: defaultdict[str, Rate] = defaultdict(Rate)  # by tag
        self.write_rates: defaultdict[str, Rate] = defaultdict(Rate)
        self._of_new_prompts: _Credits = {}
        self._by_last_block: OrderedDict[tuple[str, int, bytes], _Credits] = OrderedDict()
        self._lock = threading.Lock()

    def weights(self, drives: Sequence[Drive]) -> dict[str, float]:
        """Return each drive's share of a prompt: 1, or its relative speed if it is slow, so that all end together."""
        weights = {drive.tag: 1.0 for drive in drives}
        for rates in (self.read_rates, self.write_rates) if len(drives) > 1 else ():
            speeds = {tag: speed for tag in weights if (speed := rates[tag].bytes_per_second())}
            typical = statistics.median_high(speeds.values()) if speeds else 0.0
            for tag, speed in speeds.items():
                if speed < SLOW * typical:
                    weights[tag] = min(weights[tag], max(_LEAST_WEIGHT, speed / typical))
        return weights

    def choose(self, pack: NewPack, drives: Sequence[Drive], weights: Mapping[str, float]) -> Drive:
        if len(drives) == 1:
            return drives[0]
        namespace, hashes = pack.chain.namespace.id, pack.chain.hashes
        with self._lock:
            known = (
                self._by_last_block.pop((namespace, pack.part, hashes[pack.start - 1]), None) if pack.start else None
            )
            if known:
                drive = next_in_turn(known, drives, weights, pack.nbytes, slow_ones_wait=True)
            else:
                drive = next_in_turn(self._of_new_prompts, drives, weights, pack.nbytes)
                known = {tag: it if weights.get(tag) == 1 else min(0, it) for tag, it in self._of_new_prompts.items()}
            self._by_last_block[namespace, pack.part, hashes[pack.stop - 1]] = known
            if len(self._by_last_block) > _PROMPTS_REMEMBERED:
                self._by_last_block.popitem(last=False)
        return drive


def next_in_turn(
    credits: _Credits,
    drives: Sequence[Drive],
    weights: Mapping[str, float],
    nbytes: int,
    *,
    slow_ones_wait: bool = False,
) -> Drive:
    """Credit each drive with its share of these bytes, and return the one that is owed most, which pays for all.

    With `slow_ones_wait`, a slow drive gets a pack only once it is owed a whole one, or the prompt would wait for it.
    """
    per_weight = nbytes / sum(weights[drive.tag] for drive in drives)
    for drive in drives:
        credits[drive.tag] = credits.get(drive.tag, 0.0) + weights[drive.tag] * per_weight
    ready = [it for it in drives if not slow_ones_wait or weights[it.tag] == 1 or credits[it.tag] >= nbytes]
    chosen = max(ready or drives, key=lambda drive: credits[drive.tag])
    credits[chosen.tag] -= nbytes
    return chosen
