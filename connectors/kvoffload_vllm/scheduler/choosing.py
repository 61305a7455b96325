"""Puts a request's hit to the cost model: load all of it, its back, its front or nothing, or wait for its prefetch."""

import functools
import math
import sys
import time
from collections.abc import Callable

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.choosing import Hit, choose_load, load_budget, trial_start
from kvoffload.connector.cost_model import CostModel, LoadPlan
from kvoffload.connector.meeting import Race, best_meeting
from kvoffload.keys import Chain
from kvoffload_vllm.scheduler.hand_over import HandOvers
from kvoffload_vllm.scheduler.prefetching import Prefetching
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import Overlap, RequestState

_PRIOR_SECONDS = 0.005  # of watching a tier, that count as much as what was known of it before
_SURPRISE = 2.0  # a pace that differs by this factor lets the tier's next sample replace its earlier ones
_ORDER_SECONDS = 0.008  # until a prefetch that is ordered now begins


class Choosing:
    def __init__(
        self,
        store: SchedulerStore,
        model: CostModel,
        queue: EngineQueue,
        prefetching: Prefetching,
        engine: HandOvers,
        ram_bytes: int,
    ) -> None:
        """`ram_bytes` is the RAM tier of one rank."""
        self._store, self._model, self._queue, self._prefetching = store, model, queue, prefetching
        self._engine, self._ram_bytes = engine, ram_bytes

    def choose(self, state: RequestState, hit: Chain) -> bool:
        """Set the attempt's `way`, which stays None to compute, and its `overlap`. Return False to be asked again."""
        attempt, model, size = state.attempt, self._model, hit.namespace.block_tokens
        slack = functools.cache(functools.partial(self._queue.slack, state))
        found, can_overlap = Hit(hit, attempt.local, attempt.on_node), self._prefetching.goes_backward(state)
        if can_overlap and self._overlaps(state, found, slack):
            return True
        way, attempt.declined, attempt.measures_prefill = choose_load(
            self._store, model, found, slack, is_stepping=self._queue.is_stepping(), job=state, only_ram=state.was_late
        )
        if way and way.tier != "ram" and model.can_judge(way) and self._store.settings.load != "always":
            if self._waits_for_prefetch(state, hit.head(way.stop // size), way, slack()):
                return False
            attempt.budget = load_budget(model, found, way, slack(), self._ram_bytes, state, can_overlap=can_overlap)
        attempt.way = way
        return True

    def meeting_token(self, state: RequestState, overlap: Overlap, position: int) -> int:
        """Plan anew for a request that has been given its front up to this block, by how the tier has done so far."""
        hit, speed = overlap.hit, self._model.tiers[overlap.tier]
        fetched = max(0, self._store.fetched_bytes(hit.chain.namespace) - overlap.fetched_bytes)
        lag = _ORDER_SECONDS + speed.latency + self._model.lag_seconds(overlap.tier, overlap.way.nbytes[overlap.tier])
        on_loads = self._model.seconds_on_loads(overlap.tier) - overlap.seconds_on_loads
        spent = max(0.0, time.monotonic() - overlap.began_at - on_loads - lag)
        pace = (spent + lag + _PRIOR_SECONDS) / (fetched * speed.seconds_per_byte + lag + _PRIOR_SECONDS)
        is_at_work = self._prefetching.is_at_work(state)
        if pace < 1 / _SURPRISE or (pace > _SURPRISE and is_at_work):
            speed.doubt()
        if not is_at_work:  # whatever RAM lacks now is not coming
            pace = math.inf
        is_busy = self._engine.running_requests > 1
        race = self._race(state, hit, position, overlap.lowest, self._queue.slack(state), is_busy)
        meeting = best_meeting(self._model, race._replace(pace=pace))
        return self._engine.next_cut(state.request, meeting.block * race.block_tokens, race.block_tokens)

    def note_start(self, state: RequestState) -> None:
        """The request runs, on whatever was chosen last."""
        attempt, hit = state.attempt, state.attempt.hit
        if attempt.measures_prefill:
            self._model.note_prefill_trial()
        if hit and attempt.declined:
            start = trial_start(self._store, self._model, Hit(hit, attempt.local, attempt.on_node), attempt.declined)
            if start is not None:
                self._prefetching.start_trial(state, hit, start)

    def _overlaps(self, state: RequestState, found: Hit, slack: Callable[[], float]) -> bool:
        """Choose to compute the front while the back is read, if that is soonest. What RAM has before it is loaded."""
        store, model, attempt = self._store, self._model, state.attempt
        size, position = (
            found.chain.namespace.block_tokens,
            max(found.local, store.hit_in_ram(found.chain, found.local)),
        )
        prefill = model.prefill.estimate() if model.prefill.is_known else None
        if not prefill or prefill.seconds(position * size, len(found.chain) * size) <= prefill.step:
            return False
        is_stepping, head = self._queue.is_stepping(), None
        if position > found.local:
            head = model.choose(found.start, [found.way(store, position)], slack, is_stepping=is_stepping)
        position, meetings = position if head else found.local, []
        for stop in {found.on_node, len(found.chain) if store.mode == "on" else found.on_node}:
            hit = Hit(found.chain.head(stop), position, found.on_node)
            if stop > position and (way := hit.way(store, stop)).tier != "ram":
                if not model.can_judge(way):
                    return False
                race = self._race(state, hit, position, self._prefetching.lowest(state, hit), slack(), is_stepping)
                race = race._replace(
                    busy=race.busy + (model.loading_seconds(head) if head else 0.0),
                    reads_in=0.0 if state.prefetched else _ORDER_SECONDS,
                )
                meetings.append((best_meeting(model, race), hit))
        if not meetings:
            return False
        meeting, hit = min(meetings, key=lambda it: it[0].seconds)
        meets_at = self._engine.next_cut(state.request, meeting.block * size, size)
        first_step = position + model.batch_tokens // size
        if meets_at >= len(hit.chain) * size:
            # A tier that has been too slow is measured again beside the first step, in time for the second.
            if not (first_step < len(hit.chain) and model.take_trial(hit.way(store, len(hit.chain)).tier)):
                return False
            meets_at = sys.maxsize
        elif meets_at <= position * size:
            return False
        # The tier may be faster than was thought, so it is to read all that the first step does not compute.
        lowest = max(self._prefetching.lowest(state, hit), min(meeting.block, first_step))
        self._prefetching.start(state, hit.chain, lowest, hit.on_node)
        back = hit._replace(local=lowest).way(store, len(hit.chain))
        back = back if back.tier != "ram" else hit.way(store, len(hit.chain))
        fetched, waited = store.fetched_bytes(hit.chain.namespace), time.monotonic() - state.asked_at
        attempt.way = head
        attempt.overlap = Overlap(
            hit,
            back,
            lowest,
            meets_at,
            fetched,
            model.seconds_on_loads(back.tier),
            0.0 if is_stepping or head else waited,
        )
        return True

    def _race(self, state: RequestState, hit: Hit, position: int, lowest: int, slack: float, is_busy: bool) -> Race:
        stop, planned = len(hit.chain), self._engine.planned_tokens
        return Race(
            position,
            stop,
            lowest,
            hit.chain.namespace.block_tokens,
            state.request.num_tokens,
            lambda block: hit._replace(local=block).way(self._store, stop),
            self._queue.steps.seconds_under_way() + (self._model.computing_seconds(0, planned) or 0.0),
            slack,
            is_stepping=is_busy,
            streams=self._engine.keeps_front,
            job=state,
        )

    def _waits_for_prefetch(self, state: RequestState, hit: Chain, way: LoadPlan, slack: float) -> bool:
        """Return whether to prefetch first, which leaves the engine's blocks to other requests but costs a step."""
        attempt, step = state.attempt, self._queue.steps.last_seconds
        worth = self._model.computing_seconds(attempt.local * hit.namespace.block_tokens, way.stop) or 0.0
        if not (slack and step < self._model.loading_seconds(way, state) <= slack + worth - step):
            return False
        self._prefetching.start(state, hit, attempt.local, attempt.on_node)
        is_coming = self._prefetching.is_at_work(state) and state.prefetched and state.prefetched.is_whole(hit)
        return bool(is_coming) and state.may_wait_on(self._store.settings.load_timeout)
