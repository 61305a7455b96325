"""Checks the packs against their checksums and the index against the packs, and repairs by dropping."""

from collections.abc import Callable, Iterator
from pathlib import Path

import lmdb

from kvoffload.errors import DamageError
from kvoffload.format.keyring import NO_KEYS
from kvoffload.maintenance.checking import Damage, Findings, check_packs
from kvoffload.maintenance.leftovers import find_leftovers, remove_leftovers
from kvoffload.settings import Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.crashes import copy_of_index
from kvoffload.tiers.disk.returning import catch_up_drives
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tables import LiveTables, Tables
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.entry import Entry


class _Files:
    readers = 4

    def __init__(self, catalog: Catalog) -> None:
        self.keyring = catalog.encryption.keyring.with_plain() if catalog.layout.is_encrypted() else NO_KEYS
        self._catalog, self._disk = catalog, DiskTier(catalog, Settings(), Counters(), self.keyring)

    def path(self, entry: Entry) -> Path:
        return self._catalog.files.path(entry.header.id)

    def stored_blocks(self, entry: Entry) -> int:
        on_disk, _, _, size = self._catalog.files.read_head(entry.header.id)
        if on_disk != entry.header:
            raise DamageError("its header differs from the index")
        return on_disk.blocks_within(size - entry.payload_offset)

    def valid_blocks(self, entry: Entry, blocks: int) -> int:
        return len(self._disk.read(Run(entry, entry.header.depth, entry.header.depth + blocks)))

    def holds(self, entry: Entry, position: int) -> bool:
        return self._catalog.read(lambda tables: tables.holding(entry, position)) is not None


def verify(
    catalog: Catalog, sample: float = 1.0, progress: Callable[[int, int], None] = lambda done, total: None
) -> Findings:
    """Checks every header and length, and the checksums of a random `sample` of the packs. It changes nothing.

    Give it a catalog that is not writable, or a lost index is rebuilt before it is reported.
    """
    findings = Findings(damage=_check_index(catalog))
    findings.damage += [Damage(path, "it cannot be read") for path in catalog.records.unreadable()]

    total = sum(row.packs for row in LiveTables(catalog.read).usage())
    rows, drives = catalog.read(Tables.by_drive), catalog.drives
    total -= sum(rows[drive.tag].packs for drive in drives.away() if drive.tag in rows)
    reachable = (entry for entry in catalog.entries() if not drives.is_away(entry.header.id))
    check_packs(findings, _Files(catalog), reachable, max(0, total), sample, progress)

    findings.leftovers = find_leftovers(catalog)
    findings.damage += [Damage(found.path, found.damage) for found in findings.leftovers if found.damage]
    findings.away_drives = {drive.path: str(drive.error()) for drive in drives.away()}
    return findings


def repair(catalog: Catalog, findings: Findings) -> None:
    """Drops each damaged pack from its first bad block on, removes leftovers, and rebuilds a bad index."""

    def drop(change: Change) -> None:
        for damage in findings.damage:
            if damage.entry and (entry := change.tables.holding(damage.entry, damage.valid_blocks)):
                change.cut(entry, damage.valid_blocks)

    catalog.records.replace_unreadable()
    if any(damage.path == catalog.index.path for damage in findings.damage) or not catalog.index.is_sealed():
        catalog.rebuild()
    catalog.change(drop)
    catch_up_drives(catalog)
    remove_leftovers(catalog, findings.leftovers)
    catalog.compact(always=True)


def _check_index(catalog: Catalog) -> list[Damage]:
    path = catalog.index.path
    with copy_of_index(catalog) as (copy, is_sealed), copy.read_unsealed() as tables:
        if not copy.path.exists():
            return [Damage(path, "it is missing")] if catalog.files.ids() else []
        try:
            if tables is None:
                catalog.index.has_damaged_pages = True
                return [Damage(path, "its pages are damaged")]
            if problem := tables.disagreement():
                return [Damage(path, problem)]
            # After a reboot or a copy we read an index derived from the files, which cannot know what they lack.
            return [] if is_sealed else list(_shorter_than_indexed(catalog, tables))
        except (DamageError, lmdb.Error) as error:
            return [Damage(path, str(error))]


def _shorter_than_indexed(catalog: Catalog, tables: Tables) -> Iterator[Damage]:
    for entry in tables.entries():
        path, status = catalog.files.path(entry.header.id), catalog.files.status(entry.header.id)
        if status is None and not catalog.drives.is_away(entry.header.id):
            yield Damage(path, "it is missing")
        elif status and status.st_size < entry.file_bytes():
            yield Damage(path, "it is cut short")
