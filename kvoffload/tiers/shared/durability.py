"""Syncs a filesystem, for work that deletes its source: saves do not sync."""

import ctypes
import os
from pathlib import Path

from kvoffload.tiers.disk.layout import open_folder


def sync_filesystem(folder: Path) -> None:
    """One call for all files, which is far quicker than one for each."""
    with open_folder(folder.resolve()) as descriptor:
        syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)
        if syncfs is None:
            os.sync()
        elif syncfs(descriptor):
            raise OSError(ctypes.get_errno(), "cannot sync it, so the source was not deleted", str(folder))
