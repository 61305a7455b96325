"""Has the workers bring queued requests' hits into RAM, before those requests hold any of the engine's blocks."""

import time
from collections.abc import Iterable
from dataclasses import replace

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.cost_model import CostModel
from kvoffload.keys import Chain
from kvoffload.service.prefetch import RAM_SHARE
from kvoffload_vllm import versions
from kvoffload_vllm.messages import Fetch
from kvoffload_vllm.scheduler.lookups import Lookups
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import Prefetched, RequestState


class Prefetching:
    def __init__(
        self, store: SchedulerStore, model: CostModel, lookups: Lookups, queue: EngineQueue, ram_bytes: int, ranks: int
    ) -> None:
        """`ram_bytes` is the RAM tier of each of the `ranks` that save."""
        self._store, self._model, self._lookups, self._queue, self._ranks = store, model, lookups, queue, ranks
        self._most_bytes = int(RAM_SHARE * ram_bytes) if store.settings.disk_size or store.settings.shared else 0
        self._held_bytes = 0  # for requests that have not started yet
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

    def start(self, state: RequestState, hit: Chain, start: int, on_node: int) -> bool:
        """Prefetch a hit from block `start` on, if RAM has room. Return whether RAM lacks any of it."""
        if self._store.mode != "on":  # then nothing that is downloaded is kept
            hit = hit.head(on_node)
        nbytes = self._store.bytes_by_tier(hit, min(start, len(hit)), len(hit), on_node) | {"ram": 0}
        size, request_id = sum(nbytes.values()), state.request.request_id
        fits = self._held_bytes + size <= self._most_bytes
        if size and self._most_bytes and not state.prefetched and (fits or not self._held_bytes):
            state.prefetched, state.prefetched_bytes = Prefetched(len(hit) if fits else 0, self._ranks), nbytes
            self._held_bytes += size
            self._fetches.append(Fetch(request_id, replace(hit, tokens=None), start))
            self._model.begin_job(state, nbytes, is_prefetch=True)
        return size > 0

    def start_trial(self, state: RequestState, hit: Chain, start: int) -> None:
        self._fetches.append(Fetch(state.request.request_id, replace(hit, tokens=None), start, is_trial=True))

    def note_end(self, state: RequestState) -> None:
        """One rank's prefetch has ended."""
        if prefetched := state.prefetched:
            prefetched.ranks_at_work -= 1
            if prefetched.ranks_at_work <= 0:
                self._model.end_job(state)

    def stop(self, state: RequestState) -> None:
        """The request needs no more reads."""
        if (prefetched := state.prefetched) and prefetched.ranks_at_work > 0:
            prefetched.ranks_at_work, request_id = 0, state.request.request_id
            self._model.end_job(state)
            self._fetches = [fetch for fetch in self._fetches if fetch.request_id != request_id]
            self._cancelled.append(request_id)

    def release(self, state: RequestState) -> None:
        """The request has started or ended."""
        if state.prefetched:
            self.stop(state)
            self._held_bytes -= sum(state.prefetched_bytes.values())
            state.prefetched, state.prefetched_bytes = None, {}

    def take_orders(self) -> tuple[list[Fetch], list[str]]:
        orders, self._fetches, self._cancelled = (self._fetches, self._cancelled), [], []
        return orders

    def _may_need(self, state: RequestState, hit: Chain, on_node: int) -> bool:
        if not hit.hashes:
            return False
        block_tokens = hit.namespace.block_tokens
        start = self._queue.shared_tokens(state) // block_tokens
        state.tokens_in_ram = self._store.hit_in_ram(hit, start) * block_tokens
        return self.start(state, hit, start, on_node)
