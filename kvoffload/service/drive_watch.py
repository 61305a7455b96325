"""Looks after a store's drives while a process runs: which are there, new ones, ones that return, and full ones."""

import logging
from pathlib import Path

from kvoffload.errors import KVOffloadError
from kvoffload.threads import Chore
from kvoffload.tiers.disk.enrolment import enrol
from kvoffload.tiers.disk.returning import catch_up_drives
from kvoffload.tiers.disk.tier import DiskTier

_log = logging.getLogger("kvoffload")


class DriveWatch:
    def __init__(self, disk: DiskTier) -> None:
        self._disk, self._drives = disk, disk.catalog.drives
        # Apart, since a long catching up must not delay the news of another drive.
        self._looking, self._tending = Chore("drives", self._look), Chore("drive-upkeep", self._tend)
        self._troubles: dict[Path, str] = {}
        self._is_closed = False
        if self._drives.are_used:
            self._enrol_and_report()

    def tick(self) -> None:
        """Start a round, without waiting. A store that has no drives starts no thread."""
        if self._disk.settings.drives or self._drives.are_used:
            self._looking.request()

    def close(self, timeout: float) -> None:
        self._is_closed = True
        for chore in (self._looking, self._tending) if self._drives.are_used else ():
            chore.request().wait(timeout)
            chore.pool.close()

    def _look(self) -> None:
        if not self._is_closed:
            self._drives.refresh()
            self._enrol_and_report()
            self._tending.request()

    def _enrol_and_report(self) -> None:
        drives, layout = self._drives, self._disk.catalog.layout
        troubles = enrol(layout, drives) if self._disk.settings.mode == "on" else {}
        for drive in filter(None, map(drives.at, drives.listed)):
            if not drive.is_present:
                troubles[drive.path] = f"{drive.error()}, so its packs miss and nothing is written there"
            elif drive.is_read_only and self._disk.settings.mode == "on":
                troubles[drive.path] = f"the drive {drive.path} is read-only, so nothing is written there"
        for path, trouble in troubles.items():
            if self._troubles.get(path) != trouble:
                self._disk.counters.add("errors.drive")
                _log.warning("%s (errors.drive)", trouble)
        for path in self._troubles.keys() & drives.listed - troubles.keys():
            _log.warning("the drive %s is in use again", path)
        self._troubles = troubles

    def _tend(self) -> None:
        try:
            if self._disk.settings.mode == "on" and not self._is_closed:
                catch_up_drives(self._disk.catalog)
                self._disk.keep_floors()
        except (OSError, KVOffloadError) as error:
            self._disk.counters.warn("errors.drive", f"cannot bring the drives up to date: {error}")
