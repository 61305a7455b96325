"""Bytes that the index does not account for, as crashes and refused deletions leave them. They are never served."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import ASIDE_SUFFIX, allocated_bytes
from kvoffload.tiers.disk.returning import unindexed_drives
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.watchdog import DriveAwayError
from kvoffload.tiers.entry import entry_key

_ASIDE_SECONDS = 600  # a small file written aside is renamed within moments


@dataclass(frozen=True)
class Leftover:
    """A file, or the end of one, that the index does not account for."""

    path: Path
    size: int
    key: bytes | None = None  # for a file among the packs: where the index would hold it
    damage: str | None = None  # what is wrong with its header


def find_leftovers(catalog: Catalog) -> list[Leftover]:
    found = [Leftover(path, size) for path, size in catalog.files.abandoned(delete=False).items()]
    for folder in (catalog.layout.root, catalog.layout.drives, *catalog.layout.folders):
        for path in folder.glob(f".*{ASIDE_SUFFIX}") if folder != catalog.layout.packs else ():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.lstat().st_mtime > _ASIDE_SECONDS:
                    found.append(Leftover(path, allocated_bytes(path)))

    files, awaited = catalog.files, unindexed_drives(catalog)  # whose packs are sound, and yet to be indexed
    unindexed = {pack_id for pack_id in files.ids() if files.drives.of(pack_id) not in awaited}
    catalog.await_changes()  # so each of these files is in the index by now, or never will be
    for entry in catalog.entries():
        unindexed.discard(entry.header.id)
        if (status := files.status(entry.header.id)) and (excess := status.st_size - entry.file_bytes()) > 0:
            found.append(Leftover(files.path(entry.header.id), excess, entry.key))
    for pack_id in sorted(unindexed):
        path = files.path(pack_id)
        try:
            header = files.read_head(pack_id)[0]
            key = entry_key(header.hash_at(0), header.namespace, header.part)
            found.append(Leftover(path, files.allocated_bytes(pack_id), key))
        except (FileNotFoundError, DriveAwayError):
            continue
        except (OSError, DamageError) as error:
            found.append(Leftover(path, files.allocated_bytes(pack_id), b"", str(error)))
    return found


def remove_leftovers(catalog: Catalog, leftovers: Sequence[Leftover]) -> None:
    def settle(change: Change) -> bool:
        if not change.tables.is_whole:
            return False  # a part of the index lacks good packs too
        for leftover in leftovers:
            if leftover.key is not None:
                change.trim_after_commit(leftover.key, leftover.path.stem)
        return True

    while not catalog.change(settle):
        catalog.recovery.finish()
    catalog.files.abandoned(delete=True)
    for leftover in leftovers:
        if leftover.path.name.endswith(ASIDE_SUFFIX):
            leftover.path.unlink(missing_ok=True)
