"""Runs copies, checksums, reads and writes on threads that never need the GIL.

Beside an engine's busy loop, a Python thread waits about 5 ms for the GIL after each such call, and the engine waits
for it in turn. What C cannot do, which is everything without the routines, runs on Python threads.
"""

import array
import ctypes
import errno
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from kvoffload import native
from kvoffload.threads import ThreadPool, forks
from kvoffload.units import NS_PER_SECOND

_FIELDS = 16  # of `struct task`, where the kind follows the four that C fills in
_SECONDS_BETWEEN_SIGNALS = 0.2  # Python's handlers cannot run during a wait in C


class Kind(IntEnum):
    COPY = 0
    MOVE_PAGES = 1
    HASH = 2
    READ = 3
    WRITE = 4


class Task(Protocol):
    """One piece of work for C. It keeps alive all the memory that it names."""

    def arguments(self) -> tuple[int, ...]:
        """Return the task's kind, and what `run` in workers.c takes for that kind."""


class TaskResult(NamedTuple):
    result: int
    error: Exception | None
    began_ns: int
    ended_ns: int


class Batch(Protocol):
    """Tasks that were started together."""

    def wait(self, timeout: float | None) -> bool:
        """Return whether all have ended, after waiting at most this long."""

    def outcome(self, index: int = 0) -> TaskResult:
        """Return what became of a task that has ended."""

    def cancel(self) -> None:
        """End the tasks that have not begun."""


class Workers:
    """Starts tasks in the order given, at most `threads` at once."""

    def __init__(self, name: str, threads: int) -> None:
        native.warn_if_missing()
        self.threads = threads
        self._python = ThreadPool(name, threads)
        self._pool: int | None = None
        if native.can_hash():
            self._pool = native.routines(may_take_long=False).pool_new(threads)
        if self._pool:
            weakref.finalize(self, _release, self._pool, forks()).atexit = False

    @property
    def is_native(self) -> bool:
        return bool(self._pool) and native.is_built()

    def start(self, tasks: Sequence[Task]) -> Batch:
        """Queue tasks, without waiting. It needs `is_native`."""
        assert self._pool
        return _NativeBatch(self, self._pool, tasks)

    def call(self, function: Callable[[], int]) -> Batch:
        """Queue a Python function as a batch of one task."""
        return _PythonCall(self._python, function)

    def is_stuck(self, seconds: float) -> bool:
        """Whether every thread has been in its task for longer than this."""
        stuck_ns = native.routines(may_take_long=False).pool_stuck_for(self._pool) if self._pool else 0
        return stuck_ns > seconds * NS_PER_SECOND or self._python.is_stuck(seconds)

    def close(self) -> None:
        self._python.close()
        if self._pool:
            native.routines(may_take_long=False).pool_close(self._pool, False)


class _NativeBatch:
    def __init__(self, owner: Workers, pool: int, tasks: Sequence[Task]) -> None:
        self._owner, self._tasks, self._table = owner, tasks, array.array("q")
        for task in tasks:
            arguments = task.arguments()
            self._table.extend((0, 0, 0, 0, *arguments, *(0,) * (_FIELDS - 4 - len(arguments))))
        self._place = (pool, self._table.buffer_info()[0], len(tasks))
        self._holding, self._releasing = native.routines(may_take_long=False), native.routines(may_take_long=True)
        _unfinished.add(self)
        self._holding.pool_start(*self._place)

    def wait(self, timeout: float | None) -> bool:
        has_ended = self._holding.pool_wait(*self._place, 0)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not has_ended and (left := min(deadline - time.monotonic(), _SECONDS_BETWEEN_SIGNALS)) > 0:
            has_ended = self._releasing.pool_wait(*self._place, int(left * NS_PER_SECOND))
        if has_ended:
            _unfinished.discard(self)
        return bool(has_ended)

    def outcome(self, index: int = 0) -> TaskResult:
        began, ended, result = self._table[index * _FIELDS : index * _FIELDS + 3]
        return TaskResult(max(0, result), OSError(-result, os.strerror(-result)) if result < 0 else None, began, ended)

    def cancel(self) -> None:
        self._holding.pool_cancel(*self._place)
        self.wait(0)


class _PythonCall:
    def __init__(self, pool: ThreadPool, function: Callable[[], int]) -> None:
        self._unclaimed = [function]  # whoever pops it runs it or cancels it
        self._outcome = TaskResult(0, OSError(errno.ECANCELED, "no thread ran it"), 0, 0)
        self._ended = threading.Event()
        if not pool.submit(self._run):
            self.cancel()

    def wait(self, timeout: float | None) -> bool:
        return self._ended.is_set() or (timeout != 0 and self._ended.wait(timeout))

    def outcome(self, index: int = 0) -> TaskResult:
        return self._outcome

    def cancel(self) -> None:
        if self._claim():
            self._ended.set()

    def _run(self) -> None:
        if function := self._claim():
            began, result, failure = time.monotonic_ns(), 0, None
            try:
                result = function()
            except Exception as error:
                failure = error.with_traceback(None)  # whose frames would keep the function's memory
            del function
            self._outcome = TaskResult(result, failure, began, time.monotonic_ns())
            self._ended.set()

    def _claim(self) -> Callable[[], int] | None:
        try:
            return self._unclaimed.pop()
        except IndexError:
            return None


def release_ended() -> None:
    """Let go of the memory of tasks that nobody waits for any more, such as a read that hung and then returned."""
    for batch in list(_unfinished):
        batch.wait(0)


def _release(pool: int, forks_then: int) -> None:
    if forks_then == forks():  # a forked child has none of the threads, and may find the pool's lock taken
        native.routines(may_take_long=False).pool_close(pool, True)


# C may still use their memory, also while the interpreter exits. So this set is never freed.
_unfinished: set[_NativeBatch] = set()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unfinished))
os.register_at_fork(after_in_child=_unfinished.clear)
