"""What cannot be derived from the packs, as one small JSON file each: namespaces, pins and purge tombstones."""

import bisect
import contextlib
import functools
import itertools
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec
from blake3 import blake3

from kvoffload.errors import DamageError, InputError
from kvoffload.format.header import Header, label
from kvoffload.keys import Chain, Namespace
from kvoffload.keys.file_digests import tick_seconds
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.tiers.disk.layout import ASIDE_SUFFIX, Layout, read_small_file
from kvoffload.tiers.entry import Entry
from kvoffload.units import MIB, NS_PER_SECOND, parse_duration

MAX_RECORD_BYTES = 16 * MIB
_EMPTY_NAMESPACES_KEPT = 16
_UNREADABLE = (FileNotFoundError, DamageError, ValueError, msgspec.MsgspecError, RecursionError)
_SEEN_AHEAD = re.compile(r"([0-9a-f]{32})\.([0-9]{1,19})\.ahead")
_Record = TypeVar("_Record")
_Summary = TypeVar("_Summary")

# A pack's `root` is the hash of its chain's first block, in hex.
PurgeField = Literal["tenant", "adapter", "adapter_digest", "root", "namespace", "origin"]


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


class PinnedBlocks:
    def __init__(self, pins: Collection[Pin]) -> None:
        self._ends_at = min((pin.expires_at for pin in pins if pin.expires_at is not None), default=None)
        self._hashes: defaultdict[str, set[bytes]] = defaultdict(set)
        for pin in pins:
            starts = range(0, len(pin.hashes), HASH_BYTES)
            self._hashes[pin.namespace].update(pin.hashes[start : start + HASH_BYTES] for start in starts)

    def is_outdated(self) -> bool:
        """Whether one of its pins has expired."""
        return self._ends_at is not None and self._ends_at <= time.time_ns()

    def depth_of(self, chain: Chain) -> int:
        pinned = self._hashes.get(chain.namespace.id, ())
        return bisect.bisect(chain.hashes, False, key=lambda block_hash: block_hash not in pinned)

    def within(self, entry: Entry) -> int:
        """How many leading blocks of the pack are pinned."""
        pinned = self._hashes.get(entry.header.namespace, ())
        return next((at for at in range(entry.blocks) if entry.header.hash_at(at) not in pinned), entry.blocks)

    def leading(self, namespace_id: str, hashes: Sequence[bytes]) -> int:
        """How many of these blocks are pinned in a row."""
        pinned = self._hashes.get(namespace_id, ())
        return next((at for at, block_hash in enumerate(hashes) if block_hash not in pinned), len(hashes))


class Purges:
    """All tombstones, merged and filed so that checking a pack does not depend on how many there are.

    KV that is dated in the future may be older than any purge, so each one that matches it covers it.
    """

    def __init__(self, tombstones: Iterable[Tombstone], ahead: Iterable[tuple[Tombstone, int]] = ()) -> None:
        """Those that are `ahead` of a clock bar up to the time beside them, and up to their own once that has come."""
        self._tombstones, self._ahead = list(tombstones), list(ahead)
        self.latest = 0
        # By the fields that they name, then by those fields' values: the latest purge, and then any that are ahead.
        self._filed: defaultdict[tuple[PurgeField, ...], dict[tuple[str | None, ...], list[int]]] = defaultdict(dict)
        for tombstone, seen_at in (*((it, None) for it in self._tombstones), *self._ahead):
            names = tuple(sorted(tombstone.match))
            times = self._filed[names].setdefault(tuple(tombstone.match[name] for name in names), [-1])
            times[0] = max(times[0], tombstone.purged_at if seen_at is None else min(seen_at, tombstone.purged_at))
            self.latest = max(self.latest, tombstone.purged_at)
            times += () if seen_at is None else (tombstone.purged_at,)

    @classmethod
    def of(cls, tombstones: Mapping[str, Tombstone], seen_at: Mapping[str, int]) -> "Purges":
        """Both are by id."""
        ahead = [(tombstones[name], at) for name, at in seen_at.items() if name in tombstones]
        return cls((it for name, it in tombstones.items() if name not in seen_at), ahead)

    def cover(self, header: Header | Source) -> bool:
        fields, at = _purge_fields(header) if self._filed else {}, header.computed_at
        return any(
            at <= times[0] or at > (now := horizon()) or any(at <= later <= now for later in times[1:])
            for names, filed in self._filed.items()
            for values in itertools.product(*(fields[name] for name in names))
            if (times := filed.get(values))
        )

    @functools.cached_property
    def of_any_origin(self) -> "Purges":
        """The same, for KV that may have been computed on top of any origin's."""
        if not any("origin" in names for names in self._filed):
            return self

        def wider(tombstone: Tombstone) -> Tombstone:
            return Tombstone(
                {name: it for name, it in tombstone.match.items() if name != "origin"}, tombstone.purged_at
            )

        return Purges(map(wider, self._tombstones), ((wider(it), at) for it, at in self._ahead))


