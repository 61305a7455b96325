"""The prefix caches of a node's engines, and the router before them, for `simulate`."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from kvoffload.keys import Chain
from kvoffload.tiers.records import Source

Routing = Literal["prefix", "round-robin"]

_MOST_LOAD = 1.5  # beside the average, of an engine that still gets the prompts whose prefix it has
_LOAD_REQUESTS = 16  # of each engine, over which its load is counted


class SimulatedEngine:
    """An LRU of blocks that evicts a prompt's end first. To the RAM tier it is a worker that holds them."""

    is_silent = False

    def __init__(self, name: str, blocks: int) -> None:
        self.engine, self._capacity = name, blocks
        self._cached: OrderedDict[bytes, tuple[Chain, int]] = OrderedDict()  # each block's last chain, and its depth
        self.dropped: set[bytes] = set()  # by RAM, which leaves them to this engine

    def reach(self, chain: Chain) -> int:
        """Return how many leading blocks of a chain it has."""
        return next((depth for depth, it in enumerate(chain.hashes) if it not in self._cached), len(chain))

    def run(self, chain: Chain) -> list[tuple[Chain, int, int]]:
        """Cache a chain, and return the ranges of chains that make way for it."""
        cached = self._cached
        for depth in reversed(range(len(chain))):
            cached[block_hash := chain.hashes[depth]] = chain, depth
            cached.move_to_end(block_hash)
        evicted: list[tuple[Chain, int, int]] = []
        while len(cached) > self._capacity:
            _, (its, depth) = cached.popitem(last=False)
            goes_on = evicted and evicted[-1][0] is its and evicted[-1][1] == depth + 1
            evicted.append((its, depth, evicted.pop()[2] if goes_on else depth + 1))
        return evicted

    def take_dropped(self, chain: Chain, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges of these blocks that only this engine has, and forget them."""
        for is_dropped, alike in itertools.groupby(chain.hashes[start:stop], self.dropped.__contains__):
            hashes = list(alike)
            if is_dropped:
                self.dropped.difference_update(hashes)
                yield start, start + len(hashes)
            start += len(hashes)

    def watch_writes(self) -> Callable[[], bool]:
        return lambda: True

    def tell_dropped(self, key: tuple[str, int], hashes: Sequence[bytes], source: Source) -> None:
        self.dropped.update(hashes)

    def tell_wanted(self, chain: Chain, part: int, start: int) -> None:
        """The simulated disk takes its blocks from the request itself, so it never asks."""


class Router:
    def __init__(self, engines: Sequence[SimulatedEngine], routing: Routing) -> None:
        self._turns = itertools.cycle(engines) if routing == "round-robin" else None
        self._loads = dict.fromkeys(engines, 0.0)

    def choose(self, chain: Chain) -> SimulatedEngine:
        """Return the next in turn, or else the one with the longest prefix, among those that are not overloaded."""
        if self._turns:
            return next(self._turns)
        loads = self._loads
        most, fading = _MOST_LOAD * sum(loads.values()) / len(loads) + 1, 1 - 1 / (_LOAD_REQUESTS * len(loads))
        chosen = max((it for it in loads if loads[it] <= most), key=lambda it: (it.reach(chain), -loads[it]))
        self._loads = {it: fading * load + (it is chosen) for it, load in loads.items()}
        return chosen
