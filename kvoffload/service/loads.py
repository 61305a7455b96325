"""Takes a load through the tiers in order: one copy of all that RAM has, and the rest from the next tiers."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvoffload.keys import Chain
from kvoffload.service.reads import Reads
from kvoffload.settings import Settings
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.load_handle import Load, Sink
from kvoffload.tiers.ram.tier import Held, RamTier
from kvoffload.tiers.rates import Meter, Sample
from kvoffload.tiers.tier import TIERS
from kvoffload.transfer.host import Copy, FinishedCopy, HostBlocks, Target

LOADS_AT_ONCE = 6
_READING_LOADS_AT_ONCE = 16  # for all engines of a node, and the ranks that wait for another's reads
_MAX_QUEUED = 65536
_MAX_SAMPLES = 64
_READER_SECONDS = 0.004  # between looks at what another load has brought into RAM
_TELLING_SECONDS = 0.1

_Gaps = list[tuple[int, int]]


class LoadRange(NamedTuple):
    """Blocks [start, stop) of one part. They count as a hit of `hit_blocks`."""

    chain: Chain
    part: int
    start: int
    stop: int
    hit_blocks: int


class _Fetch(NamedTuple):
    on_arrival: Callable[[Sequence[HostBlocks], str], None]
    is_backward: bool


class Caller:
    """An engine's worker, as its loads know it. The disk and the shared tier are timed for each on its own."""

    def __init__(self, engine: str | None) -> None:
        self.engine, self._taking = engine, threading.Lock()
        self.samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self.meters = {tier: Meter(tier, self.samples) for tier in TIERS[1:]}

    def take_samples(self) -> list[Sample]:
        with self._taking:
            return [self.samples.popleft() for _ in range(len(self.samples))]


def count_load(counters: Counters, request: LoadRange, load: Load) -> None:
    """Count the hit of a load that has ended, and why it fell short."""
    if load._failure:
        counters.warn("errors.load", f"a copy failed: {load._failure}")
    if load.shortfall not in (None, "cancelled"):
        counters.add(f"miss.{load.shortfall}")
    for tier, blocks in load.tiers.items():
        hit_blocks = round(blocks * request.hit_blocks / (request.stop - request.start))
        counters.add(f"hit_tokens.{tier}", hit_blocks * request.chain.namespace.block_tokens)


class NoTarget:
    def start_copy(self, pieces: Sequence[HostBlocks], may_wait: bool) -> Copy:
        return FinishedCopy()


