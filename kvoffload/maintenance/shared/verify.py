"""Checks the shared tier's objects against their checksums."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from kvoffload.errors import DamageError
from kvoffload.maintenance.shared import inventory
from kvoffload.store.admin import Entry, Link, Purges, is_current, names, read_blocks
from kvoffload.store.admin import shared_records as records

_PACKS_AT_ONCE = 16


@dataclass
class Findings:
    packs: int = 0
    packs_read: int = 0
    blocks_read: int = 0
    bytes_read: int = 0
    damage: dict[str, str] = field(default_factory=dict)  # what is wrong, by name
    leftovers: dict[str, int] = field(default_factory=dict)  # the sizes of objects that a purge covers, by name


def verify(link: Link, sample: float, progress: Callable[[int, int], None]) -> Findings:
    """Checks every header and length, and the checksums of a random `sample` of the packs. It changes nothing."""
    findings, items = Findings(), records.listed(link, names.TOMBSTONES)
    tombstones = records.read_listed_tombstones(link, items, {})
    for name, tombstone in tombstones.items():
        if tombstone.id != name:
            findings.damage[names.record(names.TOMBSTONES, name)] = "it cannot be read, so it bars all that is older"
    for name in records.listed(link, names.NAMESPACES).keys() - records.read_namespaces(link).keys():
        findings.damage[names.record(names.NAMESPACES, name)] = "it does not describe its namespace"

    purges, valid = Purges.of(tombstones, records.seen_ahead(tombstones, items)), []
    for item, found in inventory.scan(link):
        findings.packs += item.name.endswith(".pack")
        if isinstance(found, DamageError):
            findings.damage[item.name] = str(found)
        elif purges.cover(found.header if isinstance(found, Entry) else found):
            findings.leftovers[item.name] = item.size
        elif isinstance(found, Entry) and found.blocks < found.header.blocks:
            findings.damage[item.name] = "it is cut short"
        elif isinstance(found, Entry):
            valid.append(found)

    def count_valid(entry: Entry) -> int | None:
        """None if the pack has expired or been replaced since its header was read."""
        blocks = len(read_blocks(link, entry, 0, entry.blocks))
        return blocks if blocks == entry.blocks or is_current(link, entry) else None

    chosen = random.sample(valid, math.ceil(sample * len(valid)))
    for done, (entry, blocks) in enumerate(link.stream(count_valid, chosen, _PACKS_AT_ONCE), start=1):
        progress(done, len(chosen))
        if blocks is not None:
            findings.packs_read += 1
            findings.blocks_read += entry.blocks
            findings.bytes_read += entry.file_bytes()
            if blocks < entry.blocks:
                findings.damage[names.pack_of(entry.header)] = f"block {blocks} fails its checksum"
    return findings


def repair(link: Link, findings: Findings) -> None:
    """Deletes what is damaged or purged. A valid tombstone first takes the place of each damaged one."""
    records.add_tombstones(link, [found for name, found in records.read_tombstones(link).items() if found.id != name])
    list(inventory.delete(link, [*findings.damage, *findings.leftovers]))
