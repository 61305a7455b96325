"""The drives of a store: which it has, which are there now, and which one holds a pack.

The setting `drives` says where new packs go. A record in the store's `drives/` says that a drive may hold some, and
outlasts its place in the setting until `gc` has emptied the drive.
"""

import contextlib
import functools
import os
import re
import threading
import time
from pathlib import Path

import msgspec

from kvoffload.errors import DamageError, InputError
from kvoffload.settings import file_values
from kvoffload.tiers.disk import watchdog
from kvoffload.tiers.disk.drive import FOLDER_PREFIX, TAG_LENGTH, Drive, EnrolledDrive
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.tiers.disk.watchdog import Watchdog
from kvoffload.units import KIB

_RECORD = re.compile(rf"([0-9a-f]{{{TAG_LENGTH}}})\.json")


class DriveRecord(msgspec.Struct):
    """What the store remembers of a drive. With these defaults, which stand for a damaged file, it is found again."""

    path: str = "/unknown"
    inner_path: str = ""  # where that lay within its filesystem, which tells a blank drive from an empty mount point
    enrolled_at: int = 0


class Drives:
    def __init__(self, layout: Layout) -> None:
        """Read the store's list and look for each drive, which takes a few seconds if one hangs."""
        self._layout, self.own_folder = layout, Drive(layout.root)
        self.listed: tuple[Path, ...] = ()
        self.enrolled: dict[str, EnrolledDrive] = {}  # by tag. It is replaced and never changed, so it needs no lock
        self.records: dict[str, DriveRecord] = {}
        self._watchdogs: dict[Path, Watchdog] = {}
        self._lock = threading.RLock()
        self.refresh()

    @property
    def are_used(self) -> bool:
        """Whether packs may lie anywhere but in the store's own folder."""
        return bool(self.listed or self.enrolled)

    def of(self, pack_id: str) -> Drive:
        return self.enrolled.get(pack_id[:TAG_LENGTH], self.own_folder)

    def is_away(self, pack_id: str) -> bool:
        return bool(self.enrolled) and not self.of(pack_id).is_present

    def present(self) -> list[Drive]:
        return [self.own_folder, *(drive for drive in self.enrolled.values() if drive.is_present)]

    def beside_index(self) -> list[Drive]:
        """Return the drives on the index's filesystem, whose packs can make room for it."""
        return [drive for drive in self.present() if drive.device == self.own_folder.device]

    def away(self) -> list[EnrolledDrive]:
        return [drive for drive in self.enrolled.values() if not drive.is_present]

    def at(self, path: Path) -> EnrolledDrive | None:
        """Return the drive that a path of the setting stands for. It may have replaced others there."""
        there = [(it.is_present, self.records[it.tag].enrolled_at, it.tag, it) for it in self._lying_at(path)]
        return max(there)[-1] if there else None

    def removed(self) -> list[EnrolledDrive]:
        """Return the drives that were taken off the list, or replaced by a blank one."""
        return [it for it in self.enrolled.values() if it.path not in self.listed or self.at(it.path) is not it]

    def writable(self) -> list[Drive]:
        """Return the drives that new packs can go to."""
        if not self.listed:
            return [self.own_folder]
        return [
            drive for path in self.listed if (drive := self.at(path)) and drive.is_present and not drive.is_read_only
        ]

    def refresh(self) -> None:
        """Follow the setting and the records, and look for each drive."""
        with contextlib.suppress(InputError, OSError):  # whoever reads the other settings reports that
            self.listed = file_values(self._layout.root).get("drives", ())
        self._follow_records()
        if self.are_used:
            with contextlib.suppress(OSError):
                self.own_folder.device = self._layout.root.stat().st_dev
            for it in self._watchdogs.copy().values():
                it.check_overdue()
            self._look_for(list(self.enrolled.values()))
            self._follow_moved_mounts()

    def notice_new(self) -> bool:
        """Learn of drives that other processes have enrolled or forgotten, and return whether there are new ones."""
        if new := self._follow_records():
            self._look_for(new)
        return bool(new)

    def watchdog_for(self, path: Path) -> Watchdog:
        with self._lock:
            return self._watchdogs.get(path) or self._watchdogs.setdefault(path, Watchdog(path))

    def store_id(self) -> str:
        """Return what tells this store from a copy of it, which has the same records: their folder's inode."""
        return str(self._layout.drives.stat().st_ino)

    def record_path(self, tag: str) -> Path:
        return self._layout.drives / f"{tag}.json"

    def close(self) -> None:
        for it in self._watchdogs.copy().values():
            it.close()

    def _lying_at(self, path: Path) -> list[EnrolledDrive]:
        return [drive for drive in self.enrolled.values() if drive.path == path]

    def _follow_records(self) -> list[EnrolledDrive]:
        with self._lock:
            try:
                tags = {match[1] for match in map(_RECORD.fullmatch, os.listdir(self._layout.drives)) if match}
            except (FileNotFoundError, NotADirectoryError):
                tags = set()
            if tags == self.enrolled.keys():
                return []
            new = [self._read(tag) for tag in sorted(tags - self.enrolled.keys())]
            self.enrolled = {it.tag: it for it in (*self.enrolled.values(), *new) if it.tag in tags}
            return new

    def _read(self, tag: str) -> EnrolledDrive:
        try:
            record = msgspec.json.decode(read_small_file(self.record_path(tag), 64 * KIB), type=DriveRecord)
        except (FileNotFoundError, DamageError, ValueError, msgspec.MsgspecError):
            record = DriveRecord()
        self.records[tag], path = record, Path(record.path)
        return EnrolledDrive(tag, path, self.watchdog_for(path), self.store_id())

    def _look_for(self, drives: list[EnrolledDrive]) -> None:
        looks = [(it.watchdog, it.watchdog.start(it.look)) for it in drives if not it.watchdog.is_hung]
        deadline = time.monotonic() + watchdog.patience()
        for its_watchdog, look in looks:
            with contextlib.suppress(OSError):
                its_watchdog.wait(look, max(0.0, deadline - time.monotonic()))

    def _follow_moved_mounts(self) -> None:
        """Find drives that are mounted in each other's places, as when a reboot has numbered the devices anew."""
        missing = {drive.folder.name: drive for drive in self.enrolled.values() if drive.state == "missing"}
        paths = dict.fromkeys([*self.listed, *(drive.path for drive in missing.values())]) if missing else ()
        for path in paths:
            with contextlib.suppress(OSError):
                for name in self.watchdog_for(path).call(functools.partial(drive_folders_in, path)):
                    if found := missing.pop(name, None):
                        displaced = (it for it in self._lying_at(path) if it.folder.name in missing)
                        for other in displaced if found.path in self.listed else ():
                            other.move(found.path, found.watchdog)
                        found.move(path, self.watchdog_for(path))
                        self._look_for([found])


def drive_folders_in(path: Path) -> list[str]:
    """Return the names of the folders that any stores have on a drive."""
    return sorted(name for name in os.listdir(path) if name.startswith(FOLDER_PREFIX))
