"""A copy of what a large folder of records holds, so that a new process need not read thousands of files.

The folder alone is the truth. A copy that is missing, damaged or out of date costs only time.
"""

import contextlib
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.units import GIB

_FORMAT = 1  # the checksum's seed, so that a copy in another form counts as damaged
_Value = TypeVar("_Value")


class Snapshot:
    """One checksummed file beside the folder, such as `pins.summary`."""

    def __init__(self, layout: Layout, folder: Path, suffix: str) -> None:
        self._layout, self._path = layout, folder.with_suffix(suffix)

    def read(self, kind: type[_Value]) -> _Value | None:
        with contextlib.suppress(OSError, DamageError, msgspec.MsgspecError):
            data = memoryview(read_small_file(self._path, GIB))
            if data[:8] == xxhash.xxh3_64_digest(data[8:], _FORMAT):
                return msgspec.msgpack.decode(data[8:], type=kind)
        return None

    def write(self, value: object) -> None:
        """Replace the copy. If that fails, delete it, since it may name a prompt that has been purged."""
        try:
            data = msgspec.msgpack.encode(value)
            self._layout.replace_file(self._path, xxhash.xxh3_64_digest(data, _FORMAT) + data, durable=False)
        except (OSError, OverflowError):  # the second for a date that takes more than 64 bits
            self.delete()

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)
