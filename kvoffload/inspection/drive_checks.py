"""What `doctor` checks on each of a store's drives."""

import contextlib
import functools
import shlex
import stat
import statistics
from collections.abc import Iterator
from pathlib import Path

from kvoffload.errors import DamageError, InputError
from kvoffload.inspection import disk_speed
from kvoffload.inspection.check import Check, check_filesystem
from kvoffload.inspection.disk_speed import DiskSpeed
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.drive import OWNER_FILE, EnrolledDrive, read_owner
from kvoffload.tiers.disk.drives import drive_folders_in
from kvoffload.tiers.disk.enrolment import check_new_drive
from kvoffload.tiers.disk.placement import SLOW
from kvoffload.units import GIB, format_size

_GIVE_UP = "To go on without its packs, take it out of drives and run kvoffload gc"


def check_drives(catalog: Catalog, min_free: int | None) -> tuple[list[Check], list[DiskSpeed]]:
    """Return the checks of all drives, and the speed of each filesystem that takes packs."""
    drives, checks = catalog.drives, []
    speeds: dict[EnrolledDrive, DiskSpeed] = {}
    by_device: dict[int, EnrolledDrive] = {}
    for path in drives.listed:
        if (drive := drives.at(path)) is None:
            checks.append(_unused(catalog, path))
        elif not drive.is_present:
            checks.append(Check("drive", "failed", f"{drive.error()}, so its packs miss", _remedy(drive)))
        elif (first := by_device.setdefault(drive.device, drive)) is not drive:
            finding = f"{path} and {first.path} lie on one filesystem, so they add no space and no speed"
            checks.append(Check("drive", "warning", finding, "check that each drive is mounted"))
        try:
            if drive and drive.is_present:
                checks += drive.call(functools.partial(_faults, drive, min_free))
                if by_device[drive.device] is drive and not drive.is_read_only:
                    speeds[drive] = drive.call(functools.partial(disk_speed.measure, drive.incoming), GIB // 4)
                checks += _other_stores_folders(catalog, drive)
        except OSError as error:
            checks.append(Check("drive", "failed", f"{path} fails: {error}", f"check the device. {_GIVE_UP}"))
    for drive in drives.removed():
        finding = f"{drive.path} was taken out of drives or replaced, and the store still counts its packs"
        checks.append(Check("drive", "warning", finding, "kvoffload gc moves them, or drops them if it is away"))
    return [*_speed_checks(speeds), *checks], list(speeds.values())


def _unused(catalog: Catalog, path: Path) -> Check:
    try:
        check_new_drive(catalog.layout, catalog.drives, path)
    except InputError as error:
        return Check("drive", "failed", str(error), "correct that, or take it out of drives")
    return Check("drive", "ok", f"{path} gets its folder when an engine or a service starts")


def _remedy(drive: EnrolledDrive) -> str:
    if drive.state == "taken":
        owner = shlex.quote(str(drive.folder / OWNER_FILE))
        return f"if the store was moved and the original is gone, rm {owner}. {_GIVE_UP}"
    return f"{'mount it' if drive.state == 'missing' else 'check the device'}, and they return. {_GIVE_UP}"


def _faults(drive: EnrolledDrive, min_free: int | None) -> list[Check]:
    faults, path = [], drive.path
    if (filesystem := check_filesystem(drive.folder)).status != "ok":
        faults.append(Check("drive", "warning", f"{path}: {filesystem.finding}", filesystem.remedy))
    if drive.is_read_only:
        finding = f"{path} cannot be written, so it takes no new packs"
        faults.append(Check("drive", "warning", finding, "mount it writable, or run as the engine's user"))
    elif (space := drive.space()).spare_bytes(min_free) <= 0 or not space.has_spare_files(1):
        finding = f"{path} is at its floor of free space or inodes, so new packs go elsewhere or evict"
        faults.append(Check("drive", "warning", finding, "free some space, or lower disk_size or min_free"))
    if all(folder.stat().st_mode & stat.S_IXOTH for folder in (drive.folder, drive.packs)):
        finding = f"every user of this machine can enter {drive.folder}, and KV reveals prompts"
        faults.append(Check("drive", "warning", finding, f"chmod -R o-rwx {shlex.quote(str(drive.folder))}"))
    return faults


def _other_stores_folders(catalog: Catalog, drive: EnrolledDrive) -> Iterator[Check]:
    own = {it.folder.name for it in catalog.drives.enrolled.values()}
    for name in sorted(set(drive.call(functools.partial(drive_folders_in, drive.path))) - own):
        folder, whose = drive.path / name, "another store"
        with contextlib.suppress(OSError, DamageError):
            whose = f"a store at {drive.call(functools.partial(read_owner, folder))[1]}"
        finding = f"{folder} was made by {whose}. This store neither uses nor purges it"
        yield Check("drive", "warning", finding, "delete it if that store has gone, or has forgotten the drive")


def _speed_checks(speeds: dict[EnrolledDrive, DiskSpeed]) -> Iterator[Check]:
    for drive, speed in speeds.items():
        finding = f"{drive.path} reads {format_size(speed.read)}/s, writes {format_size(speed.write)}/s"
        figures = {"read_bytes_per_second": int(speed.read), "write_bytes_per_second": int(speed.write)}
        if speed.read < SLOW * statistics.median_high(it.read for it in speeds.values()):
            yield Check("drive", "warning", f"{finding}: it is slow, and gets fewer packs", "check the device", figures)
        else:
            yield Check("drive", "ok", finding, None, figures)
