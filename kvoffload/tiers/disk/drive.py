"""One place that holds packs: a folder on one of the store's drives, or the store's own folder.

A drive's folder is named after its random tag, and only enrolment makes it. So no path to a pack exists on an empty
mount point or on another drive that was mounted there, and stores that share a drive never meet.
"""

import errno
import os
import shutil
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from kvoffload.errors import DamageError
from kvoffload.tiers.disk import free_space
from kvoffload.tiers.disk.layout import open_regular
from kvoffload.tiers.disk.watchdog import DriveAwayError, Watchdog

TAG_LENGTH = 8  # the id of each pack on a drive begins with its tag, which leaves 96 random bits
FOLDER_PREFIX = "kvoffload-drive-"
OWNER_FILE = "owner"

State = Literal["ok", "missing", "hung", "failing", "taken"]

_SPACE_SECONDS = 0.1  # for which a measurement holds, unless this process changes the drive
_REFUSING_SECONDS = 10.0
_Result = TypeVar("_Result")


class Space(NamedTuple):
    total_bytes: int
    free_bytes: int
    spare_files: int | None

    def spare_bytes(self, min_free: int | None) -> int:
        """How far the free space is above its floor; negative when it is below."""
        return self.free_bytes - free_space.floor_of(self.total_bytes, min_free)

    def has_spare_files(self, count: int) -> bool:
        return self.spare_files is None or self.spare_files >= count


class Drive:
    """This base is the store's own folder. It is never away, since nothing works without it."""

    def __init__(self, path: Path, tag: str = "") -> None:
        self.tag = tag
        self.device = -1  # of its filesystem, as last seen
        self.is_read_only = False
        self.listing_bytes = 0  # that an enrolled drive's folder of packs takes itself
        self._refused_at = -_REFUSING_SECONDS
        self._lie_at(path)

    @property
    def state(self) -> State:
        return "ok"

    @property
    def is_present(self) -> bool:
        return self.state == "ok"

    @property
    def is_refusing(self) -> bool:
        """Whether a write has failed lately, so that other drives are tried first."""
        return time.monotonic() - self._refused_at < _REFUSING_SECONDS

    def refusal(self, error: OSError) -> OSError:
        """Note that a write has failed, and return the error to raise: `DriveAwayError` if others should be tried."""
        return error

    def call(
        self, function: Callable[[], _Result], nbytes: int = 0, undo: Callable[[_Result], object] = bool
    ) -> _Result:
        """Run a function that touches the drive. It raises `DriveAwayError` if the drive is to blame for a failure."""
        return function()

    def blame(self, error: Exception) -> Exception:
        """Return the error, or a `DriveAwayError` if the drive as a whole has gone."""
        return error

    def space(self) -> Space:
        usage = shutil.disk_usage(self.folder)
        return Space(usage.total, usage.free, free_space.spare_files(self.folder))

    def note_change(self) -> None:
        """Hear that files were added or deleted."""

    def _lie_at(self, path: Path) -> None:
        self.path, self.folder = path, path / f"{FOLDER_PREFIX}{self.tag}" if self.tag else path
        self.packs, self.incoming = self.folder / "packs", self.folder / "incoming"
        self.packs_name, self.incoming_name = str(self.packs), str(self.incoming)  # a Path is slow to extend


class EnrolledDrive(Drive):
    """A drive from the setting `drives`. It is away until `look` finds it."""

    def __init__(self, tag: str, path: Path, watchdog: Watchdog, store_id: str) -> None:
        super().__init__(path, tag)
        self.watchdog, self._store_id = watchdog, store_id
        self._seen: tuple[State, str] = ("missing", "has not been looked for")
        self._space, self._measured_at = Space(0, 0, None), -_SPACE_SECONDS

    @property
    def state(self) -> State:
        return "hung" if self.watchdog.is_hung else self._seen[0]

    def error(self) -> DriveAwayError:
        return self.watchdog.error() if self.watchdog.is_hung else DriveAwayError(self.path, self._seen[1])

    def move(self, path: Path, watchdog: Watchdog) -> None:
        self._lie_at(path)
        self.watchdog = watchdog

    def call(
        self, function: Callable[[], _Result], nbytes: int = 0, undo: Callable[[_Result], object] = bool
    ) -> _Result:
        if not self.is_present:
            raise self.error()
        try:
            return self.watchdog.call(function, nbytes, undo)
        except OSError as error:
            raise self.blame(error) from None

    def blame(self, error: Exception) -> Exception:
        if isinstance(error, DriveAwayError) or not isinstance(error, OSError):
            return error
        try:
            if self.is_present:
                self.watchdog.call(self.look)
        except DriveAwayError as away:
            return away
        return error if self.is_present else self.error()

    def refusal(self, error: OSError) -> OSError:
        self._refused_at = time.monotonic()
        if isinstance(blamed := self.blame(error), DriveAwayError):
            return blamed
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return error if is_full else DriveAwayError(self.path, f"refuses a write: {error.strerror}")

    def space(self) -> Space:
        if (now := time.monotonic()) - self._measured_at >= _SPACE_SECONDS:
            self._space, self._measured_at = self.call(super().space), now
        return self._space

    def note_change(self) -> None:
        self._measured_at = -_SPACE_SECONDS

    def look(self) -> None:
        """Find out whether the drive is there and is this store's. It may hang, so it is for the watchdog's threads."""
        try:
            self._seen = self._look()
        except (OSError, DamageError) as error:
            if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # this process's fault
                self._seen = ("failing", f"fails: {error}")

    def _look(self) -> tuple[State, str]:
        try:
            statuses = [self.folder.lstat()]
        except (FileNotFoundError, NotADirectoryError):
            return "missing", f"is not mounted, or has lost its folder {self.folder.name}"
        if (owner := read_owner(self.folder))[0] != self._store_id:
            return "taken", f"belongs to the store that was at {owner[1] or 'another place'}, of which this is a copy"
        statuses += [self.incoming.lstat(), self.packs.lstat()]
        if not all(stat.S_ISDIR(status.st_mode) for status in statuses):
            raise DamageError(f"{self.folder} has a link or a file in place of a folder")
        self.device, self.listing_bytes = statuses[-1].st_dev, statuses[-1].st_blocks * 512
        self.is_read_only = not all(os.access(it, os.W_OK, effective_ids=True) for it in (self.packs, self.incoming))
        return "ok", "is in use"


def read_owner(folder: Path) -> tuple[str, str]:
    """Return the id and the path of the store that a drive's folder belongs to."""
    descriptor = open_regular(folder / OWNER_FILE)
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)  # so that a dead device cannot answer from memory
        store_id, _, path = os.fsdecode(os.pread(descriptor, 8192, 0)).partition("\n")
        return store_id, path.strip()
    finally:
        os.close(descriptor)
