"""The LMDB file behind the index, opened without LMDB's own locks.

Those go by pid and need a writable mount. Ours are two flocks: writers take turns on the write lock, and readers share
the read lock, which a writer takes alone only while it commits. So every reader is on the latest snapshot, whose pages
a writer never reuses.

The read lock's file holds a seal: the size and times of the index file after the last commit, and the boot it was made
in. Whatever else touches the file, and a reboot that may have lost unsynced pages, breaks the seal. An unsealed file is
never read, since LMDB answers a damaged one with SIGBUS. A second copy of the seal follows once the file is synced, and
then the boot does not count.
"""

import contextlib
import ctypes
import errno
import os
import resource
import shutil
import stat
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

import lmdb

from kvoffload.errors import DamageError, StoreError
from kvoffload.threads import forks
from kvoffload.tiers.disk.fork_gate import fork_gate
from kvoffload.tiers.disk.layout import Layout, open_regular
from kvoffload.tiers.disk.locks import LOCK_SECONDS, FairLock, FileLock, LockTimeoutError
from kvoffload.tiers.disk.tables import INDEX_VERSION, IndexState, Tables

_MAP_BYTES = 2**36  # address space only; a fixed map never has to follow another process's growth
_SEAL_BYTES = 160
_READER_SECONDS = 5.0  # that a commit waits for one


class IndexLostError(DamageError):
    """The index is missing or cannot be trusted, and must be rebuilt from the packs."""


class NewerIndexError(IndexLostError):
    """A later release wrote the index. It is left alone, or the two would rebuild each other's without end."""


class ReadersStuckError(StoreError):
    """A commit was not made, because a reader does not leave its snapshot."""


class _Mapping:
    """An index file, open until its last user lets go. py-lmdb opens a file once per process, so stores share it."""

    def __init__(self, path: Path, identity: tuple[int, int]) -> None:
        self.environment = _open(path, readonly=not os.access(path, os.W_OK, effective_ids=True))
        self.descriptor, self.users = open_regular(path), 0
        status = os.fstat(self.descriptor)
        if (status.st_dev, status.st_ino) != identity:  # this process was stopped, and has been left behind
            self.close()
            raise IndexLostError("the index was replaced")

    def close(self) -> None:
        self.environment.close()
        os.close(self.descriptor)


class _MappingRef:
    """A reference to a mapping, which stays open for as long as there is one."""

    def __init__(self, path: Path, identity: tuple[int, int]) -> None:
        with _mappings_lock:
            mapping = _mappings.get(identity) or _mappings.setdefault(identity, _Mapping(path, identity))
            mapping.users += 1
        self.environment, self.descriptor = mapping.environment, mapping.descriptor
        self.identity, self.forks = identity, forks()
        self.is_whole = False  # once it is, it stays so: a rebuild begins a new file
        weakref.finalize(self, _release_mapping, identity, mapping).atexit = False


def _release_mapping(identity: tuple[int, int], mapping: _Mapping) -> None:
    with _mappings_lock:
        mapping.users -= 1
        if not mapping.users and _mappings.get(identity) is mapping:
            _mappings.pop(identity).close()


_mappings: dict[tuple[int, int], _Mapping] = {}  # by device and inode
_mappings_lock = threading.RLock()  # a lease may be collected under it


