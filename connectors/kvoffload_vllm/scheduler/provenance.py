"""Where the KV in each of the engine's blocks came from.

A request may start from blocks in the engine's own prefix cache. What it computes is saved only if this connector saw
every one of those computed or loaded them itself, and it counts as being as old as the oldest of them.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvoffload_vllm.groups import Group
from kvoffload_vllm.scheduler.purges import Labels, Purged


@dataclass(eq=False)
class Origin:
    """One request's loading or computing. Compared by identity."""

    computed_at: int
    # How far steps have really filled its blocks. Under the priority policy vLLM may cache a block for a step, and
    # then preempt the request before that step runs.
    filled_tokens: int
    labels: Labels | None
    is_purged: bool = False
    sent_blocks: int = 0  # leading full-attention blocks of its chain that are stored or on their way
    sent_at: float = 0.0


class Provenance:
    """A block has an origin from the step that fills it until the engine hands it out again, and then none."""

    def __init__(self, pool: Any) -> None:
        self._origins: dict[int, Origin] = {}
        self._pool = pool
        allocate = pool.get_new_blocks

        # No connector hook reports an allocation, and a block that was freed, evicted or reset is used only after one.
        def allocate_and_forget(*args: Any, **kwargs: Any) -> Any:
            blocks = allocate(*args, **kwargs)
            for block in blocks:
                self._origins.pop(block.block_id, None)
            return blocks

        pool.get_new_blocks = allocate_and_forget

    def of(self, block_id: int) -> Origin | None:
        return self._origins.get(block_id)

    def claim(self, block_ids: Iterable[int], origin: Origin) -> None:
        """Blocks that already have an origin keep it."""
        for block_id in block_ids:
            self._origins.setdefault(block_id, origin)

    def take_over(self, block_ids: Iterable[int], origin: Origin) -> None:
        """For the blocks that a request starts to write to. The first may be its copy of a partly filled one."""
        self._origins.update(dict.fromkeys(block_ids, origin))

    def copy(self, source_id: int, destination_id: int) -> None:
        if origin := self._origins.get(source_id):
            self._origins.setdefault(destination_id, origin)

    def evict(self, purged: Purged) -> None:
        """Take what a purge may cover out of the engine's prefix cache. Requests that hold those blocks run on."""
        for origin in set(self._origins.values()):
            origin.is_purged |= purged.may_cover(origin.labels)
        kept = {block_id for block_id, origin in self._origins.items() if not origin.is_purged}
        cached = {block.block_id for block in self._pool.blocks if block.block_hash is not None}
        self._pool.evict_blocks(cached - kept)

    def oldest(self, tables: Sequence[Sequence[Any]], groups: Sequence[Group], tokens: int) -> int | None:
        """When the oldest KV of a request's first tokens was computed, or None if some is of unknown origin."""
        oldest = time.time_ns()
        for group, table in zip(groups, tables, strict=True):
            size = group.engine_tokens
            for start, block in zip(range(0, tokens, size), table, strict=False):
                if not block.is_null:
                    origin = self._origins.get(block.block_id)
                    if origin is None or origin.filled_tokens < min(start + size, tokens):
                        return None
                    oldest = min(oldest, origin.computed_at)
        return oldest
