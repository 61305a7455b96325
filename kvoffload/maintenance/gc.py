"""Garbage collection on request. Engines keep to the limits by themselves; this reclaims more, or sooner."""

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from kvoffload.keys import KEY_SCHEMA
from kvoffload.maintenance.counting import count_blocks
from kvoffload.maintenance.leftovers import Leftover, find_leftovers, remove_leftovers
from kvoffload.settings import Settings
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.eviction import EvictionOrder, EvictionPlan, Truncation
from kvoffload.tiers.disk.returning import unindexed_drives
from kvoffload.tiers.disk.tables import LiveTables
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.records import PinnedBlocks
from kvoffload.units import NS_PER_SECOND

_ANY_FULL_PART = -1


@dataclass(frozen=True)
class GcPlan:
    """The cuts and the leftovers that `gc` will delete or has deleted."""

    cuts: list[Truncation]
    leftovers: list[Leftover]
    pins: Collection[str] = ()  # the ids of those that go with their namespace

    def totals(self) -> dict[str, int]:
        """The `blocks` and `bytes` that go, and the `packs` that go whole."""
        return {
            "blocks": count_blocks((cut.entry.header, cut.blocks) for cut in self.cuts).total(),
            "packs": sum(not cut.keep for cut in self.cuts),
            "bytes": sum(cut.disk_bytes for cut in self.cuts) + sum(leftover.size for leftover in self.leftovers),
        }

    def by_reason(self) -> dict[str, dict[str, int]]:
        reasons = dict.fromkeys(cut.reason for cut in self.cuts)
        shares = {reason: GcPlan([cut for cut in self.cuts if cut.reason == reason], []) for reason in reasons}
        if self.leftovers:
            shares["leftovers"] = GcPlan([], self.leftovers)
        return {reason: share.totals() for reason, share in shares.items()}


def plan_gc(
    catalog: Catalog,
    settings: Settings,
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    namespaces: Collection[str] | None = None,
    stale: bool = False,
) -> GcPlan:
    """Always takes leftovers, unreachable and purged blocks, those of lost drives, and all over the store's limits.

    `namespaces` go whole with their pins, or with `older_than` only their blocks that were unused for so many seconds.
    """
    removed = (namespaces or ()) if older_than is None else ()
    pins = catalog.records.pins.all()
    kept = {name: pin for name, pin in pins.items() if pin.namespace not in removed}
    tables, plan = LiveTables(catalog.read), EvictionPlan(EvictionOrder(PinnedBlocks(kept.values())))
    purges = catalog.records.tombstones.summary()
    given_up = [drive for drive in catalog.drives.removed() if not drive.is_present]
    for entry in tables.entries():
        if purges.cover(entry.header):
            plan.cut(entry, 0, "purged", spare_pinned=False)
        elif given_up and catalog.drives.of(entry.header.id) in given_up:
            plan.cut(entry, 0, "drive_removed", spare_pinned=False)
        elif stale and entry.header.key_schema != KEY_SCHEMA:
            plan.cut(entry, 0, "stale", spare_pinned=False)
    awaits_parents = any(drive not in given_up for drive in unindexed_drives(catalog))
    for entry in () if awaits_parents else unreachable_entries(catalog):
        plan.cut(entry, 0, "unreachable")
    if older_than is not None:
        plan.expire(tables, time.time_ns() - int(older_than * NS_PER_SECOND), "age", namespaces)
    elif namespaces is not None:
        plan.expire(tables, tables.totals.clock, "namespace", namespaces)
    tenants = sorted({row.tenant for row in tables.usage() if row.tenant})
    # Free space changes by the second, and is the engines' concern: a plan should not depend on it.
    space.plan_limits(plan, catalog, tables, dataclasses.replace(settings, min_free=0), tenants=tenants)
    if max_size is not None:
        allocated = tables.totals.disk_bytes + catalog.overhead_bytes() - plan.disk_bytes
        plan.free(allocated - max_size, plan.order.stale_first(tables), "size")
    return GcPlan(plan.cuts, find_leftovers(catalog), pins.keys() - kept.keys())


def apply_gc(catalog: Catalog, plan: GcPlan, progress: Callable[[int, int], None] = lambda done, total: None) -> GcPlan:
    """Carry out a plan, and return what was done. Blocks that were used since it was made stay."""
    remove_leftovers(catalog, plan.leftovers)
    for pin_id in plan.pins:
        catalog.records.pins.remove(pin_id)
    made = []
    for start in range(0, len(plan.cuts), space.CUTS_PER_CHANGE):
        progress(start, len(plan.cuts))
        made += space.apply_cuts(catalog, plan.cuts[start : start + space.CUTS_PER_CHANGE])
    catalog.compact()
    return GcPlan(made, plan.leftovers, plan.pins)


def unreachable_entries(catalog: Catalog) -> Iterator[Entry]:
    """Packs that no lookup can come to, because damage took a block that they hang on."""
    Block = tuple[str, int, bytes]  # namespace, part, hash
    hanging_on: defaultdict[Block, list[bytes]] = defaultdict(list)
    for entry in catalog.entries():
        header = entry.header
        if header.checkpoint:
            namespace = catalog.records.namespace(header.namespace)
            if namespace and any(part.window is None for part in namespace.parts):
                hanging_on[header.namespace, _ANY_FULL_PART, header.hash_at(0)].append(entry.key)
        elif header.parent is not None:
            hanging_on[header.namespace, header.part, header.parent].append(entry.key)

    holders: Counter[Block] = Counter()
    held_by: defaultdict[bytes, list[Block]] = defaultdict(list)
    wanted = {block_hash for _, _, block_hash in hanging_on}
    for entry in catalog.entries():
        header = entry.header
        for block_hash in () if header.checkpoint else wanted.intersection(map(header.hash_at, range(entry.blocks))):
            for block in ((header.namespace, part, block_hash) for part in (header.part, _ANY_FULL_PART)):
                holders[block] += 1
                held_by[entry.key].append(block)

    lost, tables = [block for block in hanging_on if not holders[block]], LiveTables(catalog.read)
    while lost:
        for key in hanging_on.pop(lost.pop(), ()):
            if orphan := tables.entry(key):
                yield orphan
            holders.subtract(held_by[key])
            lost += [block for block in held_by[key] if not holders[block]]
