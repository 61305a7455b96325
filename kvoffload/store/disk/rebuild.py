"""Derives a new index from the headers of the packs."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import TypeVar

import lmdb

from kvoffload.errors import DamageError
from kvoffload.store.disk.files import PackFiles, is_damage
from kvoffload.store.disk.tables import Tables
from kvoffload.store.entry import Entry, Stretch
from kvoffload.store.records import Purges

_PACKS_PER_TRANSACTION = 4096
_Item = TypeVar("_Item")


def fill_index(environment: lmdb.Environment, files: PackFiles, purges: Purges, old: Tables | None) -> list[str]:
    """Indexes every valid pack, with its history from the `old` index if there is one. Returns the other files."""
    useless: list[str] = []
    depths: dict[bytes, int] = {}
    for tables, pack_id in _in_transactions(environment, files.ids()):
        entry = _read_entry(files, pack_id)
        if entry is None or purges.cover(entry.header):
            useless.append(pack_id)
            continue
        entry, rival = _with_history(entry, old), tables.entry(entry.key)
        if rival is not None:
            loser, entry = sorted((rival, entry), key=lambda either: either.header.created_at)
            useless.append(loser.header.id)
        tables.replace(rival, entry)
        depths[entry.key] = entry.header.depth

    # Deepest packs first, each hands its time up, so that no parent is older than its child.
    used_below: dict[tuple[str, bytes], int] = {}
    for tables, key in _in_transactions(environment, sorted(depths, key=depths.__getitem__, reverse=True)):
        before = entry = tables.entry(key)
        assert entry is not None
        header = entry.header
        for position in range(entry.blocks):
            if used_at := used_below.get((header.namespace, header.hash_at(position))):
                entry = entry.used(position + 1, used_at)
        tables.replace(before, entry)
        newest = entry.stretches[0].used_at
        tables.totals.clock = max(tables.totals.clock, newest)
        if header.parent is not None:
            parent = (header.namespace, header.parent)
            used_below[parent] = max(used_below.get(parent, 0), newest)
    return useless


def _read_entry(files: PackFiles, pack_id: str) -> Entry | None:
    try:
        header, _, payload_offset, size = files.read_head(pack_id)
    except (OSError, DamageError) as error:
        if not is_damage(error):
            raise
        return None
    blocks = header.blocks_within(size - payload_offset)
    return Entry(header, payload_offset, (Stretch(blocks, header.created_at, 0),)) if blocks else None


def _with_history(entry: Entry, old: Tables | None) -> Entry:
    with contextlib.suppress(DamageError, lmdb.Error):
        if old and (known := old.entry(entry.key)) and known.header == entry.header:
            stretches = (*known.stretches[:-1], known.stretches[-1]._replace(end=entry.header.blocks))
            return Entry(entry.header, entry.payload_offset, stretches).cut(entry.blocks) or entry
    return entry


def _in_transactions(environment: lmdb.Environment, items: list[_Item]) -> Iterator[tuple[Tables, _Item]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, _PACKS_PER_TRANSACTION)):
        with environment.begin(write=True) as transaction:
            tables = Tables(transaction)
            yield from ((tables, item) for item in batch)
            tables.finish()
