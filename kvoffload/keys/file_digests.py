"""BLAKE3 digests of files, remembered for as long as a file provably stays the same.

A memo ties a digest to a stamp: inode, size, mtime, ctime and a sample of the content. Where a file's times prove
nothing, its memo serves only those who had asked before the read ended, such as the other ranks of one engine.
A memo that is lost, damaged or stale costs one read.
"""

import contextlib
import os
import socket
import stat
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from blake3 import blake3

from kvoffload.keys.file_times import has_true_times

REMEMBER_FROM_BYTES = 1 << 20  # smaller files are simply read each time

_CHUNK_BYTES = 16 << 20
_SAMPLES = 8
_SAMPLE_BYTES = 4096
_THREADS = 4
_FINE_TICK_SECONDS = 0.03  # file times advance with the kernel's timer, every 16 ms at worst
_COARSE_TICK_SECONDS = 2.1  # FAT counts in twos; Lustre, HFS+ and object store mounts in whole seconds
_CLOCK_SKEW_SECONDS = 86_400

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Stamp(NamedTuple):
    """What can be learned of a file without reading it all."""

    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    sample: bytes
    doubtful_device: int | None  # None where times are true, since a device's number may change between mounts


def stamp_files(paths: Sequence[Path]) -> list[Stamp]:
    return _map(_stamp_path, paths)


def digest_files(
    stamps: Sequence[Stamp], memo_dir: str | os.PathLike[str] | None, asked_at_ns: int | None = None
) -> list[bytes] | None:
    """The digest of each file, or None if one no longer matches its stamp.

    A file with doubtful times is read, unless another process has finished reading it since `asked_at_ns`.
    """
    memos, asked_at_ns = _Memos(memo_dir), time.time_ns() if asked_at_ns is None else asked_at_ns
    digests = {stamp: memos.recall(stamp, asked_at_ns) if _is_large(stamp) else None for stamp in stamps}
    unknown = [stamp for stamp, digest in digests.items() if digest is None]

    # A write in the same tick as the last one leaves the stamp as it is, so read only once that tick is over.
    time.sleep(max((_seconds_to_wait(stamp) for stamp in unknown if _is_large(stamp)), default=0))

    def read(stamp: Stamp) -> bytes | None:
        if (digest := _read_digest(stamp)) is not None and _is_large(stamp):
            memos.remember(stamp, digest)
        return digest

    digests.update(zip(unknown, _map(read, unknown), strict=True))
    found = [digest for stamp in stamps if (digest := digests[stamp]) is not None]
    return found if len(found) == len(stamps) else None


def _is_large(stamp: Stamp) -> bool:
    return stamp.size >= REMEMBER_FROM_BYTES


def _seconds_to_wait(stamp: Stamp) -> float:
    # The times may come from a file server's clock, so only a great age says that the tick is long past.
    if time.time() - stamp.ctime_ns / 1e9 > _CLOCK_SKEW_SECONDS:
        return 0
    return tick_seconds(stamp.ctime_ns)


def tick_seconds(file_time_ns: int) -> float:
    """Return for how long a filesystem that gave this time may give the same one again."""
    return _FINE_TICK_SECONDS if file_time_ns % 10**9 else _COARSE_TICK_SECONDS


def _map(function: Callable[[_In], _Out], items: Sequence[_In]) -> list[_Out]:
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="kvoffload-fingerprint") as pool:
        return list(pool.map(function, items))


def _stamp_path(path: Path) -> Stamp:
    # Opening makes NFS fetch fresh attributes, which stat() alone does not.
    with open(path, "rb", buffering=0) as file:
        return _stamp(os.path.realpath(path), file.fileno())


