"""`kvoffload ls`."""

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from kvoffload.cli import common
from kvoffload.cli.common import format_age, short
from kvoffload.cli.selectors import (
    AdaptersOption,
    ModelsOption,
    NamespacesOption,
    SaltFileOption,
    SaltsOption,
    TenantsOption,
    header_labels,
    read_salts,
    tenant_ids,
)
from kvoffload.errors import InputError
from kvoffload.inspection import listing
from kvoffload.inspection.scratch import sorted_on_disk
from kvoffload.maintenance.selection import select_namespaces
from kvoffload.policy.heat import heat
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.live import ram_records, ram_usage
from kvoffload.units import format_size

if TYPE_CHECKING:
    from kvoffload.service.protocol import ListedRun


class Kind(enum.StrEnum):
    namespaces = enum.auto()
    prefixes = enum.auto()
    packs = enum.auto()
    pins = enum.auto()
    tombstones = enum.auto()


class Order(enum.StrEnum):
    size = enum.auto()
    age = enum.auto()
    hits = enum.auto()


class _Listing(NamedTuple):
    rows: Callable[[Catalog, listing.Filter], Iterator[Any]]
    row_type: type
    headings: Sequence[str]
    cells: Callable[[Any], Sequence[object]]
    in_ram: Callable[[Any], object] | None = None  # the cell of a last column, while anything is in RAM


def _runs_in_ram(catalog: Catalog) -> Iterator["ListedRun"]:
    if any(it.service and it.usage for it in ram_records(catalog.layout)):
        from kvoffload.inspection.services import running_services, unseen_ram  # which needs numpy

        with running_services(catalog.layout) as services:
            for service in services:
                yield from service.runs()
            common.print_unseen_ram(unseen_ram(services))


def _prefix_in_ram(row: listing.ListedPrefix) -> str:
    return f"{row.ram_blocks:,} of {row.blocks:,}" + ", RAM only" * row.is_only_in_ram


def _use(row: Any) -> tuple[object, ...]:
    return format_size(row.disk_bytes), row.hits, format_age(row.used_at)


def _owner(row: Any) -> tuple[object, ...]:
    return short(row.tenant), row.adapter or "-"


def _microseconds(moment: datetime | None) -> int:
    return round(moment.timestamp() * 1e6) if moment else 0


_USE, _OWNER = ("size", "hits", "unused for"), ("tenant", "adapter")
_LISTINGS = {
    Kind.namespaces: _Listing(
        listing.namespace_rows,
        listing.NamespaceRow,
        ("namespace", "schema", "blocks", "tokens", *_USE, "model"),
        lambda row: (short(row.id), row.key_schema, row.blocks, row.tokens, *_use(row), row.model or "?"),
        lambda row: row.ram_blocks,
    ),
    Kind.prefixes: _Listing(
        lambda catalog, wanted: listing.prefix_rows(catalog, wanted, _runs_in_ram(catalog)),
        listing.ListedPrefix,
        ("prefix", "extends", "namespace", "tokens", *_USE, *_OWNER),
        lambda row: (short(row.id), short(row.parent), short(row.namespace), row.tokens, *_use(row), *_owner(row)),
        _prefix_in_ram,
    ),
    Kind.packs: _Listing(
        listing.pack_rows,
        listing.PackRow,
        ("pack", "namespace", "part", "depth", "blocks", *_USE, *_OWNER),
        lambda row: (short(row.id), short(row.namespace), row.part, row.depth, row.blocks, *_use(row), *_owner(row)),
    ),
    Kind.pins: _Listing(
        listing.pin_rows,
        listing.PinRow,
        ("pin", "namespace", "blocks", "age", "expires", "label"),
        lambda row: (
            short(row.id),
            short(row.namespace),
            row.blocks,
            format_age(row.pinned_at),
            common.format_time(row.expires_at) if row.expires_at else "never",
            row.label,
        ),
    ),
    Kind.tombstones: _Listing(
        listing.tombstone_rows,
        listing.TombstoneRow,
        ("tombstone", "purged at", "bars"),
        lambda row: (
            short(row.id),
            common.format_time(row.purged_at),
            ", ".join(f"{name} {value}" for name, value in row.match.items()) or "everything (its file is damaged)",
        ),
    ),
}
_SORT_KEYS: dict[Order, Callable[[Any], float | bytes]] = {
    Order.size: lambda row: row.disk_bytes,
    Order.age: lambda row: _microseconds(row.used_at),
    Order.hits: lambda row: heat(hits=row.hits, used_at=_microseconds(row.used_at)),
}


def ls(
    kind: Annotated[Kind, typer.Argument(help="What to list.")] = Kind.namespaces,
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    namespace: NamespacesOption = None,
    model: ModelsOption = None,
    adapter: AdaptersOption = None,
    salt: SaltsOption = None,
    salt_file: SaltFileOption = None,
    tenant: TenantsOption = None,
    sort: Annotated[Order | None, typer.Option(help="Put the largest, most recently used or most hit first.")] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Turn the order of --sort around.")] = False,
    limit: Annotated[int | None, typer.Option(min=0, max=2**62, metavar="N", help="Stop after N rows.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """List namespaces, prefixes, packs, pins or the tombstones of purges.

    \b
    Example:
      kvoffload ls prefixes --store /var/cache/kv --sort hits --limit 20
    """
    if reverse and not sort:
        raise InputError("--reverse goes with --sort")
    if sort and kind in (Kind.pins, Kind.tombstones):
        raise InputError(f"{kind} are always listed with the latest first, so --sort does not apply")
    if kind is Kind.pins and (adapter or salt or salt_file or tenant):
        raise InputError("a pin records neither adapter nor tenant: filter by --namespace or --model")
    chosen = _LISTINGS[kind]
    if shared is not None:
        from kvoffload.cli import shared_tier
    with common.opened(store) if shared is None else shared_tier.indexed(shared, store) as catalog:
        wanted = listing.Filter(
            select_namespaces(catalog, namespace or (), model or ()),
            set(tenant_ids(catalog, read_salts(salt, salt_file), tenant)),
            set(header_labels("--adapter", adapter)),
        )
        rows = chosen.rows(catalog, wanted)
        if sort:
            rows = sorted_on_disk(rows, chosen.row_type, _SORT_KEYS[sort], reverse=not reverse)
        rows = itertools.islice(rows, limit)
        with common.progress("Reading the index"):
            first = list(itertools.islice(rows, 1))
        if as_json:
            common.print_json_array(itertools.chain(first, rows))
        elif (in_ram := chosen.in_ram) and ram_usage(catalog.layout):
            cells = ((*chosen.cells(row), in_ram(row)) for row in itertools.chain(first, rows))
            common.print_table((*chosen.headings, "blocks in RAM"), cells)
        else:
            common.print_table(chosen.headings, map(chosen.cells, itertools.chain(first, rows)))
