"""What a store holds, from the index's running totals: the cost does not grow with the number of blocks."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from kvoffload.inspection.drives import DriveSummary, drive_summaries
from kvoffload.keys import KEY_SCHEMA, Lora
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.settings import Settings, combine, file_values
from kvoffload.tiers.counters import lifetime_counts
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.tables import Usage
from kvoffload.tiers.live import all_usage, ram_records
from kvoffload.tiers.measured import read_speeds, time_saved

_Key = TypeVar("_Key")


class Amount(msgspec.Struct, kw_only=True):
    blocks: int = 0
    tokens: int = 0
    packs: int = 0
    raw_bytes: int = 0
    stored_bytes: int = 0
    disk_bytes: int = 0
    ram_blocks: int = 0  # in the RAM of running processes; the fields above are the disk's
    ram_bytes: int = 0


class NamespaceAmount(Amount, kw_only=True):
    id: str
    model: str | None  # None when the namespace's file is lost
    key_schema: int
    block_tokens: int


class SchemaAmount(Amount, kw_only=True):
    key_schema: int


class AdapterAmount(Amount, kw_only=True):
    name: str
    digest: str


class TenantAmount(Amount, kw_only=True):
    id: str  # the digest of its salt


class EngineSpeeds(msgspec.Struct):
    """The speeds of loading and prefill that a namespace's last engine measured, in tokens a second."""

    namespace: str
    model: str | None
    break_even: float | None  # the speed of prefill
    tiers: dict[str, float]


class ServiceSummary(msgspec.Struct):
    pid: int  # in its own container
    is_standalone: bool  # started by `kvoffload serve`
    version: str
    engines: int
    ram_bytes: int
    ram_size: int


class Stats(Amount, kw_only=True):
    """A whole store's totals. Its `disk_bytes` includes the index, as the limit does."""

    store: str
    mode: str
    disk_size: int
    ram_size: int  # of those processes together
    services: list[ServiceSummary]
    stale_blocks: int
    pins: int
    namespaces: list[NamespaceAmount]
    key_schemas: list[SchemaAmount]
    adapters: list[AdapterAmount]
    tenants: list[TenantAmount]
    counters: dict[str, int]
    time_saved_seconds: dict[str, float]  # by tier
    loads_declined: dict[str, int]
    speeds: list[EngineSpeeds]
    audits: dict[str, int]  # by outcome
    bytes_written_per_day: int = 0  # in the last 24 hours
    disk_writes_per_day: int | None = None
    drives: list[DriveSummary] = []


def lasting_settings(catalog: Catalog) -> Settings:
    """Return the settings in a store's own file. This process's environment says nothing about its engines."""
    return combine({"file": file_values(catalog.layout.root)})[0]


def gather_stats(catalog: Catalog) -> Stats:
    rows, settings = all_usage(catalog), lasting_settings(catalog)
    records = ram_records(catalog.layout)
    total, saved = _amount(rows), time_saved(counts := lifetime_counts(catalog.layout))
    total["disk_bytes"] += catalog.overhead_bytes()
    adapters = _grouped((row for row in rows if row.adapter is not None), lambda row: (row.adapter, row.adapter_digest))
    tenants = _grouped((row for row in rows if row.tenant), lambda row: row.tenant or "")
    return Stats(
        **total,
        store=str(catalog.layout.root),
        mode=settings.mode,
        disk_size=settings.disk_size,
        ram_size=sum(record.ram_size for record in records),
        services=[
            ServiceSummary(it.pid, not it.address, it.version, it.engines, record.used, record.ram_size)
            for record in records
            if (it := record.service)
        ],
        stale_blocks=_amount(row for row in rows if row.key_schema != KEY_SCHEMA)["blocks"],
        bytes_written_per_day=catalog.read(lambda tables: tables.ledger.wear.bytes_a_day(time.time_ns())),
        disk_writes_per_day=settings.disk_writes_per_day,
        drives=list(drive_summaries(catalog)),
        pins=len(catalog.records.pins.all()),
        namespaces=namespace_amounts(catalog, rows),
        key_schemas=[
            SchemaAmount(key_schema=schema, **amount) for schema, amount in _grouped(rows, lambda row: row.key_schema)
        ],
        adapters=[AdapterAmount(name=name or "", digest=digest or "", **amount) for (name, digest), amount in adapters],
        tenants=[TenantAmount(id=tenant, **amount) for tenant, amount in tenants],
        counters=dict(sorted(counts.items())),
        time_saved_seconds=saved,
        loads_declined={tier: counts[f"declined_loads.{tier}"] for tier in saved},
        audits={outcome: counts[f"audits.{outcome}"] for outcome in ("passed", "failed", "skipped")},
        speeds=[
            EngineSpeeds(name, model_of(catalog, name), speeds.break_even, speeds.tiers)
            for name, speeds in reversed(read_speeds(catalog.layout).items())
            if any(row.namespace == name for row in rows)
        ],
    )


