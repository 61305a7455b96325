"""The scheduler's side of the connector: it follows each request, and tells the workers what to load and save."""

import contextlib
import itertools
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvoffload.keys import Chain
from kvoffload.store.store import SchedulerStore
from kvoffload_vllm import versions
from kvoffload_vllm.geometry import parts_and_geometry
from kvoffload_vllm.groups import UnsupportedError, read_groups
from kvoffload_vllm.identity.requests import early_chain
from kvoffload_vllm.identity.scheduler import SchedulerIdentity
from kvoffload_vllm.messages import Handshake, Report, Step, Transfer
from kvoffload_vllm.scheduler import arrivals
from kvoffload_vllm.scheduler.guard import Guard
from kvoffload_vllm.scheduler.loading import Loading
from kvoffload_vllm.scheduler.provenance import Producer, Provenance
from kvoffload_vllm.scheduler.purges import EVERYTHING, PurgeWatch
from kvoffload_vllm.scheduler.receipt import receipt
from kvoffload_vllm.scheduler.request_state import Attempt, RequestState, requested_mode
from kvoffload_vllm.scheduler.saving import Saving, is_at_last_step
from kvoffload_vllm.startup import place_of
from kvoffload_vllm.telemetry.events import Announcer
from kvoffload_vllm.telemetry.stats import StatsTap

ARRIVAL_SECONDS = 0.003  # that a new request waits for the disk's index, off the engine's thread
EXPECTED_REQUESTS = 16  # at the head of the queue
EXPECT_SECONDS = 0.25


