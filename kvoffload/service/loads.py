"""Takes a load through the tiers in order: one copy of all that RAM has, and the rest from the next tiers."""

import functools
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
_MAX_QUEUED = 65536
_MAX_SAMPLES = 64
_WAIT_SECONDS = 0.01

_Gaps = list[tuple[int, int]]


class LoadRange(NamedTuple):
    """Blocks [start, stop) of one part. They count as a hit of `hit_blocks`."""

    chain: Chain
    part: int
    start: int
    stop: int
    hit_blocks: int


class _NoTarget:
    def start_copy(self, pieces: Sequence[HostBlocks], may_wait: bool) -> Copy:
        return FinishedCopy()


class Loads:
    def __init__(
        self,
        ram: RamTier,
        disk: DiskTier | None,
        depth: int,
        settings: Callable[[], Settings],
        counters: Counters,
        use: Callable[[Chain, int, int, int], None],
    ) -> None:
        """`use` hears of the chain, the blocks, the hits and the part of each load that has ended."""
        self._ram, self._disk, self._settings, self._counters, self._use = ram, disk, settings, counters, use
        self._reads = Reads(disk, ram, depth) if disk else None
        # Apart, so that a hung disk holds up no load from RAM.
        self._ram_pool, self._disk_pool = ThreadPool("ram-load", LOADS_AT_ONCE), ThreadPool("load", LOADS_AT_ONCE)
        self._under_way: set[Load] = set()
        self._fetches: dict[Load, LoadRange] = {}  # those of them that only bring blocks into RAM
        self._reading: set[Load] = set()  # those of the others that need more than RAM
        self.samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self._meters = {tier: Meter(tier, self.samples) for tier in TIERS}
        self.on_fetched: Callable[[LoadRange, Sequence[HostBlocks]], None] = lambda request, pieces: None
        self.on_used: Callable[[LoadRange, Sequence[HostBlocks]], None] = lambda request, pieces: None
        self.serves_engine = False  # which counts blocks as there once their copy has started, and polls late
        self.extend: Callable[[Load, Chain, int, int, int], None] | None = None  # takes over blocks that are not here

    def start_threads(self) -> None:
        self._ram_pool.start()
        self._disk_pool.start()

    def submit(
        self, request: LoadRange, sink: Sink | Target, refusal: str | None, on_end: Callable[[Load], None] | None = None
    ) -> Load:
        """Start a load. With a `refusal`, it ends at once for that reason."""
        ended = functools.partial(self._ended, request, on_end)
        return self._start(
            Load(request.start, request.stop, sink, self._settings().load_timeout, ended), request, refusal
        )

    def fetch(self, request: LoadRange, refusal: str | None) -> Load:
        """Bring blocks into the RAM tier. It measures their tier, and counts as no hit and no miss."""
        load = Load(request.start, request.stop, _NoTarget(), self._settings().load_timeout, self._release)
        self._fetches[load] = request
        return self._start(load, request, refusal)

    @property
    def is_reading(self) -> bool:
        """Whether a load that somebody waits for is using the disk or the shared tier."""
        return bool(self._reading)

    def is_busy(self) -> bool:
        """Return whether a load is under way, and end the finished ones that nobody polls."""
        return None in [load.poll() for load in list(self._under_way)]

    def close(self) -> None:
        for load in list(self._under_way):
            load.cancel()
        self._ram_pool.close()
        self._disk_pool.close()
        if self._reads:
            self._reads.workers.close()

    def _start(self, load: Load, request: LoadRange, refusal: str | None) -> Load:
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
        elif self.serves_engine:
            self._ram_pool.submit(load._await_copies)

    def _through_tiers(self, load: Load, request: LoadRange, *, may_wait: bool) -> bool:
        """Start a load through the tiers. Return False if that would wait, and may not."""
        if (gaps := self._from_ram(load, request, may_wait=may_wait)) and not (self._disk or self.extend):
            load._stop_at(gaps[0][0], "absent")
        elif gaps and self._reads and self._reads.workers.is_stuck(self._settings().load_timeout):
            load._stop_at(gaps[0][0], "timeout")  # no reader would come for it before its deadline
        elif gaps:
            if load not in self._fetches:
                load._unless_ended(lambda: self._reading.add(load))
            self._run(self._disk_pool, load, gaps[0][0], lambda: self._fill(load, request, gaps))
        return gaps is not None

    def _from_ram(self, load: Load, request: LoadRange, *, may_wait: bool) -> _Gaps | None:
        """Return what RAM lacks, or None if this would wait, and may not."""
        held = self._ram.find(request.chain, request.part, request.start, request.stop)
        if self.serves_engine and any(it.landing for it in held):
            if not may_wait:
                return None
            for it in held:
                if it.landing:
                    it.landing.ended.wait(load._seconds_left())
        pieces = [it.blocks for it in held if _has_landed(it)]
        if sum(map(len, pieces)) == load._stop - load._start and load not in self._fetches:
            self._measure(load, "ram", load._began)
        if not load._deliver(pieces, "ram", may_wait=may_wait):
            return None
        edges = [request.start, *(edge for piece in pieces for edge in (piece.start, piece.stop)), request.stop]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]

    def _fill(self, load: Load, request: LoadRange, gaps: _Gaps) -> None:
        chain, part = request.chain, request.part
        if load not in self._fetches and self._ram.capacity:
            self._await_fetches(load, request)
            # A prefetch or another load may have brought them meanwhile.
            parts = [request._replace(start=start, stop=stop) for start, stop in gaps]
            if not (gaps := [gap for it in parts for gap in self._from_ram(load, it, may_wait=True) or ()]):
                return
        began, runs, tier = time.monotonic(), [], "disk"
        found = self._disk.search(chain, lambda disk: [disk.runs(part, *gap) for gap in gaps]) if self._disk else None
        for place, (start, stop) in enumerate(gaps):
            runs += found[place] if found else []
            if (held := max(start, runs[-1].stop if runs else 0)) < stop:
                if not self.extend:
                    load._stop_at(held, "absent")
                    break
                self._measure(load, tier := "shared", began)
                self.extend(load, chain, part, held, stop)
        if self._reads:
            self._measure(load, tier, began)
            self._reads.deliver(load, chain, part, runs)

    def _await_fetches(self, load: Load, request: LoadRange) -> None:
        """Wait for those that are bringing only blocks which this load wants, so that none is read twice."""
        for fetch, (chain, part, start, stop, _) in self._fetches.copy().items():
            is_within = (chain.namespace, part) == (request.chain.namespace, request.part) and stop <= request.stop
            if is_within and stop > request.start and chain.hashes[stop - 1] == request.chain.hashes[stop - 1]:
                while fetch.wait(_WAIT_SECONDS) is None and load._wants(max(start, request.start)):
                    pass

    def _measure(self, load: Load, tier: str, began: float) -> None:
        load._unless_ended(lambda: self._meters[tier].begin(load, began))

    def _delivered(self, request: LoadRange, load: Load, pieces: Sequence[HostBlocks], tier: str) -> None:
        self._meters[tier].add(load, sum(piece.nbytes for piece in pieces))
        if load not in self._fetches:
            self.on_used(request, pieces)
        elif tier != "ram":
            self.on_fetched(request, pieces)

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
        self._fetches.pop(load, None)
        for meter in self._meters.values():
            meter.end(load, is_telling=load.shortfall in (None, "timeout"))

    def _ended(self, request: LoadRange, on_end: Callable[[Load], None] | None, load: Load) -> None:
        self._release(load)
        if on_end:
            on_end(load)
        if load._failure:
            self._counters.warn("errors.load", f"a copy failed: {load._failure}")
        if load.shortfall not in (None, "cancelled"):
            self._counters.add(f"miss.{load.shortfall}")
        for tier, blocks in load.tiers.items():
            hit_blocks = round(blocks * request.hit_blocks / (request.stop - request.start))
            self._counters.add(f"hit_tokens.{tier}", hit_blocks * request.chain.namespace.block_tokens)
        if load.tiers:
            self._use(request.chain, load._reached, int(request.hit_blocks > 0), request.part)


def _has_landed(held: Held) -> bool:
    return not held.landing or (held.landing.ended.is_set() and not held.landing.has_failed)
