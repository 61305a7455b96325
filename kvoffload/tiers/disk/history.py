"""Reads the times of use out of an index that cannot be trusted, page by page and without LMDB.

After power loss its tree may be in pieces. Each record has a checksum of its own, so the leaves are enough.
"""

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.layout import open_regular
from kvoffload.tiers.disk.tables import decode_record
from kvoffload.tiers.entry import Stretch
from kvoffload.units import MIB

# LMDB 0.9's layout.
_PAGE = struct.Struct("<QHHHH")  # number, unused, flags, end of the nodes' offsets, start of the nodes
_NODE = struct.Struct("<IHH")  # bytes of the value, flags, bytes of the key
_LEAF, _OVERFLOWS = 2, 1
_PAGE_BYTES = min(os.sysconf("SC_PAGESIZE"), 32768)

History = dict[str, tuple[Stretch, ...]]
"""By pack id. It may name packs that are gone, and may be out of date."""


class _Named(msgspec.Struct):
    id: str


class _Entry(msgspec.Struct, array_like=True):
    header: _Named
    payload_offset: int
    stretches: tuple[Stretch, ...]


def read_history(paths: Iterable[Path]) -> History:
    history: History = {}
    for path in paths:
        with contextlib.suppress(OSError, DamageError), open(open_regular(path), "rb") as file:
            while pages := file.read(MIB):
                for start in range(0, len(pages), _PAGE_BYTES):
                    for entry in _entries(pages[start : start + _PAGE_BYTES], file.fileno()):
                        # Free pages hold earlier versions.
                        known = history.get(entry.header.id)
                        if not known or _progress(entry.stretches) > _progress(known):
                            history[entry.header.id] = entry.stretches
    return history


def _progress(stretches: tuple[Stretch, ...]) -> tuple[int, int]:
    return stretches[0].used_at, stretches[0].hits


def _entries(page: bytes, descriptor: int) -> Iterator[_Entry]:
    with contextlib.suppress(struct.error, OverflowError, OSError):
        _, _, flags, end, _ = _PAGE.unpack_from(page)
        for node in struct.unpack_from(f"<{(end - _PAGE.size) // 2}H", page, _PAGE.size) if flags == _LEAF else ():
            size, node_flags, key_bytes = _NODE.unpack_from(page, node)
            start = node + _NODE.size + key_bytes
            if not (key := page[node + _NODE.size : start]).startswith(b"p") or size > MIB:
                continue
            value = page[start : start + size]
            if node_flags == _OVERFLOWS:
                value = os.pread(descriptor, size, struct.unpack_from("<Q", page, start)[0] * _PAGE_BYTES + _PAGE.size)
            try:
                entry = decode_record(key, value, _Entry)
            except DamageError:
                continue
            if entry.stretches:
                yield entry
