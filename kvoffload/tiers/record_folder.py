"""A folder of small JSON records, kept in memory and in step with what any process does to its files."""

import array
import contextlib
import ctypes
import os
import struct
import termios
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from kvoffload.errors import DamageError
from kvoffload.keys.file_digests import tick_seconds
from kvoffload.threads import forks
from kvoffload.tiers.disk.layout import ASIDE_SUFFIX, Layout, open_folder, read_small_file
from kvoffload.tiers.record_snapshot import Snapshot
from kvoffload.units import MIB, NS_PER_SECOND

MAX_RECORD_BYTES = 16 * MIB
UNREADABLE = (FileNotFoundError, DamageError, ValueError, msgspec.MsgspecError, RecursionError)
_MOST_LISTED = 64  # files in a folder that has no snapshot, and is listed for each change. Inotify instances are few

# A name that is created, moved or deleted, a file that was written, and the folder's own end.
_WATCHED = 0x008 | 0x040 | 0x080 | 0x100 | 0x200 | 0x400 | 0x800
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, and the length of the name that follows
_libc, _libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


_Record = TypeVar("_Record", bound=_HasId)
_Summary = TypeVar("_Summary")
_Value = TypeVar("_Value")
_Version = tuple[int, ...]  # of a file or the folder: it differs after any change


class Inotify:
    """The names that change in some folders. An event is queued before the call that caused it returns."""

    def __init__(self) -> None:
        self._descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def watch(self, folder: Path) -> int:
        """Return a number that is the same as long as the path names the same folder, or -1 if it cannot be watched."""
        return int(_libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _WATCHED))

    def has_events(self) -> bool:
        """Return whether anything may have changed, without I/O and without giving up the GIL."""
        queued = array.array("i", [1])
        address = ctypes.c_void_p(queued.buffer_info()[0])
        _libc_with_gil.ioctl(self._descriptor, ctypes.c_ulong(termios.FIONREAD), address)
        return bool(queued[0])

    def take_names(self) -> set[str]:
        """Empty the queue. An empty name stands for anything: events were lost, or a folder is gone."""
        names = set()
        with contextlib.suppress(OSError):
            while events := os.read(self._descriptor, 65536):
                end = 0
                while (start := end + _EVENT.size) <= len(events):
                    end = start + _EVENT.unpack_from(events, end)[3]
                    names.add(os.fsdecode(events[start:end].rstrip(b"\0")))
        return names


