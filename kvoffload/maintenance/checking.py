"""The check of packs that `verify` makes in a store and in the shared tier alike, and what it finds."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from kvoffload.errors import DamageError
from kvoffload.format.keyring import Keyring
from kvoffload.maintenance.leftovers import Leftover
from kvoffload.tiers.disk.files import is_damage
from kvoffload.tiers.disk.watchdog import DriveAwayError
from kvoffload.tiers.entry import Entry


@dataclass(frozen=True)
class Damage:
    """A file or object that fails a check, and how many of its leading blocks are still valid."""

    path: Path  # in the shared tier, the object's name
    problem: str
    entry: Entry | None = None
    valid_blocks: int = 0


@dataclass
class Findings:
    """What `verify` has read, and what it has found wrong."""

    packs: int = 0
    packs_read: int = 0
    blocks_read: int = 0
    bytes_read: int = 0
    damage: list[Damage] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)
    unchecked: Counter[str] = field(default_factory=Counter)  # packs that could not be authenticated, by their key's id
    plain_packs: int = 0
    away_drives: dict[Path, str] = field(default_factory=dict)  # whose packs were not checked, and why


class PackReader(Protocol):
    """Access to the packs that are checked. Its methods are called on `readers` threads at once."""

    readers: int
    keyring: Keyring  # which reads plain packs too

    def path(self, entry: Entry) -> Path: ...

    def stored_blocks(self, entry: Entry) -> int:
        """Return how many blocks there are bytes for. Raise if the header is not the entry's."""

    def valid_blocks(self, entry: Entry, blocks: int) -> int:
        """Read this many leading blocks, and return how many of them are valid."""

    def holds(self, entry: Entry, position: int) -> bool:
        """Return whether this very pack should still have that block, and has not been evicted meanwhile."""


def check_packs(
    findings: Findings,
    packs: PackReader,
    entries: Iterable[Entry],
    total: int,
    sample: float,
    progress: Callable[[int, int], None],
) -> None:
    """Check every header and length, and the blocks of a random `sample` of the packs."""
    skipped, numbered = set(random.sample(range(total), total - math.ceil(sample * total))), enumerate(entries)
    with ThreadPoolExecutor(packs.readers) as pool:
        while numbers := list(itertools.islice(numbered, 16 * packs.readers)):
            batch = [(it, number not in skipped and packs.keyring.can_read(it.header)) for number, it in numbers]
            key_ids = [entry.header.key_id for entry, _ in batch]
            findings.unchecked.update(it for it in key_ids if it and it not in packs.keyring.ids)
            findings.plain_packs += key_ids.count(None)
            findings.damage += filter(None, pool.map(lambda item: _check_pack(packs, *item), batch))
            read = [entry for entry, is_read in batch if is_read]
            findings.packs += len(batch)
            findings.packs_read += len(read)
            findings.blocks_read += sum(entry.blocks for entry in read)
            findings.bytes_read += sum(entry.file_bytes() for entry in read)
            progress(numbers[-1][0] + 1, total)


def _check_pack(packs: PackReader, entry: Entry, read_blocks: bool) -> Damage | None:
    header = entry.header
    try:
        if packs.keyring.can_read(header) and not packs.keyring.trusts(header):
            raise DamageError("its header fails authentication")
        valid, problem = min(entry.blocks, packs.stored_blocks(entry)), "it is cut short"
        if read_blocks and valid and (passed := packs.valid_blocks(entry, valid)) < valid:
            valid, problem = (
                passed,
                f"block {header.depth + passed} fails {'authentication' if header.key_id else 'its checksum'}",
            )
    except DriveAwayError:
        return None
    except (OSError, DamageError) as error:
        if not is_damage(error) or isinstance(error, PermissionError):
            raise
        valid, problem = 0, "it is missing" if isinstance(error, FileNotFoundError) else str(error)
    if valid == entry.blocks or not packs.holds(entry, valid):
        return None
    return Damage(packs.path(entry), problem, entry, valid)
