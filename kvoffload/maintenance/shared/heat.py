"""The fleet's hottest prefixes, from the lists that nodes publish."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvoffload.keys import Chain, Namespace
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.tiers.entry import Entry, Stretch
from kvoffload.tiers.shared import hot
from kvoffload.tiers.shared.link import Link

LISTS = 32  # replicas see much the same traffic, so the latest few speak for all

_Key = tuple[str, int | None, bytes]  # namespace, the part of a checkpoint, hash


class _Place(NamedTuple):
    root: bytes
    parent: bytes | None
    depth: int


class HotRange(NamedTuple):
    """The blocks of `chain` from `start` on, in these parts."""

    chain: Chain
    parts: list[int]
    start: int
    hits: int


class FleetHits:
    """The hits of each block, summed over the hot lists that the fleet's nodes have published."""

    def __init__(self, link: Link) -> None:
        self._hits: Counter[_Key] = Counter()
        self._places: dict[_Key, _Place] = {}
        for _, runs in hot.published(link, LISTS):
            for run in runs:
                parent = run.parent
                for depth, block_hash in enumerate(run.blocks(), start=run.depth):
                    key = (run.namespace, run.part, block_hash)
                    self._hits[key] += run.hits
                    self._places[key], parent = _Place(run.root, parent, depth), block_hash

    def with_hits(self, entry: Entry) -> Entry:
        """Return the entry with the hits that the lists give its blocks."""
        header = entry.header
        part = header.part if header.checkpoint else None
        hits = [self._hits[header.namespace, part, header.hash_at(position)] for position in range(entry.blocks)]
        ends = [end for end in range(1, len(hits)) if hits[end] != hits[end - 1]] + [len(hits)]
        return Entry(
            header, entry.payload_offset, tuple(Stretch(end, header.created_at, hits[end - 1]) for end in ends)
        )

    def stages(self, namespaces: Mapping[str, Namespace]) -> Iterator[HotRange]:
        """Yield the hot ranges of blocks, the most hit first, and each after those that it extends."""
        run: list[_Key] = []
        for key, hits in self._hits.most_common():
            if run and (run[-1], self._hits[run[-1]]) != ((*key[:2], self._places[key].parent), hits):
                yield from self._stage(namespaces, run)
                run = []
            run.append(key)
        yield from self._stage(namespaces, run) if run else ()

    def _stage(self, namespaces: Mapping[str, Namespace], run: list[_Key]) -> Iterator[HotRange]:
        (name, part, _), first = run[0], self._places[run[0]]
        if (namespace := namespaces.get(name)) is None:
            return
        # Checkpoints do not hang on each other, so above one only the root and its parent may be known.
        hashes, parent = [first.root, *[bytes(HASH_BYTES)] * first.depth][: first.depth], first.parent
        for depth in reversed(range(first.depth)):
            if parent is None:
                break
            hashes[depth], above = (
                parent,
                self._places.get((name, None, parent)) or self._places.get((name, part, parent)),
            )
            parent = above.parent if above else None
        specs = enumerate(namespace.parts)
        parts = [index for index, spec in specs if (spec.window is None if part is None else index == part)]
        if parts:
            yield HotRange(
                Chain(namespace, (*hashes, *(key[2] for key in run))), parts, first.depth, self._hits[run[0]]
            )
