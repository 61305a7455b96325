"""The shared tier's objects in Valkey or Redis.

An object is one hash, so the server evicts it whole. Its bytes lie in numbered fields, of which one command moves
only a few. A large object is written under a name in `incoming`, and renamed once it is complete.
"""

import itertools
import math
import os
import struct
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from kvoffload.tiers.shared import names
from kvoffload.tiers.shared.storage import ROOT, Hazard, Listed, Operation, SharedError, Slice, Storage
from kvoffload.tiers.shared.valkey_client import Client, Command, NoSuchKeyError, OutOfMemoryError
from kvoffload.tiers.shared.valkey_durability import persist
from kvoffload.units import KIB, MIB

EXPIRY_SECONDS = 30 * 86400
VALUE_BYTES = 256 * KIB - 64  # with the server's own header, it then fits a size class of its allocator
FIRST_VALUE_BYTES = 16 * KIB  # holds a pack's header, which is all that a lookup reads
VALUES_PER_COMMAND = MIB // VALUE_BYTES

# Only keys with an expiry are evicted under the volatile-* policies.
_EXPIRING = (names.PACKS, names.HOT, names.INCOMING)
# Nodes list these all the time, and a SCAN would go through every key of the server. So a set holds their names.
_INDEXED = (names.TOMBSTONES, names.NAMESPACES, names.NODES)
_ATTEMPTS = 3
_LONGEST_EXPIRY_SECONDS = 2**31
_META, _META_FIELD = struct.Struct("<8sQd"), "meta"


class _Meta(NamedTuple):
    version: bytes  # random, so that a reader notices an object that is replaced between two commands
    size: int
    created_at: float


class Valkey(Storage):
    PERMISSIONS: ClassVar[Mapping[Operation, str]] = {
        "create": "+time +multi +exec +hset +hlen +expire +persist +rename +renamenx +sadd +unlink",
        "read": "+info +hmget",
        "list": "+scan +smembers +hmget",
        "delete": "+unlink +srem",
    }

    def __init__(self, url: str, prefix: str) -> None:
        self._client, self._root = Client(url), f"{prefix}/{ROOT}/".lstrip("/")

    def read(self, name: str, start: int, stop: int) -> Slice | None:
        for _ in range(_ATTEMPTS):
            try:
                return self._read(self._key(name), start, stop)
            except _ReplacedError:
                continue
        raise SharedError("an object is replaced faster than it can be read")

    def create(self, name: str, data: bytes) -> bool:
        return self._write(name, data, "RENAMENX")

    def replace(self, name: str, data: bytes) -> None:
        self._write(name, data, "RENAME")

    def delete(self, names: Sequence[str]) -> None:
        unlisted = [("SREM", self._key(_folder(name)), name) for name in names if _folder(name) in _INDEXED]
        self._client.pipeline([*unlisted, *(("UNLINK", self._key(name)) for name in names)])

    def list(self, folder: str) -> Iterator[Listed]:
        seen: set[str] = set()
        for page in self._names(folder):
            fresh = sorted(set(page) - seen)
            seen.update(fresh)
            replies = self._client.pipeline([("HMGET", self._key(name), _META_FIELD) for name in fresh])
            metas = ((name, _decoded(stored)) for name, (stored,) in zip(fresh, replies, strict=True) if stored)
            yield from (Listed(name, meta.size, meta.created_at) for name, meta in metas)

    def sync(self) -> None:
        """The server keeps writes in order, so no deletion outlasts what was created before it."""

    def make_durable(self) -> None:
        persist(self._client)

    def hazards(self) -> Sequence[Hazard]:
        return tuple(dict.fromkeys(filter(None, map(_memory_hazard, self._client.info("memory")))))

    def _key(self, name: str) -> str:
        return f"{self._root}{name}{{{_hash_tag(name)}}}"

    def _names(self, folder: str) -> Iterator[Sequence[str]]:
        if folder in _INDEXED:
            yield [name.decode(errors="replace") for name in self._client.call("SMEMBERS", self._key(folder))]
            return
        if folder == names.KEYS:  # a namespace has at most one
            yield from (
                [it.replace(names.NAMESPACES, folder, 1) for it in page] for page in self._names(names.NAMESPACES)
            )
            return
        for keys in self._client.scan(f"{self._root}{folder}/*}}"):
            yield [key.decode(errors="replace").removeprefix(self._root).rpartition("{")[0] for key in keys]

    def _read(self, key: str, start: int, stop: int) -> Slice | None:
        stored, head = self._client.call("HMGET", key, _META_FIELD, "0")
        if stored is None and head is None:
            return None
        meta, head = _decoded(stored), (head or b"")[:FIRST_VALUE_BYTES]
        if (stop := min(stop, meta.size)) <= max(start, FIRST_VALUE_BYTES):
            return Slice(memoryview(head)[start:stop], meta.size)
        first, last = _value_at(start), _value_at(stop - 1)
        base, stamp = _offset(first), memoryview(bytearray(_META.size))
        out, end = np.empty(_offset(last + 1) - base, np.uint8).data, base if first else len(head)
        out[: end - base] = head[: end - base]
        for group in range(max(1, first), last + 1, VALUES_PER_COMMAND):
            numbers = range(group, min(group + VALUES_PER_COMMAND, last + 1))
            rooms = {str(it): out[_offset(it) - base : _offset(it + 1) - base] for it in numbers}
            has_stamp, *lengths = self._client.read_fields(key, {_META_FIELD: stamp, **rooms})
            if not has_stamp or stamp != stored:
                raise _ReplacedError
            for number, length in zip(numbers, lengths, strict=True):
                end += length if end == _offset(number) else 0  # an unfinished or damaged one ends at its first gap
        return Slice(out[start - base : min(stop, end) - base], meta.size)

    def _write(self, name: str, data: bytes, rename: str) -> bool:
        view = memoryview(data)
        seconds, microseconds = map(int, self._client.call("TIME"))
        fields: list[Command] = [(_META_FIELD, _META.pack(os.urandom(8), len(data), seconds + microseconds / 1e6))]
        fields += [(str(it), view[_offset(it) : _offset(it + 1)]) for it in range(_value_at(len(data) - 1) + 1)]
        for _ in range(_ATTEMPTS):
            aside = self._key(f"{names.INCOMING}/{_hash_tag(name)}{os.urandom(14).hex()}")
            try:
                return self._publish(name, aside, fields, rename)
            except NoSuchKeyError:  # it was evicted on the way
                continue
            except OutOfMemoryError:
                self._client.call("UNLINK", aside)  # or the server would stay full
                raise
        raise SharedError("the server evicts each upload before it is complete: raise its maxmemory")

    def _publish(self, name: str, aside: str, fields: Sequence[Command], rename: str) -> bool:
        # With a shorter expiry than the packs', volatile-ttl would evict every upload before it is complete.
        folder, ttl = _folder(name), math.ceil(min(self.ttl, _LONGEST_EXPIRY_SECONDS))
        expire = ("EXPIRE", aside, str(max(ttl, EXPIRY_SECONDS)))
        groups = (fields[at : at + VALUES_PER_COMMAND] for at in range(0, len(fields), VALUES_PER_COMMAND))
        steps: list[Command] = [("HSET", aside, *itertools.chain(*group)) for group in groups]
        if len(steps) > 1:
            counts = [self._client.pipeline([step, expire, ("HLEN", aside)], is_atomic=True)[-1] for step in steps]
            if counts[-1] != len(fields):  # after an eviction, the later fields began a new hash
                self._client.call("UNLINK", aside)
                raise NoSuchKeyError
            steps.clear()
        if ttl and folder == names.PACKS:
            expire = ("EXPIRE", aside, str(ttl))
        steps.append(expire if folder in _EXPIRING else ("PERSIST", aside))
        steps += [("SADD", self._key(folder), name)] if folder in _INDEXED else []
        steps += [(rename, aside, self._key(name)), ("UNLINK", aside)]
        return bool(self._client.pipeline(steps, is_atomic=True)[-2])


