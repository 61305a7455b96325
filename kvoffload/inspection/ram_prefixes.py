"""Lays the blocks that services hold in RAM over the disk's tree of prefixes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from kvoffload.inspection.tree import Node
from kvoffload.keys.hashing import HASH_BYTES

if TYPE_CHECKING:
    from kvoffload.service.protocol import ListedRun

_Key = tuple[str, bytes | None]  # a namespace and a block's hash


class _Block(NamedTuple):
    depth: int
    parent: bytes | None
    run: "ListedRun"


class _Path(NamedTuple):
    """The blocks from a prompt's first up to some block."""

    listed: str | None = None  # the longest listed prefix among them
    ram_blocks: int = 0


class RamPrefix(NamedTuple):
    id: str
    parent: str | None
    blocks: int
    ram_blocks: int
    run: "ListedRun"  # that it ends in


class RamPrefixes:
    """Give `count` each of the disk's prefixes, in the order of `tree.walk`, and then ask for `the_rest`."""

    def __init__(self, runs: Iterable["ListedRun"]) -> None:
        self._blocks: dict[_Key, _Block] = {}
        for run in runs:
            parent = run.parent
            for depth, at in enumerate(range(0, len(run.hashes), HASH_BYTES), run.start):
                block_hash = run.hashes[at : at + HASH_BYTES]
                self._blocks[run.source.namespace, block_hash], parent = _Block(depth, parent, run), block_hash
        self._children = Counter((name, block.parent) for (name, _), block in self._blocks.items())
        self._paths: dict[_Key, _Path] = {}  # to the blocks that are in RAM, or have a child there
        self._counts: dict[tuple[str, str], int] = {}  # of the disk's prefixes that have blocks in RAM

    def count(self, node: Node) -> int:
        """Return how many blocks of a prefix on disk are in RAM too."""
        if not self._blocks:
            return 0
        name, parent, blocks = node.header.namespace, node.parent.id if node.parent else None, node.blocks
        count = self._counts.get((name, parent or ""), 0)
        for header, first, stop in node.spans:
            for position in range(first, stop):
                count += (is_in_ram := (key := (name, header.hash_at(position))) in self._blocks)
                if is_in_ram or key in self._children:
                    self._paths[key] = _Path(node.id if header.depth + position + 1 == blocks else parent, count)
        if count:
            self._counts[name, node.id] = count
        return count

    def the_rest(self) -> Iterator[RamPrefix]:
        """Yield the prefixes whose last block only RAM has. Each ends where prompts part or end."""
        for key in sorted(self._blocks.keys() - self._paths.keys(), key=lambda key: (self._blocks[key].depth, key)):
            (name, block_hash), block = key, self._blocks[key]
            listed, count = self._paths.get((name, block.parent), _Path())
            if block_hash and self._children[key] != 1:
                yield RamPrefix(block_hash.hex(), listed, block.depth + 1, count + 1, block.run)
                listed = block_hash.hex()
            self._paths[key] = _Path(listed, count + 1)
