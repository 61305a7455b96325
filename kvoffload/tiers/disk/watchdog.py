"""Makes the system calls for one drive on threads of its own, so that a drive that hangs holds up no other."""

import concurrent.futures
import errno
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from kvoffload.threads import ThreadPool
from kvoffload.units import MIB

HUNG_SECONDS = 5.0
_BYTES_PER_DEADLINE = 64 * MIB
_THREADS = 6

_Result = TypeVar("_Result")
_this_thread = threading.local()


class DriveAwayError(OSError):
    """A drive is not mounted, hangs or fails. That says nothing about the pack that was asked for."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(errno.ENODEV, f"the drive {path} {why}")

    def __str__(self) -> str:
        return str(self.strerror)


def patience(nbytes: int = 0) -> float:
    """Return how long a drive may take over this many bytes before it counts as hung."""
    return HUNG_SECONDS * max(1, nbytes / _BYTES_PER_DEADLINE)


def watched_elsewhere(function: Callable[[], _Result]) -> _Result:
    """Run a function whose caller has a deadline for it, so that its calls to a drive need no further thread."""
    _this_thread.is_watched = True
    try:
        return function()
    finally:
        _this_thread.is_watched = False


class Watchdog:
    """A drive counts as hung from when a call misses its deadline until all such calls have returned."""

    def __init__(self, path: Path) -> None:
        self._path, self._pool = path, ThreadPool("drive", _THREADS)
        self._overdue: list[Callable[[], bool]] = []
        self._unattended: list[Callable[[], bool]] = []
        self._checking = threading.Lock()

    @property
    def is_hung(self) -> bool:
        return bool(self._overdue)

    def error(self) -> DriveAwayError:
        return DriveAwayError(self._path, "does not answer")

    def call(
        self, function: Callable[[], _Result], nbytes: int = 0, undo: Callable[[_Result], object] = bool
    ) -> _Result:
        """Return what the function does, or raise `DriveAwayError`. `undo` gets a result that comes too late."""
        if getattr(_this_thread, "is_watched", False):
            return function()
        if self.is_hung:
            raise self.error()
        return self.wait(self.start(function), patience(nbytes), undo)

    def finish(self, function: Callable[[], None]) -> None:
        """Run a function that frees something, however late. It is waited for unless the drive hangs."""
        if getattr(_this_thread, "is_watched", False):
            return function()
        future = self.start(function)
        if not (self.is_hung or concurrent.futures.wait([future], patience()).done):
            self.give_up_on(future.done)
        return None

    def start(self, function: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()

        def run() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(watched_elsewhere(function))
            except Exception as error:
                future.set_exception(error.with_traceback(None))

        if not self._pool.submit(run):
            future.set_exception(OSError(errno.EAGAIN, "no thread could be started for a drive"))
        return future

    def wait(self, future: Future[_Result], seconds: float, undo: Callable[[_Result], object] = bool) -> _Result:
        if concurrent.futures.wait([future], seconds).done:
            return future.result()
        if not future.cancel():
            future.add_done_callback(lambda late: late.exception() or undo(late.result()))
            self.give_up_on(future.done)
        raise self.error()

    def give_up_on(self, has_ended: Callable[[], bool]) -> None:
        self._overdue.append(has_ended)

    def keep_checking(self, has_ended: Callable[[], bool]) -> None:
        """Have `check_overdue` poll a task that nobody waits for any more, and that may yet turn out to hang."""
        self._unattended.append(has_ended)

    def check_overdue(self) -> None:
        with self._checking:
            for checks in (self._unattended, self._overdue):
                for has_ended in checks.copy():
                    if has_ended():
                        checks.remove(has_ended)

    def close(self) -> None:
        self._pool.close()
