"""Names that a few modules still import from here. Import each from its own module instead."""

from kvoffload.policy.heat import heat
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.index import read_boot_id
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.disk.visibility import Visibility
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.records import Pin, Records, Tombstone

__all__ = ["Catalog", "Entry", "Layout", "Pin", "Records", "Tombstone", "Visibility", "heat", "read_boot_id"]
