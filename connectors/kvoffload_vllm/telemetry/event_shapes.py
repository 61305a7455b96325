"""Our blocks in the engine's own terms, so that a router cannot tell the events apart except by their medium."""

from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from kvoffload_vllm import versions

_KEEP_ALL_KV = ("full_attention", "mla_attention")


class EventShapes:
    """A stored block is usable in every KV group at once, so it is announced for one: the first that keeps all KV."""

    def __init__(self, manager: Any, block_tokens: int) -> None:
        kinds = manager.kv_cache_event_metadata
        self._group = next((index for index, (kind, _) in enumerate(kinds) if kind in _KEEP_ALL_KV), 0)
        self._kind, self._window = kinds[self._group]
        self._pool = manager.block_pool
        self._block_tokens = block_tokens
        self._event_tokens = manager.coordinator.single_type_managers[self._group].block_size
        self._lookahead = getattr(self._pool, "num_hash_lookahead_tokens", 0)

    def hashed_blocks(self, request: Any) -> int:
        """How many stored blocks the engine has hashes for."""
        return int(len(request.block_hashes) * self._pool.hash_block_size // self._block_tokens)

    def hashes(self, request: Any, block: int) -> tuple[Any, ...]:
        """Return the hashes of the engine's blocks within one stored block."""
        return tuple(self._hash_at(request, end) for end in self._ends(block, block + 1))

    def stored(self, request: Any, start: int, stop: int, medium: str) -> Any:
        first_token, ends = start * self._block_tokens, self._ends(start, stop)
        extra_keys, media_index = [], 0
        generate = getattr(self._pool, "generate_event_extra_keys", kv_cache_utils.generate_block_hash_extra_keys)
        for end in ends:
            keys, media_index = generate(request, end - self._event_tokens, end, media_index)
            extra_keys.append(keys)
        ahead = [list(request.all_token_ids[end : end + self._lookahead]) for end in ends] if self._lookahead else None
        lora = request.lora_request
        return BlockStored(
            block_hashes=[self._hash_at(request, end) for end in ends],
            parent_block_hash=self._hash_at(request, first_token) if start else None,
            token_ids=list(request.all_token_ids[first_token : ends[-1]]),
            block_size=self._event_tokens,
            lora_id=lora.adapter_id if lora else None,
            lora_name=lora.name if lora else None,
            extra_keys=versions.event_extra_keys(extra_keys),
            medium=medium,
            group_idx=self._group,
            kv_cache_spec_kind=self._kind,
            kv_cache_spec_sliding_window=self._window,
            **({"lookahead_token_ids": ahead} if ahead else {}),
        )

    def removed(self, hashes: list[Any], medium: str) -> Any:
        return BlockRemoved(block_hashes=hashes, medium=medium, group_idx=self._group)

    def _ends(self, start: int, stop: int) -> range:
        step = self._event_tokens
        return range(start * self._block_tokens + step, stop * self._block_tokens + 1, step)

    def _hash_at(self, request: Any, end: int) -> Any:
        return kv_cache_utils.maybe_convert_block_hash(request.block_hashes[end // self._pool.hash_block_size - 1])
