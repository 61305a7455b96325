"""A queue of reads or of writes for each drive, as deep as that drive can use. One that hangs is given up on."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kvoffload.native.workers import Batch, Task, TaskResult, Workers
from kvoffload.threads import usable_cores
from kvoffload.tiers.disk.drive import Drive, EnrolledDrive
from kvoffload.tiers.disk.drives import Drives
from kvoffload.tiers.disk.watchdog import patience, watched_elsewhere

_LEAST_DEPTH, _MOST_DEPTH = 4, 64
_MOST_PER_DEVICE, _UNKNOWN_DEVICE = 16, 8
_REQUESTS_PER_PACK = 16  # into which the block layer cuts a pack, roughly
_DEPTH_PER_CORE = 3  # each thread checksums what it has read
_LOOK_SECONDS = 0.1  # a wait notices this soon that its drive has been found to hang

Undo = Callable[[TaskResult], object]
"""Cleans up after a task that ended when nobody was waiting for it any more."""


def io_depth(folder: Path, cores: int | None = None, devices: Path = Path("/sys/dev/block")) -> int:
    """How many packs to read at once: enough to fill the queue of every drive beneath the folder."""
    try:
        device = folder.stat().st_dev
        wanted = sum(_drive_depths(devices / f"{os.major(device)}:{os.minor(device)}"))
    except (OSError, ValueError):  # an overlay or a pool has no block device
        wanted = _UNKNOWN_DEVICE
    return max(_LEAST_DEPTH, min(wanted, _DEPTH_PER_CORE * (cores or usable_cores()), _MOST_DEPTH))


def _drive_depths(device: Path) -> Iterator[int]:
    device = device.resolve(strict=True)
    device = device.parent if (device / "partition").exists() else device
    if members := list((device / "slaves").glob("*")):  # of a RAID array or a logical volume
        for member in members:
            yield from _drive_depths(member)
    elif (requests := device / "queue/nr_requests").exists():
        yield max(1, min(_MOST_PER_DEVICE, int(requests.read_text()) // _REQUESTS_PER_PACK))
    else:  # NVMe with multipath hides its queues
        yield _MOST_PER_DEVICE if device.name.startswith("nvme") else _UNKNOWN_DEVICE


def total_depth(drives: Drives) -> int:
    """How many packs all of a store's drives read at once."""
    return sum(map(_depth_of, drives.writable())) or _LEAST_DEPTH


def _depth_of(drive: Drive) -> int:
    with contextlib.suppress(OSError):
        return drive.call(functools.partial(io_depth, drive.folder))
    return _UNKNOWN_DEVICE


class DriveQueue:
    def __init__(self, name: str, drive: Drive) -> None:
        self.workers, self._drive = Workers(name, _depth_of(drive)), drive
        self.moved_at = 0.0  # when a task last ended

    def start(self, task: Task, nbytes: int, undo: Undo = bool) -> Batch:
        return self._watched(lambda: self.workers.start([task]), nbytes, undo)

    def call(self, function: Callable[[], int], nbytes: int, undo: Undo = bool) -> Batch:
        return self._watched(lambda: self.workers.call(functools.partial(watched_elsewhere, function)), nbytes, undo)

    def _watched(self, start: Callable[[], Batch], nbytes: int, undo: Undo) -> Batch:
        drive = self._drive
        return (
            _WatchedBatch(start(), self, drive, patience(nbytes), undo) if isinstance(drive, EnrolledDrive) else start()
        )


class DriveQueues:
    def __init__(self, name: str, drives: Drives) -> None:
        self._name, self._drives = name, drives
        self._queues: dict[str, DriveQueue] = {}
        self._lock = threading.Lock()
        self._depth = total_depth(drives)

    @property
    def threads(self) -> int:
        """How many tasks run at once, over all drives."""
        queues = self._queues.copy()
        return max(self._depth, sum(it.workers.threads for tag, it in queues.items() if tag in self._drives.enrolled))

    def of(self, drive: Drive) -> DriveQueue:
        if (queue := self._queues.get(drive.tag)) is None:
            made = DriveQueue(self._name, drive)  # which starts no thread yet
            with self._lock:
                queue = self._queues.setdefault(drive.tag, made)
        return queue

    def is_stuck(self, seconds: float) -> bool:
        """Whether no task would begin, as in a store whose only disk hangs. Drives that hang are passed over."""
        own = None if self._drives.are_used else self._queues.get("")
        return bool(own and own.workers.is_stuck(seconds))

    def close(self) -> None:
        for queue in self._queues.copy().values():
            queue.workers.close()


class _WatchedBatch:
    """A task that ends with `DriveAwayError` if it is still under way when its drive's queue has stood still."""

    def __init__(self, batch: Batch, queue: DriveQueue, drive: EnrolledDrive, seconds: float, undo: Undo) -> None:
        self._batch, self._queue, self._drive, self._seconds, self._undo = batch, queue, drive, seconds, undo
        self._started_at = time.monotonic()
        self._outcome: TaskResult | None = None
        self._settling = threading.Lock()

    def wait(self, timeout: float | None) -> bool:
        until = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self._outcome is None:
            if self._batch.wait(max(0, min(until - time.monotonic(), _LOOK_SECONDS))):
                self._settle()
            elif self._drive.watchdog.is_hung or self._has_stood_still():
                self._batch.cancel()
                self._settle()
            elif time.monotonic() >= until:
                return False
        return True

    def outcome(self, index: int = 0) -> TaskResult:
        self.wait(0)
        assert self._outcome
        return self._outcome

    def cancel(self) -> None:
        self._batch.cancel()
        if not self.wait(0):
            self._drive.watchdog.keep_checking(lambda: self.wait(0))

    def _has_stood_still(self) -> bool:
        return time.monotonic() - max(self._started_at, self._queue.moved_at) > self._seconds

    def _settle(self) -> None:
        with self._settling:
            if self._outcome:
                return
            watchdog = self._drive.watchdog
            if not self._batch.wait(0):
                watchdog.give_up_on(self._has_ended_late)
            elif (outcome := self._batch.outcome()).began_ns or not (watchdog.is_hung or self._has_stood_still()):
                self._queue.moved_at = time.monotonic() if outcome.began_ns else self._queue.moved_at
                self._outcome = outcome
            self._outcome = self._outcome or TaskResult(0, watchdog.error(), 0, 0)

    def _has_ended_late(self) -> bool:
        if has_ended := self._batch.wait(0):
            self._undo(self._batch.outcome())
        return has_ended
