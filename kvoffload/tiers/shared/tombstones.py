"""The shared tier's tombstones as they were last read, for nodes and commands alike."""

import threading
import time
from collections.abc import Mapping

from kvoffload.format.header import Header
from kvoffload.tiers.records import Purges, Tombstone
from kvoffload.tiers.shared import names, records
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.storage import Listed
from kvoffload.units import NS_PER_SECOND

POLL_SECONDS = 10.0
SECONDS_BETWEEN_LISTINGS = 600.0  # in case a purge died between its tombstones and its stamp
LATE_UPLOAD_NS = 600 * NS_PER_SECOND  # a node that is out of touch stops uploading long before


class SharedTombstones:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.tombstones: dict[str, Tombstone] = {}  # by the id in their names, which a damaged one does not match
        self.listed: dict[str, Listed] = {}  # those that the tier still had when it was last listed
        self.seen_ahead: dict[str, int] = {}  # when they were written by the tier's clock, if they are dated later
        self.summary = Purges(())
        self.stamp: str | None = None  # changes with a purge, and when the tier is emptied
        self.listings = 0
        self._list_again_at = self._poll_again_at = 0.0
        self._polling = threading.Lock()

    def refresh(self, *, may_stamp: bool = False) -> list[Tombstone]:
        """One small read, unless there was a purge. Returns the new tombstones, which hold from now on."""
        stamp = records.read_token(self._link, names.PURGES, may_create=may_stamp)
        if stamp == self.stamp and time.monotonic() < self._list_again_at:
            return []
        new = self._list(may_stamp)
        self.stamp, self._list_again_at = stamp, time.monotonic() + SECONDS_BETWEEN_LISTINGS
        self.listings += 1
        return new

    def distrust_stamp(self) -> None:
        """List at the next refresh in any case, since a tier that was rolled back may have the same stamp."""
        self._list_again_at = 0.0

    def _list(self, may_stamp: bool) -> list[Tombstone]:
        items = records.listed(self._link, names.TOMBSTONES)
        found = self._read(items)
        written = {name: records.end_of_second(items[name]) for name in found}
        ahead = {name: at for name, at in written.items() if found[name].purged_at > at + NS_PER_SECOND}
        new = [tombstone for name, tombstone in found.items() if self.tombstones.get(name) != tombstone]
        self.tombstones, self.seen_ahead = self.tombstones | found, ahead | self.seen_ahead
        self.listed, self.summary = {name: items[name] for name in found}, Purges.of(self.tombstones, self.seen_ahead)
        return new

    def refresh_if_due(self) -> list[Tombstone]:
        """As `refresh`, for a command that runs long: a new purge counts as soon as it would on a node."""
        with self._polling:
            if time.monotonic() < self._poll_again_at:
                return []
            new, self._poll_again_at = self.refresh(), time.monotonic() + POLL_SECONDS
            return new

    def cover_now(self, header: Header) -> bool:
        """Return whether a pack is purged, for a command."""
        self.refresh_if_due()
        return self.summary.cover(header)

    def damaged(self) -> dict[str, Tombstone]:
        """Return a stand-in for each that cannot be read. It could have been for anyone, and bars all before it."""
        return {name: tombstone for name, tombstone in self.tombstones.items() if tombstone.id != name}

    def _held_elsewhere(self) -> Mapping[str, Tombstone]:
        """Return tombstones that need not be read from the tier."""
        return {}

    def _read(self, items: Mapping[str, Listed]) -> dict[str, Tombstone]:
        def read(name: str) -> Tombstone | None:
            if (data := records.read_whole(self._link, items[name].name)) is None:
                return None
            if (tombstone := records.decoded(data, Tombstone)) and tombstone.id == name:
                return tombstone
            return Tombstone({}, records.end_of_second(items[name]))

        held = {**self._held_elsewhere(), **self.tombstones}
        known = {name: it for name, it in held.items() if name in items and it.id == name}
        return known | {name: it for name, it in self._link.stream(read, items.keys() - known.keys()) if it}
