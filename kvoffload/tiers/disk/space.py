"""Keeps a store within its size, its tenants within their share, and the filesystem above its floor of free space."""

import functools
import time
from collections.abc import Sequence

from kvoffload.settings import Settings
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.eviction import EvictionPlan, Truncation
from kvoffload.tiers.disk.free_space import is_full, spare_bytes
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.disk.transactions import Change
from kvoffload.units import NS_PER_SECOND

CUTS_PER_CHANGE = 256  # bounds how long one writer holds the lock


def free_space_shortfall(catalog: Catalog, settings: Settings) -> int:
    """How far the filesystem is below the floor; negative when it is above."""
    return -spare_bytes(catalog.layout.root, settings.min_free)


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
    for cut in cuts:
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
