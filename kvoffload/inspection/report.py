"""One HTML file that shows a store. Names and prompts reach it as JSON, and its script sets them as text only."""

import base64
import bisect
import hashlib
import heapq
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import PurePath
from typing import Any

import msgspec

from kvoffload.inspection import tree
from kvoffload.inspection.models import Decode
from kvoffload.inspection.stats import Amount, Stats, gather_stats
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.units import NS_PER_SECOND

MOST_BOXES = 5000
_MOST_BARS = 12
_PREVIEW_TOKENS = 48
_AGES = {"under 1 min": 60, "under 1 h": 3600, "under 1 day": 86400, "under 7 days": 604800, "under 30 days": 2592000}
_HITS = {"never": 1, "once": 2, "2 to 9 times": 10, "10 to 99 times": 100, "100 to 999 times": 1000}


@dataclass(slots=True)
class _Box:
    """A namespace or a prefix, with all that extends it."""

    parent: int  # its place in the list, where it comes earlier; -1 for a namespace
    bytes: int = 0
    details: dict[str, Any] = field(default_factory=dict)


def build_report(catalog: Catalog, decode: Decode | None = None) -> str:
    """Return the HTML report of a store. With `decode`, prefixes with kept tokens show how their text begins."""
    stats, now = gather_stats(catalog), time.time_ns()
    ages, reuse = [0] * (len(_AGES) + 1), [0] * (len(_HITS) + 1)
    for entry in catalog.entries():
        first = 0
        for end, used_at, hits in entry.stretches:
            size, first = entry.disk_bytes(end) - entry.disk_bytes(first), end
            ages[bisect.bisect(list(_AGES.values()), (now - used_at) / NS_PER_SECOND)] += size
            reuse[bisect.bisect(list(_HITS.values()), hits)] += size
    packed = sum(row.disk_bytes for row in stats.namespaces)
    summary = {name: value for name, value in msgspec.to_builtins(stats).items() if not isinstance(value, list)}
    return _page(
        {
            "stats": summary,
            "speeds": msgspec.to_builtins(stats.speeds),
            "made_at": now // 10**6,
            "boxes": _largest(_boxes(catalog, stats, now), catalog, decode),
            "bars": {
                "namespaces": _bars(
                    [(f"{PurePath(r.model or '?').name} ({r.id[:6]})", r) for r in stats.namespaces], packed, ""
                ),
                "tenants": _bars([(row.id[:12], row) for row in stats.tenants], packed, "no salt"),
                "adapters": _bars([(row.name, row) for row in stats.adapters], packed, "no adapter"),
                "ages": list(zip([*_AGES, "older"], ages, strict=True)),
                "reuse": list(zip([*_HITS, "more often"], reuse, strict=True)),
            },
        }
    )


def _bars(rows: Sequence[tuple[str, Amount]], total: int, rest: str) -> list[tuple[str, int]]:
    bars = [(name, row.disk_bytes) for name, row in rows[:_MOST_BARS]]
    if others := rows[_MOST_BARS:]:
        bars.append((f"{len(others):,} others", sum(row.disk_bytes for _, row in others)))
    if remainder := total - sum(size for _, size in bars):
        bars.append((rest, remainder))
    return bars


def _boxes(catalog: Catalog, stats: Stats, now: int) -> list[_Box]:
    boxes = [_Box(-1, details={"id": row.id[:12], "model": row.model or "?"}) for row in stats.namespaces]
    tops = {row.id: place for place, row in enumerate(stats.namespaces)}
    places: dict[str, int] = {}
    for node in tree.walk(catalog, lambda header: header.namespace in tops):
        header, start = node.header, node.spans[0]
        if node.parent is None:
            places.clear()
        details = {
            "id": node.id[:12],
            "from": (start.header.depth + start.first) * header.block_tokens,
            "to": node.blocks * header.block_tokens,
            "hits": node.hits,
            "age": max(0, now - node.used_at) // NS_PER_SECOND,
            "tenant": header.tenant and header.tenant[:12],
            "adapter": header.adapter,
            "spans": node.spans[:1] if start.header.has_tokens else [],
        }
        boxes.append(_Box(places[node.parent.id] if node.parent else tops[header.namespace], node.own_bytes, details))
        places[node.id] = len(boxes) - 1
    for box in reversed(boxes):
        if box.parent >= 0:
            boxes[box.parent].bytes += box.bytes
    return boxes


def _largest(boxes: list[_Box], catalog: Catalog, decode: Decode | None) -> list[dict[str, Any]]:
    """Return the rows of the largest boxes. A parent is never smaller than its child, so it is kept with it."""
    kept = sorted(heapq.nsmallest(MOST_BOXES, range(len(boxes)), key=lambda place: (-boxes[place].bytes, place)))
    rows = {place: {**boxes[place].details, "bytes": boxes[place].bytes} for place in kept}
    renumbered = {place: number for number, place in enumerate(kept)}
    for place, row in rows.items():
        row["parent"] = renumbered.get(boxes[place].parent, -1)
        if (spans := row.pop("spans", None)) and decode and (tokens := tree.kept_tokens(catalog, spans)):
            row["text"] = decode(tokens[:_PREVIEW_TOKENS])
    for place, box in enumerate(boxes):
        if place not in rows and box.parent in rows:
            count, size = rows[box.parent].get("left_out", (0, 0))
            rows[box.parent]["left_out"] = (count + 1, size + box.bytes)
    return list(rows.values())


def _page(data: dict[str, Any]) -> str:
    page, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("report.html", "report.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # With no "<" in the data, nothing in it can end its element. It goes in last, so it is never searched.
    encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return page.replace("{{digest}}", digest).replace("{{script}}", script).replace("{{data}}", encoded)
