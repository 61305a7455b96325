"""The service's segments that a worker has mapped. Each is pinned in the background before a copy uses it."""

import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable

from kvoffload.client.connection import Connection
from kvoffload.service import protocol
from kvoffload.tiers.ram.mapping import Mapping, is_allocated, memory_thread
from kvoffload.tiers.ram.slots import SlotRun
from kvoffload.transfer.host import HostBlocks
from kvoffload.transfer.pinning import pinner

_PAUSE_PER_PIN = 2  # times its length, since the driver holds up the engine's launches while it pins
_ALLOCATION_SECONDS = 2.0


class MappedSegment:
    def __init__(self, message: protocol.NewSegment, descriptor: int, *, service_allocates: bool) -> None:
        self.number, self.pool = message.number, message.pool
        self._descriptor, self._close_descriptor = descriptor, weakref.finalize(self, os.close, descriptor)
        self.memory = Mapping(message.slots * message.pool.block_bytes, descriptor)
        self.is_ready = threading.Event()
        self._needs_faulting_in = not pinner()  # which pinning does too
        if not service_allocates or is_allocated(descriptor):
            self._close_descriptor()  # a large tier has more segments than an engine may have open files

    def expect_copies(self) -> None:
        if self._needs_faulting_in:
            self._needs_faulting_in = False
            memory_thread().submit(self._fault_in)

    def await_allocation(self) -> None:
        """Give `kvoffload serve` time to allocate the pages, or touching them would charge this engine's cgroup."""
        deadline = time.monotonic() + _ALLOCATION_SECONDS
        while self._close_descriptor.alive and not is_allocated(self._descriptor) and time.monotonic() < deadline:
            time.sleep(0.002)
        self._close_descriptor()

    def _fault_in(self) -> None:
        self.await_allocation()
        self.memory.fault_in()


class Segments:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._mapped: dict[int, MappedSegment] = {}
        self._unpinned: OrderedDict[int, MappedSegment] = OrderedDict()  # the next to be pinned first
        self._is_awaited = threading.Event()  # a load is waiting for a segment, so there is no pause
        connection.on(protocol.NewSegment, self._map)
        connection.on(protocol.ExpectCopies, lambda message: self._mapped[message.segment].expect_copies())
        connection.on(protocol.DropSegment, self._drop)
        connection.on_end(self._drop_all)

    def __getitem__(self, number: int) -> MappedSegment:
        return self._mapped[number]

    def blocks_in(self, run: SlotRun, start: int) -> HostBlocks:
        """The slots as a chain's blocks from `start` on. They keep their segment mapped, whatever the service does."""
        segment = self._mapped[run.segment]
        size = segment.pool.block_bytes
        return HostBlocks(start, start + run.stop - run.start, size, segment.memory.address + run.start * size, segment)

    def are_ready(self, segments: Iterable[MappedSegment]) -> bool:
        """Return whether these are pinned. Those that are not go to the front of the queue."""
        unready = [segment for segment in segments if not segment.is_ready.is_set()]
        for segment in reversed(unready):
            if segment.number in self._unpinned:
                self._unpinned.move_to_end(segment.number, last=False)
        return not unready

    def await_ready(self, segment: MappedSegment, seconds: float) -> None:
        if not segment.is_ready.is_set():
            self._is_awaited.set()
        segment.is_ready.wait(seconds)

    def _map(self, message: protocol.NewSegment) -> None:
        connection = self._connection
        descriptor, is_standalone = connection.channel.descriptors.popleft(), connection.greeting.is_standalone
        segment = self._mapped[message.number] = MappedSegment(message, descriptor, service_allocates=is_standalone)
        if pinner():
            self._unpinned[message.number] = segment
            memory_thread().submit(self._pin_next)
        else:
            segment.is_ready.set()

    def _pin_next(self) -> None:
        with self._connection.lock:
            segment = self._unpinned.popitem(last=False)[1] if self._unpinned else None
        if segment:
            segment.await_allocation()
            began = time.monotonic()
            try:
                if pin := pinner():
                    segment.memory.pin(pin)
            finally:
                segment.is_ready.set()
            self._is_awaited.wait(_PAUSE_PER_PIN * (time.monotonic() - began))
            self._is_awaited.clear()

    def _drop(self, message: protocol.DropSegment) -> None:
        del self._mapped[message.number]
        if segment := self._unpinned.pop(message.number, None):
            segment.is_ready.set()  # a load that is waiting for it copies from unpinned memory, which is only slower

    def _drop_all(self) -> None:
        for number in list(self._mapped):
            self._drop(protocol.DropSegment(number))
