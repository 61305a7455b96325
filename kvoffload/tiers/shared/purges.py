"""Brings the fleet's purges to this node."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from kvoffload.format.header import Header
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.purging import delete_entries, find_purged
from kvoffload.tiers.records import Tombstone
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.tombstones import SharedTombstones


class FleetPurges(SharedTombstones):
    def __init__(self, catalog: Catalog, link: Link) -> None:
        super().__init__(link)
        self._catalog, self._opened_at = catalog, time.time_ns()

    def bars(self, header: Header) -> bool:
        """Return whether a local pack may be purged. Until the tombstones are read, any from before this start may."""
        return self.summary.cover(header) if self.is_known else header.created_at < self._opened_at

    def cover(self, header: Header) -> bool:
        """Return whether a shared pack is purged, by the fleet or by this node."""
        return self.summary.cover(header) or self._catalog.records.tombstones.summary().cover(header)

    def write_tombstones(self, tombstones: Sequence[Tombstone], *, were_served: bool) -> None:
        """Copies tombstones into the local store.

        If this node was serving until it heard of them, its engine may hold purged KV that it loaded after the purge,
        and would save that again under the later date. So here such a purge also counts from now.
        """
        local, now = self._catalog.records.tombstones, time.time_ns()
        held = local.all()
        new = [it for it in tombstones if it.id not in held and it.match]
        local.note_ahead({it.id: self.seen_ahead[it.id] for it in new if it.id in self.seen_ahead})
        for tombstone in new:
            if were_served:
                local.add(Tombstone(tombstone.match, now))
            local.add(tombstone)

    def sweep(self, take_back: Callable[[list[Entry]], None]) -> list[Entry]:
        return delete_purged(self._catalog, self.tombstones.values(), self.cover, take_back)

    def _held_elsewhere(self) -> Mapping[str, Tombstone]:
        return self._catalog.records.tombstones.all()


def delete_purged(
    catalog: Catalog,
    tombstones: Iterable[Tombstone],
    cover: Callable[[Header], bool],
    take_back: Callable[[list[Entry]], None] = lambda entries: None,
) -> list[Entry]:
    """Deletes from the local disk whatever is purged, after `take_back` has heard of it.

    Returns the packs that went for being built on that.
    """
    catalog.await_changes()  # a commit that began before the tombstones has ended, and later ones see them
    covered, descendants = find_purged(catalog.entries, tombstones, cover)
    take_back(covered)
    delete_entries(catalog, covered + descendants)
    catalog.change(lambda change: None)  # which tries again whatever resisted before
    return descendants
