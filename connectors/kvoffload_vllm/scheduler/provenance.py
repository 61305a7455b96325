"""Where the KV in each of the engine's blocks came from.

A request may start from blocks in the engine's own prefix cache. What it computes is saved only if this connector saw
every one of those computed or loaded them itself, and it counts as being as old as the oldest of them.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvoffload.connector.purges import EVERYTHING
from kvoffload.tiers.records import Labels, Purges
from kvoffload_vllm import elastic, hooks
from kvoffload_vllm.groups import Group, with_tables
from kvoffload_vllm.hooks import Around


def owner_of(request: Any) -> tuple[object, ...]:
    """Requests that differ in this share no KV. vLLM 0.30's hashes miss the path, and take a name for a salt."""
    lora = request.lora_request
    return lora and (lora.lora_name, lora.lora_path), request.cache_salt or None


@dataclass(eq=False)
class Producer:
    """One request's loading or computing. Compared by identity."""

    computed_at: int
    # How far steps have really filled its blocks. Under the priority policy vLLM may cache a block for a step, and
    # then preempt the request before that step runs.
    filled_tokens: int
    labels: Labels | None
    owner: tuple[object, ...]  # as `owner_of` gives it
    has_loaded: bool = False  # and not computed
    is_purged: bool = False
    has_private_kv: bool = False  # that must not be stored, and that a partly filled page of its may hold
    sent_blocks: int = 0  # leading full-attention blocks of its chain that are stored or on their way
    sent_at: float = 0.0


class Provenance:
    """A block has a producer from the step that fills it until the engine hands it out again or unmaps it."""

    def __init__(self, pool: Any) -> None:
        self._producers: dict[int, Producer] = {}
        self._pool = pool
        self._reused: list[int] | None = []
        self._evicted: list[int] = []

        # No connector hook reports an allocation, and a block that was freed, evicted or reset is used only after one.
        def allocate_and_forget(allocate: Around, *args: Any, **kwargs: Any) -> Any:
            blocks = allocate(*args, **kwargs)
            self._forget([block.block_id for block in blocks])
            return blocks

        def reset_and_note(reset: Around, *args: Any, **kwargs: Any) -> Any:
            if is_reset := reset(*args, **kwargs):
                self.distrust_all()
            return is_reset

        hooks.wrap("BlockPool.get_new_blocks", allocate_and_forget, pool)
        hooks.wrap("BlockPool.reset_prefix_cache", reset_and_note, pool)
        if elastic.is_elastic(pool):
            elastic.watch_releases(pool, self._forget)

    @property
    def distrusts_all(self) -> bool:
        return self._reused is None

    def distrust_all(self) -> None:
        """Count every block as reused, so that none is copied for a save that was planned before now."""
        self._reused = None

    def take_reused(self) -> list[int] | None:
        """The blocks that may be written again since the last call, or None for all."""
        reused, self._reused = self._reused, []
        return reused

    @property
    def has_evicted(self) -> bool:
        return bool(self._evicted)

    def take_evicted(self) -> list[int]:
        """The blocks that `evict` has covered since the last call, also those that requests still hold."""
        evicted, self._evicted = self._evicted, []
        return evicted

    def untold_changes(self) -> list[int] | None:
        """What `take_reused` and `take_evicted` would return now."""
        return None if self._reused is None else [*self._reused, *self._evicted]

    def of(self, block_id: int) -> Producer | None:
        return self._producers.get(block_id)

    def claim(self, block_ids: Iterable[int], producer: Producer) -> None:
        """Blocks that already have a producer keep it."""
        for block_id in block_ids:
            self._producers.setdefault(block_id, producer)

    def take_over(self, block_ids: Iterable[int], producer: Producer) -> None:
        """Record the producer of the blocks that a request starts to write. The first may be a partly filled copy."""
        self._producers.update(dict.fromkeys(block_ids, producer))

    def note_overwritten(self, block_ids: Iterable[int]) -> None:
        """These blocks keep their producer, but a save that was planned in an earlier step must not copy them."""
        if self._reused is not None:
            self._reused += block_ids

    def copy(self, source_id: int, destination_id: int) -> None:
        self.note_overwritten([source_id])  # a recurrent state may be copied aside so that its request can write on
        if producer := self._producers.get(source_id):
            self._producers.setdefault(destination_id, producer)

    def evict(self, purged: Purges) -> None:
        """Take what a purge may cover out of the engine's prefix cache. Requests that hold those blocks run on."""
        for producer in set(self._producers.values()):
            producer.is_purged |= purged.may_cover(producer.labels)
        kept = {block_id for block_id, producer in self._producers.items() if not producer.is_purged}
        cached = {block.block_id for block in self._pool.blocks if block.block_hash is not None}
        self._pool.evict_blocks(cached - kept)
        self._evicted = list({*self._evicted, *(self._producers.keys() - kept), *(cached - kept)})

    def disown(self, block_ids: Iterable[int]) -> None:
        """These blocks are written by a request whose KV is not to be built on."""
        for block_id in block_ids:
            self._producers.pop(block_id, None)

    def disown_all(self) -> None:
        """The weights have changed: no KV so far, nor what running requests add to it, is any later request's own."""
        self.evict(EVERYTHING)
        self.distrust_all()
        for producer in self._producers.values():
            producer.owner = ()

    def oldest(
        self, tables: Sequence[Sequence[Any]], groups: Sequence[Group], tokens: int, owner: tuple[object, ...]
    ) -> int | None:
        """Return when the oldest KV of a request's first tokens was computed, or None if some may not be its own."""
        oldest = time.time_ns()
        for group, table in with_tables(groups, tables):
            size = group.engine_tokens
            for start, block in zip(range(0, tokens, size), table, strict=False):
                if not block.is_null:
                    producer = self._producers.get(block.block_id)
                    if (
                        producer is None
                        or producer.owner != owner
                        or producer.filled_tokens < min(start + size, tokens)
                    ):
                        return None
                    oldest = min(oldest, producer.computed_at)
        return oldest

    def _forget(self, block_ids: Sequence[int]) -> None:
        for block_id in block_ids:
            self._producers.pop(block_id, None)
        self.note_overwritten(block_ids)