class _ReplacedError(Exception):
    """An object was replaced or evicted between two of the commands that read it."""


def _folder(name: str) -> str:
    return name.partition("/")[0]


def _hash_tag(name: str) -> str:
    """Return the tag that puts an object, its index and its name in `incoming` on one node of a cluster."""
    folder, _, rest = name.partition("/")
    if folder == names.INCOMING:
        return rest[:4]
    return f"{zlib.crc32((folder if folder in _INDEXED else name).encode()) & 0xFFFF:04x}"


def _offset(number: int) -> int:
    """Return where in its object the value with this number begins."""
    return FIRST_VALUE_BYTES + (number - 1) * VALUE_BYTES if number else 0


def _value_at(position: int) -> int:
    return 0 if position < FIRST_VALUE_BYTES else 1 + (position - FIRST_VALUE_BYTES) // VALUE_BYTES


def _decoded(stored: bytes | None) -> _Meta:
    """A damaged object counts as empty and new, so that a pack is deleted and a tombstone bars all before it."""
    meta = _Meta(*_META.unpack(stored)) if stored and len(stored) == _META.size else None
    return meta if meta and 0 <= meta.created_at < 2**33 and meta.size < 2**32 else _Meta(b"", 0, time.time())


def _memory_hazard(memory: Mapping[str, str]) -> Hazard | None:
    policy, remedy = memory.get("maxmemory_policy", ""), "set maxmemory, and maxmemory-policy to volatile-lru"
    if memory.get("maxmemory") == "0":
        return Hazard("the server has no maxmemory, so packs fill its machine's memory", remedy)
    if policy.startswith("allkeys"):
        return Hazard(f"with maxmemory-policy {policy}, the server may evict tombstones and lose purges", remedy)
    if policy == "noeviction":
        return Hazard("with maxmemory-policy noeviction, a full server takes no more packs or purges", remedy)
    return None
