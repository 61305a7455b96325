"""Which packs a purge takes, and their deletion from a disk: for a command, a node and the shared tier alike."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kvoffload.errors import InputError
from kvoffload.format.header import Header
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.eviction import Truncation
from kvoffload.tiers.disk.returning import note_away_drives, unindexed_drives
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.records import PurgeField, Purges, Tombstone

Match = Mapping[PurgeField, str]
"""Selects the packs that have all of these values."""

_END_OF_TIME = 2**63 - 1


class PurgedPacks(NamedTuple):
    covered: list[Entry]
    descendants: list[Entry]  # built on a purged origin: if that KV was wrong, so is theirs


def of_any_date(matches: Sequence[Match]) -> list[Tombstone]:
    """Return tombstones that cover all that the matches select, so that a clock that was set back spares nothing."""
    if not matches or not all(matches):
        raise InputError("a purge must say what to delete")
    return [Tombstone(dict(match), _END_OF_TIME) for match in matches]


def find_purged(
    entries: Callable[[], Iterable[Entry]],
    tombstones: Iterable[Tombstone],
    cover: Callable[[Header], bool],
    *,
    lacks_some: bool = False,
) -> PurgedPacks:
    """Find the packs that a purge takes. `entries` is called again if a tombstone by origin covers any.

    If it `lacks_some`, as those of a drive that is away, any parent that is missing may be of that origin.
    """
    by_origin = Purges(of_origins := [tombstone for tombstone in tombstones if "origin" in tombstone.match])
    covered = [entry for entry in entries() if cover(entry.header)]
    heads = [entry for entry in covered if by_origin.cover(entry.header)]
    orphans = _orphans(entries, by_origin.of_any_origin.cover) if lacks_some and of_origins else []
    if not (heads or orphans):
        return PurgedPacks(covered, [])
    taken, roots = {entry.header.id for entry in covered}, {entry.header.root for entry in heads + orphans}
    kin = [entry for entry in entries() if entry.header.root in roots]
    tainted, descendants = blocks_of(heads) | {(it.header.namespace, it.header.parent) for it in orphans}, []
    for entry in reversed(deepest_first(kin)):
        if (entry.header.namespace, entry.header.parent) in tainted:
            descendants += [] if entry.header.id in taken else [entry]
            tainted |= blocks_of([entry])
    return PurgedPacks(covered, descendants)


def _orphans(entries: Callable[[], Iterable[Entry]], is_wanted: Callable[[Header], bool]) -> list[Entry]:
    children = [entry for entry in entries() if entry.header.parent and is_wanted(entry.header)]
    missing = {(entry.header.namespace, entry.header.parent) for entry in children}
    for entry in entries():
        missing -= blocks_of([entry])
    return [entry for entry in children if (entry.header.namespace, entry.header.parent) in missing]


def blocks_of(entries: Iterable[Entry]) -> set[tuple[str, bytes | None]]:
    """Return the blocks of these packs, each as its namespace and hash."""
    headers = (entry.header for entry in entries)
    return {(header.namespace, header.hash_at(at)) for header in headers for at in range(header.blocks)}


def deepest_first(entries: Iterable[Entry]) -> list[Entry]:
    """The order of deletion: after a kill, only their parents lead to the packs that were built on an origin."""
    return sorted(entries, key=lambda entry: -entry.header.depth)


def delete_entries(
    catalog: Catalog, entries: Iterable[Entry], progress: Callable[[int, int], None] = lambda done, total: None
) -> list[Path]:
    """Delete these packs, pinned or not, and what dead writers left. Return the drives that are away with some."""
    doomed = deepest_first(entries)
    for start in range(0, len(doomed), space.CUTS_PER_CHANGE):
        progress(start, len(doomed))
        batch = doomed[start : start + space.CUTS_PER_CHANGE]
        space.apply_cuts(catalog, catalog.read(functools.partial(_cuts, batch)))
    catalog.files.abandoned(delete=True)
    return note_away_drives(catalog)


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
    covered, descendants = find_purged(catalog.entries, tombstones, cover, lacks_some=bool(unindexed_drives(catalog)))
    take_back(covered)
    delete_entries(catalog, covered + descendants)
    catalog.change(lambda change: None)  # which tries again whatever resisted before
    return descendants


def _cuts(entries: Sequence[Entry], tables: Tables) -> list[Truncation]:
    """A pack that a change of key has rewritten meanwhile has another id, and the same time of creation."""
    pairs = ((entry, tables.entry(entry.key)) for entry in entries)
    current = [now for entry, now in pairs if now and now.header.created_at == entry.header.created_at]
    # A cut spares what was used since it was planned, unless it was planned at the end of time.
    return [Truncation(it.used(it.blocks, _END_OF_TIME), it.blocks, 0, "purged") for it in current]
