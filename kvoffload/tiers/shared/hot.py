"""The list of its hottest blocks that each node publishes, for new nodes to warm up from. It holds keys only."""

import contextlib
import heapq
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec

from kvoffload.format.header import PackId
from kvoffload.keys import KEY_SCHEMA
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.policy.heat import heat
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.shared import names, records
from kvoffload.tiers.shared.link import Link

MAX_BLOCKS = 16384


class HotRun(msgspec.Struct, frozen=True, array_like=True):
    """Blocks that share a history. `part` is set for checkpoints; any other run stands for all full-attention parts."""

    namespace: PackId
    part: Annotated[int, msgspec.Meta(ge=0)] | None
    root: bytes
    parent: bytes | None
    depth: Annotated[int, msgspec.Meta(ge=0, lt=2**24)]
    hashes: bytes
    hits: int

    def blocks(self) -> list[bytes]:
        return [self.hashes[at : at + HASH_BYTES] for at in range(0, len(self.hashes), HASH_BYTES)]


def hottest(catalog: Catalog) -> list[HotRun]:
    """The hottest first, so each run comes after those that it extends."""
    runs, blocks = [], 0
    for _, run in heapq.nlargest(MAX_BLOCKS // 4, _ranked_runs(catalog), key=lambda ranked: ranked[0]):
        if (blocks := blocks + len(run.hashes) // HASH_BYTES) > MAX_BLOCKS:
            break
        runs.append(run)
    return runs


def publish(link: Link, node: str, runs: Sequence[HotRun]) -> None:
    link.replace(f"{names.HOT}/{node}", msgspec.msgpack.encode(runs))


def published(link: Link, most: int | None = None) -> Iterator[tuple[str, list[HotRun]]]:
    """The lists of this many nodes, the latest first. A damaged one counts as empty."""

    def read(node: str) -> list[HotRun]:
        data = records.read_whole(link, f"{names.HOT}/{node}")
        with contextlib.suppress(ValueError, msgspec.MsgspecError):
            return msgspec.msgpack.decode(data or b"", type=list[HotRun])
        return []

    lists = records.listed(link, names.HOT)
    return link.stream(read, sorted(lists, key=lambda node: -lists[node].created_at)[:most], batch=32)


def _ranked_runs(catalog: Catalog) -> Iterator[tuple[bytes, HotRun]]:
    leads = {
        namespace.id: next((index for index, part in enumerate(namespace.parts) if part.window is None), None)
        for namespace in catalog.records.namespaces().values()
    }
    purges, pins = catalog.records.tombstones.summary(), catalog.records.pins.summary()
    for entry in catalog.entries():
        header, first = entry.header, 0
        is_listed = header.checkpoint or header.part == leads.get(header.namespace)
        if not is_listed or header.key_schema != KEY_SCHEMA or purges.cover(header):
            continue
        pinned = pins.within(entry)
        for stop, used_at, hits in entry.split_at(pinned):
            parent = header.hash_at(first - 1) if first else header.parent
            hashes = header.hashes[first * HASH_BYTES : stop * HASH_BYTES]
            part = header.part if header.checkpoint else None
            run = HotRun(header.namespace, part, header.root, parent, header.depth + first, hashes, hits)
            depth = run.depth + header.checkpoint  # after the blocks that it goes with
            yield heat(hits=hits, used_at=used_at, depth=depth, is_pinned=stop <= pinned), run
            first = stop
