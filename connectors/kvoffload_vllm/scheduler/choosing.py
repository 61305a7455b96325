"""Puts a request's hit to the cost model: load all of it, a part or nothing, or wait for its prefetch."""

import functools

from kvoffload.keys import Chain
from kvoffload.store.store import CostModel, SchedulerStore, Way
from kvoffload_vllm.scheduler.prefetching import Prefetching
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import RequestState

_TRIAL_TOKENS = 1024  # of a hit, that are computed to learn how fast the engine is
_LONGEST_WHOLE_TRIAL = 8192  # a hit cannot be cut between checkpoints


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
        start, in_ram = attempt.local * size, self._store.hit_in_ram(hit, attempt.local)
        stops = sorted(stop for stop in {in_ram, attempt.on_node, len(hit)} if stop > attempt.local)
        ways = [self._way(state, hit, stop) for stop in stops]
        whole, slack = ways[-1], functools.cache(functools.partial(self._queue.slack, state))
        if self._store.settings.load == "always":
            attempt.way = whole
            return True
        ways = [way for way in ways if way.tier == "ram" or not state.was_late]
        way = model.choose(start, ways, slack, is_stepping=self._queue.is_stepping(), job=state) if ways else None
        attempt.declined = None if way == whole else whole.tier
        has_checkpoints = any(part.window for part in hit.namespace.parts)
        may_cut = way and not (has_checkpoints and way.stop - start > _LONGEST_WHOLE_TRIAL)
        if way and may_cut and model.wants_prefill_trial(start, way):
            stop = attempt.local if has_checkpoints else (way.stop - _TRIAL_TOKENS) // size
            way, attempt.measures_prefill = self._way(state, hit, stop) if stop > attempt.local else None, True
        if way and way.tier != "ram" and model.can_judge(way):
            if self._waits_for_prefetch(state, hit.head(way.stop // size), way, slack()):
                return False
            keeps_progress = not has_checkpoints and sum(way.nbytes.values()) <= self._ram_bytes
            attempt.budget = model.budget(start, way, slack(), keeps_progress=keeps_progress, job=state)
        attempt.way = way
        return True

    def note_start(self, state: RequestState) -> None:
        """The request runs, on whatever was chosen last."""
        attempt, hit = state.attempt, state.attempt.hit
        if attempt.measures_prefill:
            self._model.note_prefill_trial()
        if hit and attempt.declined and self._model.take_trial(attempt.declined):
            in_ram = self._store.hit_in_ram(hit, attempt.local)
            start = max(attempt.local, in_ram, attempt.on_node if attempt.declined == "shared" else 0)
            if start < len(hit):
                self._prefetching.start_trial(state, hit, start)

    def _way(self, state: RequestState, hit: Chain, stop: int) -> Way:
        nbytes = self._store.bytes_by_tier(hit, state.attempt.local, stop, state.attempt.on_node)
        return Way(stop * hit.namespace.block_tokens, nbytes)

    def _waits_for_prefetch(self, state: RequestState, hit: Chain, way: Way, slack: float) -> bool:
        """That leaves the engine's blocks to requests that can run, at the price of one more step."""
        attempt, step = state.attempt, self._queue.last_step_seconds
        worth = self._model.computing_seconds(attempt.local * hit.namespace.block_tokens, way.stop) or 0.0
        if not (slack and step < self._model.loading_seconds(way, state) <= slack + worth - step):
            return False
        self._prefetching.start(state, hit, attempt.local, attempt.on_node)
        is_coming = state.prefetched and state.prefetched.ranks_at_work > 0 and state.prefetched.stop >= len(hit)
        return bool(is_coming) and state.may_wait_on(self._store.settings.load_timeout)
