"""Checks the index's pages after a process has died with the store open, since a rotten one may be what killed it.

An engine keeps a file in `live/` locked and deletes it when it closes, so one that can be locked is a dead process's.
"""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from kvoffload.errors import DamageError, StoreError
from kvoffload.threads import ThreadPool, forks
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.index import Index
from kvoffload.tiers.disk.layout import Layout, allocated_bytes, open_regular
from kvoffload.tiers.disk.recovery import STOP_SECONDS, run_in_subprocess
from kvoffload.tiers.live import live_files
from kvoffload.units import MIB

SMALL_INDEX_BYTES = 8 * MIB  # checked before the store opens, and a larger one meanwhile
_LOCK_SECONDS = 1.0
_log = logging.getLogger(__name__)


def register(catalog: Catalog) -> None:
    """Note that this process has the store open, until the catalog closes."""
    layout = catalog.layout
    with contextlib.suppress(OSError):  # a full disk is no reason not to open
        layout.make_folder(layout.live)
        path = layout.live / f"{os.urandom(16).hex()}.open"
        leave = weakref.finalize(catalog, _unregister, path, locks.create_locked(layout, path), forks())
        catalog.on_close.append(leave)


def is_in_use(layout: Layout) -> bool:
    """Return whether a process that has registered is running."""
    return any(not locks.try_lock(descriptor, shared=True) for _, descriptor in live_files(layout, "*.open"))


def check_after_crashes(catalog: Catalog) -> None:
    """Check the index's pages if a process has died with the store open: a small index now, a large one meanwhile."""
    layout, closed, ended = catalog.layout, threading.Event(), threading.Event()
    if not (dead := _lock_files_of_dead_processes(layout)):
        return
    catalog.on_close += [closed.set, lambda: ended.wait(STOP_SECONDS)]
    is_small = allocated_bytes(catalog.index.path) <= SMALL_INDEX_BYTES

    def check() -> None:
        try:
            with contextlib.suppress(OSError, StoreError):  # then the next start tries
                if is_small:
                    check_pages(catalog, _LOCK_SECONDS)
                if is_small or run_in_subprocess("check", layout.root, should_stop=closed.is_set):
                    for path in dead:
                        path.unlink(missing_ok=True)
        finally:
            for descriptor in dead.values():
                locks.release(descriptor)
            ended.set()

    pool = ThreadPool("check", 1)
    if is_small or not pool.submit(check):
        check()
    pool.close()


def check_pages(catalog: Catalog, timeout: float = locks.LOCK_SECONDS) -> None:
    """Break the seal of an index whose pages are damaged, so that it is rebuilt."""
    try:
        with copy_of_index(catalog, timeout) as (copy, is_sealed):
            if not is_sealed:
                return
            with copy.read_unsealed() as tables:
                if tables is not None:
                    return
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    _log.warning("the index of %s has damaged pages: check the drive", catalog.layout.root)
    catalog.index.break_seal()


@contextlib.contextmanager
def copy_of_index(catalog: Catalog, timeout: float = locks.LOCK_SECONDS) -> Iterator[tuple[Index, bool]]:
    """Yield a copy of the index that holds still for a slow walk, and whether the original is sealed."""
    path = catalog.index.path
    with tempfile.TemporaryDirectory(prefix="kvoffload-verify-") as folder:
        copy = Index(Layout(Path(folder)), writable=False)
        copy.path.parent.mkdir()
        with contextlib.ExitStack() as lock:
            with contextlib.suppress(FileNotFoundError):
                lock.enter_context(catalog.write_lock.held(shared=True, timeout=timeout))
            if exists := path.is_file() and not path.is_symlink():
                shutil.copyfile(path, copy.path)
            is_sealed = exists and catalog.index.has_seal()
        yield copy, is_sealed


def _lock_files_of_dead_processes(layout: Layout) -> dict[Path, int]:
    """Lock the files that dead processes left, so that other processes that start leave the check to this one."""
    dead: dict[Path, int] = {}
    for path in [] if layout.live.is_symlink() else layout.live.glob("*.open"):
        with contextlib.suppress(OSError, DamageError):
            locks.keep_from_children(descriptor := open_regular(path))
            if len(dead) < 64 and locks.try_lock(descriptor):
                dead[path] = descriptor
            else:
                locks.release(descriptor)
    return dead


def _unregister(path: Path, descriptor: int, forks_then: int) -> None:
    if forks_then == forks():
        with contextlib.suppress(OSError):
            path.unlink()
        locks.release(descriptor)
