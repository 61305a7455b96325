"""Which indexed blocks may be served. A purge or an expiry holds from its first moment, before any file is deleted."""

import time
from collections.abc import Callable, Mapping

from kvoffload.format.header import Header
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.records import Records
from kvoffload.units import NS_PER_SECOND


class Visibility:
    """A function from a pack's entry to the number of its leading blocks that may be served, for one search."""

    def __init__(
        self, records: Records, ttl: float, damaged: Mapping[str, int], bars: Callable[[Header], bool] | None = None
    ) -> None:
        """`damaged` gives the position of the first bad block, by pack id. `bars` knows the shared tier's purges."""
        self._records, self._damaged, self._bars = records, damaged, bars
        self.purges = records.tombstones.summary()
        self._expired_at = time.time_ns() - int(ttl * NS_PER_SECOND) if ttl else None

    def __call__(self, entry: Entry) -> int:
        if self.purges.cover(entry.header) or (self._bars and self._bars(entry.header)):
            return 0
        fresh = entry.blocks if self._expired_at is None else entry.used_after(self._expired_at)
        kept = fresh if fresh == entry.blocks else max(fresh, self._records.pins.summary().within(entry))
        return min(kept, self._damaged.get(entry.header.id, kept))
