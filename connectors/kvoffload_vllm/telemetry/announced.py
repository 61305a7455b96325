"""The blocks that routers have been told of, as a forest of prefixes. A block is withdrawn only after its children."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Block:
    engine_hashes: tuple[Any, ...]
    our_hash: bytes
    parent: "Block | None"
    epoch: int  # of the last announcement
    children: int = 0


class Announced:
    def __init__(self) -> None:
        self._blocks: dict[Any, Block] = {}  # by their last engine hash
        self._leaves: OrderedDict[Block, None] = OrderedDict()  # the longest unchanged first

    def __len__(self) -> int:
        return len(self._blocks)

    def find(self, engine_hashes: tuple[Any, ...]) -> Block | None:
        return self._blocks.get(engine_hashes[-1])

    def add(self, block: Block) -> Block:
        self._blocks[block.engine_hashes[-1]] = block
        self._leaves[block] = None
        if block.parent:
            block.parent.children += 1
            self._leaves.pop(block.parent, None)
        return block

    def leaves(self) -> list[Block]:
        return list(self._leaves)

    def oldest_leaf(self) -> Block:
        return next(iter(self._leaves))

    def path(self, leaf: Block) -> list[Block]:
        """Return the blocks from the root to a leaf, or none if it is a leaf no more."""
        path, block = [], leaf if leaf in self._leaves else None
        while block:
            path.append(block)
            block = block.parent
        return path[::-1]

    def cut(self, path: list[Block], keep: int) -> list[Any]:
        """Drop a path's blocks after the first `keep`, short of any that another path needs. Gives their hashes."""
        dropped: list[Any] = []
        for block in reversed(path[keep:]):
            if block.children:
                break
            del self._blocks[block.engine_hashes[-1]], self._leaves[block]
            dropped += reversed(block.engine_hashes)
            if parent := block.parent:
                parent.children -= 1
                if not parent.children:
                    self._leaves[parent] = None
        return dropped
