"""Finds room for new packs, within each drive's free space and its share of the write budget."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from kvoffload.format.header import PACK_BYTES
from kvoffload.policy.budget import Wear
from kvoffload.settings import Settings
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.commit import SaveDroppedError
from kvoffload.tiers.disk.drive import TAG_LENGTH, Drive
from kvoffload.tiers.disk.placement import NewPack, Placement
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.disk.transactions import Change


class _WearOfSome(Wear):
    """The wear of some of a store's drives, which have this `fraction` of its budget between them."""

    fraction: float = 1.0

    def share(self, budget: int, now: int, more_bytes: int) -> float:
        return super().share(int(budget * self.fraction), now, more_bytes)


class Allocator:
    def __init__(self, catalog: Catalog, settings: Callable[[], Settings], make_room: Callable[[int], None]) -> None:
        """`make_room` evicts until the drives together have that many bytes to spare."""
        self._catalog, self._settings, self._make_room = catalog, settings, make_room
        self.placement = Placement()
        self._worn_out: set[str] = set()  # the tags of drives that have spent their share of the write budget

    def find_room(self, packs: Sequence[NewPack]) -> list[Drive | None]:
        """Return a drive for each pack, or None where it fits on none."""
        if not (drives := self._catalog.drives.writable()):
            raise SaveDroppedError("no_drive")
        self._make_room(sum(pack.nbytes for pack in packs))
        rooms, weights, taken = self._rooms(drives), self.placement.weights(drives), Counter[int]()
        preferred = {drive for drive in drives if not (drive.is_refusing or drive.tag in self._worn_out)}

        def with_room(pack: NewPack) -> list[Drive]:
            return [drive for drive, room in rooms.items() if taken[drive.device] + pack.nbytes <= room]

        places: list[Drive | None] = []
        for pack in packs:
            # With room for as many such packs as there are drives, one of them has room for a whole one.
            counts = iter(range(1, len(drives) + 1))
            while not (fitting := with_room(pack)) and (count := next(counts, 0)):
                self._make_room(taken.total() + count * pack.nbytes)
                rooms.update(self._rooms(drives))
            fitting = [drive for drive in fitting if drive in preferred] or fitting
            places.append(drive := self.placement.choose(pack, fitting, weights) if fitting else None)
            if drive:
                taken[drive.device] += pack.nbytes
        return places

    def wear(self) -> Wear:
        """Return the recent writes that count against the budget. Of several drives, only those with room do."""
        catalog, budget = self._catalog, self._budget_of_each_drive()
        if not (budget and (rooms := self._rooms(catalog.drives.writable()))):
            return catalog.read(lambda tables: tables.ledger.wear)

        def of_drives_with_room(tables: Tables) -> Wear:
            most, rows = space.rooms_if_emptied(catalog, tables, self._settings()), tables.by_drive()
            chosen = [it for it in rooms if rooms[it] >= PACK_BYTES] or [it for it in rooms if most.get(it.device)]
            now = time.time_ns()
            spent = [rows[it.tag].wear.spent_by(now, budget) if it.tag in rows else 0.0 for it in chosen or rooms]
            return _WearOfSome(sum(spent), now, fraction=len(spent) / max(1, len(catalog.drives.listed)))

        return catalog.read(of_drives_with_room)

    def add_wear(self, change: Change) -> None:
        """Count a transaction's new packs against their drives' shares."""
        rows, budget, now = change.tables.by_drive(), self._budget_of_each_drive(), time.time_ns()
        written = Counter[str]()
        for entry in change.added if rows else ():
            written[entry.header.id[:TAG_LENGTH]] += entry.disk_bytes()
        for tag in written.keys() & rows.keys():
            rows[tag].wear.add(written[tag], budget, now)
        self._worn_out = {tag for tag, row in rows.items() if budget and not row.wear.share(budget, now, 0)}

    def _rooms(self, drives: Sequence[Drive]) -> dict[Drive, int]:
        """Return the bytes that each drive can take. One of several that is out of inodes takes none."""
        spaces, min_free = space.measure(drives), self._settings().min_free
        usable = (drive for drive, it in spaces.items() if it.has_spare_files(1) or len(drives) == 1)
        return dict.fromkeys(drives, 0) | {drive: spaces[drive].spare_bytes(min_free) for drive in usable}

    def _budget_of_each_drive(self) -> int | None:
        budget, listed = self._settings().disk_writes_per_day, self._catalog.drives.listed
        return budget // len(listed) if budget and listed else None
