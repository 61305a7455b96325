"""The cuts and deletions that a drive missed while it was away, as lines in a file of the store's.

The index has forgotten those blocks already. The list makes sure that their bytes go too, and that a rebuild of the
index does not bring them back.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.layout import Layout, open_regular

_LINE = re.compile(rb"([0-9a-f]{32}) ([0-9]{1,19})\n")
_BYTES_PER_TURN = 8192  # some two hundred packs


class PostponedTrims:
    def __init__(self, layout: Layout, tag: str) -> None:
        self._layout = layout
        self.path: Path = layout.drives / f"{tag}.postponed"

    def exist(self) -> bool:
        return os.path.lexists(self.path)

    def add(self, lengths: Mapping[str, int]) -> None:
        """Note that these packs are to be cut to these lengths, or deleted at 0."""
        os.close(self._layout.open_or_create(self.path))
        lines = "".join(f"{pack_id} {length}\n" for pack_id, length in lengths.items())
        with open(open_regular(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(lines.encode())

    def all(self) -> dict[str, int]:
        with contextlib.suppress(FileNotFoundError, DamageError), open(open_regular(self.path), "rb") as file:
            return _shortest(file.read())
        return {}

    @contextlib.contextmanager
    def taking_some(self) -> Iterator[dict[str, int]]:
        """Yield the last few, and strike them off unless the caller raises. The caller holds the write lock."""
        with open(open_regular(self.path, os.O_RDWR), "r+b") as file:
            start = file.seek(max(0, os.fstat(file.fileno()).st_size - _BYTES_PER_TURN))
            start += len(file.readline(64)) if start else 0
            yield _shortest(file.read())
            file.truncate(start) if start else self.path.unlink()


def _shortest(lines: bytes) -> dict[str, int]:
    lengths = sorted(((int(length), pack_id.decode()) for pack_id, length in _LINE.findall(lines)), reverse=True)
    return {pack_id: length for length, pack_id in lengths}
