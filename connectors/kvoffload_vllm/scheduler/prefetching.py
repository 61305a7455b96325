"""Has the workers bring hits into RAM while their requests queue, or compute their fronts."""

import bisect
import time
from collections.abc import Iterable
from dataclasses import replace

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.choosing import Hit
from kvoffload.connector.cost_model import CostModel, LoadPlan
from kvoffload.keys import Chain
from kvoffload.service.fetch import Priority
from kvoffload.service.unused import RAM_SHARE
from kvoffload_vllm import versions
from kvoffload_vllm.messages import Fetch, Step
from kvoffload_vllm.scheduler.hand_over import HandOvers
from kvoffload_vllm.scheduler.lookups import Lookups
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import Prefetched, RequestState


class Prefetching:
    def __init__(
        self,
        store: SchedulerStore,
        model: CostModel,
        lookups: Lookups,
        queue: EngineQueue,
        engine: HandOvers,
        ram_bytes: int,
        ranks: int,
    ) -> None:
        """`ram_bytes` is the RAM tier of each of the `ranks` that save."""
        self._store, self._model, self._lookups, self._queue, self._ranks = store, model, lookups, queue, ranks
        self._most_bytes = int(RAM_SHARE * ram_bytes) if store.settings.disk_size or store.settings.shared else 0
        self._engine = engine
        self._held_bytes = 0  # for requests that have not loaded yet
        self._backward: dict[RequestState, Prefetched] = {}  # that are at work
        self._skips: dict[str, int] = {}
        self._fetches: list[Fetch] = []
        self._cancelled: list[str] = []

    def consider(self, waiting: Iterable[RequestState]) -> None:
        """Start prefetches in the order of the queue. A request that finds no room holds back the rest."""
        for state in waiting if self._most_bytes else ():
            if state.prefetched or state.needs_no_prefetch or state.identity.pending:
                continue
            if not (chain := self._lookups.chain(state)) or versions.must_be_computed(state.request):
                state.needs_no_prefetch = True
            elif (found := self._lookups.probe(state, chain, time.time_ns())).stored is not None:
                hit = found.partial.chain if found.partial else chain.head(found.stored)
                state.needs_no_prefetch = not self._may_need(state, hit, found.on_node or 0)
                if not (state.needs_no_prefetch or state.prefetched):
                    return

    def goes_backward(self, state: RequestState) -> bool:
        """Whether the request could compute its front meanwhile, so that its hit is best read last block first."""
        may_choose = self._most_bytes and self._store.settings.load != "always" and not state.is_warmup
        return bool(may_choose) and self._engine.allows(state.request)

    def lowest(self, state: RequestState, hit: Hit) -> int:
        """The first block of a hit that a backward prefetch reads, or would have room for."""
        if state.prefetched:
            is_same = len(state.prefetched.hit.chain) == len(hit.chain)
            return state.prefetched.hit.local if is_same else len(hit.chain)
        room, blocks = self._most_bytes - self._held_bytes, range(hit.local, len(hit.chain))
        return hit.local + bisect.bisect(blocks, False, key=lambda at: sum(self._unread(hit, at).values()) <= room)

    def start(self, state: RequestState, hit: Chain, start: int, on_node: int) -> bool:
        """Prefetch a hit from block `start` on, if RAM has room. Return whether RAM lacks any of it."""
        if self._store.mode != "on":  # then nothing that is downloaded is kept
            hit = hit.head(on_node)
        wanted = Hit(replace(hit, tokens=None), min(start, len(hit)), on_node)
        size = sum(self._unread(wanted, wanted.local).values())
        fits, is_backward = self._held_bytes + size <= self._most_bytes, self.goes_backward(state)
        if size and self._most_bytes and not state.prefetched and (fits or not self._held_bytes):
            wanted = wanted._replace(local=self.lowest(state, wanted)) if is_backward else wanted
            state.prefetched_bytes = nbytes = self._unread(wanted, wanted.local)
            state.prefetched = Prefetched(wanted, self._ranks, sum(nbytes.values()), is_cut=not fits)
            self._held_bytes += state.prefetched.held_bytes
            priority = Priority.BACKWARD if is_backward else Priority.FORWARD
            self._fetches.append(Fetch(state.request.request_id, wanted.chain, wanted.local, priority))
            self._model.begin_job(state, nbytes, is_prefetch=True)
            if is_backward:
                self._backward[state] = state.prefetched
                state.saves_from = min(state.saves_from, on_node) if nbytes["shared"] else state.saves_from
        return size > 0

    def start_trial(self, state: RequestState, hit: Chain, start: int) -> None:
        self._fetches.append(Fetch(state.request.request_id, replace(hit, tokens=None), start, Priority.TRIAL))

    def is_at_work(self, state: RequestState) -> bool:
        return bool(state.prefetched and state.prefetched.ranks_at_work > 0)

    def skip_to(self, state: RequestState, block: int) -> None:
        """The engine computes the request's blocks before this one."""
        if (prefetched := state.prefetched) and block > prefetched.hit.local:
            prefetched.hit = hit = prefetched.hit._replace(local=block)
            self._hold(
                prefetched, min(prefetched.held_bytes, sum(hit.way(self._store, len(hit.chain)).nbytes.values()))
            )
            self._skips[state.request.request_id] = block

    def note_progress(self) -> None:
        """Tell the cost model what the backward prefetches have left to read."""
        for state, prefetched in self._backward.items():
            self._model.resize_prefetch(state, self._unread(prefetched.hit, prefetched.hit.local))

    def note_end(self, state: RequestState) -> None:
        """One rank's prefetch has ended."""
        if prefetched := state.prefetched:
            prefetched.ranks_at_work -= 1
            if prefetched.ranks_at_work <= 0:
                self._end_job(state)

    def give_way(self, state: RequestState, way: LoadPlan) -> None:
        """The request's load takes over from its prefetch, whose reads under way it may wait for."""
        if way.tier == "ram":
            self.stop(state)
        self._end_job(state)
        if state.prefetched:
            self._hold(state.prefetched, 0)

    def stop(self, state: RequestState) -> None:
        """The request needs no more reads."""
        if (prefetched := state.prefetched) and prefetched.ranks_at_work > 0:
            prefetched.ranks_at_work, request_id = 0, state.request.request_id
            self._end_job(state)
            self._fetches = [fetch for fetch in self._fetches if fetch.request_id != request_id]
            self._cancelled.append(request_id)

    def release(self, state: RequestState) -> None:
        """The request runs on all that it will load, or has ended."""
        if state.prefetched:
            self.stop(state)
            self._hold(state.prefetched, 0)
            state.prefetched, state.prefetched_bytes = None, {}

    def give_orders(self, step: Step) -> None:
        step.fetches, step.skips, step.cancelled = self._fetches, self._skips, self._cancelled
        self._fetches, self._skips, self._cancelled = [], {}, []

    def _unread(self, hit: Hit, start: int) -> dict[str, int]:
        return self._store.bytes_by_tier(hit.chain, start, len(hit.chain), hit.on_node) | {"ram": 0}

    def _hold(self, prefetched: Prefetched, nbytes: int) -> None:
        self._held_bytes += nbytes - prefetched.held_bytes
        prefetched.held_bytes = nbytes

    def _end_job(self, state: RequestState) -> None:
        self._model.end_job(state)
        self._backward.pop(state, None)

    def _may_need(self, state: RequestState, hit: Chain, on_node: int) -> bool:
        if not hit.hashes:
            return False
        block_tokens = hit.namespace.block_tokens
        start = self._queue.shared_tokens(state) // block_tokens
        state.tokens_in_ram = self._store.hit_in_ram(hit, start) * block_tokens
        return self.start(state, hit, start, on_node)
