"""What cannot be derived from the packs, as one small JSON file each: namespaces, pins and purge tombstones."""

import array
import bisect
import contextlib
import copy
import functools
import heapq
import itertools
import json
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
from blake3 import blake3

from kvoffload.errors import InputError
from kvoffload.format.header import Header, label
from kvoffload.keys import Chain, Namespace
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.record_folder import MAX_RECORD_BYTES, UNREADABLE, RecordFolder, record_files
from kvoffload.units import NS_PER_SECOND, parse_duration

_EMPTY_NAMESPACES_KEPT = 16
_REMOVALS_REMEMBERED = 256
_SEEN_AHEAD = re.compile(r"([0-9a-f]{32})\.([0-9]{1,19})\.ahead")

# A pack's `root` is the hash of its chain's first block, in hex.
PurgeField = Literal["tenant", "adapter", "adapter_digest", "root", "namespace", "origin"]
Labels = Mapping[PurgeField, str | None]
# Purges by the fields that they name, then by those fields' values: the latest one's date, and then any in the future.
_Filed = dict[tuple[PurgeField, ...], dict[tuple[str | None, ...], tuple[int, ...]]]


class Source(msgspec.Struct, frozen=True):
    """Whose KV some blocks in RAM are, and when it was computed: what a pack's header tells a purge."""

    namespace: str
    root: bytes
    tenant: str | None
    adapter: str | None
    adapter_digest: str | None
    origin: str
    computed_at: int

    @classmethod
    def of_chain(cls, chain: Chain) -> "Source":
        name, digest = (label(chain.lora.name), label(chain.lora.digest)) if chain.lora else (None, None)
        return cls(
            chain.namespace.id, chain.hashes[0], chain.tenant, name, digest, label(chain.origin), chain.computed_at
        )

    @classmethod
    def of_header(cls, header: Header) -> "Source":
        return cls(*(getattr(header, name) for name in cls.__struct_fields__))


def labels_of(chain: Chain) -> Labels:
    """Return the fields that a purge may match this chain by. Chains that share a block have the same."""
    return {name: values[0] for name, values in _purge_fields(Source.of_chain(chain)).items() if name != "origin"}


def dated(chain: Chain, origin: Header | Source) -> Chain:
    """The chain under which blocks change tiers. It has their date and origin, so purges follow them."""
    return replace(chain, computed_at=origin.computed_at, origin=origin.origin)


class Pin(msgspec.Struct, frozen=True):
    """A prefix that eviction leaves alone, whether or not it is stored yet."""

    namespace: str
    hashes: bytes
    label: str = ""
    pinned_at: int = 0
    expires_at: int | None = None

    @classmethod
    def of(cls, chain: Chain, label: str = "") -> "Pin":
        if not chain.hashes:
            raise InputError("the prompt is shorter than one block, so there is nothing to pin")
        return cls(chain.namespace.id, b"".join(chain.hashes), label, time.time_ns())

    @property
    def id(self) -> str:
        return blake3(self.namespace.encode() + self.hashes).hexdigest(length=16)

    @property
    def labels(self) -> Labels:
        """The fields that a purge may match this pin by."""
        return {"namespace": self.namespace, "root": self.hashes[:HASH_BYTES].hex()}

    def block_hashes(self) -> list[bytes]:
        return [self.hashes[start : start + HASH_BYTES] for start in range(0, len(self.hashes), HASH_BYTES)]


def pin_seconds(duration: float | str | None) -> float | None:
    """Return the length of a pin in seconds, or None for one that never expires."""
    if (seconds := None if duration is None else parse_duration(duration)) == 0:
        raise InputError("a pin must last longer than zero: leave --for out to pin for ever")
    return seconds


class Tombstone(msgspec.Struct, frozen=True):
    """Bars KV that was computed up to `purged_at` and has all the values in `match`."""

    match: dict[PurgeField, str]
    purged_at: int

    @property
    def id(self) -> str:
        return blake3(msgspec.json.encode(self, order="sorted")).hexdigest(length=16)


