"""The packs whose files a writer is about to change, kept in the write lock's file.

A file and its index entry cannot change atomically. Whoever takes the lock next makes each listed file match the index,
so a crash at any point leaves nothing behind, and recovery does not depend on the size of the store.
"""

import logging
import os
from collections.abc import Container
from typing import NamedTuple

from kvoffload.errors import DamageError
from kvoffload.format.header import PackId
from kvoffload.tiers.disk.files import PackFiles
from kvoffload.tiers.disk.tables import Tables, decode_record, encode_record
from kvoffload.units import MIB

_MAX_BYTES = 64 * MIB
_log = logging.getLogger(__name__)


class JournalItem(NamedTuple):
    """A pack whose file must be made to match what the index holds under `key`."""

    key: bytes
    pack_id: PackId


class Journal:
    """The list of packs in the write lock's file. The caller holds that lock."""

    def __init__(self, lock: int, files: PackFiles) -> None:
        self._lock, self._files = lock, files
        self._items: list[JournalItem] = []
        self._reported: set[str] = set()
        self.stuck_bytes = 0  # in files that could not be cut or deleted

    def __bool__(self) -> bool:
        return bool(self._items)

    def load(self) -> None:
        length = int.from_bytes(os.pread(self._lock, 4, 0), "little")
        if length > _MAX_BYTES:
            raise DamageError("the journal claims an absurd size")
        self._items = decode_record(b"journal", os.pread(self._lock, length, 4), list[JournalItem]) if length else []
        self._reported = {item.pack_id for item in self._items}

    def add(self, items: list[JournalItem]) -> None:
        if items:
            self.restart(list(dict.fromkeys(self._items + items)))

    def lengths(self, tables: Tables, skipped: Container[str] = ()) -> dict[str, int]:
        """How long the index says each listed file is, but for the packs with the `skipped` ids."""
        entries = {item.pack_id: tables.entry(item.key) for item in self._items if item.pack_id not in skipped}
        return {name: entry.file_bytes() if entry and entry.header.id == name else 0 for name, entry in entries.items()}

    def trim_files(self, lengths: dict[str, int]) -> None:
        """Cuts and deletes the listed files. Those that resist stay listed, and count against the size limit."""
        stuck, self.stuck_bytes = self._files.trim(lengths) if lengths else {}, 0
        for pack_id, error in stuck.items():
            self.stuck_bytes += max(0, self._files.allocated_bytes(pack_id) - lengths[pack_id])
            if pack_id not in self._reported:
                self._reported.add(pack_id)
                _log.warning("cannot free %s, so other packs go instead: %s", self._files.path(pack_id), error)
        if len(stuck) < len(self._items):
            self.restart([item for item in self._items if item.pack_id in stuck])

    def restart(self, items: list[JournalItem]) -> None:
        """Replace the list with these items."""
        # Overwritten in place and never shortened, so that it needs no new space on a full disk.
        record = encode_record(b"journal", items) if items else b""
        data = len(record).to_bytes(4, "little") + record
        if os.pwrite(self._lock, data, 0) < len(data):
            raise OSError("the disk took only part of the journal")
        self._items = items
