"""Brings blocks from the disk or the shared tier into RAM ahead of their load, in slices and by priority.

Loads go before every fetch, and preloading after all of them.
"""

import contextlib
import enum
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from kvoffload.format.header import longest_pack
from kvoffload.keys import Chain
from kvoffload.service.loads import Caller, LoadRange, Loads
from kvoffload.service.unused import UnusedBlocks
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.transfer.host import HostBlocks

_LEAST_SLICE_PACKS = 16
_MAX_QUEUED = 1024  # for one caller
_PAUSE_SECONDS = 0.002


class Priority(enum.IntEnum):
    BACKWARD = 0  # last block first, for an engine that computes the front meanwhile. It yields only to its own loads
    FORWARD = 1
    TRIAL = 2  # only enough to measure the tier, whether or not RAM can keep it


def trial_packs(depth: int) -> int:
    """Return how many packs a trial takes: as many as are read at once."""
    return depth or 16


class Fetch(NamedTuple):
    """What to bring into RAM: all that the hit of a chain reads of these parts, from block `start` on."""

    chain: Chain
    parts: Collection[int]
    start: int = 0
    priority: Priority = Priority.FORWARD
    find: Callable[[Chain], int] = len  # gives the hit, and may wait
    on_arrival: Callable[[int, Sequence[HostBlocks]], None] = lambda part, pieces: None
    on_end: Callable[[], None] = lambda: None


class Prefetch:
    """A prefetch under way."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch, self._start = fetch, fetch.start
        self._unread: Iterator[LoadRange] | None = None  # its slices, once it has begun
        self._reading: dict[Load, LoadRange] = {}
        self._needs_no_slice = False
        self._ended = threading.Event()
        self._blocks = 0

    def poll(self) -> int | None:
        """The chain's leading blocks that were in RAM when it ended, or None while it goes on."""
        return self._blocks if self._ended.is_set() else None

    def wait(self, timeout: float | None = None) -> int | None:
        """As `poll`, but waits for the end, or for `timeout` seconds."""
        self._ended.wait(timeout)
        return self.poll()

    def cancel(self) -> None:
        """Starts no more reads, and does not wait. What has been read stays."""
        self._needs_no_slice = True
        for load in self._reading.copy():
            load.abort()

    def _skip_to(self, block: int) -> None:
        """Read no more of the blocks before this one."""
        self._start = max(self._start, block)
        for load, request in self._reading.copy().items():
            if request.stop <= block:
                load.abort()


