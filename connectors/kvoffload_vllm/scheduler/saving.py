"""Decides, on the scheduler, which engine blocks the workers copy out in each step.

A copy is made after the step's forward pass, or in a later step if there is no room, so no block is held for a save.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvoffload.connector.auditor import Auditor
from kvoffload_vllm.groups import Group, with_tables
from kvoffload_vllm.messages import Run, Transfer
from kvoffload_vllm.scheduler.checkpoints import checkpoint_runs
from kvoffload_vllm.scheduler.provenance import Producer, Provenance
from kvoffload_vllm.scheduler.request_state import RequestState

GENERATED_TOKENS_PER_SAVE = 256  # fewer would make many small packs, and cost the engine a copy in most steps
KEYS_SECONDS = 10.0  # that a finished request's blocks wait for the digests in their keys
UNDER_WAY_SECONDS = 2.0

Tables = Sequence[Sequence[Any]]  # a request's KVCacheBlocks, for each group


class _Leftover(NamedTuple):
    """A finished request's unsaved blocks. They have been freed, and are saved if the next step has not reused them."""

    state: RequestState
    tokens: int
    tables: Tables
    producers: dict[int, Producer | None]
    deadline: float


def is_at_last_step(request: Any) -> bool:
    return bool(request.num_output_tokens + request.num_output_placeholders + 1 >= request.max_tokens)


class Saving:
    def __init__(
        self, config: Any, manager: Any, groups: Sequence[Group], provenance: Provenance, auditor: Auditor
    ) -> None:
        self._manager, self._auditor = manager, auditor
        self._groups = groups
        self._provenance = provenance
        self._block_tokens = groups[0].engine_tokens * groups[0].span
        self._speculates = config.speculative_config is not None
        # Saving can wait only if the blocks stay in the engine's cache once they are freed.
        can_wait = config.cache_config.enable_prefix_caching and all(group.kind == "full" for group in groups)
        self._batch = max(1, GENERATED_TOKENS_PER_SAVE // self._block_tokens) if can_wait else 1
        self._leftovers: list[_Leftover] = []

    def begin(self, state: RequestState, tables: Tables, start: int) -> None:
        """Save from block `start` on. Of requests that arrive together, only the first saves their shared prefix."""
        attempt = state.attempt
        attempt.cursors = {group.index: start for group in self._groups}
        for group, table in with_tables(self._groups, tables):
            if group.window is None and start < attempt.local:
                producer = self._provenance.of(table[attempt.local * group.span - 1].block_id)
                if producer and time.monotonic() < producer.sent_at + UNDER_WAY_SECONDS:
                    attempt.cursors[group.index] = max(start, min(attempt.local, producer.sent_blocks))
        attempt.examined = min(attempt.cursors.values())

    def of_running(self, state: RequestState, scheduled: int) -> Transfer | None:
        request, attempt = state.request, state.attempt
        if request.num_computed_tokens + scheduled < (attempt.examined + 1) * self._block_tokens:  # as in most steps
            return None
        # Past `num_tokens` lie drafts, and tokens that the scheduler has not seen yet.
        tokens = min(request.num_computed_tokens + scheduled, request.num_tokens, state.most_saved_tokens)
        waiting = tokens // self._block_tokens - attempt.examined
        if waiting <= 0:
            return None
        # Also after the prefill, if the prompt's keys were not known then, as before ranks agree on an adapter.
        is_prompt = (attempt.examined + 1) * self._block_tokens < request.num_prompt_tokens
        is_prefill = is_prompt or request.num_computed_tokens < request.num_prompt_tokens
        if waiting < self._batch and not (is_prefill or is_at_last_step(request)):
            return None
        return self._transfer(state, tokens, self._manager.get_blocks(request.request_id).blocks, None)

    def request_finished(self, state: RequestState) -> None:
        request, cursors = state.request, state.attempt.cursors
        tokens = min(
            request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens, state.most_saved_tokens
        )
        if min(cursors.values()) < tokens // self._block_tokens:
            tables = [list(table) for table in self._manager.get_blocks(request.request_id).blocks]
            producers = {
                block.block_id: self._provenance.of(block.block_id)
                for group, table in with_tables(self._groups, tables)
                for block in table[cursors[group.index] * group.span :]
            }
            self._leftovers.append(_Leftover(state, tokens, tables, producers, time.monotonic() + KEYS_SECONDS))

    @property
    def has_leftovers(self) -> bool:
        return bool(self._leftovers)

    def take_leftovers(self, wanted: bool) -> list[tuple[RequestState, Transfer]]:
        leftovers, self._leftovers, saves = self._leftovers, [], []
        for left in leftovers if wanted else ():
            if left.state.identity.is_hashing and time.monotonic() < left.deadline:
                self._leftovers.append(left)
            elif save := self._transfer(left.state, left.tokens, left.tables, left.producers):
                saves.append((left.state, save))
        return saves

    def _transfer(
        self, state: RequestState, tokens: int, tables: Tables, producers: dict[int, Producer | None] | None
    ) -> Transfer | None:
        attempt = state.attempt
        chain = state.identity.chain(tokens, saving=True)
        if not chain:
            return None
        attempt.examined = len(chain)
        chain, runs = self._auditor.trusted(chain), []
        for group, table in with_tables(self._groups, tables):
            for blocks, is_spare in self._wanted(state, group, len(chain)):
                for start, stop in self._valid_runs(state.request, group, table, blocks, producers):
                    ids = [table[at].block_id for at in group.positions(start, stop)]
                    runs.append(Run(group.index, start, stop, ids, is_spare))
                    attempt.cursors[group.index] = stop
                    if group.window is None and attempt.producer:
                        attempt.producer.sent_blocks, attempt.producer.sent_at = stop, time.monotonic()
        if not runs:
            return None
        chain = replace(chain, computed_at=attempt.computed_at, must_be_written=state.is_warmup)
        return Transfer(state.request.request_id, chain, state.identity.claim, runs)

    def _wanted(self, state: RequestState, group: Group, blocks: int) -> list[tuple[range, bool]]:
        """The group's unsaved blocks, and whether they are spare."""
        request, attempt, size = state.request, state.attempt, self._block_tokens
        cursor = attempt.cursors[group.index]
        if group.window is None or group.kind == "recurrent":  # whose checkpoints the engine has chosen
            return [(range(cursor, blocks), False)]
        branches = (attempt.branch, attempt.local, request.shared_prefix_boundary // size)
        runs = checkpoint_runs(group.window, size, min(request.num_prompt_tokens, state.limits.saved_tokens), branches)
        return [(range(max(cursor, start), min(blocks, stop or blocks)), stop is not None) for start, stop in runs]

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
