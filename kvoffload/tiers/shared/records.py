"""The small objects beside the packs: namespaces, tombstones, and the stamp that nodes poll."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from kvoffload.keys import Namespace
from kvoffload.tiers.record_folder import MAX_RECORD_BYTES
from kvoffload.tiers.records import Tombstone
from kvoffload.tiers.shared import names
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.storage import Listed, SharedError
from kvoffload.units import NS_PER_SECOND

_Record = TypeVar("_Record")
_TICK_NS = NS_PER_SECOND // 100  # of a filesystem's clock
_MALFORMED = (ValueError, msgspec.MsgspecError, RecursionError)


def read_whole(link: Link, name: str) -> bytes | None:
    found = link.read(name, 0, MAX_RECORD_BYTES)
    return None if found is None else bytes(found.data)


def decoded(data: bytes | None, kind: type[_Record]) -> _Record | None:
    with contextlib.suppress(*_MALFORMED):
        return msgspec.json.decode(data or b"", type=kind)
    return None


def listed(link: Link, folder: str) -> dict[str, Listed]:
    """Return a folder's records by id."""
    return {record_id: item for item in link.list(folder) if (record_id := names.record_id(item.name))}


def read_namespace(link: Link, namespace_id: str) -> Namespace | None:
    """Return a namespace, or None if it is missing or damaged. A node that uploads into it writes it again."""
    data = read_whole(link, names.record(names.NAMESPACES, namespace_id))
    with contextlib.suppress(*_MALFORMED):
        namespace = Namespace.from_dict(json.loads(data or b""))
        return namespace if namespace.id == namespace_id else None
    return None


def read_namespaces(link: Link) -> dict[str, Namespace]:
    found = link.stream(lambda namespace_id: read_namespace(link, namespace_id), listed(link, names.NAMESPACES))
    return {namespace_id: namespace for namespace_id, namespace in found if namespace}


def add_namespace(link: Link, namespace: Namespace) -> None:
    if read_namespace(link, namespace.id) is None:
        link.replace(names.record(names.NAMESPACES, namespace.id), json.dumps(namespace.to_dict(), indent=1).encode())


def clock_offset(link: Link) -> tuple[int, int]:
    """The least and the most by which the tier's clock is ahead of this machine's, in ns."""
    probe, before = os.urandom(16).hex(), time.time_ns()
    link.replace(name := f"{names.INCOMING}/{probe}", b"clock")
    after, item = time.time_ns(), listed(link, names.INCOMING).get(probe)
    with contextlib.suppress(SharedError):  # then `gc` takes it
        link.delete([name])
    if item is None:
        return 0, 0
    earliest = int(item.created_at * NS_PER_SECOND)
    latest = end_of_second(item) if item.created_at.is_integer() else earliest + _TICK_NS
    return earliest - _TICK_NS - after, latest - before


def end_of_second(item: Listed) -> int:
    """S3 gives whole seconds."""
    return int(item.created_at + 1) * NS_PER_SECOND


def add_tombstones(link: Link, tombstones: Iterable[Tombstone]) -> None:
    def write(tombstone: Tombstone) -> None:
        link.replace(names.record(names.TOMBSTONES, tombstone.id), msgspec.json.encode(tombstone))

    if link.each(write, list(tombstones)):
        wake_nodes(link)


def wake_nodes(link: Link) -> None:
    """Have each node read the tombstones and the controls at its next poll."""
    link.replace(names.PURGES, os.urandom(16).hex().encode())


def read_token(link: Link, name: str, *, may_create: bool) -> str | None:
    """Return an object of random text, which the first node that may write creates."""
    if (token := read_whole(link, name)) is None and may_create:
        with contextlib.suppress(SharedError):
            link.create(name, os.urandom(16).hex().encode())
            token = read_whole(link, name)
    return None if token is None else token.decode(errors="replace")
