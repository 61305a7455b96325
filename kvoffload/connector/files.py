"""The fingerprint of the very files that an engine reads, taken while it reads them."""

import contextlib
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, TypeVar

from kvoffload.errors import InputError
from kvoffload.keys.file_digests import digest_files, stamp_files
from kvoffload.keys.fingerprint import fingerprint_checkpoint, fingerprint_since

_READ_AGAIN_BYTES = 1 << 30  # of files with doubtful times: enough for an adapter

_Result = TypeVar("_Result")


def in_background(function: Callable[[], _Result]) -> Future[_Result]:
    """Run on a thread of its own, which unlike an executor's cannot keep the process from ending on a hung mount."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="kvoffload-identity", daemon=True).start()
    return future


class Checkpoint(NamedTuple):
    folder: Path
    weights: tuple[str, ...]  # the files in it that the loader read


class Reading:
    """Fingerprints a folder in the background. Create it before the engine opens `files`.

    If those are unchanged at the end, the digest is of what the engine read. `timeout` is how many seconds to wait for
    another process that is fingerprinting the same folder. With `only_checkpoint`, the folder's other files count only
    if they are a model's configs or code.
    """

    def __init__(
        self,
        folder: Path,
        files: Iterable[Path],
        memo_dir: Path | None,
        timeout: float = 0,
        *,
        only_checkpoint: bool = False,
    ) -> None:
        self.folder, self._only_checkpoint = folder, only_checkpoint
        self._timeout = timeout
        self._files = sorted(files)
        self._memo_dir = memo_dir
        # While a file is open, no other image can be mounted under its device's number and so pass for it.
        held = contextlib.ExitStack()
        self._let_go = weakref.finalize(self, held.close)
        for path in self._files:
            held.callback(os.close, os.open(path, os.O_RDONLY))
        self._asked_at_ns = time.time_ns()
        self._stamps = stamp_files(self._files)
        doubtful = [stamp for stamp in self._stamps if stamp.doubtful_device is not None]
        self._read_again = doubtful if sum(stamp.size for stamp in doubtful) <= _READ_AGAIN_BYTES else []
        self._read_before = digest_files(self._read_again, memo_dir)
        self._digests = in_background(self._fingerprint)

    @property
    def names(self) -> list[str]:
        return [os.path.relpath(path, self.folder) for path in self._files]

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.folder, tuple(name for name in self.names if not _is_stray(name)))

    def changed(self) -> bool:
        """Whether the files now hold something else. Raises OSError if they are gone."""
        return stamp_files(self._files) != self._stamps

    def finish(self) -> list[str]:
        """Return the folder's fingerprint, then those of files that it leaves out. Call it after the engine's read."""
        try:
            digests = self._digests.result()
            has_changed = self.changed() or digest_files(self._read_again, self._memo_dir) != self._read_before
        finally:
            self._let_go()
        if has_changed:
            raise InputError(f"the files in {self.folder} changed while the engine was loading them")
        return digests

    def _fingerprint(self) -> list[str]:
        strays = [path for path, name in zip(self._files, self.names, strict=True) if _is_stray(name)]
        with _turn_at(self.folder, self._timeout):
            if not self._only_checkpoint:
                return [fingerprint_since(path, self._memo_dir, self._asked_at_ns) for path in (self.folder, *strays)]
            others = [fingerprint_since(path, self._memo_dir, self._asked_at_ns) for path in strays]
            return [fingerprint_checkpoint(*self.checkpoint, self._memo_dir, self._asked_at_ns), *others]


def _is_stray(name: str) -> bool:
    """Return whether a shard lies outside the folder or in a hidden one, where its fingerprint does not look."""
    return "/." in f"/{name}"


@contextlib.contextmanager
def _turn_at(folder: Path, timeout: float) -> Iterator[None]:
    """Let one rank read the files while the others wait for its memos. Without the lock they only read more."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + timeout
        while _is_taken(descriptor) and time.monotonic() < deadline:
            time.sleep(0.01)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor
        os.close(descriptor)


def _is_taken(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
