"""Puts a request's hit to the cost model: load all of it, a part or nothing, or wait for its prefetch."""

import functools

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.choosing import Hit, choose_load, load_budget, trial_start
from kvoffload.connector.cost_model import CostModel, LoadPlan
from kvoffload.keys import Chain
from kvoffload_vllm.scheduler.prefetching import Prefetching
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import RequestState


class Choosing:
    def __init__(
        self, store: SchedulerStore, model: CostModel, queue: EngineQueue, prefetching: Prefetching, ram_bytes: int
    ) -> None:
        """`ram_bytes` is the RAM tier of one rank."""
        self._store, self._model, self._queue, self._prefetching = store, model, queue, prefetching
        self._ram_bytes = ram_bytes

    def choose(self, state: RequestState, hit: Chain) -> bool:
        """Set the attempt's `way`, which stays None to compute everything. Return False to be asked again."""
        attempt, model, size = state.attempt, self._model, hit.namespace.block_tokens
        slack = functools.cache(functools.partial(self._queue.slack, state))
        found = Hit(hit, attempt.local, attempt.on_node)
        way, attempt.declined, attempt.measures_prefill = choose_load(
            self._store, model, found, slack, is_stepping=self._queue.is_stepping(), job=state, only_ram=state.was_late
        )
        if way and way.tier != "ram" and model.can_judge(way) and self._store.settings.load != "always":
            if self._waits_for_prefetch(state, hit.head(way.stop // size), way, slack()):
                return False
            attempt.budget = load_budget(model, found, way, slack(), self._ram_bytes, state)
        attempt.way = way
        return True

    def note_start(self, state: RequestState) -> None:
        """The request runs, on whatever was chosen last."""
        attempt, hit = state.attempt, state.attempt.hit
        if attempt.measures_prefill:
            self._model.note_prefill_trial()
        if hit and attempt.declined:
            start = trial_start(self._store, self._model, Hit(hit, attempt.local, attempt.on_node), attempt.declined)
            if start is not None:
                self._prefetching.start_trial(state, hit, start)

    def _waits_for_prefetch(self, state: RequestState, hit: Chain, way: LoadPlan, slack: float) -> bool:
        """Return whether to prefetch first, which leaves the engine's blocks to other requests but costs a step."""
        attempt, step = state.attempt, self._queue.steps.last_seconds
        worth = self._model.computing_seconds(attempt.local * hit.namespace.block_tokens, way.stop) or 0.0
        if not (slack and step < self._model.loading_seconds(way, state) <= slack + worth - step):
            return False
        self._prefetching.start(state, hit, attempt.local, attempt.on_node)
        is_coming = state.prefetched and state.prefetched.ranks_at_work > 0 and state.prefetched.stop >= len(hit)
        return bool(is_coming) and state.may_wait_on(self._store.settings.load_timeout)