def _stamp(path: str, fd: int) -> Stamp:
    status = os.fstat(fd)
    last = max(status.st_size - _SAMPLE_BYTES, 0)
    offsets = sorted({last * step // (_SAMPLES - 1) for step in range(_SAMPLES)})
    sample = blake3(b"".join(os.pread(fd, _SAMPLE_BYTES, offset) for offset in offsets)).digest()
    device = None if has_true_times(fd, status.st_ctime_ns) else status.st_dev
    return Stamp(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, sample, device)


def _read_digest(stamp: Stamp) -> bytes | None:
    # Read, never mapped: a file cut short under a mapping kills the process.
    with open(stamp.path, "rb", buffering=0) as file:
        if _is_large(stamp):
            # A writer's mapping touches the times only when it dirties a clean page, so make every page clean.
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())
        # A number of threads gives the hasher a pool of its own; the global one would hang in a forked child.
        hasher = blake3(max_threads=_THREADS if stamp.size > _CHUNK_BYTES else 1)
        chunk = memoryview(bytearray(min(stamp.size + 1, _CHUNK_BYTES)))
        while length := file.readinto(chunk):
            hasher.update(chunk[:length])
        return hasher.digest() if _stamp(stamp.path, file.fileno()) == stamp else None


class _Memos:
    """One small file for each path: its digest, when it was read if its times are doubtful, and a checksum."""

    def __init__(self, given: str | os.PathLike[str] | None) -> None:
        self._given = None if given is None else Path(given).absolute()
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        temporary = os.environ.get("TMPDIR") or "/tmp"
        folders = [self._given, Path(cache, "kvoffload", "fingerprints"), Path(temporary, f"kvoffload-{os.getuid()}")]
        # "~" stays unexpanded for a uid with no home and no passwd entry.
        self._folders = [folder for folder in folders if folder is not None and folder.is_absolute()]

    def recall(self, stamp: Stamp, asked_at_ns: int) -> bytes | None:
        for folder in self._folders:
            with contextlib.suppress(OSError):
                if self._trusts(folder):
                    memo = (folder / self._name(stamp)).read_bytes()
                    digest, read_at_ns = memo[:32], int.from_bytes(memo[32:40])
                    is_current = stamp.doubtful_device is None or asked_at_ns <= read_at_ns <= time.time_ns()
                    if is_current and memo == self._sealed(stamp, digest, read_at_ns):
                        return digest
        return None

    def remember(self, stamp: Stamp, digest: bytes) -> None:
        for folder in self._folders:
            with contextlib.suppress(OSError):
                if folder == self._given:
                    self._share_like_parent(folder)
                else:
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if self._trusts(folder):
                    self._write(folder / self._name(stamp), self._sealed(stamp, digest, time.time_ns()))
                    return

    def _trusts(self, folder: Path) -> bool:
        """Whoever can write a memo chooses the digest, so a folder that we picked must be ours alone."""
        if folder == self._given:
            return True
        status = folder.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022

    @staticmethod
    def _share_like_parent(folder: Path) -> None:
        """Make a folder with its parent's group rights, since the next engine may run under another uid."""
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            folder.chmod(folder.parent.stat().st_mode & 0o2770 | 0o700)

    @staticmethod
    def _write(path: Path, memo: bytes) -> None:
        fd, aside = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
        try:
            with open(fd, "wb") as file:
                os.fchmod(fd, 0o640)
                file.write(memo)
            os.replace(aside, path)
        except OSError:
            os.unlink(aside)
            raise

    @staticmethod
    def _name(stamp: Stamp) -> str:
        return blake3(os.fsencode(stamp.path)).hexdigest(16)

    @staticmethod
    def _sealed(stamp: Stamp, digest: bytes, read_at_ns: int) -> bytes:
        if stamp.doubtful_device is None:
            facts: tuple[object, ...] = stamp[:-1]
            body = digest
        else:
            facts, body = (*stamp, socket.gethostname()), digest + read_at_ns.to_bytes(8)
        checked = ascii(facts).encode() + body
        return body + blake3(checked, derive_key_context="kvoffload fingerprint memo 1").digest()
