"""A worker's loads, from the scheduler's word until they have stopped writing to the engine's blocks.

A report takes the engine a step or two to act on. So on a GPU, a load is reported shortly before its copies end, and
the engine's stream waits for the rest. They are all queued by then, so nothing is left that could fail.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.loading import GroupLoads
from kvoffload.service.loads import LoadRange
from kvoffload.tiers.load_handle import Load
from kvoffload.transfer.copier import Copier, PageSink
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import LoadEnd, Rank, Run, Transfer

EARLY_SECONDS = 0.008  # the longest that other requests may have to wait for a load
_STARTING_SECONDS, _PAUSE_SECONDS = 0.006, 0.0002  # a hit of a few thousand tokens is queued within the first


@dataclass
class _RequestLoad:
    transfer: Transfer
    unstarted: list[Run]
    loads: GroupLoads
    sinks: list[PageSink] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    is_refused: bool = False


class Loading:
    def __init__(
        self, store: WorkerStore, copier: Copier, pages: Mapping[int, PagedKV], rank: Rank, identity: WorkerIdentity
    ) -> None:
        self._store, self._copier, self._pages, self._rank, self._identity = store, copier, pages, rank, identity
        self._requests: dict[str, _RequestLoad] = {}
        self._reported: list[GroupLoads] = []  # whose copies go on

    def start(self, transfer: Transfer, *, has_pages: bool) -> None:
        runs = [run for run in transfer.runs if run.group in self._pages]
        loads = GroupLoads(self._store, transfer.budget)
        request = self._requests[transfer.request_id] = _RequestLoad(transfer, runs, loads)
        if not (transfer.runs and has_pages):
            self._abandon(request)
        self._start_runs(request)

    def await_start(self) -> None:
        """Give new loads a moment to queue their copies. An engine that has nothing to compute would only spin."""
        deadline = max((it.began for it in self._requests.values()), default=0.0) + _STARTING_SECONDS
        while time.monotonic() < deadline and not any(map(_has_news, self._requests.values())):
            time.sleep(_PAUSE_SECONDS)

    def take_ended(self, finished_requests: set[str], *, may_be_early: bool) -> list[LoadEnd]:
        """Return the loads whose blocks the engine may use. Each is reported once.

        They `may_be_early` if all that touches those blocks goes through the engine's stream.
        """
        ends, self._reported = [], [loads for loads in self._reported if loads.poll() is None]
        for request_id, request in self._requests.items():
            if request_id in finished_requests:
                self._abandon(request)
            self._start_runs(request)
            if end := self._end_of(request) or (self._early_end_of(request) if may_be_early else None):
                ends.append(end)
        for end in ends:
            del self._requests[end.request_id]
        return ends

    def cancel_all(self) -> None:
        """Cancel all loads, and wait for the copies that are under way."""
        for request in self._requests.values():
            self._abandon(request)
            request.loads.cancel()
        while self._reported:
            self._reported.pop().cancel()

    def _start_runs(self, request: _RequestLoad) -> None:
        transfer = request.transfer
        if not request.unstarted:
            return
        try:
            if self._identity.is_pending(transfer.claim):
                if time.monotonic() - request.began > self._store.settings.load_timeout:
                    self._abandon(request)
            elif not self._identity.allows(transfer.claim, saving=False):
                self._abandon(request)
            else:
                while request.unstarted:
                    request.loads.add(*self._submit(request, request.unstarted[0]))
                    del request.unstarted[0]
        except Exception as error:
            self._abandon(request)
            self._store.counters.warn("errors.load", f"a load could not start: {error!r}")

    def _submit(self, request: _RequestLoad, run: Run) -> tuple[LoadRange, Load]:
        transfer = request.transfer
        pages, chain = self._pages[run.group], transfer.chain
        part = self._rank.part(chain.namespace, run.group)
        kept = chain.namespace.parts[part].block_bytes // pages.block_bytes
        sink = self._copier.sink(pages, run.block_ids, run.stop * kept - len(run.block_ids))
        request.sinks.append(sink)
        hit_blocks = transfer.hit_blocks if part == 0 and self._rank.saves else 0  # a hit counts once
        wanted = LoadRange(chain, part, run.start, run.stop, hit_blocks)
        return wanted, self._store.start_load(wanted, sink)

    def _abandon(self, request: _RequestLoad) -> None:
        request.is_refused = True
        request.unstarted.clear()
        request.loads.abort()

    def _end_of(self, request: _RequestLoad) -> LoadEnd | None:
        if request.unstarted or (result := request.loads.poll()) is None:
            return None
        if request.is_refused or not self._identity.allows(request.transfer.claim, saving=False):
            result = result._replace(first_bad=0)
        return LoadEnd(request.transfer.request_id, *result)

    def _early_end_of(self, request: _RequestLoad) -> LoadEnd | None:
        if (left := _seconds_left(request)) > EARLY_SECONDS:
            return None
        if request.is_refused or not self._identity.allows(request.transfer.claim, saving=False):
            return None
        for sink in request.sinks:
            sink.hold_up_compute()
        self._reported.append(request.loads)
        return LoadEnd(request.transfer.request_id, time.monotonic() - request.began + left, None, False)


def _seconds_left(request: _RequestLoad) -> float:
    """How long the bus will take, which is unknown until all copies are queued."""
    lefts = [sink.seconds_left() for sink in request.sinks]
    return math.inf if request.unstarted else max((math.inf if it is None else it for it in lefts), default=math.inf)


def _has_news(request: _RequestLoad) -> bool:
    return request.loads.poll() is not None or _seconds_left(request) <= EARLY_SECONDS
