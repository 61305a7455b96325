"""Decides, on the scheduler, how much of a request to load, and learns from how its loads end."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from kvoffload.keys import Chain
from kvoffload.store.store import SchedulerStore
from kvoffload_vllm import versions
from kvoffload_vllm.groups import Group
from kvoffload_vllm.messages import Run, Transfer
from kvoffload_vllm.scheduler.cost_model import CostModel
from kvoffload_vllm.scheduler.provenance import Producer, Provenance
from kvoffload_vllm.scheduler.purges import labels_of
from kvoffload_vllm.scheduler.request_state import Probed, RequestState
from kvoffload_vllm.telemetry.stats import StatsTap

MAX_FAILED_LOADS = 2  # the second tries the valid blocks before the damage
ANSWER_LASTS_NS = 10**9


class Loading:
    def __init__(self, store: SchedulerStore, tap: StatsTap, groups: Sequence[Group], provenance: Provenance) -> None:
        self.cost_model = CostModel()
        self._store = store
        self._numbers = itertools.count()
        self._tap = tap
        self._groups = groups
        self._provenance = provenance
        self._block_tokens = groups[0].engine_tokens * groups[0].span

    def look_up(self, state: RequestState) -> int | None:
        """Tokens to load beyond the engine's own hit, or None to be asked again. It may be asked many times."""
        state.asked_at = state.asked_at or time.monotonic()
        # The engine found no room for the load that followed a failed one. It may never: it counts the request's own
        # reservation against it, and holds up all behind it meanwhile. Computing needs no such room.
        if state.is_retry_offered:
            state.failed_loads = MAX_FAILED_LOADS
        tokens = self._tokens_to_load(state)
        state.is_retry_offered = bool(tokens and state.failed_loads)
        if tokens is not None:
            if not state.is_answered:
                self._tap.observe("lookup", time.monotonic() - state.asked_at)
            state.is_answered, state.asked_at = True, 0.0
        return tokens

    def loadable(self, chain: Chain, request: Any) -> Chain:
        """The last token is always computed, since its logits are wanted."""
        blocks = (request.num_tokens - 1) // self._block_tokens
        return chain if len(chain) <= blocks else chain.head(blocks)

    def expect(self, state: RequestState) -> None:
        """Have the disk's answer ready for when the engine asks, which would otherwise cost the request a step."""
        if not state.identity.pending and (chain := state.identity.chain(state.request.num_tokens)):
            self._store.expect(self.loadable(chain, state.request))

    def _tokens_to_load(self, state: RequestState) -> int | None:
        request, attempt = state.request, state.attempt
        if state.identity.pending:
            return None
        chain = state.identity.chain(request.num_tokens)
        if not chain:
            return 0
        state.labels = state.labels or labels_of(chain)
        chain = self.loadable(chain, request)
        chain = chain if state.first_bad is None else chain.head(state.first_bad)
        attempt.miss_reason = self._why_not_load(state)
        stored = self._probe(state, chain) if chain else 0
        if stored is None and attempt.local < len(chain) and not attempt.miss_reason and self._may_wait(state):
            return None
        attempt.stored = stored or 0
        if attempt.stored <= attempt.local:
            attempt.miss_reason = None
        if attempt.stored:
            attempt.hit = chain.head(attempt.stored)
        return 0 if attempt.miss_reason else max(0, attempt.stored - attempt.local) * self._block_tokens

    def _probe(self, state: RequestState, chain: Chain) -> int | None:
        """A request at the head of a full engine's queue is looked up in every step, so its answer is kept a while."""
        attempt, known = state.attempt, state.probed
        if known and known.last_hash == chain.hashes[-1] and 0 <= attempt.began_at - known.began_at < ANSWER_LASTS_NS:
            attempt.began_at = known.began_at
            return known.stored
        stored = self._store.probe(chain)
        state.probed = None if stored is None else Probed(chain.hashes[-1], attempt.began_at, stored)
        return stored

    def begin(self, state: RequestState, tables: Sequence[Sequence[Any]], tokens: int) -> Transfer:
        """The engine has set blocks aside for these tokens, which may be fewer than were offered."""
        attempt = state.attempt
        stop = attempt.local + tokens // self._block_tokens
        assert attempt.hit is not None
        attempt.is_loading, state.probed, state.is_retry_offered = True, None, False
        self.cost_model.load_began()
        runs, producer = [], Producer(attempt.began_at, stop * self._block_tokens, state.labels)
        for group, table in zip(self._groups, tables, strict=True):
            start = attempt.local if group.window is None else max(attempt.local, stop - group.window)
            # The engine gives no blocks for what lies before the window.
            ids = [table[at].block_id for at in group.positions(start, stop) if not table[at].is_null]
            self._provenance.claim(ids, producer)
            if ids:
                runs.append(Run(group.index, stop - -(-len(ids) // group.kept), stop, ids))
        attempt.loaded = stop - attempt.local
        if tokens % self._block_tokens:  # no release cuts a hit like this, but half a block must never pass for loaded
            runs = []
        return Transfer(
            state.request.request_id,
            attempt.hit.head(stop),
            state.identity.claim,
            runs,
            attempt.loaded,
            next(self._numbers),
        )

    def end(self, state: RequestState) -> None:
        """Every rank has reported. After a failure the engine looks the request up again."""
        attempt = state.attempt
        seconds = max((end.seconds for end in attempt.load_ends), default=0.0)
        first_bad = min((end.first_bad for end in attempt.load_ends if end.first_bad is not None), default=None)
        timed_out = any(end.timed_out for end in attempt.load_ends)
        attempt.is_loading = False
        self._tap.observe("load", seconds)
        if first_bad is None or timed_out:
            self.cost_model.load_ended(attempt.loaded * self._block_tokens, seconds, timed_out)
        if timed_out:
            state.failed_loads = MAX_FAILED_LOADS
        elif first_bad is not None:
            state.failed_loads += 1
            state.first_bad = first_bad or None  # a refusal says nothing of the blocks

    def _why_not_load(self, state: RequestState) -> str | None:
        if versions.must_be_computed(state.request):
            return "bypass.must_compute"
        if state.failed_loads >= MAX_FAILED_LOADS:
            return "miss.gave_up"
        return "miss.slow_tier" if self.cost_model.declines() else None

    def _may_wait(self, state: RequestState) -> bool:
        return time.monotonic() < state.asked_at + self._store.settings.load_timeout
