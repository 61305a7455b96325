"""Brings the fleet's purges to this node."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from kvoffload.store.disk.catalog import Catalog, Change
from kvoffload.store.disk.space import CUTS_PER_CHANGE
from kvoffload.store.entry import Entry
from kvoffload.store.format.header import Header
from kvoffload.store.records import Purges, Tombstone
from kvoffload.store.shared import names, records
from kvoffload.store.shared.lineage import built_upon
from kvoffload.store.shared.link import Link
from kvoffload.store.shared.storage import SharedError

SECONDS_BETWEEN_LISTINGS = 600.0  # in case a purge died between its tombstones and its stamp


class FleetPurges:
    def __init__(self, catalog: Catalog, link: Link) -> None:
        self._catalog, self._link = catalog, link
        self.tombstones: dict[str, Tombstone] = {}
        self.listed: Collection[str] = ()  # those that the shared tier still had when it was last listed
        self.is_known = False
        self.summary = Purges(())
        self._opened_at = time.time_ns()
        self.stamp: bytes | None = None  # changes with a purge, and when the tier is emptied
        self._seen_ahead: dict[str, int] = {}
        self._list_again_at = 0.0

    def bars(self, header: Header) -> bool:
        """For a local pack. Until the tombstones have been read, anything from before this start may be purged."""
        return self.summary.cover(header) if self.is_known else header.created_at < self._opened_at

    def cover(self, header: Header) -> bool:
        """For a shared pack. This node's own purges count too."""
        return self.summary.cover(header) or self._catalog.records.tombstones.summary().cover(header)

    def refresh(self, *, may_stamp: bool = False) -> list[Tombstone]:
        """One small read, unless there was a purge. Returns the new tombstones, which hold from now on."""
        stamp = records.read_whole(self._link, names.PURGES)
        if stamp is None and may_stamp:
            with contextlib.suppress(SharedError):
                self._link.create(names.PURGES, os.urandom(16).hex().encode())
                stamp = records.read_whole(self._link, names.PURGES)
        if stamp == self.stamp and time.monotonic() < self._list_again_at:
            return []
        known = self._catalog.records.tombstones.all() | self.tombstones
        valid = {name: tombstone for name, tombstone in known.items() if tombstone.id == name}
        items = records.listed(self._link, names.TOMBSTONES)
        found = records.read_listed_tombstones(self._link, items, valid)
        self._seen_ahead = records.seen_ahead(found, items) | self._seen_ahead
        new = [tombstone for name, tombstone in found.items() if self.tombstones.get(name) != tombstone]
        self.tombstones, self.listed = self.tombstones | found, found.keys()
        self.summary = Purges.of(self.tombstones, self._seen_ahead)
        self.stamp, self._list_again_at = stamp, time.monotonic() + SECONDS_BETWEEN_LISTINGS
        self.is_known = True
        return new

    def bury(self, tombstones: Sequence[Tombstone], *, were_served: bool) -> None:
        """Copies tombstones into the local store.

        If this node was serving until it heard of them, its engine may hold purged KV that it loaded after the purge,
        and would save that again under the later date. So here such a purge also counts from now.
        """
        local, now = self._catalog.records.tombstones, time.time_ns()
        held = local.all()
        for tombstone in tombstones:
            if tombstone.id not in held and tombstone.match:
                if were_served:
                    local.add(Tombstone(tombstone.match, now))
                if tombstone.id in self._seen_ahead:
                    local.note_ahead(tombstone.id, self._seen_ahead[tombstone.id])
                local.add(tombstone)

    def sweep(self, take_back: Callable[[list[Entry]], None]) -> list[Entry]:
        return delete_purged(self._catalog, self.tombstones.values(), self.cover, take_back)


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
    by_origin = Purges(tombstone for tombstone in tombstones if "origin" in tombstone.match)
    doomed = [entry for entry in catalog.entries() if cover(entry.header)]
    take_back(doomed)
    imported = [entry for entry in doomed if by_origin.cover(entry.header)]
    descendants = built_upon(catalog, imported) if imported else []
    # The deepest go first, since after a kill only their parents lead to them.
    doomed = sorted(doomed + descendants, key=lambda entry: -entry.header.depth)
    for start in range(0, len(doomed), CUTS_PER_CHANGE):
        catalog.change(functools.partial(_delete, doomed[start : start + CUTS_PER_CHANGE]))
    catalog.change(lambda change: None)  # which tries again whatever resisted before
    catalog.files.abandoned(delete=True)
    return descendants


def _delete(entries: Sequence[Entry], change: Change) -> None:
    for entry in entries:
        if current := change.tables.holding(entry, 0):
            change.cut(current, 0)