def horizon() -> int:
    """The time after which a date lies in the future, and is not just another machine's now."""
    return time.time_ns() + NS_PER_SECOND


@dataclass(frozen=True)
class _Listing(Generic[_Record, _Summary]):
    changed_at: int | None
    file_names: set[str]
    records: dict[str, _Record]
    summary: _Summary


class _Folder(ABC, Generic[_Record, _Summary]):
    """Files are named by their content's id, so each is read once, and the folder is listed only when it changes."""

    def __init__(self, layout: Layout, path: Path, kind: type[_Record]) -> None:
        self._layout, self._path, self._kind = layout, path, kind
        self._first_seen = (0, 0)  # the folder's time, and when it was first seen
        self._state: _Listing[_Record, _Summary] = _Listing(None, set(), {}, self._summarise({}, ()))

    @abstractmethod
    def _summarise(self, records: Mapping[str, _Record], file_names: Iterable[str]) -> _Summary: ...

    def _if_unreadable(self, path: Path) -> _Record | None:
        return None

    def all(self) -> dict[str, _Record]:
        return dict(self._refreshed().records)

    def summary(self) -> _Summary:
        return self._refreshed().summary

    def add(self, record: Pin | Tombstone) -> None:
        self._layout.replace_file(self._path / f"{record.id}.json", msgspec.json.encode(record))

    def remove(self, record_id: str) -> None:
        (self._path / f"{record_id}.json").unlink(missing_ok=True)

    def unreadable(self) -> list[Path]:
        return [path for path in _record_files(self._path) if self._read(path) is None and os.path.lexists(path)]

    def _read(self, path: Path) -> _Record | None:
        """Return a record, or None if it is damaged. Other failures are raised, since they may pass."""
        try:
            record = msgspec.json.decode(read_small_file(path, MAX_RECORD_BYTES), type=self._kind)
        except _UNREADABLE:
            return None
        return record if getattr(record, "id", None) == path.stem else None

    def _known(self, before: _Listing[_Record, _Summary], name: str) -> _Record | None:
        return before.records.get(name)

    def _read_new(self, name: str) -> _Record | None:
        return self._read(path := self._path / f"{name}.json") or self._if_unreadable(path)

    def _is_settled(self, changed: int) -> bool:
        """A second change within one tick of the filesystem's clock would leave the folder's time as it is."""
        if (first_seen := self._first_seen)[0] != changed:
            first_seen = self._first_seen = (changed, time.monotonic_ns())
        age = max(time.time_ns() - changed, time.monotonic_ns() - first_seen[1])  # also if the clock was set back
        return age > tick_seconds(changed) * NS_PER_SECOND

    def _refreshed(self) -> _Listing[_Record, _Summary]:
        before = self._state
        try:
            changed = self._path.stat().st_mtime_ns
        except FileNotFoundError:
            return before
        if changed != before.changed_at:
            is_settled, names = (
                self._is_settled(changed),
                {it for it in _file_names(self._path) if ASIDE_SUFFIX not in it},
            )
            ids = sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))
            found = ((name, self._known(before, name) or self._read_new(name)) for name in ids)
            records = {name: record for name, record in found if record is not None}
            is_same = records == before.records and names == before.file_names
            summary = before.summary if is_same else self._summarise(records, names)
            self._state = _Listing(changed if is_settled else None, names, records, summary)
        return self._state


class _Pins(_Folder[Pin, PinnedBlocks]):
    """The store's pins, less those that have expired. Pinning a prefix again replaces its file."""

    def __init__(self, layout: Layout, path: Path, kind: type[Pin]) -> None:
        super().__init__(layout, path, kind)
        self._versions: dict[str, tuple[int, int]] = {}

    def all(self) -> dict[str, Pin]:
        return _unexpired(super().all())

    def summary(self) -> PinnedBlocks:
        if (listing := self._refreshed()).summary.is_outdated():
            listing = self._state = replace(listing, summary=self._summarise(listing.records, ()))
        return listing.summary

    def keep(self, pin: Pin, seconds: float | None = None) -> Pin:
        """Add a pin for this long or for ever, but never shorten one that is there. Return what is stored."""
        expires_at = None if seconds is None else time.time_ns() + int(seconds * NS_PER_SECOND)
        if expires_at and (known := self._read(self._path / f"{pin.id}.json")):
            expires_at = known.expires_at and max(known.expires_at, expires_at)
        self.add(pin := msgspec.structs.replace(pin, expires_at=expires_at))
        return pin

    def remove_expired(self) -> None:
        records = self._refreshed().records
        for name in records.keys() - _unexpired(records).keys():
            if self._read(self._path / f"{name}.json") == records[name]:
                self.remove(name)

    def _known(self, before: _Listing[Pin, PinnedBlocks], name: str) -> Pin | None:
        version = self._versions.pop(name, None)
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(self._path / f"{name}.json")
            self._versions[name] = (status.st_ino, status.st_mtime_ns)
        return before.records.get(name) if version == self._versions.get(name) else None

    def _summarise(self, records: Mapping[str, Pin], file_names: Iterable[str]) -> PinnedBlocks:
        return PinnedBlocks(_unexpired(records).values())


