"""Reaches into vLLM's scheduler to cut a prompt's chunks short, and to let a running request wait for a load.

vLLM takes a hit only at a request's start. Here a request that is amid its prompt gets blocks for the rest, and joins
those that wait for a load. It keeps the blocks that it has, and vLLM's own code resumes it. Nothing is preempted.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from kvoffload.connector.guard import Guard
from kvoffload.connector.steps import DECODE_TOKENS
from kvoffload_vllm import elastic, hooks, versions
from kvoffload_vllm.groups import Group
from kvoffload_vllm.hooks import Around

_LISTENER = "kvoffload_hand_overs"
_SCHEDULERS = ("vllm.v1.core.sched.scheduler", "vllm.v1.core.sched.async_scheduler")
_KINDS = ("full", "sliding", "chunked")  # whose tables only ever grow at the end and lose blocks at the beginning


class HandOvers:
    def __init__(self, config: Any, manager: Any, groups: Sequence[Group], guard: Guard, *, is_alone: bool) -> None:
        """Unless the connector `is_alone`, others would see a request start twice, and nothing is handed over."""
        self._manager, self._guard = manager, guard
        self._splits_media = not config.scheduler_config.disable_chunked_mm_input
        self._scheduler: Any = None
        self._parked: list[Any] = []  # that have been handed over, and do not run again yet
        self._returning: list[Any] = []  # those of them whose load has ended
        self.planned_tokens = 0  # that the step being planned has been given so far
        # After a failed load vLLM frees a request's blocks, and finds only such a front again.
        self.keeps_front = bool(config.cache_config.enable_prefix_caching and all(it.kind == "full" for it in groups))
        is_plain = len(groups) == len(manager.coordinator.single_type_managers) and all(
            group.kind in _KINDS for group in groups
        )
        is_allowed = is_alone and is_plain and config.scheduler_config.enable_chunked_prefill
        self._is_allowed = is_allowed and versions.can_hand_over() and not elastic.is_elastic(manager.block_pool)

    def listen(self, before_step: Callable[[], None], most_tokens: Callable[[Any, int, int], int]) -> None:
        """`most_tokens` gets a request, the first token of its chunk and the chunk's length, and may shorten that."""
        self._before_step, self._most_tokens = before_step, most_tokens
        if self._is_allowed:
            setattr(self._manager, _LISTENER, self)
            hooks.wrap("Scheduler.schedule", _schedule)
            hooks.wrap("Scheduler._plan_encoder_inputs", _plan_encoder_inputs)
            hooks.wrap("Scheduler._clip_prefill_chunk_end", _clip_chunk)

    def close(self) -> None:
        setattr(self._manager, _LISTENER, None)

    def allows(self, request: Any) -> bool:
        return self._scheduler is not None and not (request.resumable or request.pooling_params)

    @property
    def running_requests(self) -> int:
        return len(self._scheduler.running)

    def next_cut(self, request: Any, tokens: int, block_tokens: int) -> int:
        """The first block boundary from here on at which a chunk may end, which some models forbid inside an image."""
        tokens += -tokens % block_tokens
        for item in () if self._splits_media else (feature.mm_position for feature in request.mm_features):
            if item.offset - self._scheduler.num_prefill_lookahead < tokens < (end := item.offset + item.length):
                tokens = end + -end % block_tokens
        return tokens

    def takes_adapter_slot(self, request: Any) -> bool:
        """Whether starting this request would leave a parked one no room for its adapter."""
        if not (self._parked and request.lora_request) or request in self._parked:
            return False
        admitted = (*self._scheduler.running, *self._parked, request)
        adapters = {it.lora_request.lora_int_id for it in admitted if it.lora_request}
        return bool(len(adapters) > self._scheduler.lora_config.max_loras)

    def has_room(self, request: Any, stop: int) -> bool:
        """Whether the request can load up to this token and then finish its prompt. No parked one can be preempted."""
        scheduler = self._scheduler
        needed = scheduler._parked_reserved_blocks + scheduler._spec_decode_step_blocks
        for group in self._manager.coordinator.single_type_managers:
            first = max(len(group.req_to_blocks[request.request_id]), _skipped_blocks(group, stop))
            needed += max(0, -(-request.num_tokens // group.block_size) - first)
        return bool(needed <= self._manager.block_pool.get_num_free_blocks() and scheduler._admits_inflight_kv_load())

    def park(self, request: Any, stop: int) -> Any:
        """Have a request with no step under way wait for a load up to this token. Return its blocks."""
        scheduler, name, start = self._scheduler, request.request_id, request.num_computed_tokens
        for group in self._manager.coordinator.single_type_managers:
            group.remove_skipped_blocks(name, stop)
            table = group.req_to_blocks[name]
            table.extend([self._manager.block_pool.null_block] * (_skipped_blocks(group, stop) - len(table)))
            group.allocate_external_computed_blocks(
                name, start, stop - start, record_for_zeroing=False, num_tokens_main_model=stop
            )
        scheduler.running.remove(request)
        scheduler._inflight_prefills.discard(request)
        scheduler.encoder_cache_manager.free(request)
        scheduler._pending_encoder_input_ids.pop(name, None)
        scheduler.reset_preempted_req_ids.add(name)  # only so that workers forget it. It returns to them as new
        request.status, request.num_computed_tokens = RequestStatus.WAITING_FOR_REMOTE_KVS, stop
        scheduler._kv_transfer_req_ids.add(name)
        scheduler._reserve_parked(request)
        scheduler._set_kv_fetch_stage(request, versions.fetch_in_progress())
        scheduler.deferred_waiting.add(request)
        scheduler.kv_holding_waiting.prepend_request(request)
        self._parked.append(request)
        return self._manager.get_blocks(name)

    def count_hit(self, request: Any, tokens: int, sources: Mapping[str, int]) -> None:
        """Add a load to vLLM's count of external hits. The request's tokens were counted as queries at its start."""
        if (stats := self._scheduler.connector_prefix_cache_stats) is not None:
            stats.record(0, tokens, request.num_preemptions > 0, versions.hit_sources(sources))

    def _around_step(self, schedule: Around, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        self.planned_tokens, seats = 0, scheduler.max_num_active_reqs
        if self._scheduler is None and _is_known(scheduler):
            self._scheduler = scheduler
        if self._scheduler is not None and not self._guard.is_broken:
            with self._guard:
                self._follow_parked()
                if scheduler.pause_state.name != "PAUSED_ALL":  # then it may be asleep, or amid an update
                    self._before_step()
        # Or a later request would take the seat of one that waits for its load.
        scheduler.max_num_active_reqs -= len(self._parked) - len(self._returning)
        try:
            return schedule(scheduler, *args, **kwargs)
        finally:
            scheduler.max_num_active_reqs = seats
            if self._guard.is_broken:
                self._parked, self._returning = [], []

    def _follow_parked(self) -> None:
        """Give requests that run again their old place, ahead of those that arrived later."""
        running = self._scheduler.running
        for request in (it for it in self._parked if it.status == RequestStatus.RUNNING):
            running.remove(request)
            later = (at for at, other in enumerate(running) if other.arrival_time > request.arrival_time)
            running.insert(next(later, len(running)), request)
        waiting = (RequestStatus.WAITING_FOR_REMOTE_KVS, RequestStatus.WAITING, RequestStatus.PREEMPTED)
        self._parked = [it for it in self._parked if it.status in waiting and it.num_computed_tokens]
        self._returning = [it for it in self._parked if self._scheduler._can_start_waiting(it)]

    def _cut(self, request: Any, start: int, tokens: int) -> int:
        if self._scheduler is None or self._guard.is_broken:
            return tokens
        with self._guard:
            if self._returning and request.is_prefill_chunk and request.status == RequestStatus.RUNNING:
                tokens = min(tokens, self._left_by_earlier(request))
            return self._most_tokens(request, start, tokens)
        return tokens

    def _left_by_earlier(self, request: Any) -> int:
        """vLLM serves running requests first, so a later, long prompt would use up the steps of one that returns."""
        budget = int(self._scheduler.max_num_scheduled_tokens)
        earlier = (it for it in self._returning if it.arrival_time < request.arrival_time)
        if not (needed := sum(it.num_tokens - it.num_computed_tokens for it in earlier)):
            return budget
        return max(0, budget - self.planned_tokens - min(budget // 2, needed + DECODE_TOKENS * self.running_requests))


def _is_known(scheduler: Any) -> bool:
    """Whether it is vLLM's own scheduler, with nothing else that follows a request's blocks or inputs."""
    others = (scheduler.ec_connector, scheduler.aux_output_connector, scheduler.kv_checksum)
    is_plain = all(it is None for it in others) and scheduler.prefill_chunk_alignment == 1
    return bool(is_plain and type(scheduler).__module__ in _SCHEDULERS)


def _skipped_blocks(group: Any, tokens: int) -> int:
    return int(group.get_num_skipped_tokens(tokens) // group.block_size)


def _listener(scheduler: Any) -> HandOvers | None:
    return getattr(scheduler.kv_cache_manager, _LISTENER, None)


def _schedule(schedule: Around, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if listener := _listener(scheduler):
        return listener._around_step(schedule, scheduler, *args, **kwargs)
    return schedule(scheduler, *args, **kwargs)


def _plan_encoder_inputs(
    plan: Around, scheduler: Any, request: Any, start: int, tokens: int, *args: Any, **kwargs: Any
) -> Any:
    """Cut the chunk before vLLM chooses the images to encode, so that it encodes none that lies in the back."""
    if listener := _listener(scheduler):
        tokens = listener._cut(request, start, tokens)
    return plan(scheduler, request, start, tokens, *args, **kwargs)


def _clip_chunk(clip: Around, scheduler: Any, request: Any, start: int, tokens: int) -> Any:
    if start >= request.num_tokens - 1 or not (listener := _listener(scheduler)):  # as for all that decode
        return clip(scheduler, request, start, tokens)
    if not request.has_encoder_inputs:
        tokens = listener._cut(request, start, tokens)
    tokens = clip(scheduler, request, start, tokens)
    listener.planned_tokens += tokens
    return tokens
