"""The scheduler's side of the connector: it follows each request, and tells the workers what to load and save."""

import contextlib
import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.auditing import AUDITS_FAILED, distrusted
from kvoffload.connector.choosing import new_cost_model
from kvoffload.connector.guard import Guard
from kvoffload.connector.parameters import is_warmup, requested_mode, saves_generated
from kvoffload.connector.purges import EVERYTHING, PurgeWatch
from kvoffload.connector.refusals import Refusal, UnsupportedError
from kvoffload.connector.request import Phase
from kvoffload.connector.silence import SilenceWatch
from kvoffload.connector.stats import StatsTap
from kvoffload.keys import Chain, Namespace, Part
from kvoffload.tiers.ram.tier import warn_of_small_ram
from kvoffload.tiers.records import Purges
from kvoffload_vllm import elastic, hooks, multi_connector
from kvoffload_vllm.geometry import parts_and_geometry
from kvoffload_vllm.groups import partial_unit, read_groups, replayed_tokens
from kvoffload_vllm.identity.requests import early_chain
from kvoffload_vllm.identity.scheduler import SchedulerIdentity
from kvoffload_vllm.messages import Handshake, Step, Transfer, WorkerReport
from kvoffload_vllm.scheduler import arrivals
from kvoffload_vllm.scheduler.auditing import Auditing
from kvoffload_vllm.scheduler.backlog import Backlog
from kvoffload_vllm.scheduler.free_queue import FreeQueue
from kvoffload_vllm.scheduler.hand_over import HandOvers
from kvoffload_vllm.scheduler.hints import Hints
from kvoffload_vllm.scheduler.hosts import OtherHosts
from kvoffload_vllm.scheduler.limits import read_limits
from kvoffload_vllm.scheduler.loading import Loading
from kvoffload_vllm.scheduler.lookups import Lookups
from kvoffload_vllm.scheduler.model_changes import ModelChanges
from kvoffload_vllm.scheduler.namespaces import resolve_namespace
from kvoffload_vllm.scheduler.outcomes import count_outcome, watch_for_silence
from kvoffload_vllm.scheduler.overlap import Overlapping
from kvoffload_vllm.scheduler.provenance import Provenance
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.receipt import receipt
from kvoffload_vllm.scheduler.request_state import Attempt, RequestState
from kvoffload_vllm.scheduler.running import Running
from kvoffload_vllm.startup import service_of
from kvoffload_vllm.telemetry.events import Announcer
from kvoffload_vllm.telemetry.inventory import Inventory

logger = logging.getLogger("kvoffload.vllm")

ARRIVAL_SECONDS = 0.003  # that a new request waits for the service's answer, which spares it a step
EXPECTED_REQUESTS = 16  # at the head of the queue
EXPECT_SECONDS = 0.25


