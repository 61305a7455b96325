"""Which blocks in RAM are purged or pinned, as far as is known without touching the disk."""

from collections.abc import Callable

from kvoffload.tiers.disk.watch import RecordWatch
from kvoffload.tiers.records import Purges, Source


class Rules:
    def __init__(self, watch: RecordWatch, has_other_tiers: bool) -> None:
        self.watch = watch
        self.fleet_purges: Callable[[], Purges] | None = None
        # A purge by origin also takes what was computed on top, and RAM does not know what other tiers supplied.
        self._has_unknown_origins = has_other_tiers

    def note(self, source: Source) -> None:
        self._has_unknown_origins |= source.origin != "engine"

    def purges(self) -> tuple[Purges, ...]:
        """Equal from one call to the next, unless there was a purge."""
        return (self.watch.purges, self.fleet_purges()) if self.fleet_purges else (self.watch.purges,)

    def is_purged(self, source: Source) -> bool:
        return any(self.covers(it, source) for it in self.purges())

    def covers(self, purges: Purges, source: Source) -> bool:
        return (purges.of_any_origin if self._has_unknown_origins else purges).cover(source)
