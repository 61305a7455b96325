"""Rewrites a store's packs under the first encryption key. Each pack is swapped whole, so it can stop at any point."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvoffload.errors import DamageError, InputError
from kvoffload.format.header import Header
from kvoffload.format.keyring import Keyring
from kvoffload.format.pack import repack
from kvoffload.maintenance.copy.ends import Progress
from kvoffload.maintenance.leftovers import find_leftovers, remove_leftovers
from kvoffload.maintenance.migrations import Assessment
from kvoffload.settings import ENV_PREFIX, Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.files import is_damage
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.shared.durability import sync_filesystem
from kvoffload.units import MIB

_THREADS = 4
_BATCH_BYTES, _BATCH_PACKS = 128 * MIB, 128  # lie on the disk twice, each with a file open


@dataclass
class KeyChangeReport:
    """What a change of key will do or has done, in packs."""

    key_id: str
    packs: int = 0
    bytes: int = 0  # of KV, before any compression
    present: int = 0  # under the first key already
    skipped: Counter[str] = field(default_factory=Counter)  # left as they are: `plain` or `unknown_key`
    dropped: Counter[str] = field(default_factory=Counter)  # deleted, whole or in part: `purged` or `damaged`

    @classmethod
    def under(cls, keyring: Keyring) -> "KeyChangeReport":
        if keyring.writing_id is None:
            raise InputError(
                f"no key was given: set {ENV_PREFIX}ENCRYPTION_KEY_FILE, or the store's encryption_key_file"
            )
        return cls(keyring.writing_id)

    def takes(self, header: Header, keyring: Keyring) -> bool:
        """Return whether the pack is to be rewritten, and count it if not."""
        if header.key_id == self.key_id:
            self.present += 1
        elif not keyring.can_read(header):
            self.skipped["unknown_key" if header.key_id else "plain"] += 1
        return header.key_id != self.key_id and keyring.can_read(header)

    def count(self, entry: Entry, valid_blocks: int) -> None:
        self.packs += bool(valid_blocks)
        self.bytes += valid_blocks * entry.header.block_bytes
        if valid_blocks < entry.blocks:
            self.dropped["damaged"] += 1


def batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    for entry in entries:
        batch.append(entry)
        if len(batch) == _BATCH_PACKS or sum(it.file_bytes() for it in batch) >= _BATCH_BYTES:
            yield batch
            batch = []
    yield from [batch] if batch else ()


def assess(catalog: Catalog) -> Iterator[Assessment]:
    """Yield whether `encrypt` and `rekey` apply, or nothing for a plain store for which no key is given."""
    keyring = catalog.encryption.keyring
    if not (keyring or catalog.layout.is_encrypted()):
        return
    packs = Counter(entry.header.key_id for entry in catalog.entries())
    if plain := packs.pop(None, 0):
        yield Assessment(
            "encrypt", True, f"{plain:,} packs are plain, and miss with a key", "kvoffload migrate encrypt"
        )
    else:
        yield Assessment("encrypt", False, "every pack is encrypted")
    if older := sum(packs[key_id] for key_id in keyring.ids[1:]):
        yield Assessment("rekey", True, f"{older:,} packs are under an older key", "kvoffload migrate rekey")
    else:
        why = "no pack is under an older key of the file" if keyring else "encryption_key_file is not set"
        yield Assessment("rekey", False, why)


def convert(catalog: Catalog, *, trusts_plain: bool, progress: Progress) -> KeyChangeReport:
    """Rewrite every readable pack under the first key. With a catalog that is not writable, only count them."""
    keyring = catalog.encryption.keyring.with_plain() if trusts_plain else catalog.encryption.keyring
    report = KeyChangeReport.under(keyring)
    if catalog.writable:
        catalog.change(lambda change: catalog.encryption.admit())  # from here on, nothing plain is added
    disk, total = DiskTier(catalog, Settings(), Counters(), keyring), sum(1 for _ in catalog.entries())

    def wanted() -> Iterator[Entry]:
        for done, entry in enumerate(catalog.entries()):
            progress(done, total)
            if report.takes(entry.header, keyring):
                yield entry

    with ThreadPoolExecutor(_THREADS) as pool:
        for batch in batches(wanted()):
            if catalog.writable:
                _convert(disk, batch, pool, report)
            else:
                _count(catalog, batch, report)
    if catalog.writable:
        remove_leftovers(catalog, find_leftovers(catalog))
        if trusts_plain:
            catalog.rebuild()  # the unused parts of the old index's pages still hold checksums of plain blocks
    return report


class _Rewritten(NamedTuple):
    old: Entry
    header: Header | None = None  # of the new pack in `incoming`, unless no block was valid
    payload_offset: int = 0
    descriptor: int = -1


def _count(catalog: Catalog, batch: Sequence[Entry], report: KeyChangeReport) -> None:
    for entry in batch:
        if catalog.records.tombstones.summary().cover(entry.header):
            report.dropped["purged"] += 1
        else:
            report.count(entry, entry.blocks)


def _convert(disk: DiskTier, batch: Sequence[Entry], pool: ThreadPoolExecutor, report: KeyChangeReport) -> None:
    catalog, futures = disk.catalog, [pool.submit(_rewrite, disk, entry) for entry in batch]
    try:
        rewritten = [future.result() for future in futures]
        sync_filesystem(catalog.layout.incoming)
        for entry, valid_blocks in catalog.change(functools.partial(_swap, catalog, rewritten)):
            if valid_blocks is None:
                report.dropped["purged"] += 1
            else:
                report.count(entry, valid_blocks)
    finally:
        for done in (future.result() for future in futures if not (future.cancel() or future.exception())):
            if done.header:  # its name in `incoming` is gone if it was published
                catalog.files.close_aside(done.header.id, done.descriptor, is_published=False)


def _rewrite(disk: DiskTier, entry: Entry) -> _Rewritten:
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
    pack = repack(header, blocks, tokens, disk.keyring)
    return _Rewritten(entry, pack.header, len(pack.head), disk.catalog.files.write_aside(pack))


def _swap(catalog: Catalog, rewritten: Sequence[_Rewritten], change: Change) -> list[tuple[Entry, int | None]]:
    """Return each pack that is still there, with the blocks that it keeps, or None if it is purged."""
    purges, swapped = catalog.records.tombstones.summary(), list[tuple[Entry, int | None]]()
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
