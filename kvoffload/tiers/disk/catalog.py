"""A store's disk as its users see it: reads and changes of a whole index, which is rebuilt when it is lost."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from kvoffload.errors import StoreError
from kvoffload.format.header import Header
from kvoffload.tiers.disk.encryption import Encryption
from kvoffload.tiers.disk.index import IndexLostError
from kvoffload.tiers.disk.layout import Layout, allocated_bytes
from kvoffload.tiers.disk.locks import LOCK_SECONDS
from kvoffload.tiers.disk.recovery import Recovery
from kvoffload.tiers.disk.tables import LiveTables, Tables
from kvoffload.tiers.disk.transactions import Change, IndexedPacks
from kvoffload.tiers.entry import Entry
from kvoffload.units import KIB

_Result = TypeVar("_Result")


class Catalog(IndexedPacks):
    def __init__(self, layout: Layout, *, writable: bool) -> None:
        super().__init__(layout, writable=writable)
        self.encryption, self.recovery = Encryption(layout, self.files), Recovery(self)
        # Without it, a lost index is rebuilt in the background, and what it holds so far is used meanwhile.
        self.awaits_rebuild = True
        self.on_close: list[Callable[[], object]] = []

    def read(self, query: Callable[[Tables], _Result], timeout: float = LOCK_SECONDS) -> _Result:
        """Runs a query on a snapshot of the index. Commits wait for it, so keep it short."""
        with contextlib.suppress(IndexLostError), self.index.read(timeout) as tables:
            if tables.is_whole:
                return query(tables)
        has_ended = self._recover(timeout)
        with contextlib.suppress(IndexLostError), self.index.read(timeout) as tables:
            if tables.is_whole or not self.awaits_rebuild:
                return query(tables)
        if self.writable and not (has_ended or self.recovery.fault):  # it has yet to start over
            return self.change_partial(lambda change: query(change.tables), timeout)
        if not has_ended or self.recovery.fault:
            raise StoreError(self.recovery.fault or f"the index of {self.layout.root} is being rebuilt")
        if self.writable:  # the query has met damage
            self.change(lambda change: None, timeout)
        with (self.index if self.writable else self.recovery.private_index.current()).read(timeout) as tables:
            if tables.is_whole or not self.awaits_rebuild:
                return query(tables)
        return self.read(query, timeout)  # it was lost again

    def entries(self) -> Iterator[Entry]:
        """Every entry, a few per snapshot, so that memory is bounded and no writer waits for a slow consumer."""
        return LiveTables(self.read).entries()

    def change(self, edit: Callable[[Change], _Result], timeout: float = LOCK_SECONDS) -> _Result:
        """Runs `edit` in a transaction. If the index turns out to be lost, it runs again on a rebuilt one."""
        return self.change_partial(edit, timeout, lambda: self._recover(timeout))

    def hides(self, header: Header) -> bool:
        """Return whether the store's engines miss the pack, for its drive or for its key."""
        return self.drives.is_away(header.id) or self.encryption.hides(header)

    def is_whole(self) -> bool:
        return self.read(lambda tables: tables.is_whole)

    def rebuild(self, why: str = "") -> None:
        with self._journal(LOCK_SECONDS) as journal:
            self._start_over(journal, why)
        self._recover(LOCK_SECONDS)

    def compact(self, *, always: bool = False) -> None:
        """LMDB never gives pages back, so an index that is mostly empty is copied without the free ones."""
        if self.is_whole():
            self.index.lost_path.unlink(missing_ok=True)  # left by a rebuild that was killed at its very end
            if always or allocated_bytes(self.index.path) > 4 * self.read(Tables.used_bytes) + 256 * KIB:
                with self._journal(LOCK_SECONDS), contextlib.suppress(IndexLostError):
                    self.index.compact()

    def close(self) -> None:
        self.recovery.close()
        super().close()
        for callback in self.on_close:
            callback()

    def _recover(self, timeout: float) -> bool:
        """Return whether no rebuild of this process is under way any more."""
        if not self.awaits_rebuild:
            return self.recovery.start(timeout)
        if self.writable:
            self.recovery.finish()
        return True
