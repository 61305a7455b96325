"""Who rebuilds a lost index, where, and how long others wait for it."""

import contextlib
import logging
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kvoffload.errors import DamageError, StoreError
from kvoffload.threads import Chore
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.index import Index
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.disk.rebuild import Limits, Rebuild
from kvoffload.tiers.disk.tables import IndexState
from kvoffload.tiers.disk.transactions import IndexedPacks

FEW_PACKS = 2048  # these take about as long as starting a process
GRACE_SECONDS = 3.0  # that an engine waits for the whole index, before it goes on with a part
STOP_SECONDS = 1.0  # that closing waits for a job to stop
_STALLED_SECONDS = 60.0
_POLL_SECONDS = 0.2
_log = logging.getLogger(__name__)


class Recovery:
    """Runs the rebuild of a lost index, in the caller's thread or in the background."""

    def __init__(self, catalog: IndexedPacks) -> None:
        self._catalog = catalog
        self.private_index = _PrivateIndex(catalog)
        self.limits: Callable[[], Limits] | None = None  # an engine's
        self.fault: str | None = None  # of the last attempt in the background
        self._chore, self._closing = Chore("rebuild", self._run), threading.Event()
        self._grace_ends: float | None = None
        self._ended: threading.Event | None = None  # of the last run that was asked for

    def start(self, timeout: float) -> bool:
        """Rebuild on another thread, and wait a little. Return whether that has ended."""
        now = time.monotonic()
        self._grace_ends = ends = self._grace_ends or now + GRACE_SECONDS
        self._ended = self._chore.request()
        return self._ended.wait(max(0.0, min(timeout, ends - now)))

    def finish(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Return once the index is whole, whoever makes it so."""
        catalog, started, why = self._catalog, time.monotonic(), ""
        while not should_stop() and (state := catalog.state()).rebuild:
            with self._turn(should_stop) as is_ours:
                if is_ours:
                    why, limits = state.why, self.limits() if self.limits and catalog.files.exceed(FEW_PACKS) else None
                    if limits:
                        _log.warning("rebuilding the index of %s, newest packs first: %s", catalog.layout.root, why)
                        run_in_subprocess("rebuild", catalog.layout.root, *limits, should_stop=should_stop)
                    Rebuild(catalog, catalog, limits).run(should_stop)  # whatever is left, if that process failed
        if why and not should_stop():
            _log.warning("rebuilt the index of %s in %.1f s: %s", catalog.layout.root, time.monotonic() - started, why)

    def close(self) -> None:
        """Stop a rebuild of this process, so that nothing writes to the store afterwards."""
        self._closing.set()
        if self._ended:
            self._ended.wait(STOP_SECONDS)
        self._chore.pool.close()
        self.private_index.close()

    def _run(self) -> None:
        try:
            if self._catalog.writable:
                self.finish(self._closing.is_set)
            elif not self._catalog.index.is_sealed():
                self.private_index.current()
            else:
                return  # a writer is at it
            self.fault = self._grace_ends = None
        except (OSError, StoreError, DamageError) as error:
            if self.fault != str(error) and not self._closing.is_set():
                _log.warning("cannot rebuild the index of %s: %s", self._catalog.layout.root, error)
            self.fault = str(error)

    @contextlib.contextmanager
    def _turn(self, should_stop: Callable[[], bool]) -> Iterator[bool]:
        """Yield whether this process should rebuild, after waiting for another that does and makes progress."""
        descriptor = os.open(self._catalog.layout.index, os.O_RDONLY | os.O_DIRECTORY)
        locks.keep_from_children(descriptor)
        try:
            seen, give_up, is_needed = None, math.inf, True
            while is_needed and not locks.try_lock(descriptor) and time.monotonic() < give_up:
                if (state := self._catalog.state()) != seen:
                    seen, give_up = state, time.monotonic() + _STALLED_SECONDS
                if is_needed := bool(state.rebuild) and not should_stop():
                    time.sleep(_POLL_SECONDS if self._catalog.files.exceed(FEW_PACKS) else 0.01)
            yield is_needed
        finally:
            locks.release(descriptor)


class _PrivateIndex:
    """An index in a temporary folder, for a reader that finds the store's index lost and may not write."""

    def __init__(self, catalog: IndexedPacks) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._built: tuple[tempfile.TemporaryDirectory[str], Index] | None = None
        self._packs_changed_at: list[int] = []

    def current(self) -> Index:
        changed_at = self._catalog.files.changed_at()
        with self._lock:
            if self._built is None or changed_at != self._packs_changed_at:
                folder = tempfile.TemporaryDirectory(prefix="kvoffload-index-")
                (layout := Layout(Path(folder.name))).create()
                target = IndexedPacks(layout, writable=True)
                target.index.start_over(IndexState(rebuild=b"private"))
                Rebuild(self._catalog, target).run()
                self.close()
                self._built, self._packs_changed_at = (folder, target.index), changed_at
            return self._built[1]

    def close(self) -> None:
        if self._built is not None:
            self._built[0].cleanup()
            self._built = None


def run_in_subprocess(job: str, root: Path, *arguments: object, should_stop: Callable[[], bool]) -> bool:
    """Run a job of `jobs.py` in a process of its own, where it takes no GIL from an engine. True if it succeeds."""
    folders = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    try:
        child = subprocess.Popen(
            [sys.executable, "-m", "kvoffload.tiers.disk.jobs", job, root.absolute(), *map(str, arguments)],
            cwd="/",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return False
    while child.poll() is None:
        if should_stop():
            child.kill()
        time.sleep(_POLL_SECONDS / 4)
    return child.returncode == 0
