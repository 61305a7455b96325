"""Follows the requests that run, on the scheduler: whose KV each block holds, and what each step saves."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.auditor import Auditor
from kvoffload.connector.request import Phase
from kvoffload_vllm import versions
from kvoffload_vllm.groups import Group, partial_unit, with_tables
from kvoffload_vllm.messages import Transfer
from kvoffload_vllm.scheduler.provenance import Producer, Provenance, owner_of
from kvoffload_vllm.scheduler.request_state import RequestState
from kvoffload_vllm.scheduler.saving import Saving
from kvoffload_vllm.scheduler.states import DetachedStates


class Running:
    def __init__(
        self,
        config: Any,
        manager: Any,
        groups: Sequence[Group],
        provenance: Provenance,
        store: SchedulerStore,
        requests: Mapping[str, RequestState],
        auditor: Auditor,
        *,
        keeps_in_ram: bool,
        replayed: int,
    ) -> None:
        self._manager, self._groups, self._provenance = manager, groups, provenance
        self._store, self._requests, self._keeps_in_ram = store, requests, keeps_in_ram
        self._replayed = replayed
        self._count = store.counters.add
        self._speculates = config.speculative_config is not None
        self._leaks_adapters = versions.leaks_adapters(config)
        self._saving = Saving(config, manager, groups, provenance, auditor)
        self._has_partial_blocks = partial_unit(groups, manager) is not None
        self._states = DetachedStates(
            manager, groups, provenance, auditor, saves_partial_blocks=self._has_partial_blocks
        )

    @property
    def has_unsaved(self) -> bool:
        """Whether there is KV to save that no running request will bring a step for."""
        return self._saving.has_leftovers or self._states.has_unsaved

    def ask_for_checkpoint(self, state: RequestState) -> None:
        """Have the engine keep a state at the last whole block that is saved, if it would not do so by itself."""
        request, size = state.request, self._groups[0].engine_tokens * self._groups[0].span
        is_cut_short = state.limits.saved_tokens < request.num_prompt_tokens
        # `warm` confirms and pins whole blocks.
        if (is_cut_short and any(it.window for it in self._groups)) or (state.is_warmup and self._has_partial_blocks):
            last = min(state.most_saved_tokens, request.num_prompt_tokens - 1) // size * size
            request.shared_prefix_boundary = last if state.is_warmup else request.shared_prefix_boundary or last

    def plan_saves(self, output: Any, on_start: Callable[[RequestState], None]) -> list[tuple[RequestState, Transfer]]:
        """Return the saves of this step. `on_start` is called for each request whose first step it is."""
        self._follow_blocks(output)
        may_save = self._store.mode == "on"
        saves = self._saving.take_leftovers(may_save)
        offers = versions.boundary_states(output)
        is_leaking = self._leaks_adapters and any(
            self._requests[request_id].request.lora_request for request_id in output.num_scheduled_tokens
        )
        steps = output.num_scheduled_tokens.items()
        longest = max((self._requests[it].request.num_computed_tokens + tokens for it, tokens in steps), default=0)
        # In the order of scheduling, since a request may start from blocks that this step fills for an earlier one.
        for request_id, scheduled in output.num_scheduled_tokens.items():
            state = self._requests[request_id]
            attempt = state.attempt
            if state.phase is not Phase.RUNNING:
                on_start(state)
                self._start(state)
            if is_leaking and attempt.producer and not state.request.lora_request:
                attempt.producer, attempt.cursors = None, {}
                self._count("bypass.adapter_leak")
            if attempt.producer and not state.identity.is_sound_beside(longest):
                attempt.producer, attempt.cursors = None, {}
            if attempt.producer:
                attempt.producer.filled_tokens = state.request.num_computed_tokens + scheduled
            if request_id in offers:
                self._states.note(state, offers[request_id])
            if may_save and attempt.cursors and (save := self._saving.of_running(state, scheduled)):
                saves.append((state, save))
        return saves + self._states.take_saves(may_save)

    def _follow_blocks(self, output: Any) -> None:
        for copy in output.kv_cache_block_copies or ():
            self._provenance.copy(copy.src_block_id, copy.dst_block_id)
        cached = output.scheduled_cached_reqs
        for request_id, new_blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if new_blocks and (producer := self._requests[request_id].attempt.producer):
                for ids in new_blocks:
                    self._provenance.claim(ids, producer)
        # A rejected draft leaves its KV where that of the last token belongs.
        for request_id in (output.preempted_req_ids or ()) if self._speculates else ():
            if (state := self._requests.get(request_id)) and (producer := state.attempt.producer):
                producer.filled_tokens = min(producer.filled_tokens, state.request.num_tokens - 1)

    def finished(self, state: RequestState) -> None:
        if (producer := state.attempt.producer) and producer.is_purged:  # it has cached more blocks since
            self._evict_blocks_of(state)
        elif state.attempt.cursors:
            self._saving.request_finished(state)

    def _evict_blocks_of(self, state: RequestState) -> None:
        self._manager.evict_blocks(set().union(*self._manager.get_block_ids(state.request.request_id)))

    def _start(self, state: RequestState) -> None:
        """A request's first step. What it counts as computed came from the engine's cache or from a connector."""
        request, attempt = state.request, state.attempt
        cached, owner = request.num_computed_tokens, owner_of(request)
        if self._replayed and request.replay_start:  # those tokens run again, and their blocks stay as they are
            cached += self._replayed
        state.move_to(Phase.RUNNING)
        attempt.first_token = cached
        tables = self._manager.get_blocks(request.request_id).blocks
        computed_at = self._provenance.oldest(tables, self._groups, cached, owner)
        if computed_at is None:
            self._count("bypass.foreign_prefix")
        if computed_at is None or not state.identity.computes_by_its_keys():
            for group, table in with_tables(self._groups, tables):  # the first may be a copy of another's
                self._provenance.disown(block.block_id for block in table[cached // group.engine_tokens :])
            return
        attempt.producer = Producer(attempt.began_at, cached, state.labels, owner)
        # A load that was under way at a purge or a mismatch has put its blocks into the engine's cache since.
        if attempt.loaded and attempt.loader and attempt.loader.is_purged:
            attempt.producer.is_purged = True
            self._evict_blocks_of(state)
        attempt.computed_at = min(computed_at, attempt.began_at)
        for group, table in with_tables(self._groups, tables):
            own = table[cached // group.engine_tokens :]
            if cached % group.engine_tokens and (source := self._provenance.of(own[0].block_id)):
                attempt.copied_private_kv |= source.has_private_kv
            self._provenance.take_over([block.block_id for block in own], attempt.producer)
        is_limited = state.mode != "on" or self._store.mode != "on" or state.limits.saved_tokens < sys.maxsize
        attempt.producer.has_private_kv = is_limited or attempt.copied_private_kv
        if state.mode == "on" and not attempt.producer.is_purged:
            self._saving.begin(state, tables, self._first_to_save(state))

    def _first_to_save(self, state: RequestState) -> int:
        """Stored blocks that are computed after all go to the nearer tiers, for the next request to load."""
        attempt = state.attempt
        if attempt.audited is not None:  # that block must stay the stored one
            return max(attempt.on_node, attempt.audited + 1)
        loaded_to = attempt.local + attempt.loaded
        is_computed = attempt.stored > loaded_to and self._keeps_in_ram
        held = self._store.hit_in_ram(attempt.hit) if attempt.hit and is_computed else attempt.on_node
        first = max(held, loaded_to) if attempt.loaded and not is_computed else held
        first = min(first, state.saves_from)
        return min(first, attempt.stored - 1) if attempt.partial_tokens else first
