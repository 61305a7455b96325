"""Brings the index and a drive that has returned into line with each other."""

import functools
from pathlib import Path

from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.drive import Drive
from kvoffload.tiers.disk.files import trim_on
from kvoffload.tiers.disk.postponed import PostponedTrims
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.disk.transactions import Change


def catch_up_drives(catalog: Catalog) -> None:
    """Index the drives that a rebuild has missed, and make the cuts and deletions that others have missed."""
    present = [drive for drive in catalog.drives.present() if drive.tag]
    if not (present and catalog.is_whole()):
        return
    for drive in unindexed_drives(catalog):
        if drive.is_present and not catalog.change(functools.partial(_is_all_indexed, catalog, drive)):
            catalog.rebuild(f"the drive {drive.path} has returned, and the last rebuild missed it")
            break
    for drive in present:
        postponed = PostponedTrims(catalog.layout, drive.tag)
        while postponed.exist() and drive.is_present and not drive.is_read_only:
            if not catalog.change(functools.partial(_make_some_trims, drive, postponed)):
                break


def unindexed_drives(catalog: Catalog) -> list[Drive]:
    """Return the drives that may have sound packs which the index lacks."""
    rows = catalog.read(Tables.by_drive) if catalog.drives.enrolled else {}
    return [it for tag, it in catalog.drives.enrolled.items() if not (tag in rows and rows[tag].is_indexed)]


def note_away_drives(catalog: Catalog) -> list[Path]:
    """After a purge, return the drives that are away and may hold some of what it took.

    Of a drive that the index lacks, nothing is known. An empty list of deletions has the rebuild take care with it.
    """
    unknown, owing = unindexed_drives(catalog), []
    for drive in catalog.drives.away():
        if drive in unknown:
            PostponedTrims(catalog.layout, drive.tag).add({})
        owing += [drive.path] * PostponedTrims(catalog.layout, drive.tag).exist()
    return owing


def _is_all_indexed(catalog: Catalog, drive: Drive, change: Change) -> bool:
    """Check that by counting, which spares a rebuild for a drive that is new."""
    row = change.tables.by_drive().get(drive.tag)
    if row and change.tables.is_whole and not row.is_indexed:
        row.is_indexed = len(catalog.files.some_ids(row.packs + 1, [drive])) <= row.packs
        return row.is_indexed
    return True


def _make_some_trims(drive: Drive, postponed: PostponedTrims, change: Change) -> bool:
    """Return False if a rebuild has yet to read the list."""
    row = change.tables.by_drive().get(drive.tag)
    if not (row and row.is_indexed and change.tables.is_whole and postponed.exist()):
        return False
    with postponed.taking_some() as lengths:
        trim_on(drive, lengths)
    return True
