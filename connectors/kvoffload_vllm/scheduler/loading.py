"""Takes a request on the scheduler from its lookup to the end of its load."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.choosing import may_await_lookup, note_late_load
from kvoffload.connector.cost_model import CostModel
from kvoffload.connector.loading import LoadResult
from kvoffload.connector.request import MAX_FAILED_LOADS, Phase
from kvoffload.connector.stats import StatsTap
from kvoffload.connector.time_saved import TimeSavedMeter
from kvoffload.keys import Namespace
from kvoffload_vllm import multi_connector, versions
from kvoffload_vllm.groups import Group, with_tables
from kvoffload_vllm.messages import Run, Transfer
from kvoffload_vllm.scheduler.auditing import Auditing
from kvoffload_vllm.scheduler.choosing import Choosing
from kvoffload_vllm.scheduler.followers import Followers
from kvoffload_vllm.scheduler.hand_over import HandOvers
from kvoffload_vllm.scheduler.lookups import Lookups
from kvoffload_vllm.scheduler.prefetching import Prefetching
from kvoffload_vllm.scheduler.provenance import Producer, Provenance, owner_of
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import RequestState


class Loading:
    def __init__(
        self,
        store: SchedulerStore,
        namespace: Namespace,
        groups: Sequence[Group],
        provenance: Provenance,
        queue: EngineQueue,
        model: CostModel,
        tap: StatsTap,
        auditing: Auditing,
        lookups: Lookups,
        manager: Any,
        engine: HandOvers,
        *,
        replayed: int,
        has_peers: bool,
    ) -> None:
        """`has_peers` says whether other connectors are asked too."""
        self._auditing, self.lookups, self._manager = auditing, lookups, manager
        self._replayed, self._has_peers = replayed, has_peers
        self._store, self._groups, self._provenance = store, groups, provenance
        self._queue, self._model, self._tap = queue, model, tap
        self._block_tokens = size = namespace.block_tokens
        ranks, has_checkpoints = len({part.rank for part in namespace.parts}), any(it.window for it in groups)
        self.ram_bytes = store.rank_ram_size(namespace)
        self.prefetching = Prefetching(store, model, self.lookups, queue, engine, self.ram_bytes, ranks)
        self.worth = TimeSavedMeter(store, model, namespace, tap)
        self.choosing = Choosing(store, model, queue, self.prefetching, engine, self.ram_bytes)
        self._followers = Followers(queue, model, size, has_checkpoints=has_checkpoints)

    def look_up(self, state: RequestState) -> int | None:
        """Tokens to load beyond the engine's own hit, or None to be asked again. It may be asked many times."""
        state.asked_at = state.asked_at or time.monotonic()
        # A load that the engine bars may still give the blocks before the damage, or stand in for another connector's.
        if state.lifted_bars < MAX_FAILED_LOADS:
            state.lifted_bars += versions.allow_another_load(state.request)
        if (tokens := self._tokens_to_load(state)) is not None:
            state.move_to(Phase.OFFERED if tokens else Phase.NO_LOAD)
        if state.phase is not Phase.LOOKING_UP:
            if not state.is_answered:
                self._tap.observe("lookup", time.monotonic() - state.asked_at)
            state.attempt.waits_since = 0.0 if not tokens or self._queue.is_stepping() else state.asked_at
            state.is_answered, state.asked_at = True, 0.0
        if tokens or (tokens == 0 and state.attempt.overlap):
            self._followers.note_offer(state)
        return tokens

    def begin(self, state: RequestState, tables: Sequence[Sequence[Any]], tokens: int) -> Transfer:
        """The engine has set blocks aside for these tokens, which may be fewer than were offered."""
        attempt, request_id = state.attempt, state.request.request_id
        end = attempt.local * self._block_tokens + tokens
        stop = -(-end // self._block_tokens)
        assert attempt.hit and attempt.way
        state.move_to(Phase.LOADING)
        self._auditing.open(state)
        if not attempt.overlap:  # or the prefetch is of what follows this load
            self.prefetching.give_way(state, attempt.way)
        self._model.begin_job(request_id, attempt.way.nbytes)
        runs, owner = [], owner_of(state.request)
        producer = Producer(attempt.began_at, end, state.labels, owner, has_loaded=True)
        for group, table in with_tables(self._groups, tables):
            if group.kind == "tail":
                table = self._without_unread(state.request, group)
            start = attempt.local if group.window is None else max(attempt.local, stop - group.window)
            # The engine gives no blocks for what lies before the window.
            ids = [table[at].block_id for at in group.positions(start, stop) if not table[at].is_null]
            # A front's last step may have taken blocks ahead for a drafter, which this load fills.
            (self._provenance.take_over if state.fronts else self._provenance.claim)(ids, producer)
            if ids:
                runs.append(Run(group.index, stop - -(-len(ids) // group.kept), stop, ids))
        attempt.loaded, attempt.loader = stop - attempt.local, producer
        # No release cuts a hit inside a block, but a block must never pass for more or fewer tokens than it holds.
        if end != min(stop * self._block_tokens, attempt.partial_tokens or stop * self._block_tokens):
            runs = []
        hit, hit_blocks = attempt.hit.head(stop), 0 if state.is_warmup else tokens // self._block_tokens
        return Transfer(request_id, hit, state.identity.claim, runs, hit_blocks, budget=attempt.budget)

    def end(self, state: RequestState) -> None:
        """Every rank has reported. After a failure the engine looks the request up again."""
        attempt, ends = state.attempt, state.attempt.load_ends
        assert attempt.way
        result = LoadResult(
            max((end.seconds for end in ends), default=0.0),
            min((end.first_bad for end in ends if end.first_bad is not None), default=None),
            any(end.timed_out for end in ends),
            min((end.late_at for end in ends if end.late_at is not None), default=None),
        )
        state.end_load(result)
        self._model.end_job(state.request.request_id)
        if not attempt.overlap:
            self.prefetching.stop(state)
        self._tap.observe("load", result.seconds)
        start = attempt.local * self._block_tokens
        stop = attempt.loader.filled_tokens if attempt.loader and state.phase is Phase.LOADED else start
        # In an idle engine, the lookup and the steps around the load delay the request too.
        is_idle = attempt.waits_since and not self._queue.is_stepping()
        waited = time.monotonic() - attempt.waits_since if is_idle else result.seconds
        self.worth.note_load(
            state, attempt.way, start, stop, waited + attempt.detour_seconds, is_prefetched=not attempt.overlap
        )
        note_late_load(self._model, attempt.way, attempt.budget, result)
        if state.phase is Phase.NO_LOAD:  # so that the next attempt can have a prefetch of its own
            self.prefetching.release(state)
        if result.late_at is None:
            state.probed = None

    def note_start(self, state: RequestState) -> None:
        """The request has been given its first step."""
        if not state.attempt.overlap:
            self.prefetching.release(state)
        self.choosing.note_start(state)
        self._auditing.note_start(state)
        state.waits_since, state.leader, state.followed_from = 0.0, None, None

    def note_finish(self, state: RequestState) -> None:
        self.prefetching.release(state)
        self._followers.forget(state)
        self._auditing.withdraw(state)
        self._model.end_job(state.request.request_id)
        state.leader = None

    def _without_unread(self, request: Any, group: Group) -> Sequence[Any]:
        """The engine gives a load the window before the hit's end, and would cache it whole, filled or not."""
        manager = self._manager.coordinator.single_type_managers[group.index]
        manager.remove_skipped_blocks(request.request_id, request.num_tokens)
        return list(manager.req_to_blocks[request.request_id])

    def _tokens_to_load(self, state: RequestState) -> int | None:
        attempt = state.attempt
        elsewhere = multi_connector.tokens_ready_elsewhere(state.request) if self._has_peers else 0
        if elsewhere >= state.request.num_tokens:  # no hit is longer, and even a lookup would hold that up
            state.miss_reason = "bypass.remote_prefill"
            return 0
        if state.identity.pending:
            return None
        if not (chain := self.lookups.chain(state)):
            state.miss_reason = "bypass.audit_failed" if state.is_barred else self._why_not_load(state)
            return 0
        state.miss_reason = self._why_not_load(state)
        longest = self.lookups.longest_hit(state, chain)
        is_wanted = attempt.local * self._block_tokens < longest and not state.miss_reason
        if not state.miss_reason and self._followers.has_leader(state):
            if state.may_wait_on(self._store.settings.load_timeout):
                return None
            state.may_follow = False
        found = self.lookups.probe(state, chain, attempt.began_at)
        if found.stored is None and self._may_wait(state, longest, is_wanted=is_wanted):
            return None
        attempt.began_at, attempt.branch = found.began_at, found.branch
        attempt.on_node = self._store.hit_in_ram(chain) if found.on_node is None else found.on_node
        attempt.stored = found.stored or found.whole_blocks or attempt.on_node
        attempt.hit = (found.partial.chain if found.partial else chain.head(attempt.stored)) or None
        attempt.partial_tokens = found.partial.tokens if found.partial else 0
        if attempt.stored <= attempt.local:
            state.miss_reason = "miss.slow_lookup" if found.stored is None and is_wanted else None
        elif attempt.stored * self._block_tokens <= elsewhere:
            state.miss_reason = "bypass.remote_prefill"
        elif attempt.stored * self._block_tokens <= self._replayed:
            pass  # the engine would compute all of it again
        elif attempt.hit and is_wanted and not self.choosing.choose(state, attempt.hit):
            return None
        if attempt.way and 0 < attempt.partial_tokens < attempt.way.stop:
            attempt.way = attempt.way._replace(stop=attempt.partial_tokens)
        if not self._auditing.consider(state):
            return None
        return attempt.way.stop - attempt.local * self._block_tokens if attempt.way else 0

    def _why_not_load(self, state: RequestState) -> str | None:
        if versions.must_be_computed(state.request):
            return "bypass.must_compute"
        if not state.limits.loaded_tokens:
            return "bypass.request"
        return "miss.gave_up" if state.has_given_up else None

    def _may_wait(self, state: RequestState, longest: int, *, is_wanted: bool) -> bool:
        tokens, waited = range(state.attempt.local * self._block_tokens, longest), time.monotonic() - state.asked_at
        if state.is_warmup and self.lookups.hosts:  # its receipt alone tells `warm` what other hosts hold
            return waited < self._store.settings.load_timeout
        slack = functools.partial(self._queue.slack, state)
        return is_wanted and may_await_lookup(self._store, self._model, tokens, waited, slack)