class Index:
    """The index's file: snapshots, transactions, the seal, and its replacement by another file."""

    def __init__(self, layout: Layout, *, writable: bool) -> None:
        self.path = layout.index / "data.mdb"
        self.lost_path = layout.index / "lost.mdb"  # the last one, which a rebuild takes times of use from
        self.has_damaged_pages = False  # by a reader that has found its pages damaged, and may not break its seal
        self.files_opened = 0  # a rebuild or a compaction begins another
        self._layout = layout
        self._read_lock = FairLock(
            *(FileLock(layout, p, writable=writable) for p in (layout.read_lock, layout.queue_lock))
        )
        self._mapping: _MappingRef | None = None  # keeps the file open between transactions

    @contextlib.contextmanager
    def read(self, timeout: float = LOCK_SECONDS) -> Iterator[Tables]:
        """Yield a snapshot of the index. Commits wait for it, so keep it short."""
        # A lock file that was replaced has an old seal, so only a broken seal calls for a look at its name.
        for recheck in (False, True):
            with (
                fork_gate.passed(),
                self._damage_as_lost(),
                self._read_lock.held(shared=True, timeout=timeout, recheck=recheck) as lock,
            ):
                try:
                    mapping = self._sealed_mapping(lock)
                except IndexLostError:
                    if recheck:
                        raise
                    continue
                with mapping.environment.begin() as transaction:
                    yield self._checked(mapping, Tables(transaction))
                return

    @contextlib.contextmanager
    def write(self) -> Iterator[Tables]:
        """Yield a transaction that commits at the end. The caller holds the write lock."""
        with self._damage_as_lost(), fork_gate.passed():
            with self._read_lock.file.opened() as lock:  # no other process can commit now
                mapping = self._sealed_mapping(lock)
                if any(_read_seals(lock)[1]):  # that copy must not outlive the first change, whatever else does
                    os.pwrite(lock, bytes(_SEAL_BYTES), _SEAL_BYTES)
                    os.fsync(lock)
            transaction = mapping.environment.begin(write=True)
            try:
                yield (tables := self._checked(mapping, Tables(transaction)))
                tables.finish()
                with self._readers_shut_out() as lock:
                    self._sealed_mapping(lock)
                    try:
                        transaction.commit()
                    except lmdb.Error as error:
                        # The last snapshot is intact, and a full disk is no reason to rebuild.
                        raise _write_error(error) from None
                    finally:
                        self._seal(lock)
            finally:
                transaction.abort()

    def needs_sync(self) -> bool:
        with self._damage_as_lost(), self._read_lock.file.opened() as lock:
            seal, copy = _read_seals(lock)
        return seal != copy

    def make_durable(self) -> None:
        """Sync the index, and seal it so that it outlasts a reboot. The caller holds the write lock."""
        with self._damage_as_lost(), self._read_lock.file.opened() as lock:
            os.fsync(self._sealed_mapping(lock).descriptor)
            os.pwrite(lock, _read_seals(lock)[0], _SEAL_BYTES)
            os.fsync(lock)

    def leave_readers_behind(self) -> None:
        """Go on in a copy under new locks. A stopped reader keeps the old file, which nobody writes to again.

        The caller holds the write lock.
        """
        with self._fresh_file() as fresh:
            shutil.copyfile(self.path, fresh)
            self._renew_locks()
            self._swap_in(fresh)

    def compact(self) -> None:
        """Go on in a copy without the free pages. The caller holds the write lock."""
        with self._fresh_file() as fresh:
            with self._damage_as_lost(), fork_gate.passed(), self._read_lock.file.opened() as lock:
                environment = self._sealed_mapping(lock).environment
            with fork_gate.passed(), open(fresh, "wb") as file:
                environment.copyfd(file.fileno(), compact=True)
            self._swap_in(fresh)

    def start_over(self, state: IndexState) -> None:
        """Go on with an empty index, and put this one aside if a rebuild follows. The caller holds the write lock."""
        with self._fresh_file() as fresh:
            with fork_gate.passed(), _open(fresh, readonly=False) as environment, environment.begin(write=True) as it:
                Tables(it).set_state(state)
            # The one that an unfinished rebuild was reading knows more.
            with contextlib.suppress(OSError):
                if state.rebuild and stat.S_ISREG(self.path.lstat().st_mode):
                    os.link(self.path, self.lost_path)
            self._swap_in(fresh)

    def discard(self) -> None:
        """Free the space of a lost index. The caller holds the write lock."""
        self._mapping = None
        for path in (self.path, self.lost_path):
            path.unlink(missing_ok=True)

    def is_sealed(self) -> bool:
        try:
            with self.read():
                return True
        except IndexLostError:
            return False

    def has_seal(self) -> bool:
        """Return whether the seal is intact, without reading a page. The caller holds the write lock."""
        with contextlib.suppress(FileNotFoundError), self._read_lock.file.opened() as lock:
            return _is_under_seal(self.path.lstat(), lock)
        return False

    def break_seal(self) -> None:
        """Mark the index as damaged for every process, so that it is rebuilt."""
        with contextlib.suppress(OSError), self._read_lock.held() as lock:
            os.pwrite(lock, bytes(_SEAL_BYTES), 0)

    @contextlib.contextmanager
    def read_unsealed(self) -> Iterator[Tables | None]:
        """Yield the index whatever its seal says, or None if a crash-proof walk of its pages finds damage."""
        import lmdb.verify

        try:
            is_valid = stat.S_ISREG(self.path.lstat().st_mode) and not lmdb.verify.verify(str(self.path), subdir=False)
            mapping = self._map(self.path.lstat()) if is_valid else None
            transaction = mapping.environment.begin() if mapping else None
        except Exception:  # whatever a damaged file does to the walk, there is nothing to salvage
            transaction = None
        with transaction or contextlib.nullcontext():
            yield Tables(transaction) if transaction else None

    def close(self) -> None:
        self._mapping = None
        self._read_lock.close()

    @contextlib.contextmanager
    def _fresh_file(self) -> Iterator[Path]:
        fresh = self.path.with_name("rebuilt.mdb")
        fresh.unlink(missing_ok=True)
        os.close(self._layout.create_file(fresh))
        try:
            yield fresh
        except lmdb.Error as error:
            raise _write_error(error) from None
        finally:
            fresh.unlink(missing_ok=True)

    def _swap_in(self, fresh: Path) -> None:
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(self._readers_shut_out())
            except ReadersStuckError:
                self._renew_locks()
                lock = stack.enter_context(self._readers_shut_out())
            fresh.replace(self.path)
            self.has_damaged_pages = False
            self._seal(lock)

    def _renew_locks(self) -> None:
        for path in (self._layout.queue_lock, self._layout.read_lock):
            self._layout.replace_file(path, b"", durable=False)

    @contextlib.contextmanager
    def _readers_shut_out(self) -> Iterator[int]:
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(self._read_lock.held(timeout=_READER_SECONDS))
            except LockTimeoutError as error:
                raise ReadersStuckError(str(error)) from None
            yield lock

    @contextlib.contextmanager
    def _damage_as_lost(self) -> Iterator[None]:
        try:
            yield
        except IndexLostError:
            raise
        except (lmdb.MemoryError, lmdb.MapResizedError, lmdb.MapFullError) as error:
            raise StoreError(f"the index does not fit this process's memory: {error}") from None
        except (lmdb.Error, DamageError) as error:
            self.break_seal()
            raise IndexLostError(f"the index is damaged: {error}") from None
        except FileNotFoundError as error:
            if Path(error.filename or "") in (self.path, self._layout.read_lock, self._layout.queue_lock):
                raise IndexLostError("the index is missing") from None
            raise

    def _checked(self, mapping: _MappingRef, tables: Tables) -> Tables:
        if not mapping.is_whole:
            if (state := tables.state()).version > INDEX_VERSION:
                raise NewerIndexError(
                    f"the index of {self._layout.root} has version {state.version}, and this kvoffload knows "
                    f"{INDEX_VERSION}: upgrade, or run `kvoffload verify --repair` once no newer one uses the store"
                )
            tables.is_whole = mapping.is_whole = not state.rebuild
        return tables

    def _sealed_mapping(self, lock: int) -> _MappingRef:
        if not _is_under_seal(status := self.path.lstat(), lock) or self.has_damaged_pages:
            raise IndexLostError("the index was changed from outside, or the machine has restarted")
        return self._map(status)

    def _seal(self, lock: int) -> None:
        os.pwrite(lock, _seal_of(self.path.lstat()), 0)

    def _map(self, status: os.stat_result) -> _MappingRef:
        lease, identity = self._mapping, (status.st_dev, status.st_ino)
        if lease is None or (lease.identity, lease.forks) != (identity, forks()):
            lease = self._mapping = _MappingRef(self.path, identity)
            self.files_opened += 1
        return lease


