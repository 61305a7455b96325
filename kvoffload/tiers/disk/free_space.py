"""How far a filesystem is from full, in bytes and in files."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

from kvoffload.units import GIB

_SPARE_FILES = 4096
_PERCENT_FREE_IN_A_POD = 15  # by default, the kubelet evicts pods below 10% of its own filesystem or 15% of the images'


def floor_bytes(root: Path, min_free: int | None) -> int:
    return floor_of(shutil.disk_usage(root).total, min_free)


def spare_bytes(root: Path, min_free: int | None) -> int:
    """How far the free space is above its floor; negative when it is below."""
    disk = shutil.disk_usage(root)
    return disk.free - floor_of(disk.total, min_free)


def spare_files(root: Path) -> int | None:
    """How far the free inodes are above their floor. None where the filesystem has no fixed number of them."""
    status = os.statvfs(root)
    return status.f_favail - min(_SPARE_FILES, status.f_files // 20) if status.f_files else None


def is_full(error: BaseException | None, root: Path) -> bool:
    """Whether a write failed for want of room of any kind. LMDB reports a write that fell short as EIO."""
    code = getattr(error, "errno", None)
    with contextlib.suppress(OSError):
        return code in (errno.ENOSPC, errno.EDQUOT) or (code == errno.EIO and not shutil.disk_usage(root).free)
    return False


def floor_of(total_bytes: int, min_free: int | None) -> int:
    if min_free is not None:
        return min_free
    is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    return total_bytes * _PERCENT_FREE_IN_A_POD // 100 if is_in_pod else min(GIB, total_bytes // 20)
