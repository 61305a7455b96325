"""Checks the packs against their checksums and the index against the packs, and repairs by dropping."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import lmdb

from kvoffload.errors import DamageError
from kvoffload.maintenance.leftovers import Leftover, find_leftovers, remove_leftovers
from kvoffload.settings import Settings
from kvoffload.store.admin import (
    Catalog,
    Change,
    Counters,
    DiskTier,
    Entry,
    LiveTables,
    Run,
    Tables,
    copy_of_index,
    is_damage,
)

_READERS = 4


@dataclass(frozen=True)
class Damage:
    path: Path
    problem: str
    entry: Entry | None = None
    valid_blocks: int = 0


@dataclass
class Findings:
    packs: int = 0
    packs_read: int = 0
    blocks_read: int = 0
    bytes_read: int = 0
    damage: list[Damage] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)


def verify(
    catalog: Catalog, sample: float = 1.0, progress: Callable[[int, int], None] = lambda done, total: None
) -> Findings:
    """Checks every header and length, and the checksums of a random `sample` of the packs. It changes nothing.

    Give it a catalog that is not writable, or a lost index is rebuilt before it is reported.
    """
    findings = Findings(damage=_check_index(catalog))
    findings.damage += [Damage(path, "it cannot be read") for path in catalog.records.unreadable()]

    total = sum(row.packs for row in LiveTables(catalog.read).usage())
    skipped = set(random.sample(range(total), total - math.ceil(sample * total)))
    disk, entries = DiskTier(catalog, Settings(), Counters()), enumerate(catalog.entries())
    with ThreadPoolExecutor(_READERS) as pool:
        while batch := [(entry, number not in skipped) for number, entry in itertools.islice(entries, 16 * _READERS)]:
            findings.damage += filter(None, pool.map(lambda item: _check_pack(disk, *item), batch))
            read = [entry for entry, is_read in batch if is_read]
            findings.packs += len(batch)
            findings.packs_read += len(read)
            findings.blocks_read += sum(entry.blocks for entry in read)
            findings.bytes_read += sum(entry.file_bytes() for entry in read)
            progress(findings.packs, total)

    findings.leftovers = find_leftovers(catalog)
    findings.damage += [Damage(found.path, found.damage) for found in findings.leftovers if found.damage]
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
    remove_leftovers(catalog, findings.leftovers)
    catalog.compact(always=True)


def _check_pack(disk: DiskTier, entry: Entry, read_blocks: bool) -> Damage | None:
    header, valid = entry.header, 0
    try:
        on_disk, _, _, size = disk.catalog.files.read_head(header.id)
        if on_disk != header:
            raise DamageError("its header differs from the index")
        valid, problem = min(entry.blocks, header.blocks_within(size - entry.payload_offset)), "it is cut short"
        if read_blocks and valid and (passed := len(disk.read(Run(entry, header.depth, header.depth + valid)))) < valid:
            valid, problem = passed, f"block {header.depth + passed} fails its checksum"
    except (OSError, DamageError) as error:
        if not is_damage(error) or isinstance(error, PermissionError):
            raise
        valid, problem = 0, "it is missing" if isinstance(error, FileNotFoundError) else str(error)
    # An engine may have evicted what we were reading.
    if valid == entry.blocks or not disk.catalog.read(lambda tables: tables.holding(entry, valid)):
        return None
    return Damage(disk.catalog.files.path(header.id), problem, entry, valid)


def _check_index(catalog: Catalog) -> list[Damage]:
    path = catalog.index.path
    with copy_of_index(catalog) as (copy, is_sealed), copy.salvage() as tables:
        if not copy.path.exists():
            return [Damage(path, "it is missing")] if catalog.files.ids() else []
        try:
            if tables is None:
                catalog.index.is_shunned = True
                return [Damage(path, "its pages are damaged")]
            if problem := tables.disagreement():
                return [Damage(path, problem)]
            # After a reboot or a copy we read an index derived from the files, which cannot know what they lack.
            return [] if is_sealed else list(_shorter_than_indexed(catalog, tables))
        except (DamageError, lmdb.Error) as error:
            return [Damage(path, str(error))]


def _shorter_than_indexed(catalog: Catalog, tables: Tables) -> Iterator[Damage]:
    for entry in tables.entries():
        path = catalog.files.path(entry.header.id)
        if not path.exists():
            yield Damage(path, "it is missing")
        elif path.stat().st_size < entry.file_bytes():
            yield Damage(path, "it is cut short")
