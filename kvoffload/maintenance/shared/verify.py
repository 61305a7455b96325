"""Checks the shared tier's objects, and repairs by deleting."""

from collections.abc import Callable
from pathlib import Path

from kvoffload.errors import DamageError
from kvoffload.format.keyring import Keyring
from kvoffload.maintenance.checking import Damage, Findings, check_packs
from kvoffload.maintenance.leftovers import Leftover
from kvoffload.maintenance.shared import inventory
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.shared import controls, names, records
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.reading import is_current, read_blocks
from kvoffload.tiers.shared.tombstones import SharedTombstones


class _Objects:
    readers = 16

    def __init__(self, link: Link, keyring: Keyring) -> None:
        self._link, self.keyring = link, keyring.with_plain()

    def path(self, entry: Entry) -> Path:
        return Path(names.pack_of(entry.header))

    def stored_blocks(self, entry: Entry) -> int:
        if entry.blocks < entry.header.blocks:  # nothing is ever evicted from its end
            raise DamageError("it is cut short")
        return entry.blocks

    def valid_blocks(self, entry: Entry, blocks: int) -> int:
        return len(read_blocks(self._link, entry, 0, blocks, keyring=self.keyring))

    def holds(self, entry: Entry, position: int) -> bool:
        return is_current(self._link, entry)


def verify(link: Link, keyring: Keyring, sample: float, progress: Callable[[int, int], None]) -> Findings:
    """Check the tier's objects, and change nothing. Those that a purge covers count as leftovers."""
    findings, tombstones, entries = Findings(), SharedTombstones(link), []
    tombstones.refresh()
    for name in tombstones.damaged():
        path = Path(names.record(names.TOMBSTONES, name))
        findings.damage.append(Damage(path, "it cannot be read, so it bars all that is older"))
    for name in records.listed(link, names.NAMESPACES).keys() - records.read_namespaces(link).keys():
        path = Path(names.record(names.NAMESPACES, name))
        findings.damage.append(Damage(path, "it does not describe its namespace"))
    is_encrypted = controls.is_encrypted(controls.read(link))
    for item, found in inventory.scan(link):
        if isinstance(found, DamageError):
            findings.damage.append(Damage(Path(item.name), str(found)))
        elif tombstones.summary.cover(found.header if isinstance(found, Entry) else found):
            findings.leftovers.append(Leftover(Path(item.name), item.size))
        elif isinstance(found, Entry) and is_encrypted and found.header.key_id is None:
            findings.damage.append(Damage(Path(item.name), "it is plain KV in an encrypted tier"))
            findings.plain_packs += 1
        elif isinstance(found, Entry):
            entries.append(found)
            continue
        findings.packs += item.name.endswith(".pack")
    check_packs(findings, _Objects(link, keyring), entries, len(entries), sample, progress)
    return findings


def repair(link: Link, findings: Findings) -> None:
    """Deletes what is damaged, purged or wrongly plain. A valid tombstone first takes the place of each damaged one."""
    (tombstones := SharedTombstones(link)).refresh()
    records.add_tombstones(link, tombstones.damaged().values())
    paths = [*(damage.path for damage in findings.damage), *(leftover.path for leftover in findings.leftovers)]
    list(inventory.delete(link, list(map(str, paths))))
