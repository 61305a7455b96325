"""How commands reach the tier that `--shared` names."""

import contextlib
from collections.abc import Iterator

from kvoffload.cli import common
from kvoffload.errors import InputError
from kvoffload.inspection.stats import Stats, gather_stats
from kvoffload.maintenance.shared import inventory
from kvoffload.maintenance.shared.end import SharedEnd
from kvoffload.maintenance.shared.heat import Heat
from kvoffload.settings import environment_values, parse_values
from kvoffload.store.admin import Catalog, Link, SharedTombstones


def connected(url: str, store: str | None) -> contextlib.AbstractContextManager[Link]:
    if store is not None:
        raise InputError("give --store for a node's own store or --shared for the shared tier, but not both")
    return inventory.connected(parse_values({"shared": url})["shared"])


@contextlib.contextmanager
def indexed(url: str, store: str | None) -> Iterator[Catalog]:
    """The tier as if it were a store, with a pack's creation for its last use."""
    with connected(url, store) as link, contextlib.ExitStack() as stack:
        with common.progress("Reading the shared tier"):
            entries = map(Heat(link).stamped, inventory.packs(inventory.scan(link)))
            catalog = stack.enter_context(inventory.mirror(link, entries))
            for tombstone in SharedTombstones(link).refresh():
                catalog.records.tombstones.add(tombstone)
        yield catalog


@contextlib.contextmanager
def as_end(url: str, store: str | None) -> Iterator[SharedEnd]:
    with connected(url, store) as link:
        yield SharedEnd(link, environment_values().get("compression", "auto"))


def stats(url: str, store: str | None) -> Stats:
    with indexed(url, store) as catalog:
        found = gather_stats(catalog)
        found.store, found.disk_size = url, 0
        found.disk_bytes -= catalog.overhead_bytes()
    return found
