"""What the shared tier holds. It has no catalog, so this takes a listing, and a small read for each pack."""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from kvoffload.errors import DamageError, InputError
from kvoffload.format.header import Header
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.shared import names, records
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.reading import head_bytes, read_entry, read_header
from kvoffload.tiers.shared.storage import Listed

NAMES_PER_DELETE = 1000
_ENTRIES_PER_CHANGE = 4096

Found = tuple[Listed, Entry | Header | DamageError]
"""An object, and the pack's entry, the mark's header, or what is wrong with it."""


@contextlib.contextmanager
def connected(url: str) -> Iterator[Link]:
    """Yield a link to a tier that exists, so that a mistyped prefix is not taken for an empty tier."""
    with contextlib.closing(Link(url)) as link:
        is_missing = url.startswith("file://") and not os.path.isdir(url.removeprefix("file://"))
        folders = (names.NAMESPACES, names.NODES, names.PACKS, names.TOMBSTONES)
        if is_missing or not (any(next(link.list(it), None) for it in folders) or link.read(names.PURGES, 0, 1)):
            raise InputError(f"there is no kvoffload shared tier at {url}")
        yield link


def objects(link: Link, namespaces: Collection[str] | None = None) -> Iterator[Listed]:
    """The packs and marks of these namespaces, or of all."""
    for folder in [names.PACKS] if namespaces is None else [f"{names.PACKS}/{name}" for name in namespaces]:
        yield from (item for item in link.list(folder) if names.parse(item.name))


def scan(link: Link, namespaces: Collection[str] | None = None) -> Iterator[Found]:
    return read_heads(link, objects(link, namespaces))


def read_heads(link: Link, items: Iterable[Listed]) -> Iterator[Found]:
    """Read the header of each object, leaving out those that have gone since they were listed."""

    def read(item: Listed) -> Entry | Header | DamageError | None:
        try:
            if (first_bytes := link.read(item.name, 0, head_bytes())) is None:
                return None
            if item.name.endswith(".mark"):
                return read_header(link, item.name, first_bytes)[0]
            return read_entry(link, item.name, first_bytes)
        except DamageError as error:
            return error

    return ((item, found) for item, found in link.stream(read, items) if found is not None)


def undescribed(link: Link) -> set[str]:
    """The namespaces that have objects but no record, as after the tier was emptied under a node."""
    held = {parsed.namespace for item in link.list(names.PACKS) if (parsed := names.parse(item.name))}
    return held - records.read_namespaces(link).keys()


def unfinished(link: Link) -> Iterator[tuple[Listed, Header]]:
    """The packs that writers, live or dead, have put aside in a folder."""
    for item in records.listed(link, names.INCOMING).values():
        with contextlib.suppress(DamageError):
            if first_bytes := link.read(item.name, 0, head_bytes()):
                yield item, read_header(link, item.name, first_bytes)[0]


def packs(found: Iterable[Found]) -> Iterator[Entry]:
    return (entry for _, entry in found if isinstance(entry, Entry))


def delete(link: Link, doomed: Sequence[str]) -> Iterator[int]:
    """Delete objects in batches, and yield how many are done after each."""
    for start in range(0, len(doomed), NAMES_PER_DELETE):
        link.delete(doomed[start : start + NAMES_PER_DELETE])
        yield min(len(doomed), start + NAMES_PER_DELETE)


@contextlib.contextmanager
def temporary_catalog(link: Link, entries: Iterable[Entry] = ()) -> Iterator[Catalog]:
    """A temporary store with the tier's namespaces and these entries, and no pack files. It answers any query."""
    with tempfile.TemporaryDirectory(prefix="kvoffload-shared-") as folder:
        (layout := Layout(Path(folder))).create()
        with contextlib.closing(Catalog(layout, writable=True)) as catalog:
            catalog.rebuild()
            for namespace in records.read_namespaces(link).values():
                catalog.records.add_namespace(namespace)
            remaining = iter(entries)
            while batch := list(itertools.islice(remaining, _ENTRIES_PER_CHANGE)):
                catalog.change(functools.partial(_add, batch))
            yield catalog


def _add(entries: Sequence[Entry], change: Change) -> None:
    for entry in entries:
        # The same blocks may lie there under several encryption keys.
        if (other := change.tables.entry(entry.key)) is None or other.blocks <= entry.blocks:
            change.tables.replace(other, entry)
