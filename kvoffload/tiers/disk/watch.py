"""The store's purges and pins as they were last read, for threads that may not touch the disk."""

import array
import contextlib
import ctypes
import os
import termios
import threading
import weakref

from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.records import PinnedBlocks, Purges

# A name that is created, moved or deleted, a file that was written, and the folder's own end.
_EVENTS = 0x008 | 0x040 | 0x080 | 0x100 | 0x200 | 0x400 | 0x800
_libc, _libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)


class RecordWatch:
    """inotify queues an event before the call that changed a folder returns, so an empty queue proves them current."""

    def __init__(self, catalog: Catalog | None) -> None:
        """With no `catalog` there are no records."""
        self.purges, self.pins = Purges(()), PinnedBlocks(())
        self._catalog, self._lock = catalog, threading.Lock()
        self._watches: list[int] = []
        self._is_read = False
        self._events = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if catalog else -1
        self._close = weakref.finalize(self, os.close, self._events) if self._events >= 0 else None

    def is_current(self) -> bool:
        """Return whether no pin or tombstone can have changed, without I/O. False if the folders cannot be watched."""
        if self._catalog is None:
            return True
        queued = array.array("i", [1])
        _libc_with_gil.ioctl(self._events, ctypes.c_ulong(termios.FIONREAD), ctypes.c_void_p(queued.buffer_info()[0]))
        return not queued[0] and self._is_read  # in this order, since `refresh` empties the queue

    def refresh(self) -> None:
        """Read the records again if they may have changed. It may wait for the disk, and raises if that fails."""
        if self._catalog is None or (self.is_current() and not self.pins.is_outdated()):
            return
        with self._lock:
            self._is_read = False
            with contextlib.suppress(OSError):
                while os.read(self._events, 65536):
                    pass
            self._watches, records = self._watch(), self._catalog.records
            self.purges, self.pins = records.tombstones.summary(), records.pins.summary()
            self._is_read = min(self._watches) >= 0

    def check_folders(self) -> None:
        """Notice a store that was moved away whole and replaced, which is no event in the folders that are watched."""
        if self._is_read and any(0 <= now != before for now, before in zip(self._watch(), self._watches, strict=True)):
            self._is_read = False

    def close(self) -> None:
        self._events, self._is_read = -1, False
        if self._close and self._lock.acquire(blocking=False):  # or a hung refresh still uses the descriptor
            self._close()
            self._lock.release()

    def _watch(self) -> list[int]:
        assert self._catalog
        folders = (self._catalog.layout.tombstones, self._catalog.layout.pins)
        return [_libc.inotify_add_watch(self._events, os.fsencode(folder), _EVENTS) for folder in folders]
