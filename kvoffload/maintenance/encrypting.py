"""Rewrites a store's packs under the first encryption key. It can stop at any point."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvoffload.errors import InputError
from kvoffload.format.header import Header
from kvoffload.format.keyring import Keyring
from kvoffload.maintenance.copy.ends import Progress
from kvoffload.maintenance.leftovers import find_leftovers, remove_leftovers
from kvoffload.maintenance.migrations import Assessment
from kvoffload.maintenance.rewriting import batches, rewrite
from kvoffload.settings import ENV_PREFIX, Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.returning import catch_up_drives
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.entry import Entry


@dataclass
class KeyChangeReport:
    """What a change of key will do or has done, in packs."""

    key_id: str
    packs: int = 0
    bytes: int = 0  # of KV, before any compression
    present: int = 0  # under the first key already
    skipped: Counter[str] = field(default_factory=Counter)  # left as they are: `plain`, `unknown_key`, `drive_away`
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
        catch_up_drives(catalog)
    disk, total = DiskTier(catalog, Settings(), Counters(), keyring), sum(1 for _ in catalog.entries())

    def wanted() -> Iterator[Entry]:
        for done, entry in enumerate(catalog.entries()):
            progress(done, total)
            if not report.takes(entry.header, keyring):
                continue
            if (drive := catalog.drives.of(entry.header.id)).is_present and not drive.is_read_only:
                yield entry
            else:
                report.skipped["drive_away"] += 1

    for batch in batches(wanted()):
        if catalog.writable:
            _convert(disk, batch, report)
        else:
            _count(catalog, batch, report)
    if catalog.writable:
        remove_leftovers(catalog, find_leftovers(catalog))
        if trusts_plain:
            catalog.rebuild()  # the unused parts of the old index's pages still hold checksums of plain blocks
    return report


def _count(catalog: Catalog, batch: Sequence[Entry], report: KeyChangeReport) -> None:
    for entry in batch:
        if catalog.records.tombstones.summary().cover(entry.header):
            report.dropped["purged"] += 1
        else:
            report.count(entry, entry.blocks)


def _convert(disk: DiskTier, batch: Sequence[Entry], report: KeyChangeReport) -> None:
    for entry, valid_blocks in rewrite(disk, [(it, disk.catalog.drives.of(it.header.id)) for it in batch]):
        if valid_blocks is None:
            report.dropped["purged"] += 1
        else:
            report.count(entry, valid_blocks)
