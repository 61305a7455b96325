"""A `Store` for an engine whose every rank has a scheduler of its own, and which takes the hit that all have."""

from collections.abc import Mapping
from typing import NamedTuple

from kvoffload.client.engine import LookupStore, WorkerStore
from kvoffload.keys import Chain
from kvoffload.tiers.tier import BlocksInRam


class _OwnParts(NamedTuple):
    """A RAM tier that is taken to hold all parts of other ranks, since each rank answers for its own."""

    ram: BlocksInRam
    rank: int

    def reach(self, chain: Chain, part: int, start: int, stop: int) -> int:
        is_own = chain.namespace.parts[part].rank == self.rank
        return self.ram.reach(chain, part, start, stop) if is_own else max(start, stop)


class RankStore(WorkerStore, LookupStore):
    def __init__(self, arguments: Mapping[str, object], ram_size: int, rank: int, *, may_lead: bool = False) -> None:
        """`rank` is that of its parts. One that no part has makes a store that has every chain, as a follower needs."""
        super().__init__(arguments, ram_size, may_lead=may_lead)
        self._rank = rank
        self._runtime.local.ram = _OwnParts(self._runtime.ram, rank)