def namespace_amounts(catalog: Catalog, rows: Iterable[Usage]) -> list[NamespaceAmount]:
    return [
        NamespaceAmount(id=name, model=model_of(catalog, name), key_schema=schema, block_tokens=tokens, **amount)
        for (name, schema, tokens), amount in _grouped(rows, lambda r: (r.namespace, r.key_schema, r.block_tokens))
    ]


def model_of(catalog: Catalog, namespace_id: str) -> str | None:
    namespace = catalog.records.namespace(namespace_id)
    return namespace.model if namespace else None


def stored_adapters(catalog: Catalog) -> defaultdict[str, list[Lora]]:
    """Return the adapters that have blocks in the store, by namespace."""
    rows = all_usage(catalog)
    adapters = defaultdict(list)
    for name, *lora in sorted({(r.namespace, r.adapter or "", r.adapter_digest) for r in rows if r.adapter_digest}):
        adapters[name].append(Lora(*lora))
    return adapters


def pinned_bytes(catalog: Catalog) -> int:
    """Return the bytes that the pins would take if all their blocks were stored."""
    pins = catalog.records.pins.all().values()
    blocks = {(p.namespace, p.hashes[at : at + HASH_BYTES]) for p in pins for at in range(0, len(p.hashes), HASH_BYTES)}
    sizes = {
        name: sum(part.block_bytes for part in namespace.parts if part.window is None)
        for name, namespace in catalog.records.namespaces().items()
    }
    return sum(sizes.get(name, 0) for name, _ in blocks)


def _grouped(rows: Iterable[Usage], key: Callable[[Usage], _Key]) -> list[tuple[_Key, dict[str, Any]]]:
    """Return the amount under each key, the largest first."""
    groups: defaultdict[_Key, list[Usage]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return sorted(
        ((name, _amount(group)) for name, group in groups.items()),
        key=lambda item: (-item[1]["disk_bytes"], -item[1]["ram_bytes"]),
    )


def _amount(rows: Iterable[Usage]) -> dict[str, Any]:
    """Add up usage: bytes over ranks and KV groups, and blocks once, by the fullest part."""
    amount = msgspec.structs.asdict(Amount())
    fullest: dict[tuple[object, ...], int] = {}
    in_ram: defaultdict[tuple[object, ...], Counter[int]] = defaultdict(Counter)  # by owner, then by part
    for row in rows:
        owner = (row.namespace, row.tenant, row.adapter, row.adapter_digest)
        if not row.packs:
            in_ram[owner][row.part] += row.blocks
            amount["ram_bytes"] += row.raw_bytes
            continue
        if (more := row.blocks - fullest.get(owner, 0)) > 0:
            fullest[owner] = row.blocks
            amount["blocks"] += more
            amount["tokens"] += more * row.block_tokens
        amount["packs"] += row.packs
        amount["raw_bytes"] += row.raw_bytes
        amount["stored_bytes"] += row.stored_bytes
        amount["disk_bytes"] += row.disk_bytes
    amount["ram_blocks"] = sum(max(parts.values()) for parts in in_ram.values())
    return amount
