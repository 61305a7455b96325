"""RAM and the disk as one, for lookups and for the shared tier."""

from collections.abc import Callable, Container
from typing import TypeVar

from kvoffload.keys import Chain
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.disk.watch import RecordWatch
from kvoffload.tiers.tier import BlocksInRam, Found, Holdings, LocalHoldings

_Result = TypeVar("_Result")


class LocalTiers:
    def __init__(self, ram: BlocksInRam, watch: RecordWatch, disk: DiskTier | None) -> None:
        self.ram, self.disk, self._watch = ram, disk, watch

    def hit_in_ram(self, chain: Chain, start: int = 0) -> int | None:
        """Return the hit in RAM, without I/O, or None if there may have been a purge that has not been read yet."""
        return LocalHoldings(chain, self.ram, start=start).hit() if self._watch.is_current() else None

    def find(self, chain: Chain, ranks: Container[int] | None = None, ram: BlocksInRam | None = None) -> Found:
        """Look a chain up. Only these `ranks` count, and `ram` stands in for the RAM tier, if they are given."""
        self._watch.refresh()
        in_ram = LocalHoldings(chain, ram := ram or self.ram).find(ranks)
        if in_ram.blocks == len(chain) or not self.disk:
            return in_ram
        return self.disk.search(chain, lambda on_disk: LocalHoldings(chain, ram, on_disk).find(ranks))

    def search(self, chain: Chain, query: Callable[[Holdings], _Result]) -> _Result:
        self._watch.refresh()
        if not self.disk:
            return query(LocalHoldings(chain, self.ram))
        return self.disk.search(chain, lambda on_disk: query(LocalHoldings(chain, self.ram, on_disk)))
