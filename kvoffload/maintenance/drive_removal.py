"""Empties the drives that were taken out of the setting `drives`, and then forgets them.

Their packs are moved and not deleted, since each long prompt has some there, and would end at the first.
"""

import functools
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvoffload.format.header import PACK_BYTES
from kvoffload.settings import Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.drive import Drive, EnrolledDrive
from kvoffload.tiers.disk.postponed import PostponedTrims
from kvoffload.tiers.disk.tables import DriveUsage, Tables
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.entry import Entry


@dataclass
class Removal:
    """What becomes of a drive that is no longer listed."""

    path: Path
    is_present: bool  # or else its packs are dropped from the index, and its files stay where they are
    moved_packs: int = 0
    moved_bytes: int = 0
    left_packs: int = 0  # for which there is no room or no key. With any, the drive stays


def plan_removals(catalog: Catalog) -> list[Removal]:
    rows = catalog.read(Tables.by_drive)
    usages = [(drive, rows.get(drive.tag, DriveUsage())) for drive in catalog.drives.removed()]
    return [Removal(it.path, it.is_present, *(row.packs, row.disk_bytes) * it.is_present) for it, row in usages]


def remove_drives(catalog: Catalog, settings: Settings, progress: Callable[[int, int], None]) -> list[Removal]:
    """Move what the removed drives hold to the others, which evict for it if they must."""
    removals = []
    for drive in catalog.drives.removed():
        removals.append(removal := Removal(drive.path, drive.is_present))
        if drive.is_present:
            for entry in _move(catalog, settings, drive, progress):
                removal.moved_packs += 1
                removal.moved_bytes += entry.disk_bytes()
        removal.left_packs = catalog.change(functools.partial(_forget_if_empty, catalog, drive))
        if removal.is_present and not removal.left_packs:
            shutil.rmtree(drive.folder, ignore_errors=True)  # `doctor` names a folder that resists
    catalog.drives.notice_new()
    return removals


def _move(catalog: Catalog, settings: Settings, drive: Drive, progress: Callable[[int, int], None]) -> Iterator[Entry]:
    # These need numpy, which a gc with nothing to move does without.
    from kvoffload.maintenance.rewriting import batches, rewrite
    from kvoffload.tiers.disk.placement import next_in_turn
    from kvoffload.tiers.disk.tier import DiskTier

    if not (entries := [it for it in catalog.entries() if catalog.drives.of(it.header.id) is drive]):
        return
    disk, credits, done = DiskTier(catalog, settings, Counters()), dict[str, float](), 0
    entries.sort(key=lambda it: (it.header.namespace, it.header.root, it.header.part, it.header.depth))

    def placed(batch: Sequence[Entry]) -> Iterator[tuple[Entry, Drive]]:
        targets = catalog.drives.writable()
        disk.make_room(sum(entry.disk_bytes() for entry in batch) + (len(targets) - 1) * PACK_BYTES)
        spaces, taken = space.measure(targets), Counter[int]()
        for entry in batch:
            size = entry.disk_bytes()
            if fitting := [it for it in spaces if taken[it.device] + size <= spaces[it].spare_bytes(settings.min_free)]:
                target = next_in_turn(credits, fitting, {it.tag: 1.0 for it in fitting}, size)
                taken[target.device] += size
                yield entry, target

    for batch in batches(entry for entry in entries if disk.keyring.can_read(entry.header)):
        progress(done := done + len(batch), len(entries))
        yield from (entry for entry, kept in rewrite(disk, list(placed(batch))) if kept)


def _forget_if_empty(catalog: Catalog, drive: EnrolledDrive, change: Change) -> int:
    """Return how many packs the drive still has."""
    rows = change.tables.by_drive()
    if packs := rows.get(drive.tag, DriveUsage()).packs:
        return packs
    rows.pop(drive.tag, None)
    for path in (catalog.drives.record_path(drive.tag), PostponedTrims(catalog.layout, drive.tag).path):
        path.unlink(missing_ok=True)
    return 0
