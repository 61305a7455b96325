"""Follows the requests that compute their front while their back is read, and hands each over where the two meet."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from vllm.v1.request import RequestStatus

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.choosing import Hit
from kvoffload.connector.cost_model import CostModel
from kvoffload.connector.request import Phase
from kvoffload_vllm.scheduler.auditing import Auditing
from kvoffload_vllm.scheduler.hand_over import HandOvers
from kvoffload_vllm.scheduler.loading import Loading
from kvoffload_vllm.scheduler.provenance import owner_of
from kvoffload_vllm.scheduler.request_state import Attempt, Overlap, RequestState


class Overlapping:
    def __init__(
        self,
        store: SchedulerStore,
        model: CostModel,
        loading: Loading,
        auditing: Auditing,
        engine: HandOvers,
        requests: Mapping[str, RequestState],
        follow_model: Callable[[], object],
        must_wait: Callable[[RequestState, int, int], bool],
        begin_load: Callable[[Any, Any, int], None],
        on_computed: Callable[[RequestState], None],
    ) -> None:
        """`begin_load` takes a request, its blocks and the tokens to load. `on_computed` hears that a back was not."""
        self._store, self._model, self._loading, self._auditing = store, model, loading, auditing
        self._engine, self._requests, self._prefetching = engine, requests, loading.prefetching
        self._follow_model, self._begin_load, self._on_computed = follow_model, begin_load, on_computed
        self._must_wait = must_wait  # for late copies out of the blocks that a load would take
        self._running: dict[RequestState, Overlap] = {}
        engine.listen(self._before_step, self._most_tokens)

    def note_start(self, state: RequestState) -> None:
        """The request has its first step, or its first since a hand-over."""
        if overlap := state.attempt.overlap:
            self._running[state] = overlap
        if state.fronts:
            _correct_cached_tokens(state)

    def note_step(self, scheduled: Mapping[str, int]) -> None:
        """The engine has planned a step, so the tier can leave out what that computes."""
        for state, overlap in list(self._running.items()):
            if not (tokens := scheduled.get(state.request.request_id)):
                continue
            reached = state.request.num_computed_tokens + tokens
            overlap.waits_since = 0.0
            overlap.extra_steps += reached == overlap.meets_at
            if (block := reached // overlap.block_tokens) < len(overlap.hit.chain):
                self._prefetching.skip_to(state, block)
            else:
                self.end(state, is_too_slow=True)

    def end(self, state: RequestState, *, is_too_slow: bool = False) -> None:
        """The request loads no back: it has overtaken the tier, was preempted or has ended."""
        if (overlap := self._running.pop(state, None)) is None:
            return
        self._loading.worth.note_load(state, overlap.way, 0, 0, self._detour_seconds(overlap))
        self._prefetching.release(state)
        state.attempt.overlap, state.attempt.declined = None, overlap.tier if is_too_slow else None
        self._on_computed(state)

    def _most_tokens(self, request: Any, start: int, tokens: int) -> int:
        state = self._requests.get(request.request_id)
        if not (state and (overlap := state.attempt.overlap)):
            return tokens
        end = min(start + tokens, overlap.meets_at)
        aligned = end - end % overlap.block_tokens
        may_align = start < aligned and end < request.num_tokens and not request.has_encoder_inputs
        return max(0, (aligned if may_align else end) - start)

    def _before_step(self) -> None:
        if self._running:
            self._follow_model()
            self._store.receive()
        self._prefetching.note_progress()
        for state, overlap in list(self._running.items()):
            if state.request.status != RequestStatus.RUNNING or not self._is_sound(state, overlap):
                self.end(state)
            elif 0 < overlap.waits_since < time.monotonic() - self._store.settings.load_timeout:
                self.end(state, is_too_slow=True)
            else:
                overlap.meets_at = self._plan(state, overlap)

    def _is_sound(self, state: RequestState, overlap: Overlap) -> bool:
        """Whether the back still belongs on this front, after any purge, failed audit or change of the weights."""
        producer, hit = state.attempt.producer, overlap.hit.chain
        if not producer or producer.is_purged or producer.owner != owner_of(state.request) or self._store.mode == "off":
            return False
        chain = None if state.identity.pending else self._loading.lookups.chain(state)
        return bool(chain and chain.namespace == hit.namespace and chain.head(len(hit)).hashes[-1] == hit.hashes[-1])

    def _plan(self, state: RequestState, overlap: Overlap) -> int:
        """Return the token up to which the request may be computed for now, or hand it over."""
        request, size, stop = state.request, overlap.block_tokens, len(overlap.hit.chain)
        position: int = request.num_computed_tokens
        if not request.num_in_flight_tokens:
            overlap.waits_since = overlap.waits_since or time.monotonic()
        cut = self._engine.next_cut(request, position, size)
        meets_at = self._loading.choosing.meeting_token(state, overlap, cut // size)
        # While a tier's speed is in doubt, an engine with nothing else to do plans the last chunk on the latest news.
        is_last = min(meets_at, stop * size) - position < self._model.batch_tokens
        awaits_news = is_last and self._model.tiers[overlap.tier].is_doubted and self._engine.running_requests == 1
        if request.num_in_flight_tokens and awaits_news:
            return position
        if meets_at >= stop * size:
            return sys.maxsize
        if meets_at > position or request.num_in_flight_tokens:
            return meets_at
        # An audit loads a block less, and so an earlier window.
        if not self._engine.has_room(request, (stop - 1) * size):
            return sys.maxsize
        if not self._must_wait(state, position, stop * size - position):
            self._hand_over(state, overlap)
        return position

    def _hand_over(self, state: RequestState, overlap: Overlap) -> None:
        """Start the load of the back, unless the request should wait a little more."""
        request, size, front = state.request, overlap.block_tokens, state.attempt
        back = Hit(overlap.hit.chain, request.num_computed_tokens // size, overlap.hit.on_node)
        way = back.way(self._store, len(back.chain))
        if way.tier != "ram" and not self._engine.keeps_front:
            return
        attempt = Attempt(front.began_at, back.local, len(back.chain), back.on_node, hit=back.chain, way=way)
        attempt.budget = self._model.hand_over_budget(way, state)
        attempt.waits_since = overlap.waits_since if self._engine.running_requests == 1 else 0.0
        attempt.detour_seconds = self._detour_seconds(overlap)
        self._auditing.note_lookup(state)
        state.attempt, state.asked_at, state.is_audit_due = attempt, overlap.waits_since, state.is_audit_due or None
        is_ready, state.asked_at = self._auditing.consider(state), 0.0
        if not (is_ready and attempt.way):
            state.attempt = front
            return
        del self._running[state]
        if state.own_tokens is None:
            state.own_tokens = front.local * size
        state.fronts.append(range(front.first_token, request.num_computed_tokens))
        state.move_to(Phase.LOOKING_UP)
        state.move_to(Phase.OFFERED)
        tokens = attempt.way.stop - request.num_computed_tokens
        self._begin_load(request, self._engine.park(request, attempt.way.stop), tokens)
        self._engine.count_hit(request, tokens, attempt.way.tokens_by_tier(tokens))
        self._store.counters.add(f"overlapped_loads.{overlap.tier}")

    def _detour_seconds(self, overlap: Overlap) -> float:
        """What the request has lost beside an engine with no cache, by its lookup and by chunks that were cut short."""
        prefill = self._model.prefill.estimate()
        return overlap.lookup_seconds + overlap.extra_steps * (prefill.step if prefill else 0.0)


def _correct_cached_tokens(state: RequestState) -> None:
    """vLLM counts a hit only at a lookup, and after a failed load it would take the request's own front for one."""
    request = state.request
    start = request.num_computed_tokens
    state.fronts = [range(it.start, min(it.stop, start)) for it in state.fronts if it.start < start]
    if request.prefill_stats and not request.num_preemptions:
        cached = start - sum(map(len, state.fronts))
        own = min(state.own_tokens or 0, cached)
        request.prefill_stats.set(request.num_prompt_tokens, own, cached - own)
