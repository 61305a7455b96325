"""The store's purges and pins as they were last read, for threads that may not touch the disk."""

import threading

from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.record_folder import Inotify
from kvoffload.tiers.records import PinnedBlocks, Purges


class RecordWatch:
    """A copy of the purges and pins, which is current for as long as inotify has no event for their folders."""

    def __init__(self, catalog: Catalog | None) -> None:
        """With no `catalog` there are no records."""
        self.purges, self.pins = Purges(()), PinnedBlocks(())
        self._catalog, self._lock = catalog, threading.Lock()
        self._watches: list[int] = []
        self._is_read = False
        self._inotify = Inotify() if catalog else None

    def is_current(self) -> bool:
        """Return whether no pin or tombstone can have changed, without I/O. False if the folders cannot be watched."""
        if self._catalog is None:
            return True
        inotify = self._inotify
        return bool(inotify and not inotify.has_events()) and self._is_read  # in this order: `refresh` takes the events

    def refresh(self) -> None:
        """Read the records again if they may have changed. It may wait for the disk, and raises if that fails."""
        if self._catalog is None or (self.is_current() and not self.pins.is_outdated()):
            return
        with self._lock:
            self._is_read = False
            if inotify := self._inotify:
                inotify.take_names()
            self._watches, records = self._watch(), self._catalog.records
            self.purges, self.pins = records.tombstones.summary(), records.pins.summary()
            self._is_read = min(self._watches) >= 0

    def check_folders(self) -> None:
        """Notice a store that was moved away whole and replaced, which is no event in the folders that are watched."""
        if self._is_read and any(0 <= now != before for now, before in zip(self._watch(), self._watches, strict=True)):
            self._is_read = False

    def close(self) -> None:
        self._inotify, self._is_read = None, False

    def _watch(self) -> list[int]:
        assert self._catalog
        folders, inotify = (self._catalog.layout.tombstones, self._catalog.layout.pins), self._inotify
        return [inotify.watch(folder) if inotify else -1 for folder in folders]
