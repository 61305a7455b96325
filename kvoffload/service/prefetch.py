"""Brings blocks from the disk or the shared tier into RAM ahead of their load, one chain after another."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kvoffload.format.header import longest_pack
from kvoffload.keys import Chain
from kvoffload.service.loads import Caller, LoadRange, Loads
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.transfer.host import HostBlocks

RAM_SHARE = 0.5  # the most that blocks take which were prefetched and not used yet
_SLICE_PACKS = 16  # after each slice, a prefetch gives way to loads
_MAX_QUEUED = 1024
_PAUSE_SECONDS = 0.002


class Prefetch:
    """A prefetch under way."""

    def __init__(self, caller: Caller | None = None, on_end: Callable[[], None] = lambda: None) -> None:
        self._caller, self._on_end = caller, on_end
        self._ended, self._cancelled = threading.Event(), threading.Event()
        self._slice: Load | None = None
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
        self._cancelled.set()
        if load := self._slice:
            load.abort()


class _Unused(NamedTuple):
    request: LoadRange
    address: int
    nbytes: int


class Prefetcher:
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
        self._slice_packs = max(_SLICE_PACKS, 2 * depth)
        self.pool = ThreadPool("prefetch", 1)
        self._under_way: set[Prefetch] = set()
        self._unused: OrderedDict[tuple[str, int, bytes], _Unused] = OrderedDict()  # by their first block
        self._unused_bytes = 0
        self._lock = threading.Lock()
        loads.on_fetched, loads.on_used = self._note_fetched, self._note_used

    @property
    def _most_bytes(self) -> int:
        return int(RAM_SHARE * self._ram.capacity)

    def start(
        self, prefetch: Prefetch, chain: Chain, parts: Collection[int], start: int, find: Callable[[Chain], int]
    ) -> Prefetch:
        """Fetch what a hit reads from block `start` on. `find` gives the hit, and may wait."""

        def run() -> None:
            try:
                if not prefetch._cancelled.is_set():
                    self._fetch(prefetch, chain, parts, start, find(chain))
                prefetch._blocks = 0 if self._refusal(chain) else self._in_ram(chain) or 0
            except Exception as error:
                self._counters.warn("errors.prefetch", f"a prefetch failed: {error!r}")
            finally:
                end()

        def end() -> None:
            self._under_way.discard(prefetch)
            prefetch._ended.set()
            prefetch._on_end()

        self._under_way.add(prefetch)
        if len(self._under_way) > _MAX_QUEUED or not self.pool.submit(run):
            end()
        return prefetch

    def close(self) -> None:
        for prefetch in self._under_way.copy():
            prefetch.cancel()
        self.pool.close()

    def _fetch(self, prefetch: Prefetch, chain: Chain, parts: Collection[int], start: int, stop: int) -> None:
        specs = {part: chain.namespace.parts[part] for part in parts}
        windows = sum(it.block_bytes * min(it.window, stop - start) for it in specs.values() if it.window is not None)
        if windows > self._most_bytes:
            return
        # Of a hit that is too long, the leading blocks come, and the checkpoint at its end.
        each = sum(it.block_bytes for it in specs.values() if it.window is None)
        fitting = min(stop, start + (self._most_bytes - windows) // each) if each else stop
        for part, spec in specs.items():
            first, end = (start, fitting) if spec.window is None else (max(start, chain.first_read(part, stop)), stop)
            step = self._slice_packs * longest_pack(spec)
            while (first := self._ram.reach(chain, part, first, end)) < end:
                request = LoadRange(chain, part, first, min(end, first - first % step + step), 0)
                if not self._fetch_slice(prefetch, request):
                    return
                first = request.stop

    def _fetch_slice(self, prefetch: Prefetch, request: LoadRange) -> bool:
        while self._loads.is_reading and not prefetch._cancelled.wait(_PAUSE_SECONDS):
            self._loads.is_busy()
        if prefetch._cancelled.is_set():
            return False
        self._take_back((request.stop - request.start) * request.chain.namespace.parts[request.part].block_bytes)
        load = prefetch._slice = self._loads.fetch(request, self._refusal(request.chain), prefetch._caller)
        if prefetch._cancelled.is_set():
            load.abort()
        return load.wait() == request.stop - request.start

    def _note_fetched(self, request: LoadRange, pieces: Sequence[HostBlocks]) -> None:
        for piece in pieces if self._most_bytes else ():
            self._counters.add("bytes.prefetched", piece.nbytes)
            unused = _Unused(request._replace(start=piece.start, stop=piece.stop), piece.address, piece.nbytes)
            with self._lock:
                self._forget(key := _key(request, piece))
                self._unused[key], self._unused_bytes = unused, self._unused_bytes + piece.nbytes
        self._take_back(0)  # trial reads are noted here too

    def _note_used(self, request: LoadRange, pieces: Sequence[HostBlocks]) -> None:
        if self._unused:
            with self._lock:
                for piece in pieces:
                    self._forget(_key(request, piece))

    def _take_back(self, nbytes: int) -> None:
        """Make room at the cost of earlier prefetches that nobody came for, and of nothing else."""
        while self._unused and self._unused_bytes + nbytes > self._most_bytes:
            with self._lock:
                oldest = self._forget(next(iter(self._unused))) if self._unused else None
            if oldest:
                self._ram.drop(*oldest.request[:4], oldest.address)

    def _forget(self, key: tuple[str, int, bytes]) -> _Unused | None:
        if unused := self._unused.pop(key, None):
            self._unused_bytes -= unused.nbytes
        return unused


def _key(request: LoadRange, piece: HostBlocks) -> tuple[str, int, bytes]:
    return request.chain.namespace.id, request.part, request.chain.hashes[piece.start]
