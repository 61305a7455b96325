"""The store's door for maintenance, inspection, warmup and migrations. Engines and programs use `store.py`.

Code outside `store/` imports only these two and `format/`, so this is all that it relies on.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kvoffload.policy.heat import heat
from kvoffload.tiers.counters import Counters, lifetime_counts
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.catalog import Catalog, Change
from kvoffload.tiers.disk.crashes import copy_of_index
from kvoffload.tiers.disk.eviction import EvictionOrder, EvictionPlan, Truncation
from kvoffload.tiers.disk.files import is_damage
from kvoffload.tiers.disk.index import read_boot_id
from kvoffload.tiers.disk.layout import (
    ASIDE_SUFFIX,
    Layout,
    allocated_bytes,
    doubt_about_filesystem,
    filesystem_type,
    read_small_file,
)
from kvoffload.tiers.disk.search import Run, Search
from kvoffload.tiers.disk.tables import LiveTables, Tables, Usage
from kvoffload.tiers.disk.visibility import Visibility
from kvoffload.tiers.entry import Entry, Stretch, entry_key
from kvoffload.tiers.hosts import read_ranks
from kvoffload.tiers.key_file import configured_keyring
from kvoffload.tiers.live import all_usage, ram_records, ram_usage
from kvoffload.tiers.measured import LOAD_WAIT, PREFILL_SAVED, read_speeds, time_saved
from kvoffload.tiers.opening import open_existing, open_or_create, required_path, set_lasting
from kvoffload.tiers.purging import Match, deepest_first, delete_entries, find_purged, of_any_date
from kvoffload.tiers.records import (
    Pin,
    PinnedBlocks,
    PurgeField,
    Purges,
    Records,
    Source,
    Tombstone,
    dated,
    horizon,
    pin_seconds,
)

if TYPE_CHECKING:
    from kvoffload.tiers.disk.commit import SaveDroppedError
    from kvoffload.tiers.disk.tier import DiskTier
    from kvoffload.tiers.shared import controls, hot, key_ids, names, reports
    from kvoffload.tiers.shared import records as shared_records
    from kvoffload.tiers.shared.durability import sync_filesystem
    from kvoffload.tiers.shared.finding import Finding
    from kvoffload.tiers.shared.link import Link
    from kvoffload.tiers.shared.node import remembered, tier_of
    from kvoffload.tiers.shared.opening import open_storage
    from kvoffload.tiers.shared.purges import FleetPurges
    from kvoffload.tiers.shared.reading import (
        Piece,
        Reader,
        head_bytes,
        is_current,
        is_expired,
        read_blocks,
        read_entry,
        read_header,
    )
    from kvoffload.tiers.shared.storage import ROOT, DeniedError, Listed, Operation, SharedError, Storage
    from kvoffload.tiers.shared.tombstones import LATE_UPLOAD_NS, SharedTombstones
    from kvoffload.tiers.shared.writing import Writer, mark_content
    from kvoffload.tiers.simulated import SimulatedTiers

__all__ = [
    "ASIDE_SUFFIX",
    "LATE_UPLOAD_NS",
    "LOAD_WAIT",
    "PREFILL_SAVED",
    "ROOT",
    "Catalog",
    "Change",
    "Counters",
    "DeniedError",
    "DiskTier",
    "Entry",
    "EvictionOrder",
    "EvictionPlan",
    "Finding",
    "FleetPurges",
    "Layout",
    "Link",
    "Listed",
    "LiveTables",
    "Match",
    "Operation",
    "Piece",
    "Pin",
    "PinnedBlocks",
    "PurgeField",
    "Purges",
    "Reader",
    "Records",
    "Run",
    "SaveDroppedError",
    "Search",
    "SharedError",
    "SharedTombstones",
    "SimulatedTiers",
    "Source",
    "Storage",
    "Stretch",
    "Tables",
    "Tombstone",
    "Truncation",
    "Usage",
    "Visibility",
    "Writer",
    "all_usage",
    "allocated_bytes",
    "configured_keyring",
    "controls",
    "copy_of_index",
    "dated",
    "deepest_first",
    "delete_entries",
    "doubt_about_filesystem",
    "entry_key",
    "filesystem_type",
    "find_purged",
    "head_bytes",
    "heat",
    "horizon",
    "hot",
    "is_current",
    "is_damage",
    "is_expired",
    "key_ids",
    "lifetime_counts",
    "mark_content",
    "names",
    "of_any_date",
    "open_existing",
    "open_or_create",
    "open_storage",
    "pin_seconds",
    "ram_records",
    "ram_usage",
    "read_blocks",
    "read_boot_id",
    "read_entry",
    "read_header",
    "read_ranks",
    "read_small_file",
    "read_speeds",
    "remembered",
    "reports",
    "required_path",
    "set_lasting",
    "shared_records",
    "space",
    "sync_filesystem",
    "tier_of",
    "time_saved",
]

# Imported on first use, so that commands which only read the index start without numpy.
_LAZY_MODULES = {
    "shared_records": "shared.records",
    "controls": "shared.controls",
    "reports": "shared.reports",
    "hot": "shared.hot",
    "key_ids": "shared.key_ids",
    "names": "shared.names",
}
_LAZY_NAMES = {
    "shared.tombstones": ("SharedTombstones", "LATE_UPLOAD_NS"),
    "shared.opening": ("open_storage",),
    "disk.commit": ("SaveDroppedError",),
    "disk.tier": ("DiskTier",),
    "shared.durability": ("sync_filesystem",),
    "shared.finding": ("Finding",),
    "shared.link": ("Link",),
    "shared.node": ("remembered", "tier_of"),
    "shared.purges": ("FleetPurges",),
    "shared.reading": (
        "Piece",
        "Reader",
        "head_bytes",
        "is_current",
        "is_expired",
        "read_blocks",
        "read_entry",
        "read_header",
    ),
    "shared.storage": ("Listed", "ROOT", "SharedError", "DeniedError", "Operation", "Storage"),
    "shared.writing": ("Writer", "mark_content"),
    "simulated": ("SimulatedTiers",),
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"kvoffload.tiers.{_LAZY_MODULES[name]}")
    for module, exported in _LAZY_NAMES.items():
        if name in exported:
            return getattr(importlib.import_module(f"kvoffload.tiers.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
