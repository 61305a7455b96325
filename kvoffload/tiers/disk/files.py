"""Reads, writes, cuts and deletes pack files, with direct I/O where the filesystem has it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import itertools
import mmap
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kvoffload.errors import DamageError
from kvoffload.format.header import PAGE_BYTES, Header, decode_head, head_length, round_up
from kvoffload.right_of_way import giving_way
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.drive import Drive, EnrolledDrive
from kvoffload.tiers.disk.drives import Drives
from kvoffload.tiers.disk.layout import Layout, open_folder, open_regular
from kvoffload.tiers.disk.postponed import PostponedTrims
from kvoffload.tiers.disk.watchdog import DriveAwayError
from kvoffload.units import MIB

if TYPE_CHECKING:
    from kvoffload.format.pack import Pack

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ECANCELED)
_NAME = re.compile(r"[0-9a-f]{32}\.pack")
_NAMES_PER_CALL, _TRIMS_PER_CALL = 4096, 32  # each call to a drive has a deadline

Failures = dict[str, OSError | DamageError]
"""By pack id."""


class PackFiles:
    """The packs on all of a store's drives. For one whose drive is away, the methods raise `DriveAwayError`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.direct = bool(_O_DIRECT)  # until a filesystem refuses it

    @functools.cached_property
    def drives(self) -> Drives:
        """Made on first use, so that whoever wants only the store's records waits for no drive."""
        return Drives(self._layout)

    def close(self) -> None:
        if "drives" in vars(self):
            self.drives.close()

    def name(self, pack_id: str) -> str:
        return f"{self.drives.of(pack_id).packs_name}/{pack_id}.pack"

    def path(self, pack_id: str) -> Path:
        return Path(self.name(pack_id))

    def incoming_name(self, pack_id: str) -> str:
        return f"{self.drives.of(pack_id).incoming_name}/{pack_id}.pack"

    def ids(self, drives: Sequence[Drive] | None = None) -> list[str]:
        """Return the ids of the packs on these drives, or else on all that are there."""
        return list(self._ids(drives, _NAMES_PER_CALL))

    def some_ids(self, most: int, drives: Sequence[Drive] | None = None) -> list[str]:
        """Return the ids of up to `most` packs, without listing them all."""
        return list(itertools.islice(self._ids(drives, min(most, _NAMES_PER_CALL)), most))

    def exceed(self, count: int) -> bool:
        return len(self.some_ids(count + 1)) > count

    def status(self, pack_id: str) -> os.stat_result | None:
        """Return the status of a pack's file, or None if that is missing or its drive is away."""
        with contextlib.suppress(FileNotFoundError, DriveAwayError):
            return self.drives.of(pack_id).call(functools.partial(os.lstat, self.name(pack_id)))
        return None

    def allocated_bytes(self, pack_id: str) -> int:
        return status.st_blocks * 512 if (status := self.status(pack_id)) else 0

    def modified_at(self, pack_id: str) -> int:
        return status.st_mtime_ns if (status := self.status(pack_id)) else 0

    def changed_at(self) -> list[int]:
        """Return when each drive last gained or lost a pack."""
        times = []
        for drive in self.drives.present():
            with contextlib.suppress(FileNotFoundError, DriveAwayError):
                times.append(drive.call(drive.packs.stat).st_mtime_ns)
        return times

    def read_head(self, pack_id: str) -> tuple[Header, bytes, int, int]:
        """The header, the packed tokens, where the payload begins, and the length of the file."""
        return self.drives.of(pack_id).call(functools.partial(_read_head, self.name(pack_id), pack_id))

    def read(self, pack_id: str, offset: int, into: memoryview) -> int:
        """Reads from a page boundary into whole pages of aligned memory. Returns how many bytes the file had."""

        def read() -> int:
            descriptor = open_regular(self.name(pack_id))
            try:
                self._use_direct(descriptor)
                return self._read(descriptor, offset, into)
            finally:
                os.close(descriptor)

        return self.drives.of(pack_id).call(read, len(into))

    def write_aside(self, pack: Pack) -> int:
        """Write a pack into `incoming`. The descriptor marks it as a live writer's until `close_aside`."""

        def discard(descriptor: int) -> None:
            self.close_aside(pack.header.id, descriptor, is_published=False)

        def write() -> int:
            descriptor = locks.create_locked(self._layout, Path(self.incoming_name(pack.header.id)))
            try:
                self._use_direct(descriptor)
                self._write(descriptor, pack)
            except BaseException:
                discard(descriptor)
                raise
            return descriptor

        return self.drives.of(pack.header.id).call(write, pack.size, discard)

    def close_aside(self, pack_id: str, descriptor: int, *, is_published: bool) -> None:
        def discard() -> None:
            with contextlib.suppress(OSError):  # then it is swept as a dead writer's
                os.unlink(self.incoming_name(pack_id))
            locks.release(descriptor)

        if is_published:
            locks.release(descriptor)
        elif isinstance(drive := self.drives.of(pack_id), EnrolledDrive):
            drive.watchdog.finish(discard)
        else:
            discard()

    def publish(self, pack_id: str) -> None:
        os.rename(self.incoming_name(pack_id), self.name(pack_id))

    def publish_all(self, pack_ids: Iterable[str]) -> dict[str, OSError]:
        """Move packs from `incoming` into place, and return those that could not be."""

        def publish(some: list[str]) -> dict[str, OSError]:
            failed = {}
            for pack_id in giving_way(some):
                try:
                    self.publish(pack_id)
                except OSError as error:
                    failed[pack_id] = error
            return failed

        failures: dict[str, OSError] = {}
        for drive, some in self._by_drive(pack_ids).items():
            try:
                failed = drive.call(functools.partial(publish, some))
            except OSError as error:
                failed = dict.fromkeys(some, error)
            drive.note_change()
            failures |= {pack_id: drive.refusal(error) for pack_id, error in failed.items()}
        return failures

    def trim(self, lengths: Mapping[str, int]) -> Failures:
        """Cut files down to their lengths, or delete them at 0. Return those that resisted.

        For a drive that is away or read-only, that is noted and done when it has returned.
        """
        failures: Failures = {}
        for drive, some in self._by_drive(lengths).items():
            try:
                failures |= trim_on(drive, its_lengths := {pack_id: lengths[pack_id] for pack_id in some})
            except DriveAwayError:
                try:
                    PostponedTrims(self._layout, drive.tag).add(its_lengths)
                except (OSError, DamageError) as error:
                    failures |= dict.fromkeys(some, error)
        return failures

    def abandoned(self, *, delete: bool) -> dict[Path, int]:
        """The files that dead writers left in `incoming`, with their sizes. A live writer holds a lock on its file."""
        found: dict[Path, int] = {}
        for drive in self.drives.present():
            with contextlib.suppress(DriveAwayError):
                found |= drive.call(functools.partial(_abandoned, drive.incoming, delete=delete))
        return found

    def _by_drive(self, pack_ids: Iterable[str]) -> dict[Drive, list[str]]:
        groups: dict[Drive, list[str]] = {}
        for pack_id in pack_ids:
            groups.setdefault(self.drives.of(pack_id), []).append(pack_id)
        return groups

    def _ids(self, drives: Sequence[Drive] | None, per_call: int) -> Iterator[str]:
        if drives is None:
            self.drives.notice_new()
        for drive in self.drives.present() if drives is None else drives:
            names = _pack_names(drive.packs, drive.tag)
            with contextlib.suppress(*(() if drives else (DriveAwayError,))):
                while some := drive.call(functools.partial(list[str], itertools.islice(names, per_call))):
                    yield from (name.removesuffix(".pack") for name in some)

    def _read(self, descriptor: int, offset: int, into: memoryview) -> int:
        done = 0
        while done < len(into):
            try:
                count = os.preadv(descriptor, [into[done:]], offset + done)
            except OSError as error:
                self._fall_back(descriptor, error)
                continue
            done += count
            if not count or (done < len(into) and offset + done >= os.fstat(descriptor).st_size):
                break
        return done

    def _write(self, descriptor: int, pack: Pack) -> None:
        # Direct I/O takes whole, aligned pages, so the head and the payload's last bytes go through pages of their own.
        payload, whole = pack.payload.data, pack.payload.size - pack.payload.size % PAGE_BYTES
        ends = memoryview(mmap.mmap(-1, len(pack.head) + PAGE_BYTES))
        ends[: len(pack.head) + len(payload) - whole] = pack.head + payload[whole:]
        head, body = ends[: len(pack.head)], [payload[:whole], ends[len(pack.head) : round_up(pack.size) - whole]]
        if whole < MIB:
            self._write_at(descriptor, [head, *body], 0)
        else:
            # With a small head in front of it, a large write was measured to take a quarter longer.
            self._write_at(descriptor, body, len(head))
            self._write_at(descriptor, [head], 0)
        if pack.size % PAGE_BYTES:
            os.ftruncate(descriptor, pack.size)

    def _write_at(self, descriptor: int, pieces: list[memoryview], offset: int) -> None:
        while pieces := [piece for piece in pieces if len(piece)]:
            try:
                count = os.pwritev(descriptor, pieces, offset)
            except OSError as error:
                self._fall_back(descriptor, error)
                continue
            if not count:
                raise OSError(errno.EIO, "the disk accepts no more bytes")
            offset += count
            for place, piece in enumerate(pieces):
                pieces[place], count = piece[count:], max(0, count - len(piece))

    def _use_direct(self, descriptor: int) -> None:
        try:
            if self.direct:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, _O_DIRECT)
        except OSError:
            self.direct = False

    def _fall_back(self, descriptor: int, error: OSError) -> None:
        """Goes on through the page cache if direct I/O was what failed, and raises otherwise."""
        if error.errno != errno.EINVAL or not fcntl.fcntl(descriptor, fcntl.F_GETFL) & _O_DIRECT:
            raise error
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def _read_head(name: str, pack_id: str) -> tuple[Header, bytes, int, int]:
    descriptor = open_regular(name)
    try:
        head = os.pread(descriptor, PAGE_BYTES, 0)
        if (length := head_length(head)) > len(head):
            head = os.pread(descriptor, length, 0)
        header, tokens = decode_head(head)
        if header.id != pack_id:
            raise DamageError("it holds another pack")
        return header, tokens, length, os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)


