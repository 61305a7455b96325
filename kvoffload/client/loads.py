"""A worker's loads: it copies each delivery out of the service's memory, and then releases its lease."""

import functools
from collections import deque
from collections.abc import Collection, Sequence

from kvoffload.client.connection import Connection
from kvoffload.client.segments import Segments
from kvoffload.keys import Chain
from kvoffload.service import protocol
from kvoffload.service.fetch import Priority
from kvoffload.service.loads import LoadRange, count_load
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.rates import Meter, Sample
from kvoffload.transfer.host import HostBlocks, Target

_PAUSE_SECONDS = 0.002


class RemotePrefetch:
    """A prefetch that the service is making."""

    def __init__(self, connection: Connection | None, number: int = 0) -> None:
        self._connection, self._number = connection, number
        self.has_ended = connection is None

    def cancel(self) -> None:
        if self._connection and not self.has_ended:
            self._connection.send(protocol.Cancel(self._number))

    def skip_to(self, block: int) -> None:
        """Have it read no more of the blocks before this one."""
        if self._connection and not self.has_ended:
            self._connection.send(protocol.SkipTo(self._number, block))


class Loads:
    def __init__(
        self,
        connection: Connection,
        segments: Segments,
        starting: ThreadPool,
        awaiting: ThreadPool,
        counters: Counters,
        samples: deque[Sample],
    ) -> None:
        """`starting` starts the copies that have to wait. `awaiting` waits for all, which holds up no later start."""
        self._connection, self._segments, self._counters = connection, segments, counters
        self._starting, self._awaiting = starting, awaiting
        self._ram_meter = Meter("ram", samples)  # the service times the other tiers, but cannot see a copy
        self._loads: dict[int, Load] = {}  # that the service has not ended
        self._prefetches: dict[int, RemotePrefetch] = {}
        connection.on(protocol.Delivery, self._receive_delivery)
        connection.on(protocol.LoadEnded, self._note_end)
        connection.on(protocol.PrefetchEnded, self._note_prefetch_end)
        connection.on(protocol.Measured, lambda message: samples.extend(message.samples))
        connection.on_end(self._end_all)

    def start(self, request: LoadRange, target: Target, timeout: float, refusal: str | None) -> Load:
        """Start a load. With a `refusal`, it ends at once for that reason."""
        connection = self._connection
        number = next(connection.numbers)

        def on_end(load: Load) -> None:
            count_load(self._counters, request, load)
            self._ram_meter.end(load, is_telling=load.shortfall is None)
            if load.shortfall and number in self._loads:
                connection.send(protocol.Cancel(number, has_timed_out=load.shortfall == "timeout"))

        load = Load(request.start, request.stop, target, timeout, on_end)
        with connection.lock:
            if connection.is_open and not refusal:
                self._loads[number] = load
                connection.send(protocol.StartLoad(number, connection.wire(request.chain), *request[1:], timeout))
            else:
                load._stop_at(request.start, refusal or "no_service")
        return load

    def start_prefetch(self, hit: Chain, parts: Collection[int], start: int, priority: Priority) -> RemotePrefetch:
        connection = self._connection
        with connection.lock:
            if not connection.is_open:
                return RemotePrefetch(None)
            number = next(connection.numbers)
            prefetch = self._prefetches[number] = RemotePrefetch(connection, number)
            connection.send(protocol.StartPrefetch(number, connection.wire(hit), list(parts), start, priority))
            return prefetch

    def _receive_delivery(self, message: protocol.Delivery) -> None:
        load, tier = self._loads[message.number], message.tier
        pieces = [self._segments.blocks_in(run, start) for start, run in message.pieces]
        is_ready = self._segments.are_ready(piece.owner for piece in pieces)
        if is_ready and tier == "ram" and sum(map(len, pieces)) == load._stop - load._start:
            load._unless_ended(lambda: self._ram_meter.begin(load, load._began))
            self._ram_meter.add(load, sum(piece.nbytes for piece in pieces))
        self._connection.hold()
        if is_ready and self._start_copy(load, pieces, tier, may_wait=False):
            self._awaiting.submit(functools.partial(self._finish, load, message))
        else:
            self._starting.submit(functools.partial(self._start_late, load, pieces, message))

    def _start_late(self, load: Load, pieces: Sequence[HostBlocks], message: protocol.Delivery) -> None:
        try:
            for piece in pieces:  # the load may end before some of them, and still wants the others
                while not piece.owner.is_ready.is_set() and load._wants(piece.start):
                    self._segments.await_ready(piece.owner, _PAUSE_SECONDS)
            self._start_copy(load, pieces, message.tier, may_wait=True)
        finally:
            self._awaiting.submit(functools.partial(self._finish, load, message))

    def _finish(self, load: Load, message: protocol.Delivery) -> None:
        try:
            load._await_copies()
        finally:
            self._connection.send(protocol.Release(message.lease))
            self._connection.let_go()

    def _start_copy(self, load: Load, pieces: Sequence[HostBlocks], tier: str, *, may_wait: bool) -> bool:
        try:
            return load._deliver(pieces, tier, may_wait=may_wait)
        except Exception as error:
            self._counters.warn("errors.load", f"a load failed: {error}")
            load._stop_at(pieces[0].start, "error")
            return True

    def _note_end(self, message: protocol.LoadEnded) -> None:
        load = self._loads.pop(message.number)
        if message.shortfall:
            load._stop_at(message.reached, message.shortfall)

    def _note_prefetch_end(self, message: protocol.PrefetchEnded) -> None:
        self._prefetches.pop(message.number).has_ended = True

    def _end_all(self) -> None:
        loads, self._loads = self._loads, {}
        for load in loads.values():
            load._stop_at(0, "no_service")
        for prefetch in self._prefetches.values():
            prefetch.has_ended = True
        self._prefetches.clear()
