"""The rows that `ls` and `show` print."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import msgspec

from kvoffload.format.header import Header
from kvoffload.inspection import tree
from kvoffload.inspection.ram_prefixes import RamPrefixes
from kvoffload.inspection.stats import NamespaceAmount, namespace_amounts
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.tables import LiveTables, Usage
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.live import ram_usage
from kvoffload.tiers.records import Pin, Source
from kvoffload.units import NS_PER_SECOND

if TYPE_CHECKING:
    from kvoffload.service.protocol import ListedRun


@dataclass(frozen=True)
class Filter:
    """Selects packs by namespace, tenant and adapter. An empty collection lets everything through."""

    namespaces: Collection[str] = ()
    tenants: Collection[str] = ()
    adapters: Collection[str] = ()

    def __call__(self, item: Header | Usage | Source) -> bool:
        tests = ((item.namespace, self.namespaces), (item.tenant, self.tenants), (item.adapter, self.adapters))
        return all(not allowed or value in allowed for value, allowed in tests)


class NamespaceRow(NamespaceAmount, kw_only=True):
    hits: int = 0
    used_at: datetime | None = None


class PrefixRow(msgspec.Struct):
    id: str
    parent: str | None
    namespace: str
    tenant: str | None
    adapter: str | None
    blocks: int
    tokens: int
    disk_bytes: int
    hits: int
    used_at: datetime


class ListedPrefix(PrefixRow):
    ram_blocks: int  # how many of its blocks are in RAM
    is_only_in_ram: bool  # the disk lacks its last block


class PackRow(msgspec.Struct):
    id: str
    namespace: str
    part: int
    tenant: str | None
    adapter: str | None
    depth: int
    blocks: int
    disk_bytes: int
    codec: str
    origin: str
    hits: int
    created_at: datetime
    used_at: datetime


class PinRow(msgspec.Struct):
    id: str
    namespace: str
    prefix: str
    label: str
    blocks: int
    pinned_at: datetime
    expires_at: datetime | None = None


class TombstoneRow(msgspec.Struct):
    id: str
    match: dict[str, str]
    purged_at: datetime


def moment(time_ns: int) -> datetime:
    return datetime.fromtimestamp(min(max(0, time_ns), 2**63) / NS_PER_SECOND, UTC)


def namespace_rows(catalog: Catalog, wanted: Filter) -> Iterator[NamespaceRow]:
    """Yield the namespaces, the largest first. A namespace's hits are those of the chains that it still holds."""
    usage = LiveTables(catalog.read).usage()
    leads, usage = tree.lead_parts(usage), [*usage, *ram_usage(catalog.layout)]
    amounts, held = namespace_amounts(catalog, filter(wanted, usage)), {row.namespace for row in usage}
    hits: Counter[str] = Counter()
    used_at: dict[str, int] = {}
    for entry in catalog.entries():
        header, head = entry.header, entry.stretches[0]
        if wanted(header) and (lead := leads.get(header.namespace)):
            used_at[header.namespace] = max(used_at.get(header.namespace, 0), head.used_at)
            if header.part == lead.part and (header.checkpoint or not header.depth):
                hits[header.namespace] += head.hits
    for amount in amounts:
        last = moment(used_at[amount.id]) if amount.id in used_at else None
        yield NamespaceRow(**msgspec.structs.asdict(amount), hits=hits[amount.id], used_at=last)
    for name, empty in {} if wanted.tenants or wanted.adapters else catalog.records.namespaces().items():
        if name not in held and (not wanted.namespaces or name in wanted.namespaces):
            yield NamespaceRow(id=name, model=empty.model, key_schema=empty.key_schema, block_tokens=empty.block_tokens)


def prefix_rows(catalog: Catalog, wanted: Filter, in_ram: Iterable["ListedRun"] = ()) -> Iterator[ListedPrefix]:
    """Yield the disk's prefixes, and then those that only RAM has. RAM counts no hits."""
    ram = RamPrefixes(run for run in in_ram if wanted(run.source))
    for node in tree.walk(catalog, wanted):
        yield ListedPrefix(**msgspec.structs.asdict(prefix_row(node)), ram_blocks=ram.count(node), is_only_in_ram=False)
    for name, parent, blocks, ram_blocks, run in ram.the_rest():
        yield ListedPrefix(
            id=name,
            parent=parent,
            namespace=run.source.namespace,
            tenant=run.source.tenant,
            adapter=run.source.adapter,
            blocks=blocks,
            tokens=blocks * run.block_tokens,
            disk_bytes=0,
            hits=0,
            used_at=moment(run.used_at),
            ram_blocks=ram_blocks,
            is_only_in_ram=True,
        )


def prefix_row(node: tree.Node) -> PrefixRow:
    header = node.header
    return PrefixRow(
        id=node.id,
        parent=node.parent.id if node.parent else None,
        namespace=header.namespace,
        tenant=header.tenant,
        adapter=header.adapter,
        blocks=node.blocks,
        tokens=node.blocks * header.block_tokens,
        disk_bytes=node.disk_bytes,
        hits=node.hits,
        used_at=moment(node.used_at),
    )


def pack_rows(catalog: Catalog, wanted: Filter) -> Iterator[PackRow]:
    return (pack_row(entry) for entry in catalog.entries() if wanted(entry.header))


def pack_row(entry: Entry) -> PackRow:
    header, head = entry.header, entry.stretches[0]
    copied = ("id", "namespace", "part", "tenant", "adapter", "depth", "codec", "origin")
    return PackRow(
        **{name: getattr(header, name) for name in copied},
        blocks=entry.blocks,
        disk_bytes=entry.disk_bytes(),
        hits=head.hits,
        created_at=moment(header.created_at),
        used_at=moment(head.used_at),
    )


def pin_rows(catalog: Catalog, wanted: Filter) -> Iterator[PinRow]:
    """Return the pins, the latest first."""
    pins = sorted(catalog.records.pins.all().values(), key=lambda pin: -pin.pinned_at)
    return (pin_row(pin) for pin in pins if not wanted.namespaces or pin.namespace in wanted.namespaces)


def pin_row(pin: Pin) -> PinRow:
    prefix, blocks = pin.hashes[-HASH_BYTES:].hex(), len(pin.hashes) // HASH_BYTES
    expires_at = None if pin.expires_at is None else moment(pin.expires_at)
    return PinRow(pin.id, pin.namespace, prefix, pin.label, blocks, moment(pin.pinned_at), expires_at)


def tombstone_rows(catalog: Catalog, wanted: Filter) -> Iterator[TombstoneRow]:
    """Yield the tombstones that could bar what the filter selects, the latest first."""
    tests = {"namespace": wanted.namespaces, "tenant": wanted.tenants, "adapter": wanted.adapters}
    for name, tombstone in sorted(catalog.records.tombstones.all().items(), key=lambda item: -item[1].purged_at):
        match = {str(field): value for field, value in tombstone.match.items()}
        if all(not tests.get(field) or value in tests[field] for field, value in match.items()):
            yield TombstoneRow(name, match, moment(tombstone.purged_at))
