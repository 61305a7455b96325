"""Digests that a store keeps beside its fingerprints, so that an engine finds the same namespace at each start."""

import contextlib
from pathlib import Path

from kvoffload.errors import KVOffloadError
from kvoffload.tiers.disk.layout import Layout, read_small_file


class Notes:
    """Reads and writes by name. A note that is lost or cannot be written is an empty one."""

    def __init__(self, memo_dir: Path | None, *, may_write: bool) -> None:
        self._folder, self._may_write = memo_dir, may_write

    def recall(self, name: str) -> str:
        with contextlib.suppress(OSError, KVOffloadError, ValueError):
            return read_small_file(self._folder / name, 64).decode() if self._folder else ""
        return ""

    def remember(self, name: str, digest: str) -> None:
        with contextlib.suppress(OSError):
            if self._folder and self._may_write:
                layout = Layout(self._folder.parent)
                layout.make_folder(self._folder)
                layout.replace_file(self._folder / name, digest.encode(), durable=False)