def _abandoned(incoming: Path, *, delete: bool) -> dict[Path, int]:
    found = {}
    for name in list(_pack_names(incoming)):
        with contextlib.suppress(OSError, DamageError), open_folder(incoming) as folder:
            descriptor = open_regular(name, folder=folder)
            try:
                if locks.try_lock(descriptor):
                    size = os.fstat(descriptor).st_blocks * 512
                    os.unlink(name, dir_fd=folder) if delete else os.stat(name, dir_fd=folder)
                    found[incoming / name] = size
            finally:
                os.close(descriptor)
    return found


def trim_on(drive: Drive, lengths: Mapping[str, int]) -> Failures:
    """As `PackFiles.trim`, for one drive. It raises `DriveAwayError` if the drive is away or read-only."""
    failures: Failures = {}
    waiting = iter(lengths.items())
    with contextlib.suppress(FileNotFoundError):
        while some := dict(itertools.islice(waiting, _TRIMS_PER_CALL)):
            failures |= drive.call(functools.partial(_trim_in, drive.packs_name, some))
    drive.note_change()
    if failures and isinstance(blamed := drive.blame(next(iter(failures.values()))), DriveAwayError):
        raise blamed
    if failures and drive.is_read_only:
        raise DriveAwayError(drive.path, "is read-only")
    return failures


