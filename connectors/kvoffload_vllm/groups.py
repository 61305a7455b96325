"""The engine's KV groups, and how their blocks line up with stored blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvoffload.connector.refusals import UnsupportedError
from kvoffload_vllm import versions

# Every cache manager of vLLM's, by exact class: a subclass frees or reuses blocks by rules of its own.
KINDS = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "sliding",
    "DFlashSlidingWindowManager": "tail",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "recurrent",
}
# Those that need no load if vLLM keeps them out of prefix caching. A ring buffer holds only tokens since the last block
# boundary, and vLLM replays a hit's last tokens to rebuild a window.
REBUILT = {"CircularBufferManager", "KpoolTailManager", "SlidingWindowManager"}
REFUSED = {
    "RSWAManager": "generated tokens attend by where the prompt ended, so KV is no function of the prefix",
    "SinkFullAttentionManager": "its static sink blocks lie outside every request",
    "CrossAttentionManager": "it holds an encoder's output",
} | {
    f"HiSparse{role}Manager": "HiSparse keeps its KV in a host pool of its own"
    for role in ("Host", "Hot", "Device", "Source", "Resident")  # the last two up to 0.35
}


@dataclass(frozen=True)
class Group:
    """A stored block covers the same tokens in every group, which is one or more of the engine's blocks."""

    index: int  # among the engine's, of which some may not be stored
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

    def first_read(self, request_tokens: int) -> int:
        """The first stored block that a `tail` group reads, which it does only after the request's last token."""
        return max(0, request_tokens - (self.reach or 0)) // (self.engine_tokens * self.span)

    def positions(self, start: int, stop: int) -> Sequence[int]:
        """Where these stored blocks lie in a request's block table."""
        if self.kept == self.span:
            return range(start * self.span, stop * self.span)
        ends = range((start + 1) * self.span, (stop + 1) * self.span, self.span)
        return [position for end in ends for position in range(end - self.kept, end)]


def read_groups(config: Any, cache_config: Any, cache_manager: Any) -> list[Group]:
    """Describe the groups of vLLM's `KVCacheManager` that are stored, or raise `UnsupportedError`."""
    _check_engine(config)
    managers = cache_manager.coordinator.single_type_managers
    block_tokens = math.lcm(*(manager.block_size for manager in managers))
    groups = []
    for index, manager in enumerate(managers):
        name, is_cacheable = type(manager).__name__, index in cache_config.prefix_cacheable_group_ids
        if name in REBUILT and not is_cacheable and cache_config.kv_cache_groups[index].enable_kv_transfer:
            continue
        if (kind := KINDS.get(name)) is None or not is_cacheable:
            why = f": {REFUSED[name]}" if name in REFUSED else ""
            raise UnsupportedError(f"KV group {index} is of a kind that kvoffload cannot restore ({name}{why})")
        if kind == "recurrent" and not config.cache_config.enable_prefix_caching:
            raise UnsupportedError("vLLM keeps recurrent state at block boundaries only with --enable-prefix-caching")
        groups.append(Group(index, kind, manager.block_size, block_tokens // manager.block_size, _reach(kind, manager)))
    if not groups:
        raise UnsupportedError("this model has no KV cache that can be kept by prefix")
    return groups


def with_tables(groups: Sequence[Group], tables: Sequence[Sequence[Any]]) -> list[tuple[Group, Sequence[Any]]]:
    """Pair each stored group with its blocks, from a request's blocks in all of the engine's groups."""
    return [(group, tables[group.index]) for group in groups]


def partial_unit(groups: Sequence[Group], cache_manager: Any) -> int | None:
    """The step, in tokens, of the hits that may end inside a stored block, or None if none may."""
    is_plain = all(group.kind in ("full", "recurrent") and group.span == 1 for group in groups)
    return cache_manager.block_pool.hash_block_size if is_plain and versions.hits_inside_blocks(cache_manager) else None


def replayed_tokens(cache_config: Any) -> int:
    """How many of a hit's last tokens the engine computes again, without writing the KV that it has of them."""
    return max((getattr(group, "prefix_replay_tokens", 0) for group in cache_config.kv_cache_groups), default=0)


def _check_engine(config: Any) -> None:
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
