"""What one `purge` reaches: a store, the shared tier and through it every node, or both."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvoffload.cli import common
from kvoffload.cli.purge_ram import RamPurge, look_in_ram
from kvoffload.cli.selectors import places
from kvoffload.errors import InputError, KVOffloadError
from kvoffload.maintenance.purge import Match, PurgePlan, apply_purge, plan_purge
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.records import Tombstone
from kvoffload.units import format_size

if TYPE_CHECKING:
    from kvoffload.tiers.shared.link import Link


class PurgeResults(NamedTuple):
    local: PurgePlan | None
    shared: PurgePlan | None
    ram: RamPurge

    @property
    def roots(self) -> set[str]:
        """The first blocks of all that it takes."""
        entries = (entry for plan in (self.local, self.shared) if plan for entry in plan.entries)
        return self.ram.roots | {entry.header.root.hex() for entry in entries}

    @property
    def main(self) -> PurgePlan:
        return self.local or self.shared or PurgePlan()

    def shared_totals(self) -> dict[str, int] | None:
        if (purge := self.shared) is None:
            return None
        return {"blocks": purge.blocks_by_namespace().total(), "packs": len(purge.entries), "bytes": purge.disk_bytes}

    def shared_lines(self) -> list[str]:
        if (totals := self.shared_totals()) is None:
            return []
        lines = [f"In the shared tier: {totals['blocks']:,} blocks, {format_size(totals['bytes'])}."]
        return [*lines * bool(self.local), "Each node then purges its own disk: see `kvoffload purge --status`."]


@dataclass
class Scope:
    known: Catalog  # for turning names and short ids into matches
    local: Catalog | None
    link: Link | None = None
    failure: str | None = None  # why the store's shared tier is left out

    def undescribed(self) -> set[str]:
        """Return the ids of the shared tier's namespaces whose model is unknown here."""
        if self.link is None:
            return set()
        from kvoffload.maintenance.shared import inventory

        return inventory.undescribed(self.link) - self.known.records.namespaces().keys()

    def plan(self, matches: Sequence[Match]) -> PurgeResults:
        local, ram = plan_purge(self.local, matches) if self.local else None, self._in_ram(matches)
        if self.link is None:
            return PurgeResults(local, None, ram)
        from kvoffload.maintenance.shared import purge as fleet

        return PurgeResults(local, fleet.plan_purge(self.link, matches), ram)

    def apply(self, matches: Sequence[Match], progress: Callable[[int, int], None]) -> PurgeResults:
        ram = self._in_ram(matches)
        local = apply_purge(self.local, matches, progress) if self.local else None
        if ram.blocks:
            self._in_ram(matches)  # so that they are freed by the time we say so
        if self.link is None:
            return PurgeResults(local, None, ram)
        from kvoffload.maintenance.shared import purge as fleet

        tombstones = local.tombstones if local else [Tombstone(dict(match), time.time_ns()) for match in matches]
        return PurgeResults(local, fleet.apply_purge(self.link, tombstones, progress), ram)

    def _in_ram(self, matches: Sequence[Match]) -> RamPurge:
        return look_in_ram(self.local.layout, matches) if self.local else RamPurge()


@contextlib.contextmanager
def opened(store: str | None, shared: str | None, *, writable: bool, needs_packs: bool) -> Iterator[Scope]:
    """Open the tiers that a purge reaches. `needs_packs` scans the shared tier for its tenants and adapters."""
    path, url = places(store, shared)
    with contextlib.ExitStack() as stack:
        if url is None:
            catalog = stack.enter_context(common.opened(store, writable=writable))
            catalog.awaits_rebuild = needs_packs or not writable  # the tombstones need not wait for one
            yield Scope(catalog, catalog)
            return
        from kvoffload.maintenance.shared import inventory

        local = stack.enter_context(common.opened(store, writable=writable)) if path else None
        if local:
            local.awaits_rebuild = needs_packs or not writable
        try:
            link = stack.enter_context(inventory.connected(url))
            entries = itertools.chain(local.entries() if local else (), inventory.packs(inventory.scan(link)))
            scope = Scope(
                stack.enter_context(inventory.temporary_catalog(link, entries if needs_packs else ())), local, link
            )
        except KVOffloadError as error:
            if local is None or (shared and isinstance(error, InputError)):
                raise
            scope = Scope(local, local, failure=f"the shared tier {url} and the other nodes are left out: {error}")
        if local:
            scope.known.layout.live = local.layout.live  # for what is in RAM
        for namespace in local.records.namespaces().values() if local and scope.link else ():
            scope.known.records.add_namespace(namespace)
        yield scope
