"""Gives each path of the setting `drives` a folder of the store's, unless its drive is merely not mounted."""

import contextlib
import functools
import os
import stat
import time
from collections.abc import Container
from pathlib import Path

import msgspec

from kvoffload.errors import InputError
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.drive import OWNER_FILE, TAG_LENGTH, Drive, EnrolledDrive
from kvoffload.tiers.disk.drives import DriveRecord, Drives
from kvoffload.tiers.disk.layout import Layout, network_filesystem, open_folder
from kvoffload.tiers.disk.mounts import missing_mount, mount_of

_TURN_SECONDS = 10.0


def enrol(layout: Layout, drives: Drives) -> dict[Path, str]:
    """Take on new and blank drives, and mend the folders of the others. Return why a new path cannot be used."""
    failures = {}
    for drive in drives.enrolled.values():
        with contextlib.suppress(OSError):
            _mend(layout, drives, drive)
    for path in drives.listed:
        try:
            if _needs_folder(drives, path):
                check_new_drive(layout, drives, path)
                _enrol(layout, drives, path)
        except (OSError, InputError) as error:
            failures[path] = str(error)
    return failures


def check_new_drive(layout: Layout, drives: Drives, path: Path) -> None:
    """Raise `InputError` with the cause unless a folder of the store's can be made at this path."""
    try:
        why = drives.watchdog_for(path).call(functools.partial(_obstacle, layout, path))
    except OSError as error:
        why = error.strerror
    if why:
        raise InputError(f"{path} cannot be a drive: {why}")


def _obstacle(layout: Layout, path: Path) -> str | None:
    if point := missing_mount(path):
        return f"/etc/fstab has a mount at {point}, and nothing is mounted there"
    if Path(os.path.realpath(layout.root)) in Path(os.path.realpath(path)).parents:
        return "it lies inside the store. Name the store's folder itself, or one beside it"
    if kind := network_filesystem(path):
        return f"it is on a network filesystem ({kind}), which can be the shared tier instead"
    nearest = path if os.path.lexists(path) else path.parent
    if not os.path.exists(nearest):
        return f"{nearest} does not exist"
    if stat.S_ISBLK(mode := nearest.stat().st_mode):
        return "it is a device. Give it a filesystem, mount that, and name the mount point"
    if not stat.S_ISDIR(mode):
        return f"{nearest} is not a folder"
    if not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
        return f"uid {os.geteuid()} cannot write to {nearest}"
    return None


def _needs_folder(drives: Drives, path: Path) -> bool:
    if (drive := drives.at(path)) is None:
        return True
    return drive.state == "missing" and drive.watchdog.call(functools.partial(_is_blank, drives, drive))


def _is_blank(drives: Drives, drive: EnrolledDrive) -> bool:
    """Whether a filesystem is mounted where the drive was, as after it was replaced, or wiped by a cloud's restart.

    An empty mount point lies deeper in its filesystem than the drive did in its own, also seen from a container.
    """
    nearest = drive.path if drive.path.exists() else drive.path.parent
    if not nearest.exists() or nearest.stat().st_dev == drives.own_folder.device or os.path.lexists(drive.folder):
        return False
    before, now = Path(drives.records[drive.tag].inner_path).parts[1:], mount_of(drive.path).inner_path.parts[1:]
    return not now or before[-len(now) :] == now


def _enrol(layout: Layout, drives: Drives, path: Path) -> None:
    layout.make_folder(layout.drives)
    with locks.turn_at(layout.drives, _TURN_SECONDS) as is_our_turn:
        drives.notice_new()
        if not (is_our_turn and _needs_folder(drives, path)):
            return
        drive = Drive(path, _new_tag(layout, drives.enrolled))

        def make_folders() -> DriveRecord:
            layout.make_folder(path)
            layout.make_folder(drive.folder)
            _furnish(layout, drive, drives.store_id())
            for folder in (path, path.parent):  # or power loss would leave a record of a drive that never returns
                with contextlib.suppress(PermissionError), open_folder(folder.resolve()) as descriptor:
                    os.fsync(descriptor)
            return DriveRecord(str(path), str(mount_of(path).inner_path), time.time_ns())

        record = drives.watchdog_for(path).call(make_folders)
        layout.replace_file(drives.record_path(drive.tag), msgspec.json.encode(record))
        drives.notice_new()


def _new_tag(layout: Layout, taken: Container[str]) -> str:
    """No pack in the store's own folder may begin with it, or it would be looked for on the drive."""
    beginnings = {name[:TAG_LENGTH] for name in os.listdir(layout.packs)}
    while (tag := os.urandom(TAG_LENGTH // 2).hex()) in taken or tag in beginnings:
        pass
    return tag


def _mend(layout: Layout, drives: Drives, drive: EnrolledDrive) -> None:
    record = drives.records[drive.tag]
    if drive.state == "failing":  # parts of its folder may have been deleted
        drive.watchdog.call(functools.partial(_furnish, layout, drive, drives.store_id()))
        drive.watchdog.call(drive.look)
    elif record.path != str(drive.path):  # also of one that is away, or its mount point would pass for a new drive
        inner_path = drive.call(lambda: mount_of(drive.path).inner_path) if drive.is_present else record.inner_path
        drives.records[drive.tag] = record = DriveRecord(str(drive.path), str(inner_path), record.enrolled_at)
        layout.replace_file(drives.record_path(drive.tag), msgspec.json.encode(record))


def _furnish(layout: Layout, drive: Drive, store_id: str) -> None:
    with open_folder(drive.folder):  # which refuses a link
        layout.make_folder(drive.packs)
        layout.make_folder(drive.incoming)
        if not os.path.lexists(drive.folder / OWNER_FILE):
            layout.replace_file(drive.folder / OWNER_FILE, os.fsencode(f"{store_id}\n{layout.root}\n"))
