"""File locks with deadlines. They go by open file, not pid, so they hold across containers and die with a process."""

import contextlib
import ctypes
import errno
import fcntl
import math
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from kvoffload.errors import StoreError
from kvoffload.threads import forks
from kvoffload.tiers.disk.layout import Layout, open_regular

LOCK_SECONDS = 10.0
_SECONDS_WHILE_STUCK = 0.05
_SECONDS_IN_QUEUE, _SECONDS_OUT_OF_QUEUE = 0.1, 0.2

_lock_holders: set[int] = set()
# It never blocks as it is used here, so it keeps the GIL, which an engine's loop would be slow to give back.
_flock = ctypes.PyDLL(None, use_errno=True).flock


class LockTimeoutError(StoreError):
    """Another process holds a lock for too long: it is frozen, or its disk is."""


class _OpenFile:
    """An open lock file. It is closed with its last reference, and in a forked child at once."""

    def __init__(self, descriptor: int) -> None:
        keep_from_children(descriptor)
        self.descriptor, self.forks = descriptor, forks()
        weakref.finalize(self, _close, descriptor, self.forks).atexit = False
        self.inode = os.fstat(descriptor).st_ino


class LockWaitTracker:
    """Remembers since when a lock has been unavailable, so that callers do not each wait out their whole timeout."""

    def __init__(self) -> None:
        self._since = self._seen_at = -math.inf

    def deadline(self, timeout: float) -> float:
        now = time.monotonic()
        since = self._since if now - self._seen_at < LOCK_SECONDS else now
        return max(since + timeout, now + min(timeout, _SECONDS_WHILE_STUCK))

    def note(self, waited_since: float) -> None:
        now = time.monotonic()
        self._since = self._since if now - self._seen_at < LOCK_SECONDS else waited_since
        self._seen_at = now

    def clear(self) -> None:
        self._seen_at = -math.inf


class FileLock:
    """A lock between processes. Its files stay open between uses, one for each thread that holds it at a time."""

    def __init__(self, layout: Layout, path: Path, *, writable: bool) -> None:
        self._layout, self._path, self._writable = layout, path, writable
        self._idle: list[_OpenFile] = []
        self._waits = LockWaitTracker()

    @contextlib.contextmanager
    def held(self, *, shared: bool = False, timeout: float = LOCK_SECONDS, recheck: bool = True) -> Iterator[int]:
        """Yields a descriptor of the file. The time that others have just waited in vain counts towards `timeout`."""
        with self.opened(recheck=recheck) as descriptor:
            deadline, forks_then = self._waits.deadline(timeout), forks()
            try:
                if not try_lock_until(descriptor, deadline, shared=shared):
                    self._waits.note(deadline - timeout)
                    raise LockTimeoutError(f"another process does not let go of {self._path}")
                self._waits.clear()
                yield descriptor
            finally:
                if forks_then == forks():
                    _flock(descriptor, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def opened(self, *, recheck: bool = True) -> Iterator[int]:
        """Yields a descriptor of the file. Without `recheck`, it may be of one that was deleted since its last use."""
        file = None
        with contextlib.suppress(IndexError, FileNotFoundError):
            idle = self._idle.pop()
            if idle.forks == forks() and not (recheck and idle.inode != self._path.lstat().st_ino):
                file = idle
        if file is None:
            self.close()
            file = _OpenFile(self._layout.open_or_create(self._path) if self._writable else open_regular(self._path))
        try:
            yield file.descriptor
        finally:
            self._idle.append(file)

    def forget_waits(self) -> None:
        self._waits.clear()

    def close(self) -> None:
        self._idle = []


class FairLock:
    """A lock whose writers are not starved by overlapping readers: all pass a queue, which a waiting writer holds."""

    def __init__(self, lock: FileLock, queue: FileLock) -> None:
        self.file, self._queue = lock, queue

    @contextlib.contextmanager
    def held(self, *, shared: bool = False, timeout: float = LOCK_SECONDS, recheck: bool = True) -> Iterator[int]:
        """Hold the lock. A writer leaves the queue now and then, or one stopped reader would shut out all others."""
        deadline = time.monotonic() + timeout
        with contextlib.ExitStack() as stack:
            while True:
                left = max(0.0, deadline - time.monotonic())
                try:
                    with self._queue.held(shared=shared, timeout=left, recheck=recheck):
                        if not shared:
                            self.file.forget_waits()
                        turn = max(0.0, deadline - time.monotonic()) if shared else min(left, _SECONDS_IN_QUEUE)
                        descriptor = stack.enter_context(self.file.held(shared=shared, timeout=turn, recheck=recheck))
                    break
                except LockTimeoutError:
                    if shared or time.monotonic() + _SECONDS_OUT_OF_QUEUE >= deadline:
                        raise
                    time.sleep(_SECONDS_OUT_OF_QUEUE)
            yield descriptor

    def close(self) -> None:
        self.file.close()
        self._queue.close()


@contextlib.contextmanager
def turn_at(folder: Path, seconds: float) -> Iterator[bool]:
    """Lock a folder, for work that processes do in turns. Yield False if the turn has not come within this time."""
    keep_from_children(descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    try:
        yield try_lock_until(descriptor, time.monotonic() + seconds)
    finally:
        release(descriptor)


def try_lock_until(descriptor: int, deadline: float, *, shared: bool = False) -> bool:
    pause = 0.0001
    while not try_lock(descriptor, shared=shared):
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.002)
    return True


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    if not _flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB):
        return True
    if (code := ctypes.get_errno()) != errno.EWOULDBLOCK:
        raise OSError(code, os.strerror(code))
    return False


def create_locked(layout: Layout, path: Path) -> int:
    """Create a file whose lock shows that its writer lives. `release` closes it."""
    while True:
        descriptor = layout.create_file(path)
        keep_from_children(descriptor)
        # Until it is locked, a sweeper may take the new file for a dead writer's.
        if try_lock(descriptor) and os.fstat(descriptor).st_nlink:
            return descriptor
        path.unlink(missing_ok=True)
        release(descriptor)


def keep_from_children(descriptor: int) -> None:
    """Have forked children close this descriptor, or they would hold its lock past this process's death."""
    _lock_holders.add(descriptor)


def release(descriptor: int) -> None:
    """Close a file that was kept from children, which gives up its lock."""
    if descriptor in _lock_holders:
        _lock_holders.discard(descriptor)
        os.close(descriptor)


def _close(descriptor: int, forks_then: int) -> None:
    if forks_then == forks():
        release(descriptor)


def _close_inherited() -> None:
    while _lock_holders:
        os.close(_lock_holders.pop())


os.register_at_fork(after_in_child=_close_inherited)
