"""The `--shared` side of `stats`, `ls`, `gc`, `verify` and `migrate rehome`."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence

import typer

from kvoffload.cli import common
from kvoffload.errors import InputError
from kvoffload.inspection.stats import Stats, gather_stats
from kvoffload.maintenance.selection import select_namespaces
from kvoffload.maintenance.shared import gc as collecting
from kvoffload.maintenance.shared import inventory
from kvoffload.maintenance.shared import verify as checks
from kvoffload.maintenance.shared.end import SharedEnd
from kvoffload.maintenance.shared.heat import Heat
from kvoffload.settings import environment_values, parse_values
from kvoffload.store.admin import ROOT, Catalog, Link, Listed
from kvoffload.store.admin import shared_records as records
from kvoffload.units import format_size


def connected(url: str, store: str | None) -> contextlib.AbstractContextManager[Link]:
    if store is not None:
        raise InputError("give --store for a node's own store or --shared for the shared tier, but not both")
    return inventory.connected(parse_values({"shared": url})["shared"])


@contextlib.contextmanager
def indexed(url: str, store: str | None) -> Iterator[Catalog]:
    """The tier as if it were a store, with a pack's creation for its last use."""
    with connected(url, store) as link, contextlib.ExitStack() as stack:
        with common.progress("Reading the shared tier"):
            entries = map(Heat(link).stamped, inventory.packs(inventory.scan(link)))
            catalog = stack.enter_context(inventory.mirror(link, entries))
            for tombstone in records.read_tombstones(link).values():
                catalog.records.tombstones.add(tombstone)
        yield catalog


@contextlib.contextmanager
def as_end(url: str, store: str | None) -> Iterator[SharedEnd]:
    with connected(url, store) as link:
        yield SharedEnd(link, environment_values().get("compression", "auto"))


def stats(url: str, store: str | None) -> Stats:
    with indexed(url, store) as catalog:
        found = gather_stats(catalog)
        found.store, found.disk_size = url, 0
        found.disk_bytes -= catalog.overhead_bytes()
    return found


def gc(
    url: str,
    store: str | None,
    *,
    max_size: int | None,
    older_than: float | None,
    namespace: Sequence[str],
    model: Sequence[str],
    stale: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    with connected(url, store) as link, common.progress("Removing") as progress:
        chosen = None
        if namespace or model:
            with inventory.mirror(link) as catalog:
                chosen = select_namespaces(catalog, namespace, model)
        plan = collecting.plan_gc(link, max_size=max_size, older_than=older_than, namespaces=chosen, stale=stale)
        if not dry_run:
            collecting.apply_gc(link, plan, progress)
    reasons = {reason: _totals(items) for reason, items in plan.items()}
    total = _totals([item for items in plan.values() for item in items])
    if as_json:
        common.print_json({"dry_run": dry_run, **total, "reasons": reasons})
    elif not reasons:
        print("Nothing to remove.")
    else:
        rows = [(reason, totals["packs"], format_size(totals["bytes"])) for reason, totals in reasons.items()]
        common.print_table(("reason", "packs", "size"), rows)
        verb = "Would remove" if dry_run else "Removed"
        print(f"{verb} {common.counted(total['packs'], 'pack')}, {format_size(total['bytes'])}.")


def verify(url: str, store: str | None, sample: float, *, repairs: bool, dry_run: bool, as_json: bool) -> None:
    with connected(url, store) as link, common.progress("Verifying") as progress:
        findings = checks.verify(link, sample, progress)
        if repairs:
            checks.repair(link, findings)
    damage = [{"path": f"{link.url}/{ROOT}/{name}", "problem": problem} for name, problem in findings.damage.items()]
    leftovers = [{"path": f"{link.url}/{ROOT}/{name}", "bytes": size} for name, size in findings.leftovers.items()]
    if as_json:
        found_json = vars(findings) | {"damage": damage, "leftovers": leftovers}
        common.print_json({"dry_run": dry_run, **found_json, "repaired": repairs})
    else:
        print(f"Read {findings.packs_read:,} of {findings.packs:,} packs, {format_size(findings.bytes_read)}.")
        for found in damage:
            print(common.plain("Damaged: {path}: {problem}".format_map(found)))
        if leftovers:
            print(
                f"Purged but not deleted: {len(leftovers):,} objects, {format_size(sum(findings.leftovers.values()))}."
            )
        if not (damage or leftovers):
            print("No damage found.")
        elif repairs:
            print("Deleted them.")
        else:
            print(f"They are never served. To delete them: kvoffload verify --repair --shared {shlex.quote(link.url)}")
    if damage and not repairs:
        raise typer.Exit(common.EXIT_FAILED)


def _totals(items: Sequence[Listed]) -> dict[str, int]:
    return {"packs": sum(item.name.endswith(".pack") for item in items), "bytes": sum(item.size for item in items)}