class SchedulerSide:
    def __init__(
        self,
        config: Any,
        cache_config: Any,
        manager: Any,
        store: SchedulerStore,
        tap: StatsTap,
        handshakes: Sequence[Handshake],
    ) -> None:
        """Raises `UnsupportedError` if this engine cannot be served."""
        _check_workers(config.parallel_config, store, handshakes)
        self._groups = read_groups(config, cache_config, manager)
        parts, geometry = parts_and_geometry(handshakes, self._groups)
        self._block_tokens = self._groups[0].engine_tokens * self._groups[0].span
        self._store = store
        self._count = store.counters.add
        self._manager = manager
        self._identity = SchedulerIdentity(config, self._count)
        reports = [handshake.identity for handshake in handshakes]
        self.namespace = self._identity.namespace(reports, self._block_tokens, parts, {"geometry": geometry})
        self.announcer = Announcer.if_enabled(
            manager, self.namespace, lambda chain: 0 if self._identity.refusal else store.lookup(chain)
        )
        self._provenance = Provenance(manager.block_pool)
        self._loading = Loading(store, tap, self._groups, self._provenance)
        self._saving = Saving(config, manager, self._groups, self._provenance)
        self._purges = PurgeWatch(store.path) if store.path else None
        self._requests: dict[str, RequestState] = {}
        self._loads: list[Transfer] = []
        self._speculates = config.speculative_config is not None
        self._leaks_adapters = versions.leaks_adapters(config)
        self._computed_steps = 0
        self._was_off = store.mode == "off"
        self._guard = Guard(self._count)
        self._uses: list[Chain] = []
        self._unasked: dict[str, RequestState] = {}  # new requests that have not been looked up, the oldest first
        self._expect_at = 0.0
        self._holds_all = False  # until the end of this step's scheduling
        self._engine_thread = threading.get_ident()
        arrivals.listen(manager, self._on_arrival)

    def close(self) -> None:
        arrivals.listen(self._manager, None)
        if self._purges:
            self._purges.close()
        if self.announcer:
            self.announcer.close()

    def _on_arrival(self, request: Any) -> None:
        """Hash the prompt and ask the disk while the engine is busy with a step. `add` makes up for any failure."""
        with contextlib.suppress(Exception):
            if requested_mode(request) != "off" and (chain := early_chain(self._identity, request)):
                answered = self._store.expect(self._loading.loadable(chain, request))
                if answered and threading.get_ident() != self._engine_thread:
                    answered.wait(ARRIVAL_SECONDS)

    def add(self, request: Any) -> None:
        with self._guard:
            self._follow_operator()  # here too, since an idle engine takes no steps
            identity, mode = self._identity.admit(request), requested_mode(request)
            state = self._requests[request.request_id] = RequestState(request, identity, mode, Attempt(time.time_ns()))
            if "off" not in (mode, self._store.mode):
                self._unasked[request.request_id] = state
                if len(self._unasked) <= EXPECTED_REQUESTS:
                    self._loading.expect(state)

    def look_up(self, request: Any, local_tokens: int) -> int | None:
        """The engine asks whenever a request is about to start from nothing: new, preempted or after a failed load."""
        if self._guard.is_broken:
            return 0
        with self._guard:
            state = self._requests[request.request_id]
            # Requests that reach an idle engine together start together, for a delay of well under a step.
            if self._holds_all or (1 < len(self._unasked) == len(self._requests) and self._store.is_about_to_answer()):
                self._holds_all = True
                return None
            self._unasked.pop(request.request_id, None)
            state.attempt = Attempt(time.time_ns(), local=local_tokens // self._block_tokens)
            if "off" not in (state.mode, self._store.mode):
                return self._loading.look_up(state)
            state.attempt.miss_reason = "bypass.request" if state.mode == "off" else "bypass.mode_off"
        return 0

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        if tokens and self.namespace:
            # The request now waits for a report, so after a fault the workers get a load that fails.
            load = Transfer(request.request_id, Chain(self.namespace, ()), None, [])
            with self._guard:
                load = self._loading.begin(self._requests[request.request_id], blocks.blocks, tokens)
            self._loads.append(load)

    def plan_step(self, output: Any) -> Step:
        saves: list[Transfer] = []
        if not self._guard.is_broken:
            with self._guard:
                saves = self._plan_saves(output)
                self._expect_next()
        loads, uses, self._loads, self._uses = self._loads, self._uses, [], []
        is_idle = not output.num_scheduled_tokens
        may_be_last = all(is_at_last_step(state.request) for state in self._requests.values())
        step = Step(self._lightened(loads), self._lightened(saves), uses, is_idle, self._computed_steps, may_be_last)
        self._computed_steps, self._holds_all = self._computed_steps + (not is_idle), False
        return step

    def _expect_next(self) -> None:
        """The answers for requests that have queued for long would be out of date."""
        if self._unasked and time.monotonic() >= self._expect_at:
            self._expect_at = time.monotonic() + EXPECT_SECONDS
            for state in itertools.islice(self._unasked.values(), EXPECTED_REQUESTS):
                self._loading.expect(state)

    def _plan_saves(self, output: Any) -> list[Transfer]:
        self._follow_blocks(output)
        may_save = self._store.mode == "on"
        saves = self._saving.take_leftovers(may_save)
        is_leaking = self._leaks_adapters and any(
            self._requests[request_id].request.lora_request for request_id in output.num_scheduled_tokens
        )
        # In the order of scheduling, since a request may start from blocks that this step fills for an earlier one.
        for request_id, scheduled in output.num_scheduled_tokens.items():
            state = self._requests[request_id]
            attempt = state.attempt
            if not attempt.is_running:
                self._start(state)
            elif attempt.prefill:
                self._time_prefill(state)
            if is_leaking and attempt.producer and not state.request.lora_request:
                attempt.producer, attempt.cursors = None, []
                self._count("bypass.adapter_leak")
            if attempt.producer:
                attempt.producer.filled_tokens = state.request.num_computed_tokens + scheduled
            if may_save and attempt.cursors and (save := self._saving.of_running(state, scheduled)):
                saves.append((state, save))
        if self.announcer:
            for state, save in saves:
                self.announcer.offer(state.request, save.chain)
        return [save for _, save in saves]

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

    def apply_report(self, report: Report | None, finished_loads: set[str]) -> None:
        with self._guard:
            self._apply_report(report, finished_loads)
            self._follow_operator()

    def _apply_report(self, report: Report | None, finished_loads: set[str]) -> None:
        if report:
            self._store.apply_changes(report.ram_changes)
            self._identity.apply_news(report.news)
            for end in report.load_ends:
                if state := self._requests.get(end.request_id):
                    state.attempt.load_ends.append(end)
            for dropped in report.dropped:
                if state := self._requests.get(dropped.request_id):
                    self._saving.dropped(state, dropped)
        for request_id in finished_loads:
            if (state := self._requests.get(request_id)) and state.attempt.is_loading:
                self._loading.end(state)

    def _follow_operator(self) -> None:
        """The engine's own cache holds what was loaded, so a purge and the off switch must reach it too."""
        if self._purges and (purged := self._purges.take_new()):
            self._provenance.evict(purged)
        is_off = self._store.mode == "off"
        if is_off and not self._was_off:
            self._provenance.evict(EVERYTHING)
        self._was_off = is_off

    def receipt(self, request: Any) -> dict[str, Any] | None:
        if self.namespace and (state := self._requests.get(request.request_id)):
            with self._guard:
                return receipt(state, self.namespace, self._identity.lookahead, self._store)
        return None

    def finished(self, request: Any) -> None:
        state = self._requests.pop(request.request_id, None)
        self._unasked.pop(request.request_id, None)
        if state and state.attempt.is_running and request.num_computed_tokens and not self._guard.is_broken:
            with self._guard:
                self._time_prefill(state)
                if (producer := state.attempt.producer) and producer.is_purged:  # it has cached more blocks since
                    self._manager.evict_blocks(set().union(*self._manager.get_block_ids(request.request_id)))
                elif state.attempt.cursors:
                    self._saving.request_finished(state)

    def _start(self, state: RequestState) -> None:
        """A request's first step. What it counts as computed came from the engine's cache or from a connector."""
        request, attempt = state.request, state.attempt
        cached = request.num_computed_tokens
        attempt.is_running = True
        attempt.prefill = None if request.num_output_tokens else (time.monotonic(), request.num_tokens - cached)
        if not request.num_preemptions:
            self._count_outcome(state)
        if attempt.hit and not attempt.loaded:
            self._uses.append(attempt.hit if self._store.settings.keep_tokens else replace(attempt.hit, tokens=None))
        if attempt.hit and self.announcer:
            self.announcer.offer(request, attempt.hit)

        tables = self._manager.get_blocks(request.request_id).blocks
        computed_at = self._provenance.oldest(tables, self._groups, cached)
        if computed_at is None:
            self._count("bypass.foreign_prefix")
            return
        attempt.producer = Producer(attempt.began_at, cached, state.labels)
        attempt.computed_at = min(computed_at, attempt.began_at)
        for group, table in zip(self._groups, tables, strict=True):
            own = table[cached // group.engine_tokens :]
            self._provenance.take_over([block.block_id for block in own], attempt.producer)
        if state.mode == "on":
            self._saving.begin(state, tables)

    def _count_outcome(self, state: RequestState) -> None:
        """A request that the engine's own cache served in full is neither a hit nor a miss."""
        request, attempt = state.request, state.attempt
        wanted = (request.num_tokens - 1) // self._block_tokens - attempt.local
        if attempt.miss_reason:
            self._count(attempt.miss_reason)
        if wanted > 0 and not (attempt.miss_reason or "").startswith("bypass."):
            self._count("requests.hit" if attempt.loaded else "requests.miss")
            self._count("prompt_tokens.looked_up", wanted * self._block_tokens)

    def _time_prefill(self, state: RequestState) -> None:
        if state.attempt.prefill and state.request.num_output_tokens:
            (began, tokens), state.attempt.prefill = state.attempt.prefill, None
            self._loading.cost_model.computed(tokens, time.monotonic() - began)

    def _lightened(self, transfers: list[Transfer]) -> list[Transfer]:
        """Tokens go to the workers only if they are to be stored."""
        if not transfers or self._store.settings.keep_tokens:
            return transfers
        return [transfer._replace(chain=replace(transfer.chain, tokens=None)) for transfer in transfers]


def _check_workers(parallel: Any, store: SchedulerStore, handshakes: Sequence[Handshake]) -> None:
    if problem := next((handshake.problem for handshake in handshakes if handshake.problem), None):
        raise UnsupportedError(problem)
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    if len(handshakes) != ranks:
        raise UnsupportedError(
            f"one scheduler must drive all {ranks} ranks, and {len(handshakes)} reported to this one"
        )
    if strangers := sum(handshake.place != place_of(store.path) for handshake in handshakes):
        raise UnsupportedError(
            f"{store.path} is another folder to {strangers} of the {ranks} workers than to the scheduler, as it is "
            "on another host, and all processes of an engine must share one local store"
        )
