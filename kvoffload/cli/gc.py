"""`kvoffload gc`."""

from collections.abc import Sequence
from typing import Annotated, Any, Protocol

import typer

from kvoffload.cli import common
from kvoffload.errors import InputError
from kvoffload.inspection.stats import lasting_settings
from kvoffload.maintenance.drive_removal import Removal, plan_removals, remove_drives
from kvoffload.maintenance.gc import apply_gc, plan_gc
from kvoffload.maintenance.selection import select_namespaces
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.returning import catch_up_drives
from kvoffload.units import format_size, parse_duration, parse_size


def gc(
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Shrink the store to this size, this once.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove blocks unused for this long, such as 7d.")
    ] = None,
    namespace: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Remove this namespace, or limit --older-than to it.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="As --namespace, for all of a model's namespaces.")
    ] = None,
    stale: Annotated[bool, typer.Option("--stale", help="Remove entries of other key schemas.")] = False,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Reclaim space. It is safe beside running engines, and pinned prefixes stay.

    It always removes leftovers of crashes, unreachable blocks, and whatever is over the store's own limits. A
    namespace that is removed takes its pins along. In the shared tier, age counts from creation, and the oldest goes
    first. A drive that was taken out of the setting drives is emptied onto the others.

    \b
    Example:
      kvoffload gc --store /var/cache/kv --max-size 100GiB --older-than 7d --dry-run
    """
    size = None if max_size is None else parse_size(max_size)
    age = None if older_than is None else parse_duration(older_than)
    if size is not None and (namespace or model):
        raise InputError("--max-size is for the whole store, so it does not go with --namespace or --model")
    limits: dict[str, Any] = {"max_size": size, "older_than": age, "stale": stale}

    def choose(catalog: Catalog) -> set[str] | None:
        return select_namespaces(catalog, namespace or (), model or ()) if namespace or model else None

    if shared is not None:
        from kvoffload.cli import shared_tier
        from kvoffload.maintenance.shared import gc as in_tier
        from kvoffload.maintenance.shared import inventory

        with shared_tier.connected(shared, store) as link, common.progress("Removing") as progress:
            with inventory.temporary_catalog(link) as known:
                listed = in_tier.plan_gc(link, namespaces=choose(known), **limits)
            if not dry_run:
                in_tier.apply_gc(link, listed, progress)
        _render(listed, None, dry_run, as_json)
        return
    with common.opened(store, writable=not dry_run) as catalog:
        # The store's own limits alone: a variable in the operator's shell must not delete anything.
        chosen, lasting = choose(catalog), lasting_settings(catalog)
        if not dry_run:
            catch_up_drives(catalog)
        plan, removals = plan_gc(catalog, lasting, namespaces=chosen, **limits), plan_removals(catalog)
        if not dry_run:
            with common.progress("Removing") as progress:
                plan = apply_gc(catalog, plan, progress)
                removals = remove_drives(catalog, lasting, progress)
        kept = (pin for name, pin in catalog.records.pins.all().items() if name not in plan.pins)
        _render(plan, sum(chosen is None or pin.namespace in chosen for pin in kept), dry_run, as_json, removals)
        if plan.pins and not as_json:
            print(f"{'Would remove' if dry_run else 'Removed'} {common.counted(len(plan.pins), 'pin')}.")
        if catalog.stuck_bytes:
            common.print_error(f"{format_size(catalog.stuck_bytes)} lie in files that cannot be deleted")
        for it in (it for it in removals if it.left_packs):
            common.print_error(
                f"{it.path} still has {common.counted(it.left_packs, 'pack')}, which need room on the other drives or "
                "their encryption key. If an engine has only just written them, run gc again"
            )
        if catalog.stuck_bytes or any(it.left_packs for it in removals):
            raise typer.Exit(common.EXIT_FAILED)


class _Plan(Protocol):
    def totals(self) -> dict[str, int]: ...

    def by_reason(self) -> dict[str, dict[str, int]]: ...


def _describe(removal: Removal, dry_run: bool) -> str:
    if not removal.is_present:
        verb = "Would forget" if dry_run else "Forgot"
        return (
            f"{verb} the drive at {removal.path}, which is away. No purge reaches it any more: wipe it if it returns."
        )
    moved = f"{common.counted(removal.moved_packs, 'pack')}, {format_size(removal.moved_bytes)}"
    end = "" if dry_run or removal.left_packs else " The store no longer uses it."
    return f"{'Would move' if dry_run else 'Moved'} {moved}, off {removal.path}.{end}"


def _render(plan: _Plan, pins: int | None, dry_run: bool, as_json: bool, removals: Sequence[Removal] = ()) -> None:
    total, reasons = plan.totals(), plan.by_reason()
    if as_json:
        of_a_store = {} if pins is None else {"pins": pins, "removed_drives": removals}
        common.print_json({"dry_run": dry_run, **total, "reasons": reasons, **of_a_store})
        return
    if reasons:
        unit = "blocks" if "blocks" in total else "packs"
        rows = [(reason, totals[unit], format_size(totals["bytes"])) for reason, totals in reasons.items()]
        common.print_table(("reason", unit, "size"), rows)
        verb = "Would remove" if dry_run else "Removed"
        print(f"{verb} {common.counted(total[unit], unit[:-1])}, {format_size(total['bytes'])}.")
    else:
        print("Nothing to remove.")
    for removal in removals:
        print(common.plain(_describe(removal, dry_run)))
    if pins:
        print(f"The blocks of {common.counted(pins, 'pin')} stay: see `kvoffload ls pins` and `kvoffload unpin`.")
