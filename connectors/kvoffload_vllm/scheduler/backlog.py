"""The scheduler's share in saves that workers have put off: it keeps the engine stepping, and their blocks intact.

It holds no reference to a block, which would make a reset of the engine's cache fail, and sleep with it.
"""

import time
from collections.abc import Iterable
from typing import Any

from kvoffload_vllm import elastic
from kvoffload_vllm.messages import BacklogChange
from kvoffload_vllm.scheduler.provenance import Provenance

IDLE_SECONDS = 60.0  # the longest that an engine with no request steps on


class Backlog:
    def __init__(self, pool: Any, provenance: Provenance) -> None:
        self._pool, self._provenance = pool, provenance
        self._ranks: set[int] = set()
        self._held: dict[int, None] = {}  # its blocks that no request has freed yet, in the order of copying
        self._grew_at = 0.0

    @property
    def needs_steps(self) -> bool:
        is_alive = bool(self._ranks) and not self._provenance.distrusts_all
        return is_alive and time.monotonic() < self._grew_at + IDLE_SECONDS

    def apply(self, changes: Iterable[BacklogChange]) -> None:
        for rank, block_ids in changes:
            if block_ids:
                self._ranks.add(rank)
                self._held.update(dict.fromkeys(block_ids))
                self._grew_at = time.monotonic()
            else:
                self._ranks.discard(rank)
        if not self._ranks:
            self._held.clear()

    def delay_block_reuse(self) -> None:
        """The engine hands out freed blocks that it has not cached before all others. Send ours to the back."""
        if elastic.is_elastic(self._pool):  # which has released them already
            self._held.clear()
        if freed := [block for block in map(self._pool.blocks.__getitem__, self._held) if not block.ref_cnt]:
            for block in freed:
                del self._held[block.block_id]
            uncached = [block for block in reversed(freed) if block.block_hash is None and not block.is_null]
            self._pool.touch(uncached)
            self._pool.unpin_blocks(uncached, lambda block: None)