class SchedulerSide:
    def __init__(
        self,
        config: Any,
        cache_config: Any,
        manager: Any,
        executor: Any,
        store: SchedulerStore,
        tap: StatsTap,
        handshakes: Sequence[Handshake],
        *,
        is_member: bool,
        has_peers: bool,
        earlier: "SchedulerSide | None" = None,
    ) -> None:
        """`earlier` was closed for a process checkpoint. Raises `UnsupportedError` if this engine cannot be served."""
        _check_workers(config.parallel_config, handshakes)
        self._groups = read_groups(config, cache_config, manager)
        parts, geometry = parts_and_geometry(handshakes, self._groups)
        self._block_tokens = self._groups[0].engine_tokens * self._groups[0].span
        self._store = store
        self._count = store.counters.add
        self._manager = manager
        if earlier:
            hooks.unwrap(manager, manager.block_pool, executor)
            self._identity: SchedulerIdentity = earlier._identity
            self._first: Namespace | None = earlier._first
            self._identity.resume(self._count)
        else:
            self._settle_identity(config, handshakes, parts, geometry)
        sizes = self._first or Namespace("", "00", self._block_tokens, parts=parts)
        self.hosts = self._join_hosts(handshakes)
        if namespace := self.namespace:
            store.attach(namespace)
            store.preload(namespace, {part.rank for part in parts} if store.ranks is None else store.ranks)
        self.announcer = self._start_announcer(config)
        self._is_elastic, self._has_peers = elastic.is_elastic(manager.block_pool), has_peers
        self._queues_steps = (
            config.scheduler_config.async_scheduling or config.parallel_config.pipeline_parallel_size > 1
        )
        replayed = replayed_tokens(cache_config)
        self._provenance = Provenance(manager.block_pool)
        self._requests: dict[str, RequestState] = {}
        self._model = new_cost_model(store, sizes, config.scheduler_config.max_num_batched_tokens)
        self._queue = EngineQueue(config, manager, self._requests, self._model)
        self._auditing = auditing = Auditing(
            store, sizes, self._groups, manager, self._provenance, self.hosts, replays=replayed > 0
        )
        auditing.on_mismatch = self._distrust
        self._guard: Guard = Guard(self._count)
        self._guard.is_broken = bool(earlier and earlier._guard.is_broken)
        self._hand_overs = HandOvers(config, manager, self._groups, self._guard, is_alone=not is_member)
        self._loading = Loading(
            store,
            sizes,
            self._groups,
            self._provenance,
            self._queue,
            self._model,
            tap,
            auditing,
            Lookups(store, auditing.auditor, self._groups, self.hosts, partial_unit(self._groups, manager)),
            manager,
            self._hand_overs,
            replayed=replayed,
            has_peers=has_peers,
        )
        self._backlog = Backlog(manager.block_pool, self._provenance)
        # Another host's RAM is not this lookup's, and another connector's loads are not ordered behind a late copy.
        copies_late = not (self.hosts or has_peers)
        self._free_queue = (
            FreeQueue.watch(config, manager, executor, self._groups, self._provenance) if copies_late else None
        )
        self._keeps_in_ram = keeps_in_ram = self._loading.ram_bytes >= max(part.block_bytes for part in parts)
        if store.ram_size and not keeps_in_ram:
            warn_of_small_ram(store.ram_size, sum(part.block_bytes for part in parts))
        self._running = Running(
            config,
            manager,
            self._groups,
            self._provenance,
            store,
            self._requests,
            auditing.auditor,
            keeps_in_ram=keeps_in_ram,
            replayed=replayed,
        )
        self._silence = SilenceWatch(store, self._block_tokens)
        self._purges = PurgeWatch(store.path, lambda: store.barred_until) if store.path else None
        self._hints = Hints(store.counters.warn)
        self._loads: list[Transfer] = []
        self._computed_steps = 0
        self._was_off = store.mode == "off"
        self._uses: list[Chain] = []
        self._unasked: dict[str, RequestState] = {}  # new requests that have not been looked up, the oldest first
        self._unstarted: dict[str, RequestState] = {}  # those, and the ones that still wait after a lookup
        self._expect_at = 0.0
        self._engine_thread = threading.current_thread()
        self._holds_all = False  # until the end of this step's scheduling
        arrivals.listen(manager, self._on_arrival)
        self._changes = ModelChanges(
            executor, manager, self._identity, self._provenance, self._requests, self._guard, auditing.withdraw
        )
        self._overlapping = Overlapping(
            store,
            self._model,
            self._loading,
            auditing,
            self._hand_overs,
            self._requests,
            self._changes.follow,
            self._must_wait,
            self.allocated,
            self._note_outcome,
        )
        if refusal := hooks.check():
            self._identity.refuse_all(refusal)

    def _settle_identity(
        self, config: Any, handshakes: Sequence[Handshake], parts: Sequence[Part], geometry: dict[str, Any]
    ) -> None:
        store = self._store
        self._identity = SchedulerIdentity(
            config, self._count, persists_versions=store.settings.persist_weight_versions
        )
        reports = [handshake.identity for handshake in handshakes]
        if loaded := self._identity.namespace(reports, self._block_tokens, parts, {"geometry": geometry}):
            self._identity.current = self._identity.loaded = resolve_namespace(loaded, reports, store)
        # Weights that are unknown may yet be replaced. An engine that is refused for good has its sizes all the same.
        self._first = self.namespace or self._identity.template

    @property
    def requests(self) -> list[Any]:
        return [state.request for state in self._requests.values()]

    @property
    def loads_ranges(self) -> bool:
        """Whether any run of a hit's blocks can be loaded by itself, which a window or a state cannot."""
        return all(group.kind == "full" for group in self._groups)

    @property
    def namespace(self) -> Namespace | None:
        return None if self._identity.refusal else self._identity.current

    def _join_hosts(self, handshakes: Sequence[Handshake]) -> OtherHosts | None:
        if not self._first:
            return None
        if hosts := OtherHosts.among(handshakes, service_of(self._store)):
            logger.info("kvoffload keeps ranks %s in the stores of other hosts.", ", ".join(map(str, hosts)))
            return OtherHosts(self._store, self._first, hosts, arrivals.waker(self._manager))
        self._store.note_all_ranks(self._first)
        return None

    def _start_announcer(self, config: Any) -> Announcer | None:
        store, manager = self._store, self._manager
        if not (self._first and manager.block_pool.enable_kv_cache_events):
            return None
        if store.settings.disk_size and not store.settings.keep_tokens:
            logger.warning(
                "kvoffload needs token ids to announce stored prefixes after a restart, so routers will hear of "
                "each only when it is hit again. Set keep_tokens to store them."
            )

        def lookup(find: Callable[[Chain], int]) -> Callable[[Chain], int]:
            return lambda chain: 0 if chain.namespace != self.namespace or store.mode == "off" else find(chain)

        lookups = {MEDIUM_CPU: lookup(functools.partial(store.hit_in_ram, asks=True))}  # which routers weigh higher
        if store.settings.disk_size or store.settings.shared:
            lookups[MEDIUM_STORAGE] = lookup(store.lookup)
        inventory = Inventory(config, manager, self._first, store)
        return Announcer(manager, self._first, lookups, inventory, arrivals.waker(manager))

    @property
    def why_stopped(self) -> str | None:
        """Why the engine serves uncached until it restarts."""
        if self._auditing.auditor.has_stopped:
            return "audit"
        return "error" if self._guard.is_broken else "identity" if self._identity.refusal else None

    @property
    def needs_steps(self) -> bool:
        """Whether an engine with no request should step on, for saves, audits, leases, purges or events."""
        has_work = self._backlog.needs_steps or self._running.has_unsaved or self._auditing.needs_steps
        has_work = has_work or self._hints.has_orders or bool(self.hosts and self.hosts.needs_steps)
        has_work = has_work or bool(self._free_queue and self._free_queue.needs_steps)
        return (has_work and not self._guard.is_broken) or bool(self.announcer and self.announcer.has_events)

    def close(self) -> None:
        arrivals.listen(self._manager, None)
        self._hand_overs.close()
        with self._guard:
            self._loading.worth.publish(at_once=True)
        if self._purges:
            self._purges.close()
        if self.hosts:
            self.hosts.close()
        if self.announcer:
            self.announcer.close()

    def _on_arrival(self, request: Any) -> None:
        """Hash the prompt and ask the service while the engine is busy with a step. `add` makes up for any failure."""
        with contextlib.suppress(Exception):
            if requested_mode(request.kv_transfer_params) != "off" and (chain := early_chain(self._identity, request)):
                answered = self._store.expect(self._loading.lookups.loadable(chain, request))
                if answered and threading.current_thread() is not self._engine_thread:
                    answered.wait(ARRIVAL_SECONDS)

    def add(self, request: Any) -> None:
        with self._guard:
            self._follow_operator()  # here too, since an idle engine takes no steps
            identity, mode = self._identity.admit(request), requested_mode(request.kv_transfer_params)
            state = self._requests[request.request_id] = RequestState(
                request, identity, Attempt(time.time_ns()), mode=mode, is_warmup=is_warmup(request.kv_transfer_params)
            )
            self._queue.add(state)
            self._set_limits(state)
            if "off" not in (mode, self._store.mode):
                self._hints.note_arrival(state)
            is_received = self._has_peers and multi_connector.tokens_ready_elsewhere(request) >= request.num_tokens
            if "off" not in (mode, self._store.mode) and not is_received:
                self._unasked[request.request_id] = self._unstarted[request.request_id] = state
                if len(self._unasked) <= EXPECTED_REQUESTS:
                    self._loading.lookups.expect(state)

    def _set_limits(self, state: RequestState) -> None:
        def complain(rule: str) -> None:
            self._store.counters.warn("errors.request", f"kvoffload ignores a value in kv_transfer_params: {rule}")

        request = state.request
        limits = read_limits(request.kv_transfer_params, complain)
        if not saves_generated(request.kv_transfer_params, self._store.settings):
            limits = limits._replace(saved_tokens=min(limits.saved_tokens, request.num_prompt_tokens))
        beyond_keys = (limits.saved_tokens - self._identity.lookahead) % self._block_tokens
        state.limits, state.most_saved_tokens = limits, max(0, limits.saved_tokens - beyond_keys)

    def look_up(self, request: Any, local_tokens: int) -> int | None:
        """The engine asks whenever a request is about to start from nothing: new, preempted or after a failed load."""
        if self._guard.is_broken:
            return 0
        with self._guard:
            state = self._requests[request.request_id]
            self._holds_all |= self._changes.follow()  # since the engine's own hit may be gone
            # Requests that reach an idle engine together start together, for a delay of well under a step.
            if self._holds_all or (1 < len(self._unasked) == len(self._requests) and self._store.is_about_to_answer()):
                self._holds_all = True
                return None
            if (self.hosts and not self.hosts.is_current) or self._hand_overs.takes_adapter_slot(request):
                return None
            self._unasked.pop(request.request_id, None)
            self._auditing.note_lookup(state)
            state.begin_lookup()
            state.attempt, state.miss_reason = Attempt(time.time_ns(), local=local_tokens // self._block_tokens), None
            self._running.ask_for_checkpoint(state)
            if self._free_queue:
                self._free_queue.note_lookup(request)
            if "off" not in (state.mode, self._store.mode):
                tokens = self._loading.look_up(state)
                return None if tokens is None or self._must_wait(state, local_tokens, tokens) else tokens
            state.miss_reason = "bypass.request" if state.mode == "off" else "bypass.mode_off"
            state.move_to(Phase.NO_LOAD)
            return None if self._must_wait(state, local_tokens, 0) else 0
        return 0

    def _must_wait(self, state: RequestState, own_tokens: int, loaded_tokens: int) -> bool:
        """Whether the blocks that a request would take have KV that is nowhere else in memory."""
        if not self._free_queue or (loaded_tokens and state.failed_loads):  # a second load is offered only once
            return False
        return self._free_queue.must_wait(state.request, own_tokens, loaded_tokens)

    def allocated(self, request: Any, blocks: Any, tokens: int, start: int | None = None) -> None:
        """`start` is where the load begins, if another connector supplies what lies before that."""
        self._queue.note_allocation(request)
        if tokens and self._first:
            # The request now waits for a report, so after a fault the workers get a load that fails.
            load = Transfer(request.request_id, Chain(self._first, ()), None, [])
            with self._guard:
                state = self._requests[request.request_id]
                state.attempt.local = state.attempt.local if start is None else start // self._block_tokens
                load = self._loading.begin(state, blocks.blocks, tokens)
                load = load._replace(is_partial=bool(state.attempt.partial_tokens))
                if self._free_queue:
                    self._free_queue.note_load(load)
            self._loads.append(load)

    def hit_sources(self, request: Any, tokens: int) -> dict[str, int]:
        """A load's tokens by the tier that it reads them from."""
        state = self._requests.get(request.request_id)
        return state.attempt.way.tokens_by_tier(tokens) if state and state.attempt.way else {}

    def plan_step(self, output: Any) -> Step:
        saves: list[Transfer] = []
        if not self._guard.is_broken:
            with self._guard:
                if output.num_scheduled_tokens:
                    self._changes.follow()
                self._queue.begin_step(output.num_scheduled_tokens)
                saves = self._plan_saves(output)
                self._overlapping.note_step(output.num_scheduled_tokens)
                self._look_ahead()
                self._backlog.delay_block_reuse()
        if self.why_stopped:
            self._provenance.distrust_all()
        loads, uses, self._loads, self._uses = self._loads, self._uses, [], []
        is_idle = not output.num_scheduled_tokens
        step = Step(self._without_tokens(loads), self._without_tokens(saves), uses, is_idle, self._computed_steps)
        with self._guard:
            self._auditing.plan(step, output.num_scheduled_tokens)
            step.hosts = self.hosts.take_orders() if self.hosts else None
        step.is_elastic, step.awaits_gathers = self._is_elastic, self._is_elastic and not self._queues_steps
        self._loading.prefetching.give_orders(step)
        step.superseded = self._changes.take_superseded()
        step.leases = self._hints.take_orders()
        step.reused_blocks = self._provenance.take_reused()
        if self._free_queue and not self._guard.is_broken:
            with self._guard:
                step.cache_changes = self._free_queue.take_changes(step.reused_blocks)
        self._computed_steps, self._holds_all = self._computed_steps + (not is_idle), False
        return step

    def end_step(self) -> None:
        """The results of the oldest step under way are in."""
        if not self._guard.is_broken:
            with self._guard:
                self._queue.steps.end()
                self._silence.poll()
                if self.hosts:
                    self.hosts.end_step()
                self._backlog.delay_block_reuse()

    def publish(self) -> None:
        if not self._guard.is_broken:
            with self._guard:
                self._loading.worth.publish()

    def _look_ahead(self) -> None:
        """Prefetch for the requests that start next, and keep their lookups' answers fresh."""
        if not self._unstarted or self._holds_all or self._store.mode == "off":
            return
        waiting = (state for state in self._unstarted.values() if not (state.attempt.loaded or state.leader))
        self._loading.prefetching.consider(itertools.islice(waiting, EXPECTED_REQUESTS))
        if self._unasked and time.monotonic() >= self._expect_at:
            self._expect_at = time.monotonic() + EXPECT_SECONDS
            for state in itertools.islice(self._unasked.values(), EXPECTED_REQUESTS):
                self._loading.lookups.expect(state)

    def _plan_saves(self, output: Any) -> list[Transfer]:
        for request_id, items in output.scheduled_encoder_inputs.items():
            features = self._requests[request_id].request.mm_features
            self._identity.encoder_outputs.note_encoded(features[item] for item in items)
        saves = self._running.plan_saves(output, self._note_start)
        for state, save in saves:
            if self._free_queue:
                self._free_queue.note_save(save, state.attempt.began_at)
        if self.announcer:
            self.announcer.namespace = self.namespace or self.announcer.namespace
            for state, save in saves:
                if not save.is_partial:
                    self.announcer.offer(state.request, save.chain)
        return [save for _, save in saves]

    def _note_start(self, state: RequestState) -> None:
        self._unstarted.pop(state.request.request_id, None)
        self._queue.remove(state)
        self._loading.note_start(state)
        if self._free_queue:
            self._free_queue.note_start(state.request)
        self._overlapping.note_start(state)
        if not state.attempt.overlap:
            self._note_outcome(state)

    def _note_outcome(self, state: RequestState) -> None:
        """The request runs on all that it will load."""
        request, attempt = state.request, state.attempt
        count_outcome(state, self._block_tokens, self._count)
        # The saves of a declined hit are its use. A second one would look like a session that returns at once.
        is_saved_again = attempt.declined and self._keeps_in_ram and state.mode == self._store.mode == "on"
        if attempt.hit and not (attempt.loaded or is_saved_again):
            self._uses.append(attempt.hit if self._store.settings.keep_tokens else replace(attempt.hit, tokens=None))
        if attempt.hit and self.announcer and not attempt.partial_tokens:
            self.announcer.offer(request, attempt.hit)

    def apply_report(self, report: WorkerReport | None, finished_loads: set[str]) -> None:
        with self._guard:
            self._apply_report(report, finished_loads)
            self._follow_operator()

    def _apply_report(self, report: WorkerReport | None, finished_loads: set[str]) -> None:
        if report:
            if report.prefetch_ends:  # the service has said what they brought, before it told the workers
                self._store.receive()
            self._identity.apply_updates(report.news)
            if self.hosts and (purges := self.hosts.apply(report.host_updates)):
                self._provenance.evict(Purges(purges))
            for end in report.load_ends:
                if state := self._requests.get(end.request_id):
                    state.attempt.load_ends.append(end)
            for request_id in report.prefetch_ends:
                if state := self._requests.get(request_id):
                    self._loading.prefetching.note_end(state)
            for sample in report.samples:
                self._model.add_sample(sample)
            self._backlog.apply(report.backlog_changes)
            if self._free_queue:
                self._free_queue.apply(report.late_copies)
            if any(isinstance(news.found, Refusal) for news in report.news):  # the other ranks do not know
                self._provenance.distrust_all()
        self._auditing.apply(report.audit_ends if report else ())
        for request_id in finished_loads:
            if (state := self._requests.get(request_id)) and state.phase is Phase.LOADING:
                self._loading.end(state)

    def _distrust(self, chain: Chain) -> None:
        """An audit of this chain has failed."""
        if self._auditing.auditor.has_stopped:
            self._identity.refuse_all(AUDITS_FAILED)
        self._provenance.evict(distrusted(self._auditing.auditor, chain))
        for attempt in (state.attempt for state in self._requests.values()):
            if attempt.producer and attempt.producer.is_purged:  # no tombstone bars what it would save
                attempt.cursors = {}

    def _follow_operator(self) -> None:
        """The engine's own cache holds what was loaded, so a purge and the off switch must reach it too."""
        if self._purges and (purged := self._purges.take_new()):
            self._provenance.evict(purged)
            self._auditing.auditor.lift_bars(purged.surely_covers)
        is_off = self._store.mode == "off"
        if is_off and not self._was_off:
            self._provenance.evict(EVERYTHING)
        self._was_off = is_off

    def receipt(self, request: Any) -> dict[str, Any] | None:
        if self.namespace and (state := self._requests.get(request.request_id)):
            with self._guard:
                return receipt(state, self._identity.lookahead, self._store, spans_hosts=bool(self.hosts))
        return None

    def finished(self, request: Any) -> None:
        state = self._requests.pop(request.request_id, None)
        self._unasked.pop(request.request_id, None)
        self._unstarted.pop(request.request_id, None)
        if not state:
            return
        has_run = state.phase is Phase.RUNNING and request.num_computed_tokens
        with self._guard:
            state.move_to(Phase.FINISHED)
            self._queue.remove(state)
            self._overlapping.end(state)
            self._loading.note_finish(state)
            self._hints.note_finish(state)
            if self._free_queue:
                self._free_queue.note_finish(request, has_run=bool(has_run))
        if has_run and not self._guard.is_broken:
            with self._guard:
                self._running.finished(state)
                if self._store.mode == "on" and not self.why_stopped:
                    watch_for_silence(state, self._silence)

    def _without_tokens(self, transfers: list[Transfer]) -> list[Transfer]:
        """Tokens go to the workers only if they are to be stored."""
        if not transfers or self._store.settings.keep_tokens:
            return transfers
        return [transfer._replace(chain=replace(transfer.chain, tokens=None)) for transfer in transfers]


def _check_workers(parallel: Any, handshakes: Sequence[Handshake]) -> None:
    if problem := next((handshake.problem for handshake in handshakes if handshake.problem), None):
        raise UnsupportedError(problem)
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    if len(handshakes) != ranks:
        raise UnsupportedError(
            f"one scheduler must drive all {ranks} ranks, and {len(handshakes)} reported to this one"
        )