class _SortedHashes:
    """Block hashes by their first eight bytes, as a sorted array that is searched just as it was read from a file."""

    def __init__(self, table: bytes) -> None:
        self._starts = memoryview(table).cast("Q")

    @staticmethod
    def table_of(hashes: bytes) -> bytes:
        return array.array("Q", sorted(memoryview(hashes).cast("Q")[:: HASH_BYTES // 8])).tobytes()

    def __contains__(self, block_hash: Any) -> bool:
        at = bisect.bisect_left(self._starts, start := int.from_bytes(block_hash[:8], sys.byteorder))
        return at < len(self._starts) and self._starts[at] == start


class PinnedBlocks:
    """The blocks that pins cover. A change gives a new object that shares the old one's table, to copy nothing."""

    def __init__(self, pins: Iterable[Pin]) -> None:
        self._counts: defaultdict[str, Counter[bytes]] = defaultdict(Counter)  # how many pins cover each
        self._hashes: Mapping[str, Container[bytes]] = self._counts
        self._ends_at: int | None = None
        self._removals, self._last_removed = 0, tuple[Pin, ...]()
        for pin in pins:
            self._counts[pin.namespace].update(pin.block_hashes())

    @staticmethod
    def encode(pins: Sequence[Pin]) -> bytes:
        hashes = defaultdict[str, list[bytes]](list)
        for pin in pins:
            hashes[pin.namespace].append(pin.hashes[: len(pin.hashes) // HASH_BYTES * HASH_BYTES])
        tables = {namespace: _SortedHashes.table_of(b"".join(it)) for namespace, it in hashes.items()}
        return msgspec.msgpack.encode((tables, min((it.expires_at for it in pins if it.expires_at), default=None)))

    @classmethod
    def decode(cls, encoded: bytes) -> "PinnedBlocks":
        """Return an object that answers as one made from the encoded pins does, but cannot be `changed`."""
        blocks = cls(())
        tables, blocks._ends_at = msgspec.msgpack.decode(encoded)
        blocks._hashes = {namespace: _SortedHashes(table) for namespace, table in tables.items()}
        return blocks

    def changed(self, added: Iterable[Pin], removed: Sequence[Pin], ends_at: int | None) -> "PinnedBlocks":
        """Return the successor of this object. `ends_at` is when the next of its pins expires."""
        for pin in added:  # first, so that no other thread sees a gap in a pin that is replaced
            self._counts[pin.namespace].update(pin.block_hashes())
        for pin in removed:
            counts = self._counts[pin.namespace]
            for block_hash in reversed(pin.block_hashes()):
                if counts[block_hash] > 1:
                    counts[block_hash] -= 1
                else:
                    del counts[block_hash]
        successor = copy.copy(self)
        successor._ends_at, successor._removals = ends_at, self._removals + len(removed)
        successor._last_removed = (*self._last_removed, *removed)[-_REMOVALS_REMEMBERED:]
        return successor

    def removed_since(self, earlier: "PinnedBlocks") -> Sequence[Pin] | None:
        """Return the pins that were removed or have expired since an earlier object, or None if that is not known."""
        start = len(self._last_removed) - (self._removals - earlier._removals)
        return self._last_removed[start:] if start >= 0 and self._hashes is earlier._hashes else None

    def is_outdated(self) -> bool:
        """Whether one of its pins has expired."""
        return self._ends_at is not None and self._ends_at <= time.time_ns()

    def depth_of(self, chain: Chain) -> int:
        return self.leading(chain.namespace.id, chain.hashes)

    def within(self, entry: Entry) -> int:
        """How many leading blocks of the pack are pinned."""
        return self._count_pinned(entry.header.namespace, entry.blocks, entry.header.hash_at)

    def leading(self, namespace_id: str, hashes: Sequence[bytes]) -> int:
        """How many of these consecutive blocks are pinned."""
        return self._count_pinned(namespace_id, len(hashes), hashes.__getitem__)

    def _count_pinned(self, namespace_id: str, blocks: int, hash_at: Callable[[int], bytes]) -> int:
        """A pin covers a whole prefix, so the parents of a pinned block are pinned too."""
        if not (blocks and (pinned := self._hashes.get(namespace_id)) and hash_at(0) in pinned):
            return 0
        if hash_at(blocks - 1) in pinned:
            return blocks
        return bisect.bisect(range(blocks), False, key=lambda at: hash_at(at) not in pinned)


class Purges:
    """Tombstones, filed by the values that they name, so that no check depends on how many there are.

    KV that is dated in the future may be older than any purge, so each one that matches it covers it.
    """

    def __init__(self, tombstones: Iterable[Tombstone]) -> None:
        self.latest = 0
        self._filed: _Filed = {}
        self._is_of_any_origin = False
        for tombstone in tombstones:
            self._file(tombstone, None)

    @classmethod
    def of(cls, tombstones: Mapping[str, Tombstone], seen_at: Mapping[str, int]) -> "Purges":
        return cls(()).extended(tombstones, seen_at)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode((self.latest, self._filed))

    @classmethod
    def decode(cls, encoded: bytes) -> "Purges":
        purges = cls(())
        purges.latest, purges._filed = msgspec.msgpack.decode(encoded, type=tuple[int, _Filed])
        return purges

    def extended(self, tombstones: Mapping[str, Tombstone], seen_at: Mapping[str, int]) -> "Purges":
        """Return a successor that has these too. It shares this object's tables, which may thus come to bar more.

        Both arguments are by id. A tombstone in `seen_at` was dated in the future then: it bars up to that time, and up
        to its own once that has come.
        """
        successor = Purges(())
        successor.latest, successor._filed = self.latest, self._filed.copy()
        for name, tombstone in tombstones.items():
            successor._file(tombstone, seen_at.get(name))
        return successor

    def cover(self, header: Header | Source) -> bool:
        """Return whether this KV is purged."""
        fields, at = _purge_fields(header) if self._filed else {}, header.computed_at
        if self._is_of_any_origin:
            fields["origin"] = (None,)
        return any(
            at <= times[0] or at > (now := horizon()) or any(at <= later <= now for later in times[1:])
            for names, filed in self._filed.items()
            for values in itertools.product(*(fields[name] for name in names))
            if (times := filed.get(values))
        )

    @functools.cached_property
    def of_any_origin(self) -> "Purges":
        """The same purges, for KV that may have been computed on top of any origin's."""
        wider = self.extended({}, {})
        wider._is_of_any_origin = True
        return wider

    def may_cover(self, labels: Labels | None) -> bool:
        """Return whether KV with these labels may be purged, whatever its date and origin. None may be anyone's."""
        return labels is None or any(tuple(map(labels.get, names)) in filed for names, filed in self._filed.items())

    def surely_covers(self, chain: Chain) -> bool:
        """Return whether the chain's stored blocks are gone, which a purge by origin leaves in doubt."""
        return self.last_purge(labels_of(chain)) is not None

    def last_purge(self, labels: Labels) -> int | None:
        """Return the date of the last purge that took everything with these labels, if there was one."""
        found = (
            it.get(tuple(map(labels.get, names)), ()) for names, it in self._filed.items() if "origin" not in names
        )
        return max(itertools.chain.from_iterable(found), default=None)

    def _file(self, tombstone: Tombstone, seen_at: int | None) -> None:
        """A purge by origin is also filed with None for the origin, which stands for any."""
        names, at = tuple(sorted(tombstone.match)), tombstone.purged_at
        until, ahead = (at, ()) if seen_at is None else (min(seen_at, at), (at,))
        filed, of_any_origin = self._filed.setdefault(names, {}), {**tombstone.match, "origin": None}
        for values in {tuple(map(tombstone.match.get, names)), tuple(map(of_any_origin.get, names))}:
            last, *later = filed.get(values, (-1,))
            filed[values] = (max(last, until), *later, *ahead)
        self.latest = max(self.latest, at)


def horizon() -> int:
    """The time after which a date lies in the future, and is not just another machine's now."""
    return time.time_ns() + NS_PER_SECOND


class _Pins(RecordFolder[Pin, PinnedBlocks]):
    """The store's pins, less those that have expired. Pinning a prefix again replaces its file."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, layout.pins, Pin)
        self._ends: list[tuple[int, str]] = []  # a heap of when pins expire, which may list some that are gone
        self._expired: set[str] = set()  # the ids of records that the summary no longer counts

    def all(self) -> dict[str, Pin]:
        return {name: pin for name, pin in super().all().items() if not _has_expired(pin)}

    def get(self, record_id: str) -> Pin | None:
        return pin if (pin := super().get(record_id)) and not _has_expired(pin) else None

    def summary(self) -> PinnedBlocks:
        if (summary := super().summary()).is_outdated():
            self.refresh()
            with self._lock:
                if self._has_records:
                    summary = self._summary = self._summarise(self._own_summary(), (), ())
        return summary

    def keep(self, pin: Pin, seconds: float | None = None) -> Pin:
        """Add a pin for this long or for ever, but never shorten one that is there. Return what is stored."""
        expires_at = None if seconds is None else time.time_ns() + int(seconds * NS_PER_SECOND)
        if expires_at and (known := self._read(self._path / f"{pin.id}.json")):
            expires_at = known.expires_at and max(known.expires_at, expires_at)
        self.add(pin := msgspec.structs.replace(pin, expires_at=expires_at))
        return pin

    def remove_expired(self) -> None:
        self.summary()
        for name in self._expired.copy():
            if (pin := self._read(self._path / f"{name}.json")) and _has_expired(pin):
                self.remove(name)

    def _encode_summary(self) -> bytes:
        return PinnedBlocks.encode([pin for pin in self._records.values() if not _has_expired(pin)])

    def _decode_summary(self, encoded: bytes) -> PinnedBlocks:
        return PinnedBlocks.decode(encoded)

    def _summarise(self, before: PinnedBlocks | None, added: Sequence[Pin], removed: Sequence[Pin]) -> PinnedBlocks:
        ended = [pin for pin in removed if pin.id not in self._expired]
        self._expired.difference_update(pin.id for pin in removed)
        for pin in added:
            if pin.expires_at is not None:
                heapq.heappush(self._ends, (pin.expires_at, pin.id))
        while self._ends and self._ends[0][0] <= time.time_ns():
            at, name = heapq.heappop(self._ends)
            if (due := self._records.get(name)) and due.expires_at == at and name not in self._expired:
                self._expired.add(name)
                ended.append(due)
        return (before or PinnedBlocks(())).changed(added, ended, self._ends[0][0] if self._ends else None)


class _Tombstones(RecordFolder[Tombstone, Purges]):
    """The store's tombstones. A marker file records when a future-dated one was first seen."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, layout.tombstones, Tombstone)
        self._seen_at: dict[str, int] = {}
        self._taken: set[str] = set()
        self._taken_for: Purges | None = None

    def take_new(self) -> list[Tombstone]:
        """Return the tombstones that have appeared since the last call, and at first all. It is for one thread."""
        if (summary := self.summary()) is self._taken_for:
            return []
        found, taken = self.all(), self._taken
        self._taken, self._taken_for = set(found), summary
        return [tombstone for name, tombstone in found.items() if name not in taken]

    def ahead(self) -> dict[str, Tombstone]:
        """Return the tombstones that are dated in the future."""
        now = horizon()
        found = self.all().items() if self.summary().latest > now else ()
        return {name: it for name, it in found if it.purged_at > now}

    def note_ahead(self, seen_at: Mapping[str, int]) -> list[str]:
        """Let tombstones dated in the future bar only what was computed when they were seen, until their time comes.

        Return the ids of those that were not noted before.
        """
        if not seen_at:
            return []
        self.refresh()
        new = sorted(seen_at.keys() - _seen_ahead(self._other_names.copy()).keys())
        for name in new:
            self._layout.replace_file(self._path / f"{name}.{seen_at[name]}.ahead", b"")
        return new

    def _encode_summary(self) -> bytes:
        return self._own_summary().encode()

    def _decode_summary(self, encoded: bytes) -> Purges:
        return Purges.decode(encoded)

    def _summarise(self, before: Purges | None, added: Sequence[Tombstone], removed: Sequence[Tombstone]) -> Purges:
        seen_before, self._seen_at = self._seen_at, _seen_ahead(self._other_names)
        new = {it.id: it for it in added} if before else {}
        redated = (name for name, _ in seen_before.items() ^ self._seen_at.items())
        if not before or removed or any(name in self._records and name not in new for name in redated):
            return Purges.of(self._records, self._seen_at)  # since something may bar less than it did
        return before.extended(new, self._seen_at) if new else before

    def _if_unreadable(self, path: Path) -> Tombstone | None:
        return _purge_of_everything(path)


class Records:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._last_valid: tuple[str, int, int, int] | None = None
        self.pins = _Pins(layout)
        self.tombstones = _Tombstones(layout)

    def namespace(self, namespace_id: str) -> Namespace | None:
        """Return a namespace, or None if its file is missing or damaged. The next save writes the file again."""
        with contextlib.suppress(*UNREADABLE):
            path = self._layout.namespaces / f"{namespace_id}.json"
            namespace = Namespace.from_dict(json.loads(read_small_file(path, MAX_RECORD_BYTES)))
            if namespace.id == namespace_id:
                return namespace
        return None

    def namespaces(self) -> dict[str, Namespace]:
        found = (self.namespace(path.stem) for path in record_files(self._layout.namespaces))
        return {namespace.id: namespace for namespace in found if namespace}

    def add_namespace(self, namespace: Namespace) -> bool:
        """Whether it is new."""
        path = self._layout.namespaces / f"{namespace.id}.json"
        with contextlib.suppress(*UNREADABLE):
            # Every commit asks, and a look at the file costs far less than parsing it.
            status = path.lstat()
            found = (namespace.id, status.st_ino, status.st_size, status.st_ctime_ns)
            if found == self._last_valid or self.namespace(namespace.id):
                self._last_valid = found
                return False
        self._layout.replace_file(path, json.dumps(namespace.to_dict(), indent=1).encode(), durable=False)
        return True

    def remove_namespaces(self, in_use: Callable[[], set[str] | None]) -> None:
        """Keeps the descriptions of those in use or pinned, and of the latest few others, which `explain` can name."""
        paths = record_files(self._layout.namespaces)
        if len(paths) > _EMPTY_NAMESPACES_KEPT and (known := in_use()) is not None:
            kept = known | {pin.namespace for pin in self.pins.all().values()}
            unused = sorted((path for path in paths if path.stem not in kept), key=lambda path: path.lstat().st_mtime)
            for path in unused[:-_EMPTY_NAMESPACES_KEPT]:
                path.unlink(missing_ok=True)

    def unreadable(self) -> list[Path]:
        namespaces = [path for path in record_files(self._layout.namespaces) if self.namespace(path.stem) is None]
        return namespaces + self.pins.unreadable() + self.tombstones.unreadable()

    def replace_unreadable(self) -> None:
        """Deletes them. A valid tombstone takes the place of each damaged one, and bars as much as that one did."""
        for path in self.unreadable():
            if path.parent == self._layout.tombstones and (tombstone := _purge_of_everything(path)):
                self.tombstones.add(tombstone)
            path.unlink(missing_ok=True)


def _has_expired(pin: Pin) -> bool:
    return pin.expires_at is not None and pin.expires_at <= time.time_ns()


def _seen_ahead(file_names: Iterable[str]) -> dict[str, int]:
    notes = (_SEEN_AHEAD.fullmatch(name) for name in file_names if name.endswith(".ahead"))
    return dict(sorted((note[1], int(note[2])) for note in notes if note))


def _purge_of_everything(path: Path) -> Tombstone | None:
    """An unreadable tombstone could have been for anyone."""
    try:
        return Tombstone({}, path.lstat().st_mtime_ns)
    except FileNotFoundError:
        return None


def _purge_fields(header: Header | Source) -> dict[PurgeField, tuple[str | None, ...]]:
    """A pack that went through several migrations names them all, as in `import+rehome`, and answers to each."""
    return {
        "tenant": (header.tenant,),
        "adapter": (header.adapter,),
        "adapter_digest": (header.adapter_digest,),
        "root": (header.root.hex(),),
        "namespace": (header.namespace,),
        "origin": tuple({header.origin, *header.origin.split("+")}),
    }
