"""Keeps a store within its size, its tenants within their share, and the filesystem above its floor of free space."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence

from kvoffload.right_of_way import giving_way
from kvoffload.settings import Settings
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.drive import Drive, Space
from kvoffload.tiers.disk.eviction import Cohort, EvictionPlan, Truncation
from kvoffload.tiers.disk.free_space import is_full, spare_bytes, spare_files
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.watchdog import DriveAwayError
from kvoffload.units import NS_PER_SECOND

CUTS_PER_CHANGE = 256  # bounds how long one writer holds the lock


def measure(drives: Sequence[Drive]) -> dict[Drive, Space]:
    """Return the space of those of the drives that answer."""
    spaces = {}
    for drive in drives:
        with contextlib.suppress(DriveAwayError):
            spaces[drive] = drive.space()
    return spaces


def free_space_shortfall(catalog: Catalog, settings: Settings) -> int:
    """How far the filesystem is below the floor; negative when it is above.

    Of several drives, one that is below counts as 0. It gives up its own packs, and must not cost the others theirs.
    """
    if not catalog.drives.are_used:
        return -spare_bytes(catalog.layout.root, settings.min_free)
    return -sum(max(0, it.spare_bytes(settings.min_free)) for it in _filesystems(catalog) if it.has_spare_files(1))


def files_to_spare(catalog: Catalog) -> int | None:
    """How far the free inodes are above their floor, on all drives together. None if there is no fixed number."""
    if not catalog.drives.are_used:
        return spare_files(catalog.layout.root)
    counts = [it.spare_files for it in _filesystems(catalog)]
    return None if None in counts or not counts else sum(max(0, it or 0) for it in counts)


def rooms_if_emptied(catalog: Catalog, tables: Tables, settings: Settings) -> dict[int, int]:
    """Return how many bytes each filesystem that takes new packs could hold, by its device."""
    rooms = {
        it.device: space.spare_bytes(settings.min_free) for it, space in measure(catalog.drives.writable()).items()
    }
    for drive in catalog.drives.present():
        if drive.device in rooms:
            rooms[drive.device] += tables.bytes_on(drive.tag)
    return {device: max(0, room) for device, room in rooms.items()}


def plan_floor(plan: EvictionPlan, catalog: Catalog, tables: Tables, drive: Drive, shortfall: int) -> None:
    """Add to a plan what brings one drive back to its floor of free space. It takes only that drive's packs."""

    def cohorts() -> Iterator[Cohort]:
        for cohort in plan.order.stale_first(tables):
            if packs := [it for it in cohort.packs if catalog.drives.of(it[0].header.id) is drive]:
                yield cohort._replace(packs=packs)

    plan.free(min(shortfall, tables.bytes_on(drive.tag)), cohorts(), "drive_full")


def _filesystems(catalog: Catalog) -> list[Space]:
    return list({drive.device: space for drive, space in measure(catalog.drives.writable()).items()}.values())


def plan_limits(
    plan: EvictionPlan,
    catalog: Catalog,
    tables: Tables,
    settings: Settings,
    *,
    tenants: Sequence[str] = (),
    incoming_bytes: int = 0,
    spared_since: int | None = None,
) -> int:
    """Adds to a plan what the settings call for. `incoming_bytes` are about to be written.

    Returns the most that the store can hold, which the filesystem may make less than `disk_size`.
    """
    if settings.ttl:
        plan.expire(tables, time.time_ns() - int(settings.ttl * NS_PER_SECOND), "expired")
    for tenant in tenants if settings.tenant_share < 1 else ():
        held = sum(row.disk_bytes for row in tables.usage(tenant)) - plan.tenant_bytes[tenant]
        share = int(settings.tenant_share * settings.disk_size)
        plan.free(held - share, plan.order.within(tables, tenant, spared_since), "tenant_share")
    allocated = tables.totals.disk_bytes + catalog.overhead_bytes()
    shortfall = free_space_shortfall(catalog, settings)
    excess = max(allocated - settings.disk_size, shortfall + incoming_bytes)
    plan.free(excess - plan.disk_bytes, plan.order.stale_first(tables, spared_since), "size")
    return max(1, min(settings.disk_size, allocated - shortfall))


def make_cuts(cuts: Sequence[Truncation], change: Change) -> list[Truncation]:
    """Makes the cuts that still apply, and returns them. Blocks used since the plan was made stay."""
    made = []
    for cut in giving_way(cuts):
        if entry := change.tables.holding(cut.entry, cut.keep):
            planned_use = next(stretch.used_at for stretch in cut.entry.stretches if stretch.end > cut.keep)
            if entry.used_after(planned_use) <= cut.keep:
                change.cut(entry, cut.keep, has_no_children=cut.reason in ("size", "tenant_share"))
                if cut.reason == "size":  # or blocks of high ranks would keep all new ones out
                    change.tables.ledger.clock = max(change.tables.ledger.clock, cut.rank)
                made.append(Truncation(entry, entry.blocks, cut.keep, cut.reason))
    return made


def apply_cuts(catalog: Catalog, cuts: Sequence[Truncation]) -> list[Truncation]:
    """Carries out a plan of any size, a few cuts per transaction."""
    made = []
    for start in range(0, len(cuts), CUTS_PER_CHANGE):
        batch = cuts[start : start + CUTS_PER_CHANGE]
        try:
            made += catalog.change(functools.partial(make_cuts, batch))
        except OSError as error:
            if not is_full(error, catalog.layout.root):
                raise
            # Even unindexing needs space, so here the files go first. A missing file is a miss.
            catalog.files.trim({cut.entry.header.id: cut.entry.file_bytes(cut.keep) for cut in batch})
            made += catalog.change(functools.partial(make_cuts, batch))
    return made