class Fetcher:
    """Each caller has a queue, and a thread while that is not empty, so that ranks and engines read side by side."""

    def __init__(
        self,
        ram: RamTier,
        loads: Loads,
        depth: int,
        counters: Counters,
        refusal: Callable[[Chain], str | None],
        hit_in_ram: Callable[[Chain], int | None],
    ) -> None:
        self._ram, self._loads, self._counters, self._refusal, self._in_ram = ram, loads, counters, refusal, hit_in_ram
        self._packs_at_once, self._slice_packs = trial_packs(depth), max(_LEAST_SLICE_PACKS, 2 * depth)
        self._queues: dict[Caller | None, list[Prefetch]] = {}
        self._lock = threading.Lock()
        self._unused = UnusedBlocks(ram, counters)
        loads.on_used = self._unused.note_used

    def start(self, fetch: Fetch, caller: Caller | None = None) -> Prefetch:
        prefetch = Prefetch(fetch)
        with self._lock:
            has_room = len(self._queues.get(caller, ())) < _MAX_QUEUED
            if is_queued := has_room and (caller in self._queues or self._open_queue(caller)):
                self._queues[caller].append(prefetch)
        if not is_queued:
            _end(prefetch)
        return prefetch

    def close(self) -> None:
        with self._lock:
            queued = [prefetch for queue in self._queues.values() for prefetch in queue]
        for prefetch in queued:
            prefetch.cancel()

    def _open_queue(self, caller: Caller | None) -> bool:
        try:
            threading.Thread(target=self._serve, args=(caller,), name="kvoffload-fetch", daemon=True).start()
        except RuntimeError:  # the process is at its limit of threads
            return False
        self._queues[caller] = []
        return True

    def _serve(self, caller: Caller | None) -> None:
        while queue := self._unended(caller):
            slices = [it for prefetch in queue for it in prefetch._reading.items()]
            first = min((it for it in queue if not it._needs_no_slice), key=_priority, default=None)
            has_room = not slices or (len(slices) == 1 and self._has_queued_all(*slices[0]))
            if first and has_room and not self._must_yield(first, caller):
                self._start_slice(first, caller)
            elif slices:
                slices[0][0].wait(_PAUSE_SECONDS)
            elif first:
                time.sleep(_PAUSE_SECONDS)

    def _unended(self, caller: Caller | None) -> list[Prefetch]:
        """End the caller's fetches that are done, and return the others. With none left, its queue is closed."""
        with self._lock:
            queue = self._queues[caller].copy()
        for prefetch in queue:
            for load in [load for load in prefetch._reading if load.poll() is not None]:
                del prefetch._reading[load]
                prefetch._needs_no_slice |= load.shortfall not in (None, "cancelled")
            if prefetch._needs_no_slice and not prefetch._reading:
                with self._counting_errors(prefetch):
                    chain = prefetch._fetch.chain
                    prefetch._blocks = 0 if self._refusal(chain) else self._in_ram(chain) or 0
                _end(prefetch)
        with self._lock:
            queue = self._queues[caller] = [it for it in self._queues[caller] if it.poll() is None]
            if not queue:
                del self._queues[caller]
            return queue.copy()

    def _has_queued_all(self, load: Load, request: LoadRange) -> bool:
        """Whether the next slice may begin: the tier then neither idles nor reads the two out of order."""
        window = 2 * self._packs_at_once * longest_pack(request.chain.namespace.parts[request.part])
        return 0 < load._handed_over >= request.stop - request.start - window

    def _must_yield(self, prefetch: Prefetch, caller: Caller | None) -> bool:
        waiting = self._loads.callers_that_read()
        return caller in waiting if _priority(prefetch) == Priority.BACKWARD else bool(waiting)

    def _start_slice(self, prefetch: Prefetch, caller: Caller | None) -> None:
        fetch = prefetch._fetch
        with self._counting_errors(prefetch):
            prefetch._unread = prefetch._unread or self._slices(prefetch)
            if (request := next(prefetch._unread, None)) is None:
                prefetch._needs_no_slice = True
                return
            coming = (_nbytes(it, load._handed_over) for load, it in prefetch._reading.items())
            self._unused.make_room(_nbytes(request) + sum(coming))
            on_arrival = functools.partial(self._note_arrival, fetch, request)
            is_backward = fetch.priority == Priority.BACKWARD
            load = self._loads.fetch(request, self._refusal(fetch.chain), caller, on_arrival, is_backward=is_backward)
            prefetch._reading[load] = request
            if prefetch._needs_no_slice:  # it was cancelled meanwhile
                load.abort()

    @contextlib.contextmanager
    def _counting_errors(self, prefetch: Prefetch) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._counters.warn("errors.prefetch", f"a prefetch failed: {error!r}")
            prefetch._needs_no_slice = True

    def _slices(self, prefetch: Prefetch) -> Iterator[LoadRange]:
        chain, priority = prefetch._fetch.chain, _priority(prefetch)
        for part, first, stop in self._ranges(prefetch._fetch):
            step = self._slice_packs * longest_pack(chain.namespace.parts[part])
            edges = range(first - first % step, stop, step)
            for edge in reversed(edges) if priority == Priority.BACKWARD else edges:
                start, end = max(edge, first, prefetch._start), min(edge + step, stop)
                if start < end and (start := self._ram.reach(chain, part, start, end)) < end:
                    yield LoadRange(chain, part, start, end, 0)

    def _ranges(self, fetch: Fetch) -> list[tuple[int, int, int]]:
        """Each part with its first block and its end. Checkpoints go first, since no hit does without them."""
        chain, start, stop = fetch.chain, fetch.start, fetch.find(fetch.chain)
        specs = {part: chain.namespace.parts[part] for part in fetch.parts}
        windows = [(part, max(start, chain.first_read(part, stop)), stop) for part, it in specs.items() if it.window]
        full = [part for part, spec in specs.items() if not spec.window]
        if fetch.priority == Priority.TRIAL:
            part, start, _ = (full[0], start, stop) if full else windows[0]
            return [(part, start, min(stop, start + self._packs_at_once * longest_pack(specs[part])))]
        room = self._unused.most_bytes - sum(specs[part].block_bytes * (stop - first) for part, first, _ in windows)
        if room < 0:
            return []
        # Of a hit that is too long for RAM, only the blocks come that are read first.
        fitting = min(stop - start, room // max(1, sum(specs[part].block_bytes for part in full)))
        start = stop - fitting if fetch.priority == Priority.BACKWARD else start
        return windows + [(part, start, start + fitting) for part in full]

    def _note_arrival(self, fetch: Fetch, request: LoadRange, pieces: Sequence[HostBlocks], tier: str) -> None:
        if tier != "ram":
            self._unused.note_fetched(request, pieces)
        fetch.on_arrival(request.part, pieces)


def _priority(prefetch: Prefetch) -> Priority:
    return prefetch._fetch.priority


def _nbytes(request: LoadRange, arrived: int = 0) -> int:
    return (request.stop - request.start - arrived) * request.chain.namespace.parts[request.part].block_bytes


def _end(prefetch: Prefetch) -> None:
    prefetch._ended.set()
    prefetch._fetch.on_end()
