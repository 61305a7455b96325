"""File locks with deadlines. They go by open file, not pid, so they hold across containers and die with a process."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from kvoffload.errors import StoreError
from kvoffload.store.disk.layout import Layout, open_regular

LOCK_SECONDS = 10.0
_SECONDS_WHILE_STUCK = 0.05

_lock_holders: set[int] = set()


class LockTimeoutError(StoreError):
    """Another process holds a lock for too long: it is frozen, or its disk is."""


class FileLock:
    def __init__(self, layout: Layout, path: Path, *, writable: bool) -> None:
        self._layout, self._path, self._writable = layout, path, writable
        self._stuck = False

    @contextlib.contextmanager
    def held(self, *, shared: bool = False, timeout: float = LOCK_SECONDS) -> Iterator[int]:
        """Yields a descriptor of the file. After one timeout, callers wait only briefly until the lock comes free."""
        descriptor = self._layout.open_or_create(self._path) if self._writable else open_regular(self._path)
        keep_from_children(descriptor)
        try:
            deadline = time.monotonic() + (min(timeout, _SECONDS_WHILE_STUCK) if self._stuck else timeout)
            pause = 0.0001
            while not try_lock(descriptor, shared=shared):
                if time.monotonic() >= deadline:
                    self._stuck = True
                    raise LockTimeoutError(f"another process does not let go of {self._path}")
                time.sleep(pause)
                pause = min(pause * 1.5, 0.002)
            self._stuck = False
            yield descriptor
        finally:
            release(descriptor)


class FairLock:
    """A flock prefers readers for as long as they overlap, so all pass a second lock, which a waiting writer holds."""

    def __init__(self, lock: FileLock, queue: FileLock) -> None:
        self._lock, self._queue = lock, queue

    @contextlib.contextmanager
    def held(self, *, shared: bool = False, timeout: float = LOCK_SECONDS) -> Iterator[int]:
        deadline = time.monotonic() + timeout
        with contextlib.ExitStack() as stack:
            with self._queue.held(shared=shared, timeout=timeout):
                descriptor = stack.enter_context(self._lock.held(shared=shared, timeout=deadline - time.monotonic()))
            yield descriptor


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def keep_from_children(descriptor: int) -> None:
    """A forked child shares the lock and would hold it past our death, so it closes its copy."""
    _lock_holders.add(descriptor)


def release(descriptor: int) -> None:
    if descriptor in _lock_holders:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        _lock_holders.discard(descriptor)
        os.close(descriptor)


def _close_inherited() -> None:
    while _lock_holders:
        os.close(_lock_holders.pop())


os.register_at_fork(after_in_child=_close_inherited)
