"""Writes packs anew, under another key or on another drive. Each is swapped whole, so it can stop at any point."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from kvoffload.errors import DamageError
from kvoffload.format.header import Header
from kvoffload.format.pack import repack
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.drive import Drive
from kvoffload.tiers.disk.files import is_damage
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.shared.durability import sync_filesystem
from kvoffload.units import MIB

_THREADS = 4
_BATCH_BYTES, _BATCH_PACKS = 128 * MIB, 128  # lie on the disk twice, each with a file open


class _Rewritten(NamedTuple):
    old: Entry
    header: Header | None = None  # of the new pack in `incoming`, unless no block was valid
    payload_offset: int = 0
    descriptor: int = -1


def batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    for entry in entries:
        batch.append(entry)
        if len(batch) == _BATCH_PACKS or sum(it.file_bytes() for it in batch) >= _BATCH_BYTES:
            yield batch
            batch = []
    yield from [batch] if batch else ()


def rewrite(disk: DiskTier, batch: Sequence[tuple[Entry, Drive]]) -> list[tuple[Entry, int | None]]:
    """Write each pack to its drive, under the first key of the tier's.

    Return each that is still there, with the blocks that it keeps, or None if it is purged.
    """
    catalog = disk.catalog
    with ThreadPoolExecutor(_THREADS) as pool:
        futures = [pool.submit(_rewrite, disk, entry, drive) for entry, drive in batch]
        try:
            rewritten = [future.result() for future in futures]
            for drive in {drive for _, drive in batch}:
                sync_filesystem(drive.incoming)
            return catalog.change(functools.partial(_swap, catalog, rewritten))
        finally:
            for done in (future.result() for future in futures if not (future.cancel() or future.exception())):
                if done.header:  # its name in `incoming` is gone if it was published
                    catalog.files.close_aside(done.header.id, done.descriptor, is_published=False)


def _rewrite(disk: DiskTier, entry: Entry, drive: Drive) -> _Rewritten:
    header, tokens = entry.header, b""
    try:
        blocks = disk.read(Run(entry, header.depth, header.depth + entry.blocks))
        with contextlib.suppress(DamageError):  # the blocks are of use without them
            tokens = disk.catalog.encryption.kept_tokens(header, disk.keyring)
    except (OSError, DamageError) as error:
        if not is_damage(error) or isinstance(error, PermissionError):
            raise
        return _Rewritten(entry)
    if not len(blocks):
        return _Rewritten(entry)
    pack = repack(header, blocks, tokens, disk.keyring, drive.tag)
    return _Rewritten(entry, pack.header, len(pack.head), disk.catalog.files.write_aside(pack))


def _swap(catalog: Catalog, rewritten: Sequence[_Rewritten], change: Change) -> list[tuple[Entry, int | None]]:
    purges, swapped = catalog.records.tombstones.summary(), list[tuple[Entry, int | None]]()
    change.must_publish = True
    for old, header, payload_offset, _ in rewritten:
        if (current := change.tables.holding(old, 0)) is None:
            continue
        is_purged = purges.cover(old.header)
        # Eviction may have cut it meanwhile, and its times of use are those of now.
        if header and not is_purged and (kept := current.cut(header.blocks)):
            change.add(msgspec.structs.replace(kept, header=header, payload_offset=payload_offset))
            swapped.append((current, kept.blocks))
        else:
            change.cut(current, 0)
            swapped.append((current, None if is_purged else 0))
    return swapped
