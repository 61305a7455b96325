"""Threads for calls that may never return. `concurrent.futures` would join them at exit, and hang with the disk."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable

_log = logging.getLogger(__name__)


class ThreadPool:
    """Starts tasks in the order given. Its threads start with the first task, or with `start`."""

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._size = name, threads
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._busy_since: dict[int, float] = {}
        self._lock = threading.Lock()

    def start(self) -> bool:
        """Start the threads. False if the process is at its limit of threads and the pool has none."""
        with self._lock, contextlib.suppress(RuntimeError):
            while len(self._threads) < self._size:
                thread = threading.Thread(target=self._work, name=f"kvoffload-{self._name}", daemon=True)
                thread.start()
                self._threads.append(thread)
        return bool(self._threads)

    def submit(self, task: Callable[[], None]) -> bool:
        """Queue a task. False if there is no thread to run it."""
        if has_threads := len(self._threads) == self._size or self.start():
            self._tasks.put(task)
        return has_threads

    def is_stuck(self, seconds: float) -> bool:
        """Whether every thread has been in its task for longer than this."""
        began = list(self._busy_since.values())
        return 0 < len(began) >= len(self._threads) and time.monotonic() - max(began) > seconds

    def backlog(self) -> int:
        return self._tasks.qsize()

    def close(self) -> None:
        with self._lock:
            for _ in self._threads:
                self._tasks.put(None)
            self._threads.clear()

    def _work(self) -> None:
        while task := self._tasks.get():
            self._busy_since[threading.get_ident()] = time.monotonic()
            try:
                task()
            except Exception:
                _log.exception("a background task failed")
            del self._busy_since[threading.get_ident()]
            del task  # or its buffer would stay out of the arena until the next task comes


class Chore:
    """A task on a thread of its own, since it may wait for a lock or a disk. Requests that pile up make one run."""

    def __init__(self, name: str, task: Callable[[], None]) -> None:
        self._task, self.pool = task, ThreadPool(name, 1)
        self._next: threading.Event | None = None
        self._lock = threading.Lock()

    def request(self) -> threading.Event:
        """Return the end of a run that has not begun yet."""
        with self._lock:
            if (ended := self._next) is None:
                ended = self._next = threading.Event()
                if not self.pool.submit(self._run):
                    ended.set()
                    self._next = None
            return ended

    def _run(self) -> None:
        with self._lock:
            ended, self._next = self._next, None
        assert ended
        try:
            self._task()
        finally:
            ended.set()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def forks() -> int:
    """A number that changes in a forked child, which has none of its parent's threads. It costs no system call."""
    return len(_forks)


_forks: list[None] = []
os.register_at_fork(after_in_child=lambda: _forks.append(None))
