"""What running processes hold in RAM, as a file each in the store, which also tells commands where a service is.

A process keeps its file locked, so one that can be locked is a dead process's.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kvoffload.errors import DamageError
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout, open_regular
from kvoffload.tiers.disk.tables import LiveTables, Usage, decode_record, encode_record
from kvoffload.units import MIB

_MAX_BYTES = 64 * MIB
_READS = 5  # the file is rewritten in place, so a read may see half of each version


class ServiceRecord(msgspec.Struct):
    version: str
    pid: int  # in its own container
    address: str | None  # None for `kvoffload serve`, which listens in the store's folder
    engines: int
    ram_size: int


class RamRecord(msgspec.Struct):
    ram_size: int
    usage: list[Usage]  # whose `raw_bytes` are in RAM
    service: ServiceRecord | None = None  # or else the RAM is that of a program's own `Store`

    @property
    def used(self) -> int:
        return sum(row.raw_bytes for row in self.usage)


class LiveFile:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._path = layout, layout.live / f"{os.urandom(16).hex()}.ram"
        self._descriptor: int | None = None

    def publish(self, record: RamRecord) -> None:
        if self._descriptor is None or not os.fstat(self._descriptor).st_nlink:
            self.close()
            self._descriptor = self._create()
        encoded = encode_record(b"ram", record)
        os.pwrite(self._descriptor, len(encoded).to_bytes(4, "little") + encoded, 0)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                self._path.unlink()
            locks.release(descriptor)

    def _create(self) -> int:
        self._layout.make_folder(self._layout.live)
        for path, descriptor in live_files(self._layout, "*.ram"):
            if locks.try_lock(descriptor, shared=True):
                path.unlink(missing_ok=True)
        return locks.create_locked(self._layout, self._path)


def service_name(pid: int | None, *, is_standalone: bool) -> str:
    return ("kvoffload serve" if is_standalone else "the service that engines started") + (f" (pid {pid})" * bool(pid))


def ram_records(layout: Layout) -> list[RamRecord]:
    """One for each running service, and each program that has had blocks in RAM, at most about a second old."""
    files = live_files(layout, "*.ram")
    live = (descriptor for _, descriptor in files if not locks.try_lock(descriptor, shared=True))
    return [record for record in map(_read, live) if record]


def ram_usage(layout: Layout) -> list[Usage]:
    return [row for record in ram_records(layout) for row in record.usage]


def all_usage(catalog: Catalog) -> list[Usage]:
    """The disk's rows and then those of RAM, which have no packs."""
    return [*LiveTables(catalog.read).usage(), *ram_usage(catalog.layout)]


def live_files(layout: Layout, pattern: str) -> Iterator[tuple[Path, int]]:
    """Yield processes' files, each with a descriptor that is closed before the next."""
    for path in [] if layout.live.is_symlink() else layout.live.glob(pattern):
        try:
            descriptor = open_regular(path)
        except (OSError, DamageError):
            continue
        try:
            yield path, descriptor
        finally:
            os.close(descriptor)


def _read(descriptor: int) -> RamRecord | None:
    for _ in range(_READS):
        length = min(int.from_bytes(os.pread(descriptor, 4, 0), "little"), _MAX_BYTES)
        with contextlib.suppress(DamageError):
            return decode_record(b"ram", os.pread(descriptor, length, 4), RamRecord)
        time.sleep(0.002)
    return None
