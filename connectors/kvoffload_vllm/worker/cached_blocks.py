"""Which stored blocks a worker's pages hold, and the keys under which it saved or loaded them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kvoffload.keys import Chain
from kvoffload.keys.hashing import TOKEN_BYTES
from kvoffload_vllm.identity.adapters import Claim


@dataclass(eq=False, slots=True)
class Keys:
    """The keys of one save or load. Those before `start` are its parent's, or each turn would keep a whole chain."""

    labels: Chain  # with only the hashes and tokens from `start` on
    claim: Claim | None
    start: int
    parent: "Keys | None"

    def goes_on_with(self, chain: Chain, claim: Claim | None, start: int) -> bool:
        """Whether this chain's blocks from `start` on follow these, with the same date and origin."""
        own = self.labels
        is_alike = (own.namespace, own.computed_at, own.origin) == (chain.namespace, chain.computed_at, chain.origin)
        return is_alike and self.claim == claim and self.start + len(own) == start

    def chain(self) -> Chain:
        pieces, stop = list[Chain](), self.start + len(self.labels)
        keys: Keys | None = self
        while keys:
            pieces.append(_between(keys.labels, 0, stop - keys.start))
            stop, keys = keys.start, keys.parent
        hashes = tuple(block_hash for piece in reversed(pieces) for block_hash in piece.hashes)
        has_tokens = all(piece.tokens is not None for piece in pieces)
        tokens = b"".join(piece.tokens or b"" for piece in reversed(pieces)) if has_tokens else None
        return replace(self.labels, hashes=hashes, tokens=tokens)


@dataclass(eq=False, slots=True)
class CachedBlock:
    keys: Keys
    group: int
    part: int
    depth: int
    hash: bytes
    ids: Sequence[int]  # of the engine's blocks
    was_held: bool = False  # so the engine has cached it, and writes to it no more


class CachedBlocks:
    """No two have an engine block in common, or a hash in one part."""

    def __init__(self) -> None:
        self._by_id: dict[int, CachedBlock] = {}
        self._by_hash: defaultdict[int, dict[bytes, CachedBlock]] = defaultdict(dict)  # for each part

    def __iter__(self) -> Iterator[CachedBlock]:
        return (block for blocks in self._by_hash.values() for block in blocks.values())

    def add(
        self, chain: Chain, claim: Claim | None, group: int, part: int, start: int, stop: int, ids: Sequence[int]
    ) -> list[CachedBlock]:
        before = chain.hashes[start - 1] if start else b""
        previous, each = self._by_hash[part].get(before), len(ids) // (stop - start)
        # A long answer goes on block by block.
        if previous and (keys := previous.keys).goes_on_with(chain, claim, start):
            keys.labels = _between(chain, keys.start, stop)
        else:
            parent = next((blocks[before].keys for blocks in self._by_hash.values() if before in blocks), None)
            first = start if parent else 0
            keys = Keys(_between(chain, first, stop), claim, first, parent)
        blocks = [
            CachedBlock(keys, group, part, depth, chain.hashes[depth], ids[at : at + each])
            for depth, at in zip(range(start, stop), range(0, len(ids), each), strict=True)
        ]
        self._by_hash[part].update((block.hash, block) for block in blocks)
        self._by_id.update((block_id, block) for block in blocks for block_id in block.ids)
        return blocks

    def remove(self, blocks: Iterable[CachedBlock]) -> None:
        for block in blocks:
            del self._by_hash[block.part][block.hash]
            for block_id in block.ids:
                del self._by_id[block_id]

    def with_ids(self, ids: Iterable[int]) -> list[CachedBlock]:
        """The blocks that lie in any of these engine blocks, each once."""
        return list(dict.fromkeys(filter(None, map(self._by_id.get, ids))))

    def with_hashes(self, part: int, hashes: Iterable[bytes]) -> list[CachedBlock]:
        return list(filter(None, map(self._by_hash[part].get, hashes)))


def consecutive(blocks: Iterable[CachedBlock]) -> Iterator[Sequence[CachedBlock]]:
    """Yield runs of neighbouring blocks that were stored together, each from its shallowest on."""
    together: defaultdict[Keys, list[CachedBlock]] = defaultdict(list)
    for block in blocks:
        together[block.keys].append(block)
    for alike in together.values():
        alike.sort(key=lambda block: block.depth)
        for _, run in itertools.groupby(enumerate(alike), lambda it: it[1].depth - it[0]):
            yield [block for _, block in run]


def _between(chain: Chain, start: int, stop: int) -> Chain:
    size = chain.namespace.block_tokens * TOKEN_BYTES
    tokens = None if chain.tokens is None else chain.tokens[start * size : stop * size]
    return replace(chain, hashes=chain.hashes[start:stop], tokens=tokens)
