"""Transactions that change the index and the pack files together, on an index that may be partly rebuilt."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from kvoffload.errors import DamageError, StoreError
from kvoffload.tiers.disk.drives import Drives
from kvoffload.tiers.disk.files import PackFiles
from kvoffload.tiers.disk.free_space import is_full
from kvoffload.tiers.disk.index import Index, IndexLostError, NewerIndexError, ReadersStuckError
from kvoffload.tiers.disk.journal import Journal, JournalItem
from kvoffload.tiers.disk.layout import Layout, allocated_bytes
from kvoffload.tiers.disk.locks import LOCK_SECONDS, FileLock
from kvoffload.tiers.disk.tables import IndexState, Tables
from kvoffload.tiers.disk.uses import pull_back_clock
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.records import Records

_DURABLE_SECONDS = 0.2
_PACKS_SAMPLED, _PACKS_FOR_AN_EMPTY_INDEX = 1024, 16
_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


class Change:
    """One transaction. Entries added or cut through it take their files with them."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.added: list[Entry] = []
        self.whole: set[str] = set()  # the ids of those that it has neither cut nor replaced since
        self.unpublished: dict[str, OSError] = {}  # added packs whose files could not be moved into place
        self.must_publish = False  # or the whole change fails, since its packs replace others
        self.files_to_trim: list[JournalItem] = []

    def add(self, entry: Entry) -> None:
        """Indexes a pack that lies in `incoming`, in place of any under the same key."""
        if replaced := self.tables.entry(entry.key):
            self.trim_after_commit(replaced.key, replaced.header.id)
        self.tables.replace(replaced, entry)
        self.trim_after_commit(entry.key, entry.header.id)
        self.added.append(entry)
        self.whole.add(entry.header.id)

    def cut(self, entry: Entry, keep: int, *, has_no_children: bool = False) -> None:
        """Cut a pack to its first `keep` blocks. `entry` must come from this transaction."""
        if not has_no_children:  # so that the next use of that chain walks from the root, and meets the gap
            self.tables.totals.close_uses(max((it.used_at for it in entry.stretches if it.end > keep), default=0))
        self.tables.replace(entry, entry.cut(keep))
        self.trim_after_commit(entry.key, entry.header.id)

    def trim_after_commit(self, key: bytes, pack_id: str) -> None:
        """Have the pack's file cut or deleted after the commit, to match what the index then holds under `key`."""
        self.files_to_trim.append(JournalItem(key, pack_id))
        self.whole.discard(pack_id)


