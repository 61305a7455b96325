"""A store's statistics as Prometheus text. Tenants and adapters are left out, since their number has no bound."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from kvoffload.inspection.stats import Stats

_Sample = tuple[Mapping[str, object], float]
Family = tuple[str, str, list[_Sample]]
"""A metric's name, its meaning and its samples."""

DRIVE_UP = "1 if the drive is mounted, answers and can be written."
_PER_NAMESPACE = {
    "blocks": "Blocks held, each counted once however many parts it has.",
    "tokens": "Tokens in those blocks.",
    "disk_bytes": "Bytes allocated by packs.",
    "raw_bytes": "Bytes of KV before compression.",
    "ram_bytes": "Bytes of KV in the RAM of running processes.",
}


def prometheus_text(stats: Stats) -> str:
    families: list[Family] = [
        ("disk_bytes", "Bytes allocated, the index included.", [({}, stats.disk_bytes)]),
        ("limit_bytes", "The most that the store may allocate.", [({}, stats.disk_size)]),
        ("ram_bytes", _PER_NAMESPACE["ram_bytes"], [({}, stats.ram_bytes)]),
        ("ram_limit_bytes", "The RAM tiers of those processes, together.", [({}, stats.ram_size)]),
        ("blocks", _PER_NAMESPACE["blocks"], [({}, stats.blocks)]),
        ("stale_blocks", "Blocks of another key schema, which are never served.", [({}, stats.stale_blocks)]),
        ("pins", "Pinned prefixes.", [({}, stats.pins)]),
    ]
    labelled = [({"namespace": row.id, "model": row.model or ""}, row) for row in stats.namespaces]
    for field, meaning in _PER_NAMESPACE.items():
        families.append((f"namespace_{field}", meaning, [(labels, getattr(row, field)) for labels, row in labelled]))
    saved: list[_Sample] = [({"tier": tier}, seconds) for tier, seconds in stats.time_saved_seconds.items()]
    loads: list[_Sample] = [
        ({"namespace": row.namespace, "tier": tier}, rate) for row in stats.speeds for tier, rate in row.tiers.items()
    ]
    prefills: list[_Sample] = [({"namespace": it.namespace}, it.break_even) for it in stats.speeds if it.break_even]
    families += [
        ("time_saved_seconds", "Estimated prefill time that hits saved, less their loads' time.", saved),
        ("load_tokens_per_second", "The speed of loads, as last measured.", loads),
        ("prefill_tokens_per_second", "The speed of prefill, which a tier must beat.", prefills),
    ]
    if drives := [({"drive": it.path}, it) for it in stats.drives if it.is_listed]:
        families += [
            ("drive_up", DRIVE_UP, [(labels, int(it.state == "ok")) for labels, it in drives]),
            (
                "drive_bytes",
                "Bytes allocated by the drive's packs.",
                [(labels, it.disk_bytes) for labels, it in drives],
            ),
        ]
    families += counter_families(stats.counters, "of all processes")
    return families_text("kvoffload_store", stats.store, families)


def counter_families(counts: Mapping[str, int], whose: str) -> list[Family]:
    counters: defaultdict[str, list[_Sample]] = defaultdict(list)
    for name, count in counts.items():
        family, _, kind = name.partition(".")
        counters[re.sub("[^a-zA-Z0-9_]", "_", family)].append(({"kind": kind}, count))
    return [(f"{name}_total", f"The {name} counters {whose}.", rows) for name, rows in counters.items()]


def families_text(prefix: str, store: str, families: Iterable[Family]) -> str:
    return "".join(line for family in families for line in _lines(prefix, store, *family))


def _lines(prefix: str, store: str, name: str, meaning: str, samples: list[_Sample]) -> Iterable[str]:
    metric = f"{prefix}_{name}"
    yield f"# HELP {metric} {meaning}\n# TYPE {metric} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for labels, value in samples:
        pairs = ",".join(f'{label}="{_escaped(text)}"' for label, text in {"store": store, **labels}.items())
        yield f"{metric}{{{pairs}}} {value}\n"


def _escaped(value: object) -> str:
    text = str(value).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return "".join(char if char.isprintable() else "\ufffd" for char in text)