class Loads:
    def __init__(
        self,
        ram: RamTier,
        disk: DiskTier | None,
        settings: Callable[[], Settings],
        counters: Counters,
        use: Callable[[Chain, int, int, int, bool], None],
    ) -> None:
        """`use` hears of each load's chain, blocks, hits and part, and whether the disk may hear too."""
        self._ram, self._disk, self._settings, self._counters, self._use = ram, disk, settings, counters, use
        self._reads = Reads(disk, ram) if disk else None
        # Apart, so that a hung disk holds up no load from RAM, and fetches hold up no load at all.
        self._ram_pool = ThreadPool("ram-load", LOADS_AT_ONCE)
        self._disk_pool, self._fetch_pool = (ThreadPool(it, _READING_LOADS_AT_ONCE) for it in ("load", "fetch-slice"))
        self._under_way: set[Load] = set()
        self._fetches: dict[Load, _Fetch] = {}  # those of them that only bring blocks into RAM
        self._reading: set[Load] = set()  # those of the others that need more than RAM
        self._callers: dict[Load, Caller] = {}
        self._readers: dict[Load, LoadRange] = {}  # loads and fetches that are bringing their blocks into RAM
        self._becoming_reader = threading.Lock()
        self.on_used: Callable[[LoadRange, Sequence[HostBlocks]], None] = lambda request, pieces: None
        self.extend: Callable[[Load, LoadRange, bool], None] | None = None  # takes over blocks that are not here

    def submit(self, request: LoadRange, sink: Sink | Target, refusal: str | None) -> Load:
        """Start a load. With a `refusal`, it ends at once for that reason."""

        def on_end(load: Load) -> None:
            count_load(self._counters, request, load)
            self.note_end(request, load)

        return self.start(
            Load(request.start, request.stop, sink, self._settings().load_timeout, on_end), request, refusal
        )

    def fetch(
        self,
        request: LoadRange,
        refusal: str | None,
        caller: Caller | None,
        on_arrival: Callable[[Sequence[HostBlocks], str], None],
        *,
        is_backward: bool,
    ) -> Load:
        """Bring blocks into the RAM tier. It measures their tier, and counts as no hit and no miss."""
        load = Load(request.start, request.stop, NoTarget(), self._settings().load_timeout, self._release)
        self._fetches[load] = _Fetch(on_arrival, is_backward)
        return self.start(load, request, refusal, caller)

    def note_end(self, request: LoadRange, load: Load, *, uses_disk: bool = True) -> None:
        """Hear that a load from `start` has ended."""
        self._release(load)
        if load.tiers:
            self._use(request.chain, load._reached, int(request.hit_blocks > 0), request.part, uses_disk)

    def callers_that_read(self) -> set[Caller | None]:
        """Those that wait for a load from the disk or the shared tier."""
        return {self._callers.get(load) for load in self._reading.copy() if load.poll() is None}

    def is_busy(self) -> bool:
        """Return whether a load is under way, and end the finished ones that nobody polls."""
        return None in [load.poll() for load in list(self._under_way)]

    def close(self) -> None:
        for load in list(self._under_way):
            load.cancel()
        self._ram_pool.close()
        self._disk_pool.close()
        self._fetch_pool.close()
        if self._reads:
            self._reads.workers.close()

    def start(self, load: Load, request: LoadRange, refusal: str | None, caller: Caller | None = None) -> Load:
        """Fill a load whose end calls `note_end`."""
        if caller:
            self._callers[load] = caller
        load._on_delivery = functools.partial(self._delivered, request)
        try:
            self._under_way.add(load)
            if refusal or request.start == request.stop:
                load._stop_at(request.start, refusal or "absent")
            else:
                self._guarded(load, request.start, lambda: self._begin(load, request))
        except BaseException:  # after an interrupt, nobody has the load to end it
            load.cancel()
            raise
        return load

    def _begin(self, load: Load, request: LoadRange) -> None:
        def with_waiting() -> None:
            self._ram.rules.watch.refresh()
            self._through_tiers(load, request, may_wait=True)

        if not (self._ram.rules.watch.is_current() and self._through_tiers(load, request, may_wait=False)):
            self._run(self._ram_pool, load, request.start, with_waiting)

    def _through_tiers(self, load: Load, request: LoadRange, *, may_wait: bool) -> bool:
        """Start a load through the tiers. Return False if that would wait, and may not."""
        held, caller = self._find(request), self._callers.get(load)
        own_copies = [it.pending for it in held if it.pending and caller and it.pending.engine == caller.engine]
        if own_copies:  # no thread waits for them, or a hung engine could take all of those
            own_copies[-1].when_ended(lambda: self._guarded(load, request.start, lambda: self._begin(load, request)))
            return True
        if (gaps := self._from_ram(load, request, held, may_wait=may_wait)) and not (self._disk or self.extend):
            load._stop_at(gaps[0][0], "absent")
        elif gaps and self._reads and self._reads.workers.is_stuck(self._settings().load_timeout):
            load._stop_at(gaps[0][0], "timeout")  # no reader would come for it before its deadline
        elif gaps:
            pool = self._fetch_pool if load in self._fetches else self._disk_pool
            self._run(pool, load, gaps[0][0], lambda: self._fill(load, request, gaps))
        return gaps is not None

    def _find(self, request: LoadRange) -> list[Held]:
        return self._ram.find(request.chain, request.part, request.start, request.stop)

    def _from_ram(self, load: Load, request: LoadRange, held: Sequence[Held], *, may_wait: bool) -> _Gaps | None:
        """Deliver what RAM holds, and return what it lacks, or None if this would wait, and may not."""
        pieces = [it.blocks for it in held if _has_landed(it)]
        if not load._deliver(pieces, "ram", may_wait=may_wait):
            return None
        edges = [request.start, *(edge for piece in pieces for edge in (piece.start, piece.stop)), request.stop]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]

    def _fill(self, load: Load, request: LoadRange, gaps: _Gaps) -> None:
        chain, part = request.chain, request.part
        if self._ram.capacity and not (gaps := self._take_from_other_readers(load, request, gaps)):
            return
        began, runs, tier = time.monotonic(), [], "disk"
        if not (fetch := self._fetches.get(load)):  # only now, so that a fetch goes on which this load waits for
            load._unless_ended(lambda: self._reading.add(load))
        is_backward = bool(fetch and fetch.is_backward)
        found = self._disk.search(chain, lambda disk: [disk.runs(part, *gap) for gap in gaps]) if self._disk else None
        for place, (start, stop) in enumerate(gaps):
            runs += found[place] if found else []
            if (held := max(start, runs[-1].stop if runs else 0)) < stop:
                if not self.extend:
                    load._stop_at(held, "absent")
                    break
                self._measure(load, tier := "shared", began)
                self.extend(load, request._replace(start=held, stop=stop), is_backward)
        if self._reads:
            self._measure(load, tier, began)
            self._reads.deliver(load, chain, part, runs[::-1] if is_backward else runs)
            if is_backward and load.shortfall in ("damaged", "evicted", "error"):
                load._stop_at(request.start, load.shortfall)  # the blocks before the fault are not coming

    def _take_from_other_readers(self, load: Load, request: LoadRange, gaps: _Gaps) -> _Gaps:
        """Take from RAM what others bring there, so that no block is read twice. Return what is left to read.

        The ranks of an MLA model all want the same blocks, and so may several engines, or a load and its prefetch.
        """
        while True:
            with self._becoming_reader:
                if (reader := self._reader_of(request, gaps)) is None:
                    load._unless_ended(lambda: self._readers.update({load: request}))
            if reader:
                reader.wait(_READER_SECONDS)
            parts = [request._replace(start=start, stop=stop) for start, stop in gaps]
            gaps = [gap for it in parts for gap in self._from_ram(load, it, self._find(it), may_wait=True) or ()]
            if not (gaps and load._wants(gaps[0][0])):
                return []
            if reader is None:
                return gaps

    def _reader_of(self, request: LoadRange, gaps: _Gaps) -> Load | None:
        """A load that is bringing some of these blocks into RAM."""
        for load, (chain, part, _, stop, _) in self._readers.copy().items():
            if part == request.part and chain.namespace == request.chain.namespace:
                common = (block for start, end in gaps if (block := max(start, load._reached)) < min(end, stop))
                if any(chain.hashes[block] == request.chain.hashes[block] for block in common):
                    return load
        return None

    def _measure(self, load: Load, tier: str, began: float) -> None:
        if caller := self._callers.get(load):
            load._unless_ended(lambda: caller.meters[tier].begin(load, began))

    def _delivered(self, request: LoadRange, load: Load, pieces: Sequence[HostBlocks], tier: str) -> None:
        if (caller := self._callers.get(load)) and tier in caller.meters:
            caller.meters[tier].add(load, sum(piece.nbytes for piece in pieces))
        if fetch := self._fetches.get(load):
            fetch.on_arrival(pieces, tier)
        else:
            self.on_used(request, pieces)

    def _run(self, pool: ThreadPool, load: Load, block: int, step: Callable[[], None]) -> None:
        def run() -> None:
            if load._wants(block):
                self._guarded(load, block, step)
            load._await_copies()

        if pool.is_stuck(self._settings().load_timeout):
            load._stop_at(block, "timeout")
        elif pool.backlog() > _MAX_QUEUED:
            load._stop_at(block, "queue_full")
        elif not pool.submit(run):
            load._stop_at(block, "error")

    def _guarded(self, load: Load, block: int, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self._counters.warn("errors.load", f"a load failed: {error}")
            load._stop_at(block, "error")

    def _release(self, load: Load) -> None:
        self._under_way.discard(load)
        self._reading.discard(load)
        # A backward fetch is cancelled whenever the engine meets it, so on a slow tier no other tells its speed.
        was_met = (fetch := self._fetches.pop(load, None)) and fetch.is_backward and load.seconds > _TELLING_SECONDS
        self._readers.pop(load, None)
        for meter in caller.meters.values() if (caller := self._callers.pop(load, None)) else ():
            meter.end(load, is_telling=load.shortfall in (None, "timeout", "cancelled" if was_met else None))


def _has_landed(held: Held) -> bool:
    return not held.pending or (held.pending.ended.is_set() and not held.pending.has_failed)
