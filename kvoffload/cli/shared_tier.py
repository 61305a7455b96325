"""How commands reach the tier that `--shared` names."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from kvoffload.cli import common
from kvoffload.errors import InputError
from kvoffload.format.keyring import Keyring
from kvoffload.inspection.stats import Stats, gather_stats
from kvoffload.maintenance.shared import inventory
from kvoffload.maintenance.shared.end import SharedCopyTier
from kvoffload.maintenance.shared.heat import FleetHits
from kvoffload.settings import environment_values, parse_values
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.key_file import configured_keyring
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.tombstones import SharedTombstones


def connected(url: str, store: str | None) -> contextlib.AbstractContextManager[Link]:
    if store is not None:
        raise InputError("give --store for a node's own store or --shared for the shared tier, but not both")
    return inventory.connected(parse_values({"shared": url})["shared"])


def keyring() -> Keyring:
    """Return the keys that the environment names, by itself or through its store."""
    return configured_keyring(None)


@contextlib.contextmanager
def indexed(url: str, store: str | None, each: Callable[[Entry], Entry] = lambda entry: entry) -> Iterator[Catalog]:
    """Yield a temporary catalog of the shared tier's packs, so that it can be read as a store is."""
    with connected(url, store) as link, contextlib.ExitStack() as stack:
        with common.progress("Reading the shared tier"):
            entries = map(FleetHits(link).with_hits, map(each, inventory.packs(inventory.scan(link))))
            catalog = stack.enter_context(inventory.temporary_catalog(link, entries))
            for tombstone in SharedTombstones(link).refresh():
                catalog.records.tombstones.add(tombstone)
        yield catalog


@contextlib.contextmanager
def as_end(url: str, store: str | None) -> Iterator[SharedCopyTier]:
    with connected(url, store) as link:
        yield SharedCopyTier(link, environment_values().get("compression", "auto"), keyring())


def stats(url: str, store: str | None) -> Stats:
    """Return the shared tier's totals. A block under several keys counts once, but each pack takes space."""
    totals = Counter[str]()

    def count(entry: Entry) -> Entry:
        totals.update(packs=1, disk_bytes=entry.file_bytes())
        return entry

    with indexed(url, store, count) as catalog:
        found = gather_stats(catalog)
    found.store, found.disk_size, found.packs, found.disk_bytes = url, 0, totals["packs"], totals["disk_bytes"]
    return found
