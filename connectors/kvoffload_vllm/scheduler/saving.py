"""Decides, on the scheduler, which engine blocks the workers copy out in each step.

A copy is made after the step's forward pass and before the next one, so no block is ever held for a save.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvoffload_vllm.groups import Group
from kvoffload_vllm.messages import DroppedSave, Run, Transfer
from kvoffload_vllm.scheduler.provenance import Producer, Provenance
from kvoffload_vllm.scheduler.request_state import RequestState

GENERATED_TOKENS_PER_SAVE = 256  # fewer would make many small packs, and cost the engine a copy in most steps
RETRY_SECONDS = 0.5
UNDER_WAY_SECONDS = 2.0

Tables = Sequence[Sequence[Any]]  # a request's KVCacheBlocks, for each group


class _Leftover(NamedTuple):
    """A finished request's unsaved blocks. They have been freed, and are saved if the next step has not reused them."""

    state: RequestState
    tokens: int
    tables: Tables
    producers: dict[int, Producer | None]


def is_at_last_step(request: Any) -> bool:
    return bool(request.num_output_tokens + request.num_output_placeholders + 1 >= request.max_tokens)


class Saving:
    def __init__(self, config: Any, manager: Any, groups: Sequence[Group], provenance: Provenance) -> None:
        self._manager = manager
        self._groups = groups
        self._provenance = provenance
        self._block_tokens = groups[0].engine_tokens * groups[0].span
        self._speculates = config.speculative_config is not None
        # Saving can wait only if the blocks stay in the engine's cache once they are freed.
        can_wait = config.cache_config.enable_prefix_caching and all(group.kind == "full" for group in groups)
        self._batch = max(1, GENERATED_TOKENS_PER_SAVE // self._block_tokens) if can_wait else 1
        self._leftovers: list[_Leftover] = []

    def begin(self, state: RequestState, tables: Tables) -> None:
        """Requests that arrive together share a prefix which the store does not list yet. Only the first saves it."""
        attempt = state.attempt
        attempt.cursors = [attempt.stored] * len(self._groups)
        for group, table in zip(self._groups, tables, strict=True):
            if group.window is None and attempt.stored < attempt.local:
                producer = self._provenance.of(table[attempt.local * group.span - 1].block_id)
                if producer and time.monotonic() < producer.sent_at + UNDER_WAY_SECONDS:
                    attempt.cursors[group.index] = max(attempt.stored, min(attempt.local, producer.sent_blocks))
        attempt.examined = min(attempt.cursors)

    def of_running(self, state: RequestState, scheduled: int) -> Transfer | None:
        request, attempt = state.request, state.attempt
        if request.num_computed_tokens + scheduled < (attempt.examined + 1) * self._block_tokens:  # as in most steps
            return None
        # Past `num_tokens` lie drafts, and tokens that the scheduler has not seen yet.
        tokens = min(request.num_computed_tokens + scheduled, request.num_tokens)
        waiting = tokens // self._block_tokens - attempt.examined
        if waiting <= 0 or (attempt.retry_at and time.monotonic() < attempt.retry_at):
            return None
        # Also after the prefill, if the prompt's keys were not known then, as before ranks agree on an adapter.
        is_prompt = (attempt.examined + 1) * self._block_tokens < request.num_prompt_tokens
        is_prefill = is_prompt or request.num_computed_tokens < request.num_prompt_tokens
        if waiting < self._batch and not (is_prefill or is_at_last_step(request) or attempt.retry_at):
            return None
        attempt.retry_at = 0.0
        return self._transfer(state, tokens, self._manager.get_blocks(request.request_id).blocks, None)

    def request_finished(self, state: RequestState) -> None:
        request, cursors = state.request, state.attempt.cursors
        tokens = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        if min(cursors) < tokens // self._block_tokens:
            tables = [list(table) for table in self._manager.get_blocks(request.request_id).blocks]
            producers = {
                block.block_id: self._provenance.of(block.block_id)
                for group, cursor, table in zip(self._groups, cursors, tables, strict=True)
                for block in table[cursor * group.span :]
            }
            self._leftovers.append(_Leftover(state, tokens, tables, producers))

    def take_leftovers(self, wanted: bool) -> list[tuple[RequestState, Transfer]]:
        leftovers, self._leftovers = self._leftovers, []
        return [(left.state, save) for left in leftovers if wanted and (save := self._transfer(*left))]

    def dropped(self, state: RequestState, dropped: DroppedSave) -> None:
        """A running request still holds its full-attention blocks, so a save that found no room is made again."""
        attempt = state.attempt
        if attempt.cursors and attempt.producer:
            attempt.producer.sent_blocks = min(attempt.producer.sent_blocks, dropped.start)
            attempt.cursors[dropped.group] = min(attempt.cursors[dropped.group], dropped.start)
            attempt.examined = min(attempt.examined, dropped.start)
            attempt.retry_at = time.monotonic() + RETRY_SECONDS

    def _transfer(
        self, state: RequestState, tokens: int, tables: Tables, producers: dict[int, Producer | None] | None
    ) -> Transfer | None:
        attempt = state.attempt
        chain = state.identity.chain(tokens, saving=True)
        if not chain:
            return None
        attempt.examined = len(chain)
        runs = []
        for group, table in zip(self._groups, tables, strict=True):
            blocks = range(attempt.cursors[group.index], len(chain))
            for start, stop in self._valid_runs(state.request, group, table, blocks, producers):
                runs.append(Run(group.index, start, stop, [table[at].block_id for at in group.positions(start, stop)]))
                attempt.cursors[group.index] = stop
                if group.window is None and attempt.producer:
                    attempt.producer.sent_blocks, attempt.producer.sent_at = stop, time.monotonic()
        if not runs:
            return None
        chain = replace(chain, computed_at=attempt.computed_at)
        return Transfer(state.request.request_id, chain, state.identity.claim, runs)

    def _valid_runs(
        self,
        request: Any,
        group: Group,
        table: Sequence[Any],
        blocks: range,
        producers: dict[int, Producer | None] | None,
    ) -> Iterator[tuple[int, int]]:
        def holds(position: int) -> bool:
            if position >= len(table) or (block := table[position]).is_null:
                return False
            # Sleep discards KV without handing any block out, but it resets their hashes.
            if producers is not None and (
                block.block_hash is None or self._provenance.of(block.block_id) is not producers[block.block_id]
            ):
                return False
            if group.kind != "recurrent":
                return True
            # The block may hold the state of any token in it. The engine hashes it when that is the last one.
            # With drafts, it moves that state into place only after sampling.
            end = (position + 1) * group.engine_tokens
            is_settled = producers is not None or not self._speculates or end < request.num_prompt_tokens
            return is_settled and bool(block.block_hash_num_tokens == end)

        for is_valid, run in itertools.groupby(
            blocks, lambda block: all(map(holds, group.positions(block, block + 1)))
        ):
            if is_valid:
                members = list(run)
                yield members[0], members[-1] + 1
            elif group.window is None:
                return
