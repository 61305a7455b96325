"""Measures a filesystem as the store uses it: a few threads, each moving a pack at a time past the page cache."""

import fcntl
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kvoffload.format.header import PACK_BYTES, PAGE_BYTES
from kvoffload.units import MIB

_THREADS = 4
_MOST_BYTES = 256 * MIB
_SECONDS_OF_WRITING = 2.0


class DiskSpeed(NamedTuple):
    """A disk's measured rates, in bytes a second."""

    write: float
    read: float
    is_direct: bool


def measure(folder: Path) -> DiskSpeed:
    """Time writes and reads in a folder, with a nameless file that even kill -9 does not leave behind."""
    room = min(_MOST_BYTES, shutil.disk_usage(folder).free // 4)
    step = max(PAGE_BYTES, min(PACK_BYTES, room // _THREADS) // PAGE_BYTES * PAGE_BYTES)
    data = mmap.mmap(-1, step)
    data.write(os.urandom(step))  # which no filesystem can compress
    with tempfile.TemporaryFile(dir=folder) as file:
        descriptor = file.fileno()
        is_direct = _try_direct(descriptor, data)
        deadline = time.monotonic() + _SECONDS_OF_WRITING

        def write(offset: int) -> int:
            return os.pwrite(descriptor, data, offset) if not offset or time.monotonic() < deadline else 0

        def read(offset: int) -> int:
            return os.preadv(descriptor, [buffers[offset // step % _THREADS]], offset)

        offsets = list(range(0, max(step, room - step + 1), step))
        started = time.perf_counter()
        written = _side_by_side(write, offsets)
        os.fsync(descriptor)
        write_rate = sum(written) / (time.perf_counter() - started)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        buffers = [mmap.mmap(-1, step) for _ in range(_THREADS)]
        for buffer in buffers:
            buffer.write(data)  # so that page faults are not timed
        started = time.perf_counter()
        size = sum(_side_by_side(read, [offset for offset, count in zip(offsets, written, strict=True) if count]))
        return DiskSpeed(write_rate, size / (time.perf_counter() - started), is_direct)


def _side_by_side(transfer: Callable[[int], int], offsets: list[int]) -> list[int]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(transfer, offsets))


def _try_direct(descriptor: int, data: mmap.mmap) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        os.pwrite(descriptor, memoryview(data)[:PAGE_BYTES], 0)
    except (OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        return False
    return True
