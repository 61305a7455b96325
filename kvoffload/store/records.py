"""What cannot be derived from the packs, as one small JSON file each: namespaces, pins and purge tombstones."""

import contextlib
import functools
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec
from blake3 import blake3

from kvoffload.errors import DamageError, InputError
from kvoffload.keys import Chain, Namespace
from kvoffload.keys.file_digests import tick_seconds
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.store.disk.layout import Layout, read_small_file
from kvoffload.store.entry import Entry
from kvoffload.store.format.header import Header, label
from kvoffload.units import MIB, NS_PER_SECOND

MAX_RECORD_BYTES = 16 * MIB
_EMPTY_NAMESPACES_KEPT = 16
_UNREADABLE = (FileNotFoundError, DamageError, ValueError, msgspec.MsgspecError, RecursionError)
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

    @classmethod
    def of(cls, chain: Chain, label: str = "") -> "Pin":
        if not chain.hashes:
            raise InputError("the prompt is shorter than one block, so there is nothing to pin")
        return cls(chain.namespace.id, b"".join(chain.hashes), label, time.time_ns())

    @property
    def id(self) -> str:
        return blake3(self.namespace.encode() + self.hashes).hexdigest(length=16)


class Tombstone(msgspec.Struct, frozen=True):
    """Bars KV that was computed up to `purged_at` and has all the values in `match`."""

    match: dict[PurgeField, str]
    purged_at: int

    @property
    def id(self) -> str:
        return blake3(msgspec.json.encode(self, order="sorted")).hexdigest(length=16)


class PinnedBlocks:
    def __init__(self, pins: Iterable[Pin]) -> None:
        self._hashes: defaultdict[str, set[bytes]] = defaultdict(set)
        for pin in pins:
            starts = range(0, len(pin.hashes), HASH_BYTES)
            self._hashes[pin.namespace].update(pin.hashes[start : start + HASH_BYTES] for start in starts)

    def within(self, entry: Entry) -> int:
        """How many leading blocks of the pack are pinned."""
        pinned = self._hashes.get(entry.header.namespace, ())
        return next((at for at in range(entry.blocks) if entry.header.hash_at(at) not in pinned), entry.blocks)

    def leading(self, namespace_id: str, hashes: Sequence[bytes]) -> int:
        """How many of these blocks are pinned in a row."""
        pinned = self._hashes.get(namespace_id, ())
        return next((at for at, block_hash in enumerate(hashes) if block_hash not in pinned), len(hashes))


class Purges:
    """All tombstones, merged and filed so that checking a pack does not depend on how many there are."""

    def __init__(self, tombstones: Iterable[Tombstone]) -> None:
        # By the fields that they name, then by those fields' values: the latest purge.
        self._filed: defaultdict[tuple[PurgeField, ...], dict[tuple[str | None, ...], int]] = defaultdict(dict)
        for tombstone in tombstones:
            names = tuple(sorted(tombstone.match))
            latest, values = self._filed[names], tuple(tombstone.match[name] for name in names)
            latest[values] = max(tombstone.purged_at, latest.get(values, tombstone.purged_at))

    def cover(self, header: Header | Source) -> bool:
        fields = _purge_fields(header) if self._filed else {}
        return any(
            header.computed_at <= latest.get(values, -1)
            for names, latest in self._filed.items()
            for values in itertools.product(*(fields[name] for name in names))
        )

    @functools.cached_property
    def of_any_origin(self) -> "Purges":
        """The same, for KV that may have been computed on top of any origin's."""
        if not any("origin" in names for names in self._filed):
            return self
        return Purges(
            Tombstone({name: value or "" for name, value in zip(names, values, strict=True) if name != "origin"}, at)
            for names, latest in self._filed.items()
            for values, at in latest.items()
        )


class _Folder(Generic[_Record, _Summary]):
    """Files are named by their content's id, so each is read once, and the folder is listed only when it changes."""

    def __init__(
        self,
        layout: Layout,
        path: Path,
        kind: type[_Record],
        summarise: Callable[[Iterable[_Record]], _Summary],
        if_unreadable: Callable[[Path], _Record | None],
    ) -> None:
        self._layout, self._path, self._kind = layout, path, kind
        self._summarise, self._if_unreadable = summarise, if_unreadable
        self._first_seen = (0, 0)  # the folder's time, and when it was first seen
        self._state: tuple[int | None, dict[str, _Record], _Summary] = (None, {}, summarise(()))

    def all(self) -> dict[str, _Record]:
        return dict(self._refreshed()[1])

    def summary(self) -> _Summary:
        return self._refreshed()[2]

    def add(self, record: Pin | Tombstone) -> None:
        self._layout.replace_file(self._path / f"{record.id}.json", msgspec.json.encode(record))

    def remove(self, record_id: str) -> None:
        (self._path / f"{record_id}.json").unlink(missing_ok=True)

    def unreadable(self) -> list[Path]:
        return [path for path in _record_files(self._path) if self._read(path) is None and os.path.lexists(path)]

    def _read(self, path: Path) -> _Record | None:
        """None for damage. Any other failure is raised, since it may pass and says nothing of the content."""
        try:
            record = msgspec.json.decode(read_small_file(path, MAX_RECORD_BYTES), type=self._kind)
        except _UNREADABLE:
            return None
        return record if getattr(record, "id", None) == path.stem else None

    def _read_new(self, name: str) -> _Record | None:
        return self._read(path := self._path / f"{name}.json") or self._if_unreadable(path)

    def _is_settled(self, changed: int) -> bool:
        """A second change within one tick of the filesystem's clock would leave the folder's time as it is."""
        if (first_seen := self._first_seen)[0] != changed:
            first_seen = self._first_seen = (changed, time.monotonic_ns())
        age = max(time.time_ns() - changed, time.monotonic_ns() - first_seen[1])  # also if the clock was set back
        return age > tick_seconds(changed) * NS_PER_SECOND

    def _refreshed(self) -> tuple[int | None, dict[str, _Record], _Summary]:
        seen, known, summary = self._state
        try:
            changed = self._path.stat().st_mtime_ns
        except FileNotFoundError:
            return self._state
        if changed != seen:
            is_settled = self._is_settled(changed)
            found = ((name, known.get(name) or self._read_new(name)) for name in _record_names(self._path))
            records = {name: record for name, record in found if record is not None}
            summary = summary if records.keys() == known.keys() else self._summarise(records.values())
            self._state = (changed if is_settled else None, records, summary)
        return self._state


class Records:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._last_valid: tuple[str, int, int, int] | None = None
        self.pins = _Folder(layout, layout.pins, Pin, PinnedBlocks, lambda path: None)
        self.tombstones = _Folder(layout, layout.tombstones, Tombstone, Purges, _purge_of_everything)

    def namespace(self, namespace_id: str) -> Namespace | None:
        """None when its file is missing or damaged; the next save into it writes the file again."""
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

    def remove_namespaces(self, in_use: Callable[[], set[str]]) -> None:
        """Keeps the descriptions of those in use or pinned, and of the latest few others, which `explain` can name."""
        paths = _record_files(self._layout.namespaces)
        if len(paths) > _EMPTY_NAMESPACES_KEPT:
            kept = in_use() | {pin.namespace for pin in self.pins.all().values()}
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


def _record_files(folder: Path) -> list[Path]:
    return [folder / f"{name}.json" for name in _record_names(folder)]


def _record_names(folder: Path) -> list[str]:
    try:
        return [name.removesuffix(".json") for name in sorted(os.listdir(folder)) if name.endswith(".json")]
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
