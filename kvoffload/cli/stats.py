"""`kvoffload stats`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from kvoffload.cli.common import (
    JsonOption,
    SharedOption,
    StoreOption,
    counted,
    opened,
    print_fields,
    print_json,
    print_table,
    short,
)
from kvoffload.errors import InputError
from kvoffload.inspection.drives import DriveSummary
from kvoffload.inspection.prometheus import prometheus_text
from kvoffload.inspection.stats import Amount, EngineSpeeds, Stats, gather_stats
from kvoffload.keys import KEY_SCHEMA
from kvoffload.tiers.live import service_name
from kvoffload.tiers.measured import LOAD_WAIT, PREFILL_SAVED
from kvoffload.units import format_size

_MOST_ROWS = 10
_FAMILIES = {
    "hit_tokens": "Hit tokens",
    "declined_loads": "Loads declined",
    "miss": "Misses",
    "bypass": "Bypassed",
    "dropped_saves": "Dropped saves",
    "evicted_blocks": "Evicted blocks",
}


def stats(
    store: StoreOption = None,
    shared: SharedOption = None,
    as_json: JsonOption = False,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print text for a textfile collector.")] = False,
) -> None:
    """Show what a store holds, and its lifetime hits and misses.

    \b
    Example:
      kvoffload stats --store /var/cache/kv
    """
    if as_json and prometheus:
        raise InputError("give --json or --prometheus, but not both")
    if shared is None:
        with opened(store) as catalog:
            found = gather_stats(catalog)
    else:
        from kvoffload.cli import shared_tier

        found = shared_tier.stats(shared, store)
    if as_json:
        print_json(found)
    elif prometheus:
        print(prometheus_text(found), end="")
    else:
        _print_stats(found)


def _print_stats(found: Stats) -> None:
    limit = f" of {format_size(found.disk_size)} ({found.disk_bytes / found.disk_size:.1%})" if found.disk_size else ""
    fields = {
        "Store": found.store + ("" if found.mode == "on" else f" (mode: {found.mode})"),
        "Size": format_size(found.disk_bytes) + limit,
        "Blocks": f"{found.blocks:,} ({counted(found.tokens, 'token')} in {counted(found.packs, 'pack')})",
        "Compression": _ratio(found),
    }
    if found.bytes_written_per_day or found.disk_writes_per_day:
        budget = f" of {format_size(found.disk_writes_per_day)}" if found.disk_writes_per_day else ""
        fields["Written a day"] = f"{format_size(found.bytes_written_per_day)}{budget}, in the last 24 hours"
    if found.ram_blocks:
        held = f"{format_size(found.ram_bytes)} of {format_size(found.ram_size)}"
        fields["In RAM"] = f"{counted(found.ram_blocks, 'block')}, {held}"
    for number, it in enumerate(found.services, 1):
        name, held = service_name(it.pid, is_standalone=it.is_standalone), format_size(it.ram_bytes)
        fields[f"Service {number}" if found.services[1:] else "Service"] = (
            f"{name}: {counted(it.engines, 'engine')}, {held} of {format_size(it.ram_size)}"
        )
    if found.stale_blocks:
        fields["Stale blocks"] = f"{found.stale_blocks:,} of another key schema, never served: see kvoffload migrate"
    if found.pins:
        fields["Pins"] = f"{found.pins:,}"
    if any(saved := found.time_saved_seconds.values()):
        by_tier = ", ".join(f"{seconds:,.2f} s {tier}" for tier, seconds in found.time_saved_seconds.items() if seconds)
        fields["Time saved"] = f"{sum(saved):,.2f} s of prefill, net of load time ({by_tier})"
    if any(found.audits.values()):
        fields["Audits"] = ", ".join(f"{count:,} {outcome}" for outcome, count in found.audits.items())
    print_fields(fields | _lifetime(found.counters))
    _print_drives(found.drives)
    _print_speeds(found.speeds)
    _print_amounts(("namespace", "model"), [((short(row.id), row.model or "?"), row) for row in found.namespaces])
    if found.stale_blocks:
        state = {True: "current", False: "stale"}
        schemas = [((row.key_schema, state[row.key_schema == KEY_SCHEMA]), row) for row in found.key_schemas]
        _print_amounts(("key schema", "state"), schemas)
    _print_amounts(("adapter", "digest"), [((row.name, short(row.digest)), row) for row in found.adapters])
    _print_amounts(("tenant",), [((short(row.id),), row) for row in found.tenants])


def _lifetime(counters: Mapping[str, int]) -> dict[str, str]:
    families: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name, count in counters.items():
        family, _, kind = name.partition(".")
        if family not in (PREFILL_SAVED, LOAD_WAIT, "audits"):
            families[family][kind] = count
    fields = {}
    if looked_up := families.pop("prompt_tokens", {}).get("looked_up"):
        hit = sum(families.get("hit_tokens", {}).values())
        fields["Hit rate"] = f"{hit / looked_up:.1%} of {looked_up:,} prompt tokens looked up"
    for family, counts in sorted(families.items(), key=lambda item: item[0] != "requests"):
        shown = format_size if family == "bytes" else "{:,}".format
        title = _FAMILIES.get(family, family.replace("_", " ").capitalize())
        ranked = sorted(counts.items(), key=lambda item: -item[1])
        fields[title] = ", ".join(f"{shown(count)} {kind}".strip() for kind, count in ranked)
    return fields


def _print_drives(drives: Sequence[DriveSummary]) -> None:
    rows = []
    for it in drives:
        sizes = ("-" if n is None else format_size(n) for n in (it.disk_bytes, it.free_bytes, it.bytes_written_per_day))
        rows.append((it.path, it.state + ("" if it.is_listed else ", removed"), it.packs, *sizes))
    if rows:
        print()
        print_table(("drive", "state", "packs", "size", "free", "written a day"), rows)


def _print_speeds(speeds: Sequence[EngineSpeeds]) -> None:
    rows = [
        (short(it.namespace), tier, round(rate), round(it.break_even), f"{rate / it.break_even:.2f}x")
        for it in speeds[:_MOST_ROWS]
        for tier, rate in it.tiers.items()
        if it.break_even
    ]
    if rows:
        print()
        print_table(("namespace", "tier", "tokens/s loaded", "break-even", "speed"), rows)


def _print_amounts(headings: Sequence[str], rows: Sequence[tuple[Sequence[object], Amount]]) -> None:
    if not rows:
        return
    print()
    ram = any(row.ram_blocks for _, row in rows)
    print_table(
        (*headings, "blocks", "tokens", "size", "compression", *["blocks in RAM"] * ram),
        [
            (*names, row.blocks, row.tokens, format_size(row.disk_bytes), _ratio(row), *[row.ram_blocks] * ram)
            for names, row in rows[:_MOST_ROWS]
        ],
    )
    if len(rows) > _MOST_ROWS:
        print(f"and {len(rows) - _MOST_ROWS:,} more, which --json lists")


def _ratio(amount: Amount) -> str:
    return f"{amount.raw_bytes / amount.stored_bytes:.2f}x" if amount.stored_bytes else "-"
