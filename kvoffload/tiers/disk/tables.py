"""The index's tables within one LMDB transaction. They touch no pack file.

p + first hash + namespace + part     -> Entry    one row a pack; a chain that branches starts a new pack
s + key schema + used_at + entry key  -> nothing  one row for each distinct time in an entry
t + tenant + used_at + entry key      -> nothing  the same again for salted packs
k + epoch + s or t as above, with the rank for used_at -> nothing  the order of eviction
u + tenant + namespace + part + ...   -> Usage    running totals
m                                     -> Totals
l                                     -> Ledger
d                                     -> DriveUsage by tag, in a store that has drives
v                                     -> State    an index without this row is whole, and of version 1
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import lmdb
import msgspec
import xxhash

from kvoffload.errors import DamageError
from kvoffload.format.header import Header
from kvoffload.policy.budget import Wear
from kvoffload.tiers.disk.drive import TAG_LENGTH
from kvoffload.tiers.entry import Entry

INDEX_VERSION = 1

_Record = TypeVar("_Record")
_ROWS_PER_SNAPSHOT = 512
_NO_TENANT = "00" * 16


class Usage(msgspec.Struct):
    """Running totals of the packs of one namespace, part, tenant and adapter."""

    namespace: str
    key_schema: int
    part: int
    checkpoint: bool
    block_tokens: int
    tenant: str | None
    adapter: str | None
    adapter_digest: str | None
    packs: int = 0
    blocks: int = 0
    raw_bytes: int = 0
    stored_bytes: int = 0  # of the blocks alone
    disk_bytes: int = 0  # with headers, in whole pages


class OpenUse(msgspec.Struct, array_like=True):
    """A recent use of a chain, whose time later saves of that chain may share. None of its blocks has been cut."""

    used_at: int
    tip: bytes  # the key of its deepest block
    depth: int
    began: int = 0  # by the ledger's clock
    is_saving: bool = False  # a save has ended short of the chain's end


class Totals(msgspec.Struct):
    """The size of all packs, the clock of uses, and the uses that are still open."""

    disk_bytes: int = 0
    clock: int = 0  # the latest time of use
    open_uses: list[OpenUse] = []  # the latest last
    is_ranked: bool = False  # false in a new index, and in one from a version that had no ranks

    def advance(self, used_at: int) -> None:
        self.clock = max(self.clock, used_at)

    def close_uses(self, until: int) -> None:
        self.open_uses = [use for use in self.open_uses if use.used_at > until]


class Ledger(msgspec.Struct):
    """The eviction clock and the bytes written recently."""

    clock: int = 0  # of ranks
    epoch: int = 0  # blocks that were last used at or before this time have no rank, and go first in their order of use
    has_old_ranks: bool = False  # rows of another epoch, which each change clears some of
    wear: Wear = msgspec.field(default_factory=Wear)


class DriveUsage(msgspec.Struct):
    """Running totals of the packs on one drive."""

    packs: int = 0
    disk_bytes: int = 0
    is_indexed: bool = False  # all its sound packs are. Not so for a drive that was away during a rebuild
    wear: Wear = msgspec.field(default_factory=Wear)


class IndexState(msgspec.Struct):
    """The index's version, and the progress of its rebuild."""

    version: int = INDEX_VERSION
    rebuild: bytes = b""  # a random id, for as long as there may be valid packs that the index lacks
    why: str = ""  # the last index was given up
    packs_read: int = 0  # by that rebuild


