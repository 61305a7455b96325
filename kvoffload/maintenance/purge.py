"""Deletes the KV of a tenant, an adapter, a prompt or a namespace, and bars what was computed before."""

import contextlib
import errno
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvoffload.errors import DamageError, StoreError
from kvoffload.format.header import Header
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.maintenance.counting import count_blocks
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.files import is_damage
from kvoffload.tiers.disk.returning import catch_up_drives, unindexed_drives
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.watchdog import DriveAwayError
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.purging import Match, delete_entries, find_purged, of_any_date
from kvoffload.tiers.records import Pin, Purges, Tombstone

__all__ = ["Match", "PurgePlan", "apply_purge", "plan_purge"]


@dataclass
class PurgePlan:
    """What a purge will delete or, from `apply_purge`, has deleted."""

    entries: list[Entry] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)  # the ids of pack files that the index does not hold
    leftovers: dict[Path, int] = field(default_factory=dict)  # strays and dead writers' files, with their sizes
    pins: list[Pin] = field(default_factory=list)
    tombstones: list[Tombstone] = field(default_factory=list)
    undeleted: list[Path] = field(default_factory=list)
    away_drives: list[Path] = field(default_factory=list)  # that may hold some of it, until they return

    @property
    def disk_bytes(self) -> int:
        return sum(entry.disk_bytes() for entry in self.entries) + sum(self.leftovers.values())

    def blocks_by_namespace(self) -> Counter[str]:
        return count_blocks((entry.header, entry.blocks) for entry in self.entries)


def plan_purge(catalog: Catalog, matches: Sequence[Match]) -> PurgePlan:
    """Finds all that any of the matches selects, pinned or not, and changes nothing."""
    tombstones = of_any_date(matches)
    selects = Purges(tombstones).cover
    if catalog.writable:
        catalog.recovery.finish()
        catch_up_drives(catalog)
        catalog.recovery.finish()
    purge, unindexed = PurgePlan(), set(catalog.files.ids())
    catalog.await_changes()  # so each of these files is in the index by now, or never will be

    def entries() -> Iterator[Entry]:
        for entry in catalog.entries():
            unindexed.discard(entry.header.id)
            yield entry

    covered, descendants = find_purged(entries, tombstones, selects, lacks_some=bool(unindexed_drives(catalog)))
    purge.entries = covered + descendants
    # A file whose header is unreadable, or was never finished, could be anyone's and is of use to no one.
    purge.strays = [name for name, header in _headers(catalog, unindexed) if not header or selects(header)]
    purge.leftovers = {catalog.files.path(name): catalog.files.allocated_bytes(name) for name in purge.strays}
    purge.leftovers |= catalog.files.abandoned(delete=False)
    purge.pins = _pins_of(catalog, matches, purge.entries)
    return purge


def apply_purge(
    catalog: Catalog, matches: Sequence[Match], progress: Callable[[int, int], None] = lambda done, total: None
) -> PurgePlan:
    """Writes a tombstone for each match, and deletes. If it is interrupted, nothing purged is served: run it again."""
    last_use, now = _last_use(catalog), time.time_ns()
    tombstones = [Tombstone(it.match, now) for it in of_any_date(matches)]
    earlier = PurgePlan()
    try:
        _write_tombstones(catalog, tombstones)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        earlier = _delete(catalog, plan_purge(catalog, matches), progress)  # which makes room for the tombstones
        _write_tombstones(catalog, tombstones)
    purge = plan_purge(catalog, matches)
    # If this clock is behind, a restored backup would be newer than the tombstones once it is put right.
    newest = max([last_use, *(entry.header.computed_at for entry in purge.entries + earlier.entries)])
    ahead = [Tombstone(dict(match), newest) for match in matches] if newest > time.time_ns() else []
    catalog.records.tombstones.note_ahead({it.id: now for it in ahead})
    for tombstone in ahead:
        catalog.records.tombstones.add(tombstone)
    _delete(catalog, purge, progress)
    purge.entries += earlier.entries
    purge.leftovers |= earlier.leftovers
    purge.pins += earlier.pins
    purge.tombstones = tombstones
    return purge


def _write_tombstones(catalog: Catalog, tombstones: Iterable[Tombstone]) -> None:
    catalog.layout.make_folder(catalog.layout.tombstones)
    for tombstone in tombstones:
        catalog.records.tombstones.add(tombstone)
    # A commit that began before the tombstones has ended once we get the lock, and every later one sees them.
    catalog.change_partial(lambda change: None)


def _last_use(catalog: Catalog) -> int:
    """Return the store's latest time of use, or 0 if the index does not answer at once."""
    with contextlib.suppress(OSError, StoreError, DamageError), catalog.index.read(timeout=0.5) as tables:
        return tables.totals.clock
    return 0


def _delete(catalog: Catalog, purge: PurgePlan, progress: Callable[[int, int], None]) -> PurgePlan:
    purge.away_drives = delete_entries(catalog, purge.entries, progress)
    if purge.strays:
        catalog.change(functools.partial(_delete_strays, purge.strays))
    for pin in purge.pins:
        catalog.records.pins.remove(pin.id)
    catalog.records.pins.write_snapshots()  # which name the prompts too
    ids = [*(entry.header.id for entry in purge.entries), *purge.strays]
    remaining = [catalog.files.path(name) for name in ids if catalog.files.status(name)]
    abandoned = purge.leftovers.keys() - set(map(catalog.files.path, purge.strays))
    purge.undeleted = remaining + sorted(filter(os.path.lexists, abandoned))
    return purge


def _delete_strays(pack_ids: Iterable[str], change: Change) -> None:
    for pack_id in pack_ids:
        change.trim_after_commit(b"", pack_id)


def _headers(catalog: Catalog, pack_ids: Iterable[str]) -> Iterator[tuple[str, Header | None]]:
    for name in pack_ids:
        try:
            yield name, catalog.files.read_head(name)[0]
        except (FileNotFoundError, DriveAwayError):
            continue
        except (OSError, DamageError) as error:
            if not is_damage(error):
                raise
            yield name, None


def _pins_of(catalog: Catalog, matches: Sequence[Match], entries: Iterable[Entry]) -> list[Pin]:
    """The pins that name a purged prompt. A purge by origin is of KV and not of prompts, so it leaves them."""
    if not (by_prompt := [match for match in matches if "origin" not in match]):
        return []
    purges, roots = Purges(of_any_date(by_prompt)), {(entry.header.namespace, entry.header.root) for entry in entries}

    def is_purged(pin: Pin) -> bool:
        return (pin.namespace, pin.hashes[:HASH_BYTES]) in roots or purges.may_cover(pin.labels)

    return [pin for pin in catalog.records.pins.all().values() if is_purged(pin)]