def _open(path: Path, *, readonly: bool) -> lmdb.Environment:
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]  # batch schedulers set one
    size = _MAP_BYTES if address_space == resource.RLIM_INFINITY else min(_MAP_BYTES, address_space >> 25 << 20)
    try:
        return lmdb.open(
            str(path), size, subdir=False, readonly=readonly, lock=False, sync=False, metasync=False, readahead=False
        )
    except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError):
        raise
    except lmdb.Error as error:  # our trouble, and no reason for every other process to rebuild
        if (failure := _write_error(error)).errno == errno.ENOSPC:
            raise failure from None
        raise StoreError(f"cannot open the index: {error}") from None


def _write_error(error: lmdb.Error) -> OSError:
    """py-lmdb has a class for ENOSPC, and only the text of other codes."""
    is_full = isinstance(error, lmdb.DiskError) or os.strerror(errno.EDQUOT) in str(error)
    return OSError(errno.ENOSPC if is_full else errno.EIO, f"cannot write the index: {error}")


def _seal_of(status: os.stat_result) -> bytes:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {_BOOT_ID}".encode().ljust(
        _SEAL_BYTES
    )


def _is_under_seal(status: os.stat_result, lock: int) -> bool:
    (seal, copy), due = _read_seals(lock), _seal_of(status)
    return seal == due or (seal == copy and seal.split()[:4] == due.split()[:4])  # the fifth field is the boot


def _read_seals(lock: int) -> tuple[bytes, bytes]:
    both = os.pread(lock, 2 * _SEAL_BYTES, 0)
    return both[:_SEAL_BYTES], both[_SEAL_BYTES:]


def read_boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _drop_inherited_mappings() -> None:
    global _mappings_lock
    _mappings_lock = threading.RLock()
    was_empty = fork_gate.reset_in_child()
    for mapping in list(_mappings.values()):
        if was_empty:
            mapping.close()
        else:  # closing it, even at exit, would wait for a thread that this process does not have
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))
    _mappings.clear()


_BOOT_ID = read_boot_id()
os.register_at_fork(before=fork_gate.close, after_in_parent=fork_gate.open, after_in_child=_drop_inherited_mappings)