class IndexedPacks:
    """A store's packs, index and records. A lost index starts over empty here, and `Catalog` has it rebuilt."""

    def __init__(self, layout: Layout, *, writable: bool) -> None:
        self.layout, self.writable = layout, writable
        self.files, self.records = PackFiles(layout), Records(layout)
        self.index = Index(layout, writable=writable)
        self.write_lock = FileLock(layout, layout.write_lock, writable=writable)
        self.stuck_bytes = 0
        # Threads queue here in order, where on the flock they would poll.
        self._writer = threading.Lock()

    @property
    def drives(self) -> Drives:
        return self.files.drives

    def read_partial(self, query: Callable[[Tables], _Result]) -> _Result:
        """Run a query on a snapshot of whatever has been rebuilt so far. It is for writers."""
        with contextlib.suppress(IndexLostError), self.index.read() as tables:
            return query(tables)
        return self.change_partial(lambda change: query(change.tables))

    def state(self) -> IndexState:
        return self.read_partial(Tables.state)

    def change_partial(
        self, edit: Callable[[Change], _Result], timeout: float = LOCK_SECONDS, if_lost: Callable[[], object] = bool
    ) -> _Result:
        """Run `edit` in a transaction. A lost index starts over, `if_lost` is called unlocked, and it runs again."""
        with self._journal(timeout) as journal:
            try:
                journal.load()
                return self._change(journal, edit)
            except NewerIndexError as error:
                raise StoreError(str(error)) from None
            except DamageError as error:
                self._start_over(journal, str(error))
            except ReadersStuckError:
                _log.warning("a stopped process holds the index of %s, which goes on in a copy", self.layout.root)
                self.index.leave_readers_behind()
                return self._change(journal, edit)
        if_lost()
        with self._journal(timeout) as journal:
            journal.load()
            return self._change(journal, edit)

    def make_durable(self) -> None:
        """Lets the index outlast a reboot as it is now. It is skipped if another writer is at work."""
        with contextlib.suppress(OSError, StoreError, DamageError):
            if self.writable and self.index.needs_sync():
                with self.write_lock.held(timeout=_DURABLE_SECONDS):
                    self.index.make_durable()

    def await_changes(self) -> None:
        """Returns once every change that was under way has ended. A reader may call it too."""
        with contextlib.suppress(FileNotFoundError), self.write_lock.held(shared=True):
            pass

    def overhead_bytes(self) -> int:
        """What the store allocates besides indexed packs: the index, their folders, and undeletable files."""
        folders = allocated_bytes(self.layout.packs) + sum(it.listing_bytes for it in self.drives.enrolled.values())
        return allocated_bytes(self.index.path) + folders + self.stuck_bytes

    def close(self) -> None:
        self.index.close()
        self.write_lock.close()
        self.files.close()

    @contextlib.contextmanager
    def _journal(self, timeout: float) -> Iterator[Journal]:
        if not self.writable:
            raise StoreError(f"the store at {self.layout.root} is read-only")
        if not self._writer.acquire(timeout=timeout):
            raise StoreError(f"an earlier change to the store at {self.layout.root} does not end")
        try:
            if not self.layout.is_marked():
                self.layout.restore()
            with self.write_lock.held(timeout=timeout) as lock:
                self.drives.notice_new()  # or a pack on another process's new drive would be looked for here
                yield Journal(lock, self.files)
        finally:
            self._writer.release()

    def _change(self, journal: Journal, edit: Callable[[Change], _Result]) -> _Result:
        self._replay(journal)
        try:
            with self.index.write() as tables:
                tables.begin_change()
                tables.track_drives(self.drives.enrolled)
                pull_back_clock(tables)
                change = Change(tables)
                result = edit(change)
                journal.add(change.files_to_trim)
                self._publish(change)
                lengths = journal.lengths(tables, skipped=change.whole)
        except BaseException:
            with contextlib.suppress(IndexLostError):
                self._replay(journal)
            raise
        journal.trim_files(lengths)
        self.stuck_bytes = journal.stuck_bytes
        return result

    def _publish(self, change: Change) -> None:
        change.unpublished = self.files.publish_all(entry.header.id for entry in change.added)
        if change.must_publish and change.unpublished:
            raise next(iter(change.unpublished.values()))
        for entry in change.added if change.unpublished else ():
            if entry.header.id in change.unpublished and (current := change.tables.holding(entry, 0)):
                change.cut(current, 0)

    def _replay(self, journal: Journal) -> None:
        if journal:
            with self.index.read() as tables:
                lengths = journal.lengths(tables)
            journal.trim_files(lengths)
        self.stuck_bytes = journal.stuck_bytes

    def _start_over(self, journal: Journal, why: str) -> None:
        self.layout.restore()
        state = IndexState(rebuild=os.urandom(8), why=why) if self.files.exceed(0) else IndexState()
        steps: list[Callable[[], object]] = [
            self.index.discard,
            lambda: self.files.trim(dict.fromkeys(self._some_old_packs(), 0)),
        ]
        while True:
            try:
                self.index.start_over(state)
                journal.restart([])
                return
            except OSError as error:
                if not (steps and is_full(error, self.layout.root)):
                    raise
                steps.pop(0)()

    def _some_old_packs(self) -> list[str]:
        sample = self.files.some_ids(_PACKS_SAMPLED, self.drives.beside_index())
        return sorted(sample, key=self.files.modified_at)[:_PACKS_FOR_AN_EMPTY_INDEX]
