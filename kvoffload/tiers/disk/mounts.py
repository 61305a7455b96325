"""Which filesystem a path lies on, and where within it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

MOUNT_TABLE, FSTAB = Path("/proc/self/mountinfo"), Path("/etc/fstab")


class Mount(NamedTuple):
    kind: str  # such as ext4 or nfs4, or nothing if the system does not say
    inner_path: Path  # of the path that was asked about, from its filesystem's own root. A bind mount does not hide it


def mount_of(path: Path) -> Mount:
    real, mounts = Path(os.path.realpath(path)), _mounts()
    point = next((folder for folder in (real, *real.parents) if folder in mounts), None)
    if point is None:
        return Mount("", real)
    return Mount(mounts[point].kind, mounts[point].inner_path / real.relative_to(point))


def missing_mount(path: Path) -> Path | None:
    """Return the mount point above the path that `/etc/fstab` names and that nothing is mounted on, if there is one."""
    real, mounts = Path(os.path.realpath(path)), _mounts()
    expected = {_unescaped(row[1]) for row in _rows(FSTAB) if len(row) > 2 and not row[0].startswith("#")}
    nearest = next((folder for folder in (real, *real.parents) if folder in mounts or folder in expected), None)
    return nearest if mounts and nearest not in mounts else None


def _mounts() -> dict[Path, Mount]:
    return {_unescaped(row[4]): Mount(row[row.index("-", 6) + 1], _unescaped(row[3])) for row in _rows(MOUNT_TABLE)}


def _rows(table: Path) -> list[list[str]]:
    try:
        return [
            re.split("[ \t]+", line.strip()) for line in table.read_text(errors="surrogateescape").split("\n") if line
        ]
    except OSError:
        return []


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))
