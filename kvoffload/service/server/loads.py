"""One worker's loads. The service brings their blocks into the arena, and leases them until the worker has copied."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence

from kvoffload.service import protocol
from kvoffload.service.core import Core
from kvoffload.service.fetch import Fetch, Prefetch, Priority
from kvoffload.service.loads import LoadRange, NoTarget
from kvoffload.service.protocol import ProtocolError
from kvoffload.service.saves import spare_for_loads
from kvoffload.service.server.session import Session
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.ram.arena import Extent, slots_by_pool
from kvoffload.tiers.ram.mapping import is_allocated
from kvoffload.tiers.ram.slots import SlotRun
from kvoffload.transfer.host import HostBlocks

_MOST_UNDER_WAY = 65536
_PAUSE_SECONDS = 0.001

_Tell = Callable[[Session, protocol.FromService], None]


class _RemoteLoad(Load):
    """A load whose blocks count as delivered once they are leased."""

    def __init__(self, loads: "WorkerLoads", message: protocol.StartLoad, request: LoadRange) -> None:
        super().__init__(request.start, request.stop, NoTarget(), message.timeout, lambda _: loads.end(self))
        self.number, self.request, self._loads = message.number, request, loads

    def _deliver(self, pieces: Sequence[HostBlocks], tier: str, *, may_wait: bool = True) -> bool:
        is_in_arena = all(isinstance(piece.owner, Extent) for piece in pieces)
        if not pieces or (is_in_arena and self._loads.may_lease()):
            return super()._deliver(pieces, tier)
        if may_wait and self._wait_until(self._loads.may_lease, pieces[0].start):
            for piece in pieces:
                super()._deliver([piece], tier) if is_in_arena else self._stage_and_deliver(piece, tier)
        return may_wait

    def _note_delivery(self, pieces: Sequence[HostBlocks], tier: str) -> None:
        super()._note_delivery(pieces, tier)
        self._loads.lease(self.number, pieces, tier)

    def _stage_and_deliver(self, piece: HostBlocks, tier: str) -> None:
        """A download that is not kept lies in the service's own memory, where the worker cannot read it."""
        core, (chain, part, *_) = self._loads.core, self.request
        step = max(1, core.ram.staging_size // 8 // piece.block_bytes)
        for start in range(piece.start, piece.stop, step):
            stop = min(start + step, piece.stop)
            while (memory := core.saves.allocate_for_load(chain, part, start, stop)) is None:
                if not self._pause(start):
                    return
            memory.fill_from(piece.between(start, stop).rows())
            super()._deliver(memory.pieces, tier)
            del memory

    def _wait_until(self, is_ready: Callable[[], bool], block: int) -> bool:
        while not is_ready():
            if not self._pause(block):
                return False
        return True

    def _pause(self, block: int) -> bool:
        """Wait a moment for the worker to release something. Return whether there is any use in waiting on."""
        if self._loads.session.is_silent:
            self._stop_at(block, "timeout")
        time.sleep(_PAUSE_SECONDS)
        return self._wants(block)


class WorkerLoads:
    def __init__(self, core: Core, session: Session, tell_engine: _Tell) -> None:
        """`tell_engine` sends a message to the scheduler of a session's engine."""
        self.core, self.session, self._tell_engine = core, session, tell_engine
        self.leased_bytes = 0
        self._leases: dict[int, Sequence[HostBlocks]] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._loads: dict[int, Load] = {}
        self._prefetches: dict[int, Prefetch] = {}

    def start(self, message: protocol.StartLoad) -> None:
        chain = self.session.chain(message.chain, [message.part])
        if not message.start <= message.stop <= len(chain) or message.number in self._loads:
            raise ProtocolError("a load lies outside its chain, or has another's number")
        request = LoadRange(chain, message.part, message.start, message.stop, message.hit_blocks)
        load = self._loads[message.number] = _RemoteLoad(self, message, request)
        refusal = "queue_full" if len(self._loads) > _MOST_UNDER_WAY else self.core.refusal(chain)
        self.core.loads.start(load, request, refusal, self.session.caller)

    def start_prefetch(self, message: protocol.StartPrefetch) -> None:
        core, session, number = self.core, self.session, message.number
        chain = session.chain(message.chain, message.parts)
        start = min(message.start, len(chain))

        def on_arrival(part: int, pieces: Sequence[HostBlocks]) -> None:
            if message.priority == Priority.BACKWARD:
                runs = [(piece.start, piece.stop) for piece in pieces]
                self._tell_engine(session, protocol.Fetched(chain.namespace.id, chain.hashes[-1], part, runs))

        def on_end() -> None:
            self._prefetches.pop(number, None)
            in_ram = protocol.InRam(message.chain, core.ram.runs_of(chain, session.hello.engine))
            self._tell_engine(session, in_ram)
            session.send(in_ram)
            session.send_samples()
            session.send(protocol.PrefetchEnded(number))

        fetch = Fetch(chain, message.parts, start, message.priority, len, on_arrival, on_end)
        prefetch = self._prefetches[number] = core.fetcher.start(fetch, session.caller)
        if prefetch.poll() is not None:
            self._prefetches.pop(number, None)

    def skip(self, message: protocol.SkipTo) -> None:
        if prefetch := self._prefetches.get(message.number):
            prefetch._skip_to(message.block)

    def cancel(self, message: protocol.Cancel) -> None:
        if load := self._loads.get(message.number):
            load._stop_at(0, "timeout" if message.has_timed_out else "cancelled")
        if prefetch := self._prefetches.get(message.number):
            prefetch.cancel()

    def cancel_all(self) -> None:
        for number in [*self._loads, *self._prefetches]:
            self.cancel(protocol.Cancel(number))

    def keep_memory_spare(self) -> set[int]:
        """Return the segments that the next reads will fill. New memory is slower to come by than a disk's bytes."""
        core, namespace, hello = self.core, self.session.namespace, self.session.hello
        if not (namespace and ((core.disk and hello.uses_disk) or core.shared)):
            return set()
        wanted = slots_by_pool(namespace, hello.rank, spare_for_loads(core.ram.staging_size))
        spare = [segment for pool, count in wanted.items() for segment in core.ram.arena.keep_free(pool, count)]
        for segment in spare:
            if is_allocated(segment.descriptor):  # left to the worker, so that the pages lie near its GPU
                segment.memory.fault_in_soon()
        return {segment.number for segment in spare}

    def may_lease(self) -> bool:
        """Whether the worker holds less than its share, which is all that it can keep from others if it stops."""
        return self.leased_bytes <= (self.core.ram.capacity + self.core.ram.staging_size) // 4

    def lease(self, number: int, pieces: Sequence[HostBlocks], tier: str) -> None:
        with self._lock:
            self._leases[lease := next(self._numbers)] = pieces
            self.leased_bytes += sum(piece.nbytes for piece in pieces)
        delivery = protocol.Delivery(number, lease, tier, [(piece.start, _slots_of(piece)) for piece in pieces])
        self.session.send_with_segments(delivery, {piece.owner.segment for piece in pieces})

    def release(self, message: protocol.Release) -> None:
        with self._lock:
            if (pieces := self._leases.pop(message.lease, None)) is None:
                raise ProtocolError("a lease was released that is not held")
            self.leased_bytes -= sum(piece.nbytes for piece in pieces)

    def release_all(self) -> None:
        with self._lock:
            self._leases.clear()
            self.leased_bytes = 0

    def end(self, load: _RemoteLoad) -> None:
        self._loads.pop(load.number, None)
        self.core.loads.note_end(load.request, load, uses_disk=self.session.hello.uses_disk)
        self.session.send_samples()
        self.session.send(protocol.LoadEnded(load.number, load._reached, load.shortfall))


def _slots_of(piece: HostBlocks) -> SlotRun:
    segment = piece.owner.segment
    first = (piece.address - segment.memory.address) // piece.block_bytes
    return SlotRun(segment.number, first, first + len(piece))