class Tables:
    """Typed access to the index's rows within one transaction."""

    is_whole = True  # or it is being rebuilt
    _by_drive: dict[str, DriveUsage] | None = None

    def __init__(self, transaction: lmdb.Transaction) -> None:
        self._transaction = transaction
        self._totals: Totals | None = None
        self._ledger: Ledger | None = None
        self._changed_usage: dict[bytes, Usage] = {}

    @property
    def totals(self) -> Totals:
        if self._totals is None:
            self._totals = self._get(b"m", Totals) or Totals()
        return self._totals

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            self._ledger = self._get(b"l", Ledger) or Ledger()
            if not self.totals.is_ranked:
                self.unrank()
        return self._ledger

    @property
    def epoch(self) -> int:
        return self.ledger.epoch

    def by_drive(self) -> dict[str, DriveUsage]:
        """Return the totals of each drive, by its tag. What they leave of the store's lies in its own folder."""
        if self._by_drive is None:
            self._by_drive = self._get(b"d", dict[str, DriveUsage]) or {}
        return self._by_drive

    def drive_tags(self) -> set[str]:
        """Return the keys of `by_drive`, as last committed, at a price that every lookup can pay."""
        return set(self._get(b"d", dict[str, msgspec.Raw]) or ())

    def track_drives(self, tags: Iterable[str]) -> None:
        """Keep totals for these drives too. That must begin before their first pack is added."""
        for tag in tags:
            if tag not in self.by_drive():
                self.by_drive()[tag] = DriveUsage()

    def bytes_on(self, tag: str) -> int:
        """Return the size of the packs on a drive, or in the store's own folder for no tag."""
        if tag:
            return self.by_drive().get(tag, DriveUsage()).disk_bytes
        return self.totals.disk_bytes - sum(row.disk_bytes for row in self.by_drive().values())

    def begin_change(self) -> None:
        """Prepare a transaction that writes: delete some of the ranks that an earlier epoch has left."""
        if (ledger := self.ledger).has_old_ranks:
            current = _epoch_prefix(ledger.epoch)
            before = itertools.takewhile(lambda row: row[0] < current, self._rows(b"k"))
            after = self._rows(b"k", _epoch_prefix(ledger.epoch + 1))
            old = list(itertools.islice(itertools.chain(before, after), _ROWS_PER_SNAPSHOT))
            for key, _ in old:
                self._transaction.delete(key)
            ledger.has_old_ranks = len(old) == _ROWS_PER_SNAPSHOT

    def unrank(self) -> None:
        """Begin an epoch: all that is stored loses its rank, and is evicted first and in its order of use."""
        totals, ledger = self.totals, self.ledger
        if not totals.is_ranked or ledger.epoch != totals.clock:
            ledger.epoch, ledger.has_old_ranks = totals.clock, True
            totals.is_ranked, totals.open_uses = True, []

    def state(self) -> IndexState:
        return self._get(b"v", IndexState) or IndexState()

    def set_state(self, state: IndexState) -> None:
        self._put(b"v", state)

    def entry(self, key: bytes) -> Entry | None:
        # An authentic header vouches for its own place alone, and anybody can give a row its checksum.
        if (entry := self._get(b"p" + key, Entry)) and entry.header.key_id and entry.key != key:
            raise DamageError("a row of the index holds another pack")
        return entry

    def holding(self, entry: Entry, position: int) -> Entry | None:
        """The present state of an entry read earlier, if that very pack still has a block at `position`."""
        current = self.entry(entry.key)
        return current if current and current.header.id == entry.header.id and position < current.blocks else None

    def entries(self, prefix: bytes = b"") -> Iterator[Entry]:
        """Yield the packs in key order. With a block's hash as `prefix`: those that begin with it, in any namespace."""
        for key, value in self._rows(b"p" + prefix):
            yield decode_record(key, value, Entry)

    def usage(self, tenant: str | None = None) -> list[Usage]:
        prefix = b"u" + bytes.fromhex(tenant or "")
        rows = {key: decode_record(key, value, Usage) for key, value in self._rows(prefix)}
        rows |= {key: row for key, row in self._changed_usage.items() if key.startswith(prefix)}
        return [row for row in rows.values() if row.packs]

    def has_packs(self, count: int) -> bool:
        """Return whether there are at least this many, after reading no more totals than that takes."""
        counts = (decode_record(key, value, Usage).packs for key, value in self._rows(b"u"))
        return any(total >= count for total in itertools.accumulate(counts))

    def key_schemas(self) -> list[int]:
        schemas = [0]
        while row := next(self._rows(b"s", b"s" + (schemas[-1] + 1).to_bytes(5, "big")), None):
            schemas.append(int.from_bytes(row[0][1:6], "big"))
        return schemas[1:]

    def by_age(self, scope: int | str, since: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield (time of use, entry key) for a key schema or a tenant, the least recent first."""
        return self._in_order(_age_prefix(scope), since)

    def by_rank(self, scope: int | str, since: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield (rank, entry key) for a key schema's or a tenant's ranked blocks, the lowest first."""
        return self._in_order(_epoch_prefix(self.epoch) + _age_prefix(scope), since)

    def _in_order(self, prefix: bytes, since: int) -> Iterator[tuple[int, bytes]]:
        for key, _ in self._rows(prefix, prefix + since.to_bytes(8, "big")):
            yield int.from_bytes(key[len(prefix) : len(prefix) + 8], "big"), key[len(prefix) + 8 :]

    def used_bytes(self) -> int:
        """Return the bytes of the index pages in use."""
        pages = self._transaction.stat()
        return pages["psize"] * (pages["branch_pages"] + pages["leaf_pages"] + pages["overflow_pages"])

    def disagreement(self) -> str | None:
        """How the derived rows differ from the entries, if they do."""
        ages, blocks, disk_bytes, epoch = 0, 0, 0, self.epoch
        by_tag = Counter[str]()
        for entry in self.entries():
            if (tag := entry.header.id[:TAG_LENGTH]) in self.by_drive():
                by_tag[tag] += entry.disk_bytes()
            rows = _order_rows(entry, epoch)
            if any(self._transaction.get(row) is None for row in rows):
                return "a pack is missing from the eviction order"
            ages, blocks, disk_bytes = ages + len(rows), blocks + entry.blocks, disk_bytes + entry.disk_bytes()
        if ages != sum(1 for table in (b"s", b"t", _epoch_prefix(epoch)) for _ in self._rows(table)):
            return "the eviction order lists packs that are gone"
        if (blocks, disk_bytes) != (sum(row.blocks for row in self.usage()), self.totals.disk_bytes):
            return "its totals differ from its entries"
        if any(row.disk_bytes != by_tag[tag] for tag, row in self.by_drive().items()):
            return "a drive's totals differ from its entries"
        return None

    def replace(self, old: Entry | None, new: Entry | None) -> None:
        """Adds, changes or removes the entry under one key."""
        if old == new:
            return
        if new is not None:
            self._put(b"p" + new.key, new)
        elif old is not None:
            self._transaction.delete(b"p" + old.key)
        old_rows, new_rows = _order_rows(old, self.epoch), _order_rows(new, self.epoch)
        for row in old_rows - new_rows:
            self._transaction.delete(row)
        for row in new_rows - old_rows:
            self._transaction.put(row, b"")
        if not (old and new and (old.header.id, old.blocks) == (new.header.id, new.blocks)):
            self._account(old, -1)
            self._account(new, +1)

    def finish(self) -> None:
        """Writes the running totals, before the commit."""
        for key, row in self._changed_usage.items():
            if row.packs:
                self._put(key, row)
            else:
                self._transaction.delete(key)
        if self._totals is not None and self._totals != self._get(b"m", Totals):
            self._put(b"m", self._totals)
        if self._ledger is not None and self._ledger != self._get(b"l", Ledger):
            self._put(b"l", self._ledger)
        if self._by_drive:
            self._put(b"d", self._by_drive)
        elif self._by_drive is not None:
            self._transaction.delete(b"d")

    def _account(self, entry: Entry | None, sign: int) -> None:
        if entry is None:
            return
        header, key = entry.header, _usage_key(entry.header)
        row = self._changed_usage.get(key) or self._get(key, Usage) or msgspec.convert(_describe(header), Usage)
        row.packs += sign
        row.blocks += sign * entry.blocks
        row.raw_bytes += sign * entry.blocks * header.block_bytes
        row.stored_bytes += sign * header.payload_bytes(entry.blocks)
        row.disk_bytes += sign * entry.disk_bytes()
        self.totals.disk_bytes += sign * entry.disk_bytes()
        self._changed_usage[key] = row
        if on_drive := self.by_drive().get(header.id[:TAG_LENGTH]):
            on_drive.packs += sign
            on_drive.disk_bytes += sign * entry.disk_bytes()

    def _rows(self, prefix: bytes, start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        cursor = self._transaction.cursor()
        if cursor.set_range(max(start, prefix)):
            for key, value in cast(Iterator[tuple[bytes, bytes]], cursor):
                if not key.startswith(prefix):
                    return
                yield key, value

    def _get(self, key: bytes, kind: type[_Record]) -> _Record | None:
        value = self._transaction.get(key)
        return None if value is None else decode_record(key, bytes(value), kind)

    def _put(self, key: bytes, record: object) -> None:
        self._transaction.put(key, encode_record(key, record))


class LiveTables(Tables):
    """The index for long reads. Each step takes its own snapshot, so no writer waits, and steps may disagree."""

    def __init__(self, read: Callable[[Callable[[Tables], Any]], Any]) -> None:
        self._read = read
        self._totals, self._ledger, self._changed_usage = None, None, {}

    def _rows(self, prefix: bytes, start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        def page(tables: Tables) -> list[tuple[bytes, bytes]]:
            rows = list(itertools.islice(tables._rows(prefix, start), _ROWS_PER_SNAPSHOT))
            for key, value in rows:
                if value:
                    _check(key, value)  # within the snapshot, where damage leads to a rebuild
            return rows

        while rows := self._read(page):
            yield from rows
            start = rows[-1][0] + b"\0"

    def _get(self, key: bytes, kind: type[_Record]) -> _Record | None:
        return cast(_Record | None, self._read(lambda tables: tables._get(key, kind)))


def encode_record(key: bytes, record: object) -> bytes:
    """A record under a checksum that covers its key too. LMDB itself returns an altered value without a word."""
    encoded = msgspec.msgpack.encode(record)
    return xxhash.xxh3_64_digest(key + encoded) + encoded


def decode_record(key: bytes, value: bytes, kind: type[_Record]) -> _Record:
    _check(key, value)
    try:
        return msgspec.msgpack.decode(value[8:], type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise DamageError(f"a record of the index is malformed: {error}") from None


def _check(key: bytes, value: bytes) -> None:
    if xxhash.xxh3_64_digest(key + value[8:]) != value[:8]:
        raise DamageError("a record of the index fails its checksum")


def _age_prefix(scope: int | str) -> bytes:
    return b"s" + scope.to_bytes(5, "big") if isinstance(scope, int) else b"t" + bytes.fromhex(scope)


def _epoch_prefix(epoch: int) -> bytes:
    return b"k" + epoch.to_bytes(8, "big")


def _order_rows(entry: Entry | None, epoch: int) -> set[bytes]:
    if entry is None:
        return set()
    key, header = entry.key, entry.header
    prefixes = [_age_prefix(scope) for scope in (header.key_schema, header.tenant) if scope is not None]
    rows = {prefix + stretch.used_at.to_bytes(8, "big") + key for prefix in prefixes for stretch in entry.stretches}
    ranks = [rank.to_bytes(8, "big") + key for stretch, rank in entry.ranked() if stretch.used_at > epoch]
    return rows.union(_epoch_prefix(epoch) + prefix + rank for prefix in prefixes for rank in ranks)


def _describe(header: Header) -> dict[str, object]:
    names = ("namespace", "key_schema", "part", "checkpoint", "block_tokens", "tenant", "adapter", "adapter_digest")
    return {name: getattr(header, name) for name in names}


def _usage_key(header: Header) -> bytes:
    rest = xxhash.xxh3_128_digest(msgspec.msgpack.encode(_describe(header)))
    return (
        b"u" + bytes.fromhex((header.tenant or _NO_TENANT) + header.namespace) + header.part.to_bytes(2, "big") + rest
    )