class RecordFolder(ABC, Generic[_Record, _Summary]):
    """Each file is named by its record's id. In a large folder a change costs no more than in a small one.

    A new process takes a large folder's summary from a snapshot, for as long as the folder is as it was then. When it
    first needs the records themselves, it reads only the files that differ from a second snapshot.
    """

    def __init__(self, layout: Layout, path: Path, kind: type[_Record]) -> None:
        self._layout, self._path, self._kind = layout, path, kind
        self._records: dict[str, _Record] = {}
        self._versions: dict[str, _Version] = {}  # of the records' files, by name
        self._other_names: set[str] = set()
        self._has_records = False  # as opposed to nothing, or only a snapshot's summary
        self._summary: _Summary | None = None  # None until it is asked for
        self._summary_snapshot, self._records_snapshot = (Snapshot(layout, path, it) for it in (".summary", ".all"))
        self._snapshot_of: _Version | None = None
        self._first_seen = (0, 0)  # the folder's time, and when it was first seen
        self._forks, self._lock = forks(), threading.Lock()
        self._inotify: Inotify | None = None
        self._current_for: _Version | None = None

    @abstractmethod
    def _summarise(self, before: _Summary | None, added: Sequence[_Record], removed: Sequence[_Record]) -> _Summary:
        """Return the summary after a change, or the first one. A record that was replaced is among both."""

    @abstractmethod
    def _encode_summary(self) -> bytes: ...

    @abstractmethod
    def _decode_summary(self, encoded: bytes) -> _Summary: ...

    def _if_unreadable(self, path: Path) -> _Record | None:
        return None

    def summary(self) -> _Summary:
        """Return the records in a form for quick checks. It is a new object after each change."""
        self.refresh(needs_records=False)
        if (summary := self._summary) is not None:
            return summary
        with self._lock:
            return self._own_summary()

    def all(self) -> dict[str, _Record]:
        self.refresh()
        return self._records.copy()

    def get(self, record_id: str) -> _Record | None:
        self.refresh()
        return self._records.get(record_id)

    def add(self, record: _Record) -> None:
        self._layout.replace_file(self._path / f"{record.id}.json", msgspec.json.encode(record))

    def remove(self, record_id: str) -> None:
        (self._path / f"{record_id}.json").unlink(missing_ok=True)

    def unreadable(self) -> list[Path]:
        return [path for path in record_files(self._path) if self._read(path) is None and os.path.lexists(path)]

    def write_snapshots(self) -> None:
        """Bring the snapshots up to date, if this process has read the records."""
        if not self._has_records or not (state := self._folder_state()):
            return
        # Within a tick of its last change, the folder could change again and keep its times.
        is_settled = time.time_ns() - state[2] > tick_seconds(state[2]) * NS_PER_SECOND
        self.refresh()
        with self._lock:
            if self._snapshot_of == state:
                return
            is_large = len(self._records) > _MOST_LISTED
            records = self._records.copy(), self._versions.copy()
            summary = None
            if is_large and is_settled and self._current_for == state:
                with contextlib.suppress(OverflowError):  # a date that takes more than 64 bits
                    summary = self._encode_summary()
            self._snapshot_of = state if summary or not is_large else None
        if is_large:
            self._summary_snapshot.write((state, summary) if summary else None)
            self._records_snapshot.write(records)
        # A purge may have removed a pin meanwhile, of which no trace must come back.
        if not is_large or self._folder_state() != state:
            self._records_snapshot.delete()
            self._summary_snapshot.delete()

    def _read(self, path: Path) -> _Record | None:
        """Return a record, or None if it is damaged. Other failures are raised, since they may pass."""
        try:
            record = msgspec.json.decode(read_small_file(path, MAX_RECORD_BYTES), type=self._kind)
        except UNREADABLE:
            return None
        return record if record.id == path.stem else None

    def refresh(self, *, needs_records: bool = True) -> None:
        """Catch up with the folder. Unless it `needs_records`, a snapshot's summary will do."""
        if self._forks != forks():  # a child would take its parent's events
            self._forks, self._lock, self._inotify, self._current_for = forks(), threading.Lock(), None, None
        state, inotify = self._folder_state(), self._inotify
        lacks_records = needs_records and not self._has_records
        # The events come first, since whoever takes them has cleared `_current_for` before.
        if state and (lacks_records or (inotify and inotify.has_events()) or state != self._current_for):
            with self._lock:
                state = self._folder_state()
                if state and (needs_records or self._has_records or not self._recall_summary(state)):
                    self._catch_up(state)

    def _own_summary(self) -> _Summary:
        if self._summary is None:
            self._summary = self._summarise(None, list(self._records.values()), ())
        return self._summary

    def _recall_summary(self, state: _Version) -> bool:
        """Take the summary from its snapshot. Return whether that is of the folder as it is now."""
        found = None if self._current_for == state else self._summary_snapshot.read(tuple[_Version, bytes])
        if found and found[0] == state:
            self._summary = self._decode_summary(found[1])
            self._current_for = self._snapshot_of = state
        return self._current_for == state

    def _catch_up(self, state: _Version) -> None:
        before, self._current_for = self._current_for, None  # and so it stays if a read fails
        names = self._inotify.take_names() if self._inotify else set()
        is_settled = self._is_settled(state[1])
        if not self._has_records:
            kind: Any = tuple[dict[str, self._kind], dict[str, _Version]]  # type: ignore[name-defined]
            self._records, self._versions = self._records_snapshot.read(kind) or ({}, {})
            self._read_files({*self._list(), *self._versions})
            self._summary, self._has_records = None, True
        elif before and before[0] == state[0] and names and "" not in names:
            self._read_files(names)
        elif names or before != state:
            self._read_files({*self._list(), *self._versions, *self._other_names})
        self._current_for = state if is_settled or self._inotify else None

    def _list(self) -> list[str]:
        """List the folder. A large one is watched first, so that no change falls between the two."""
        self._inotify = None
        if len(self._versions) <= _MOST_LISTED and len(names := _file_names(self._path)) <= _MOST_LISTED:
            return names
        if (inotify := Inotify()).watch(self._path) >= 0:
            self._inotify = inotify
        return _file_names(self._path)

    def _read_files(self, names: Iterable[str]) -> None:
        """Take over whatever has changed in the files of these names, or nothing at all if a read fails."""
        found: dict[str, tuple[_Version, _Record | None]] = {}
        others = {}
        with open_folder(self._path) as folder:
            versions = {name: _version(name, folder) for name in names if ASIDE_SUFFIX not in name}
        for name, version in versions.items():
            if not name.endswith(".json"):
                others[name] = bool(version)
            elif version != self._versions.get(name, ()):
                path = self._path / name
                found[name] = version, (self._read(path) or self._if_unreadable(path)) if version else None
        added, removed = [], []
        for name, (version, new) in found.items():
            _put(self._versions, name, version or None)
            if (old := self._records.get(record_id := name.removesuffix(".json"))) != new:
                _put(self._records, record_id, new)
                added += [new] if new else []
                removed += [old] if old else []
        toggled = {name for name, exists in others.items() if exists != (name in self._other_names)}
        self._other_names ^= toggled
        if added or removed or toggled:
            self._snapshot_of = None
            if self._has_records and self._summary is not None:
                self._summary = self._summarise(self._summary, added, removed)

    def _folder_state(self) -> _Version | None:
        """A restore from a backup can set the first of the two times back, but not the second."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns

    def _is_settled(self, changed: int) -> bool:
        """A second change within one tick of the filesystem's clock would leave the folder's time as it is."""
        if self._first_seen[0] != changed:
            self._first_seen = (changed, time.monotonic_ns())
        age = max(time.time_ns() - changed, time.monotonic_ns() - self._first_seen[1])  # also if the clock was set back
        return age > tick_seconds(changed) * NS_PER_SECOND


def record_files(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(_file_names(folder)) if name.endswith(".json")]


def _file_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _version(name: str, folder: int) -> _Version:
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _put(mapping: dict[str, _Value], key: str, value: _Value | None) -> None:
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value
