"""Follows a purge by origin down the chains."""

from collections.abc import Sequence

from kvoffload.store.disk.catalog import Catalog
from kvoffload.store.entry import Entry


def built_upon(catalog: Catalog, entries: Sequence[Entry]) -> list[Entry]:
    """Packs of other origins further down the same chains. If the purged KV was wrong, so is theirs."""
    taken, roots = {entry.header.id for entry in entries}, {entry.header.root for entry in entries}
    purged = blocks_of(entries)
    kin = [entry for entry in catalog.entries() if entry.header.root in roots and entry.header.id not in taken]
    found = []
    for entry in sorted(kin, key=lambda entry: entry.header.depth):
        if (entry.header.namespace, entry.header.parent) in purged:
            found.append(entry)
            purged |= blocks_of([entry])
    return found


def blocks_of(entries: Sequence[Entry]) -> set[tuple[str, bytes | None]]:
    """By namespace and hash."""
    headers = (entry.header for entry in entries)
    return {(header.namespace, header.hash_at(at)) for header in headers for at in range(header.blocks)}
