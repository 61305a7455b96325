"""A store's drives as `stats` lists them."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

import msgspec

from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.drive import State
from kvoffload.tiers.disk.tables import DriveUsage, Tables
from kvoffload.tiers.disk.watchdog import DriveAwayError


class DriveSummary(msgspec.Struct):
    path: str
    state: State | Literal["read_only", "unused"]  # the last for a path on which the store has no folder yet
    is_listed: bool  # or it takes no new packs, and `gc` empties it
    packs: int = 0
    disk_bytes: int = 0
    free_bytes: int | None = None
    bytes_written_per_day: int = 0  # in the last 24 hours


def drive_summaries(catalog: Catalog) -> Iterator[DriveSummary]:
    drives = catalog.drives
    rows = catalog.read(Tables.by_drive) if drives.are_used else {}
    listed = [(drives.at(path), path, True) for path in drives.listed]
    for drive, path, is_listed in (*listed, *((it, it.path, False) for it in drives.removed())):
        if drive is None:
            yield DriveSummary(str(path), "unused", is_listed)
            continue
        row, free = rows.get(drive.tag, DriveUsage()), None
        with contextlib.suppress(DriveAwayError):
            free = drive.space().free_bytes
        written = row.wear.bytes_a_day(time.time_ns())
        summary = DriveSummary(str(path), drive.state, is_listed, row.packs, row.disk_bytes, free, written)
        summary.state = "read_only" if drive.is_present and drive.is_read_only else drive.state
        yield summary
