"""The engine's KV groups, and how their blocks line up with stored blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvoffload.connector.refusals import UnsupportedError

KINDS = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "sliding",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "recurrent",
}


@dataclass(frozen=True)
class Group:
    """A stored block covers the same tokens in every group, which is one or more of the engine's blocks."""

    index: int
    kind: str
    engine_tokens: int  # in one engine block
    span: int  # engine blocks that cover one stored block
    reach: int | None  # how many tokens before a hit's end it still reads, if not all

    @property
    def window(self) -> int | None:
        return None if self.reach is None else -(-self.reach // (self.engine_tokens * self.span))

    @property
    def kept(self) -> int:
        """How many engine blocks at the end of each stored block any hit can read. The others are not stored."""
        return self.span if self.reach is None else min(self.span, -(-self.reach // self.engine_tokens))

    def positions(self, start: int, stop: int) -> Sequence[int]:
        """Where these stored blocks lie in a request's block table."""
        if self.kept == self.span:
            return range(start * self.span, stop * self.span)
        ends = range((start + 1) * self.span, (stop + 1) * self.span, self.span)
        return [position for end in ends for position in range(end - self.kept, end)]


def read_groups(config: Any, cache_config: Any, cache_manager: Any) -> list[Group]:
    """Describe the groups of vLLM's `KVCacheManager`, or raise `UnsupportedError`."""
    _check_engine(config, cache_manager.block_pool)
    managers = cache_manager.coordinator.single_type_managers
    if not managers:
        raise UnsupportedError("this model has no KV cache")
    block_tokens = math.lcm(*(manager.block_size for manager in managers))
    groups = []
    for index, manager in enumerate(managers):
        # By exact class: a subclass frees or reuses blocks by rules of its own.
        kind = KINDS.get(type(manager).__name__)
        if kind is None or index not in cache_config.prefix_cacheable_group_ids:
            raise UnsupportedError(
                f"KV group {index} is of a kind that kvoffload cannot restore ({type(manager).__name__})"
            )
        if kind == "recurrent" and not config.cache_config.enable_prefix_caching:
            raise UnsupportedError("vLLM keeps recurrent state at block boundaries only with --enable-prefix-caching")
        groups.append(Group(index, kind, manager.block_size, block_tokens // manager.block_size, _reach(kind, manager)))
    return groups


def _check_engine(config: Any, pool: Any) -> None:
    if type(pool).__name__ == "ElasticBlockPool":
        raise UnsupportedError("kvcached manages this engine's blocks and may unmap one while it is being copied")
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise UnsupportedError("prefill context parallelism is not supported")
    # vLLM turns both off where attention is not causal, and for kernels that cannot go on from a prefix.
    if not (config.cache_config.enable_prefix_caching or config.scheduler_config.enable_chunked_prefill):
        raise UnsupportedError("prefix caching and chunked prefill are both off, so a prompt may have to run whole")


def _reach(kind: str, manager: Any) -> int | None:
    if kind == "full":
        return None
    if kind == "chunked":
        return int(manager.attention_chunk_size)
    far = 1 << 40
    return max(1, int(far - manager.get_num_skipped_tokens(far)))