class _Tombstones(_Folder[Tombstone, Purges]):
    """Beside one that is dated in the future, an empty file says by its name when that was seen."""

    def ahead(self) -> dict[str, Tombstone]:
        """Return the tombstones that are dated in the future."""
        now, listing = horizon(), self._refreshed()
        found = listing.records.items() if listing.summary.latest > now else ()
        return {name: it for name, it in found if it.purged_at > now}

    def note_ahead(self, seen_at: Mapping[str, int]) -> list[str]:
        """Let tombstones dated in the future bar only what was computed when they were seen, until their time comes.

        Return the ids of those that were not noted before.
        """
        new = sorted(seen_at.keys() - _seen_ahead(self._refreshed().file_names).keys()) if seen_at else []
        for name in new:
            self._layout.replace_file(self._path / f"{name}.{seen_at[name]}.ahead", b"")
        return new

    def _summarise(self, records: Mapping[str, Tombstone], file_names: Iterable[str]) -> Purges:
        return Purges.of(records, _seen_ahead(file_names))

    def _if_unreadable(self, path: Path) -> Tombstone | None:
        return _purge_of_everything(path)


class Records:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._last_valid: tuple[str, int, int, int] | None = None
        self.pins = _Pins(layout, layout.pins, Pin)
        self.tombstones = _Tombstones(layout, layout.tombstones, Tombstone)

    def namespace(self, namespace_id: str) -> Namespace | None:
        """Return a namespace, or None if its file is missing or damaged. The next save writes the file again."""
        with contextlib.suppress(*_UNREADABLE):
            path = self._layout.namespaces / f"{namespace_id}.json"
            namespace = Namespace.from_dict(json.loads(read_small_file(path, MAX_RECORD_BYTES)))
            if namespace.id == namespace_id:
                return namespace
        return None

    def namespaces(self) -> dict[str, Namespace]:
        found = (self.namespace(path.stem) for path in _record_files(self._layout.namespaces))
        return {namespace.id: namespace for namespace in found if namespace}

    def add_namespace(self, namespace: Namespace) -> bool:
        """Whether it is new."""
        path = self._layout.namespaces / f"{namespace.id}.json"
        with contextlib.suppress(*_UNREADABLE):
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
        paths = _record_files(self._layout.namespaces)
        if len(paths) > _EMPTY_NAMESPACES_KEPT and (known := in_use()) is not None:
            kept = known | {pin.namespace for pin in self.pins.all().values()}
            unused = sorted((path for path in paths if path.stem not in kept), key=lambda path: path.lstat().st_mtime)
            for path in unused[:-_EMPTY_NAMESPACES_KEPT]:
                path.unlink(missing_ok=True)

    def unreadable(self) -> list[Path]:
        namespaces = [path for path in _record_files(self._layout.namespaces) if self.namespace(path.stem) is None]
        return namespaces + self.pins.unreadable() + self.tombstones.unreadable()

    def replace_unreadable(self) -> None:
        """Deletes them. A valid tombstone takes the place of each damaged one, and bars as much as that one did."""
        for path in self.unreadable():
            if path.parent == self._layout.tombstones and (tombstone := _purge_of_everything(path)):
                self.tombstones.add(tombstone)
            path.unlink(missing_ok=True)


def _unexpired(pins: Mapping[str, Pin]) -> dict[str, Pin]:
    now = time.time_ns()
    return {name: pin for name, pin in pins.items() if pin.expires_at is None or pin.expires_at > now}


def _seen_ahead(file_names: Iterable[str]) -> dict[str, int]:
    notes = (_SEEN_AHEAD.fullmatch(name) for name in file_names if name.endswith(".ahead"))
    return dict(sorted((note[1], int(note[2])) for note in notes if note))


def _record_files(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(_file_names(folder)) if name.endswith(".json")]


def _file_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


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
