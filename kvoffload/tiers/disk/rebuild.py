"""Fills an index that has started over from the headers of the packs, the most recently used first.

It works in small transactions, between which others look up, save and purge. Any process can take it up again.
"""

import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.drive import TAG_LENGTH, Drive
from kvoffload.tiers.disk.files import PackFiles, is_damage
from kvoffload.tiers.disk.free_space import floor_bytes, is_full, spare_bytes
from kvoffload.tiers.disk.history import read_history
from kvoffload.tiers.disk.postponed import PostponedTrims
from kvoffload.tiers.disk.tables import IndexState, LiveTables
from kvoffload.tiers.disk.transactions import Change, IndexedPacks
from kvoffload.tiers.disk.watchdog import DriveAwayError
from kvoffload.tiers.entry import Entry, Stretch
from kvoffload.units import MIB

PACKS_PER_CHANGE = 1024
_PAUSE_SECONDS = 0.005  # writers that wait for the lock try it every 2 ms


class Limits(NamedTuple):
    """The settings that a rebuild keeps to while an engine goes on saving."""

    disk_size: int
    min_free: int | None


class _Superseded(Exception):
    """The rebuild has ended, or another has begun, or this process is closing the store."""


class Rebuild:
    def __init__(self, store: IndexedPacks, target: IndexedPacks, limits: Limits | None = None) -> None:
        """Indexes the packs of `store` in `target`. With `limits`, it gives up the oldest to make room for saves."""
        self._store, self._target, self._limits = store, target, limits
        self._id = b""
        self._should_stop: Callable[[], bool] = lambda: False
        self._waiting: deque[str] = deque()  # the ids of the packs that are not indexed yet, the oldest first
        self._pack_bytes = 0.0  # of those, on average
        self._drives_read: set[str] = set()  # the tags of those whose packs have all been found so far
        self._postponed: dict[str, dict[str, int]] = {}  # by tag, for drives that were away when packs were deleted

    def run(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._id, self._should_stop = self._target.state().rebuild, should_stop
        with contextlib.suppress(_Superseded):
            if self._id:
                self._index_packs()
                self._raise_times_of_parents()
                self._change(self._finish)
                self._target.index.lost_path.unlink(missing_ok=True)

    def _index_packs(self) -> None:
        files, index = self._store.files, self._store.index
        unindexed = self._list_packs()
        for entry in self._tables().entries():
            unindexed.discard(entry.header.id)
        history = read_history([index.lost_path] if self._target is self._store else [index.lost_path, index.path])

        def last_use(pack_id: str) -> int:
            return history[pack_id][0].used_at if pack_id in history else files.modified_at(pack_id)

        self._waiting = deque(sorted(unindexed, key=last_use))
        sample = list(itertools.islice(unindexed, PACKS_PER_CHANGE)) if self._limits else []
        self._pack_bytes = sum(map(files.allocated_bytes, sample)) / max(1, len(sample))
        del unindexed
        while self._waiting:
            self._keep_limits()
            ids = [self._waiting.pop() for _ in range(min(len(self._waiting), PACKS_PER_CHANGE))]
            found = {pack_id: _with_history(entry, history.get(pack_id)) for pack_id, entry in self._read(ids)}
            try:
                self._change(functools.partial(self._add, found, history))
            except OSError as error:
                self._waiting.extend(reversed(ids))
                if not (is_full(error, self._target.layout.root) and self._free(min(MIB, 2048 * len(ids)))):
                    raise

    def _list_packs(self) -> set[str]:
        self._store.drives.notice_new()
        ids = set[str]()
        for drive in self._store.drives.present():
            with contextlib.suppress(DriveAwayError):
                ids.update(self._store.files.ids([drive]))
                self._drives_read.add(drive.tag)
                if drive.tag and (postponed := PostponedTrims(self._store.layout, drive.tag)).exist():
                    self._postponed[drive.tag] = postponed.all()
        return ids

    def _read(self, ids: list[str]) -> Iterator[tuple[str, Entry | None]]:
        """Yield each pack with its entry, or None if it is of no use. Those of a drive that has gone are left out."""
        for pack_id in ids:
            length = self._postponed.get(pack_id[:TAG_LENGTH], {}).get(pack_id)
            try:
                yield pack_id, _read_entry(self._store.files, pack_id, length)
            except DriveAwayError:
                self._drives_read.discard(pack_id[:TAG_LENGTH])

    def _finish(self, change: Change) -> None:
        change.tables.track_drives(filter(None, self._drives_read))
        for tag, row in change.tables.by_drive().items():
            row.is_indexed = tag in self._drives_read
        change.tables.set_state(IndexState())

    def _add(self, found: dict[str, Entry | None], history: Container[str], change: Change) -> None:
        tables, purges = change.tables, self._store.records.tombstones.summary()
        tables.totals.advance(max((it.stretches[0].used_at for it in found.values() if it), default=0))
        tables.unrank()
        tables.track_drives(self._store.drives.enrolled)
        for pack_id, entry in found.items():
            # A purge by origin could not look on a drive that was away for what had been computed on top of that.
            barred = purges.of_any_origin if pack_id[:TAG_LENGTH] in self._postponed else purges
            rival = entry and tables.entry(entry.key)
            if rival and rival.header.id == pack_id:
                continue
            if not entry or barred.cover(entry.header) or (rival and _keeps_its_key(rival, entry, history)):
                change.trim_after_commit(b"", pack_id)
                continue
            if rival:
                change.cut(rival, 0)
            tables.replace(None, entry)
        state = tables.state()
        state.packs_read += len(found)
        tables.set_state(state)

    def _raise_times_of_parents(self) -> None:
        """Give each pack the latest time of use of its children, so that no parent is older than its child."""
        tables = self._tables()
        packs = [(it.header.depth, it.header.root, it.key) for it in tables.entries() if it.header.depth]
        roots = {root for _, root, _ in packs}
        packs += [(0, b"", it.key) for it in (tables.entries() if roots else ()) if it.header.hash_at(0) in roots]
        used_below: dict[tuple[str, bytes], int] = {}

        def hand_up(keys: list[bytes], change: Change) -> None:
            change.tables.unrank()
            for before in filter(None, map(change.tables.entry, keys)):
                entry, header = before, before.header
                for position in range(entry.blocks):
                    if used_at := used_below.get((header.namespace, header.hash_at(position))):
                        entry = entry.used(position + 1, used_at)
                change.tables.replace(before, entry)
                if header.parent is not None:
                    parent = (header.namespace, header.parent)
                    used_below[parent] = max(used_below.get(parent, 0), entry.stretches[0].used_at)

        for keys in _batches(key for _, _, key in sorted(packs, reverse=True)):
            self._change(functools.partial(hand_up, keys))

    def _keep_limits(self) -> None:
        """Delete the oldest unindexed packs if space is short. Eviction would take indexed ones, which are newer."""
        if (limits := self._limits) is None:
            return
        root, indexed = self._store.layout.root, self._tables().totals.disk_bytes
        headroom = floor_bytes(root, limits.min_free) // 4
        if (shortfall := headroom - spare_bytes(root, limits.min_free)) > 0:
            self._free(shortfall)
        # The average is good to a few percent.
        if (excess := indexed + int(0.95 * self._pack_bytes * len(self._waiting)) - limits.disk_size) > 0:
            self._delete_oldest(excess)

    def _free(self, nbytes: int) -> bool:
        """Give up the lost index, whose history is in memory, or else the oldest packs. False if neither is left."""
        if self._target is not self._store:
            return False
        with contextlib.suppress(FileNotFoundError):
            self._store.index.lost_path.unlink()
            return True
        return self._delete_oldest(nbytes, self._store.drives.beside_index())

    def _delete_oldest(self, nbytes: int, drives: Container[Drive] | None = None) -> bool:
        """Delete unindexed packs from these drives, or from any."""
        files, pins, doomed, pinned = self._store.files, self._store.records.pins.summary(), [], []
        elsewhere = []
        while nbytes > 0 and self._waiting:
            if drives is not None and files.drives.of(self._waiting[0]) not in drives:
                elsewhere.append(self._waiting.popleft())
                continue
            for pack_id, entry in self._read([self._waiting.popleft()]):
                if entry and pins.within(entry):
                    pinned.append(pack_id)
                else:
                    doomed.append(pack_id)
                    nbytes -= files.allocated_bytes(pack_id)
        self._waiting.extendleft(reversed(elsewhere))
        self._waiting.extend(pinned)
        files.trim(dict.fromkeys(doomed, 0))
        return bool(doomed)

    def _tables(self) -> LiveTables:
        return LiveTables(self._target.read_partial)

    def _change(self, edit: Callable[[Change], None]) -> None:
        def checked(change: Change) -> None:
            if change.tables.state().rebuild != self._id or self._should_stop():
                raise _Superseded
            edit(change)

        self._target.change_partial(checked)
        if self._limits:
            time.sleep(_PAUSE_SECONDS)


def _keeps_its_key(indexed: Entry, found: Entry, history: Container[str]) -> bool:
    """Whether an indexed pack stays, in place of one just found that begins with the same block.

    A pack that the lost index did not know gives way, since any number of prompts may hang on the older one.
    """
    if (indexed.header.hashes, indexed.blocks) == (found.header.hashes, found.blocks):
        return indexed.header.created_at > found.header.created_at
    return indexed.header.id in history


def _read_entry(files: PackFiles, pack_id: str, length: int | None) -> Entry | None:
    """`length` is what the file is yet to be cut to, if anything."""
    try:
        header, _, payload_offset, size = files.read_head(pack_id)
    except (OSError, DamageError) as error:
        if not is_damage(error):
            raise
        return None
    blocks = header.blocks_within((size if length is None else min(size, length)) - payload_offset)
    return Entry(header, payload_offset, (Stretch(blocks, header.created_at, 0),)) if blocks else None


def _with_history(entry: Entry | None, known: tuple[Stretch, ...] | None) -> Entry | None:
    if not (entry and known):
        return entry
    with contextlib.suppress(ValueError):
        stretches = (*known[:-1], known[-1]._replace(end=entry.header.blocks))
        return Entry(entry.header, entry.payload_offset, stretches).cut(entry.blocks)
    return entry


def _batches(keys: Iterator[bytes]) -> Iterator[list[bytes]]:
    while batch := list(itertools.islice(keys, PACKS_PER_CHANGE)):
        yield batch