def _trim_in(packs: str, lengths: Mapping[str, int]) -> Failures:
    """It follows no link."""
    failures: Failures = {}
    with open_folder(packs) as folder:
        for pack_id, length in lengths.items():
            try:
                _trim(f"{pack_id}.pack", length, folder)
            except FileNotFoundError:
                continue
            except (OSError, DamageError) as error:
                failures[pack_id] = error
    return failures


def _trim(name: str, length: int, folder: int) -> None:
    if not length:
        os.unlink(name, dir_fd=folder)
        return
    descriptor = open_regular(name, os.O_WRONLY, folder)
    try:
        status = os.fstat(descriptor)
        if status.st_size > length:
            if status.st_nlink > 1:
                raise OSError(errno.EMLINK, "cutting it would also cut its other hard links", name)
            os.ftruncate(descriptor, length)
    finally:
        os.close(descriptor)


def is_damage(error: OSError | DamageError) -> bool:
    """Whether a failed read is the pack's fault, and neither its drive's nor a shortage in this process."""
    return not isinstance(error, TimeoutError | DriveAwayError) and getattr(error, "errno", None) not in _SHORTAGES


def _pack_names(folder: Path, tag: str = "") -> Iterator[str]:
    """Yield the names of packs. A drive must have the folder, and the store's own may have been deleted."""
    with contextlib.suppress(*(() if tag else (FileNotFoundError,))), os.scandir(folder) as found:
        yield from (it.name for it in found if _NAME.fullmatch(it.name) and it.name.startswith(tag))
