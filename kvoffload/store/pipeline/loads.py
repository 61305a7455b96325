"""Background loads: each pack is read into staging, verified, and only then handed to the caller's sink."""

import functools
import time
from collections.abc import Callable

from kvoffload.errors import DamageError
from kvoffload.keys import Chain
from kvoffload.store.counters import Counters
from kvoffload.store.disk.files import is_damage
from kvoffload.store.disk.search import Run
from kvoffload.store.disk.tier import DiskTier
from kvoffload.store.format.buffers import Bytes, aligned_bytes
from kvoffload.store.loads import Load, Sink
from kvoffload.store.pipeline.gil import prompt_switching
from kvoffload.store.pipeline.saves import Saves
from kvoffload.store.pipeline.threads import ThreadPool
from kvoffload.store.ram.tier import RamTier

READERS = 6
_MAX_QUEUED_READS = 65536


class Loads:
    def __init__(self, disk: DiskTier, ram: RamTier, saves: Saves) -> None:
        self._disk, self._ram, self._saves = disk, ram, saves
        self._counters: Counters = disk.counters
        self._pool = ThreadPool("load", READERS)
        self._under_way: set[Load] = set()
        self.extend: Callable[[Load, Chain, int, int, int], None] | None = None  # takes over blocks that are not here

    def submit(
        self, chain: Chain, part: int, start: int, stop: int, sink: Sink, refusal: str | None, hit_blocks: int
    ) -> Load:
        """With a `refusal`, the load ends at once for that reason."""
        on_end = functools.partial(self._ended, chain, hit_blocks / max(1, stop - start))
        load = Load(start, stop, sink, self._disk.settings.load_timeout, on_end)
        try:
            prompt_switching.begin(load)  # before `close` can see the load, and end it
            self._under_way.add(load)
            if not refusal and self._pool.is_stuck(self._disk.settings.load_timeout):
                refusal = "timeout"  # no reader would come for it before its deadline
            if refusal or start == stop or self._pool.backlog() > _MAX_QUEUED_READS:
                load._stop_at(start, refusal or "queue_full")
            else:
                self._run(load, start, lambda: self._plan(load, chain, part, start, stop))
        except BaseException:  # after an interrupt, nobody has the load to end it
            load.cancel()
            raise
        return load

    def is_busy(self) -> bool:
        return bool(self._under_way)

    def close(self) -> None:
        for load in list(self._under_way):
            load.cancel()
        self._pool.close()

    def _run(self, load: Load, block: int, step: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                if load._wants(block):
                    step()
            except TimeoutError:
                load._stop_at(block, "timeout")
            except Exception as error:
                self._counters.warn("errors.load", f"a load failed: {error}")
                load._stop_at(block, "error")

        if not self._pool.submit(guarded):
            load._stop_at(block, "error")

    def _plan(self, load: Load, chain: Chain, part: int, start: int, stop: int) -> None:
        runs = self._disk.search(chain, lambda search: search.runs(part, start, stop))
        for place, run in enumerate(runs):
            self._run(load, run.start, functools.partial(self._fetch, load, runs, place))
        if (held := runs[-1].stop if runs else start) < stop and self.extend:
            self.extend(load, chain, part, held, stop)
        else:
            load._stop_at(held, "absent")

    def _fetch(self, load: Load, runs: list[Run], place: int) -> None:
        run = runs[place]
        if (cached := self._ram.get(run.entry.header.id, *run.positions)) is not None:
            load._deliver(run.start, cached, "ram")
            return
        blocks, failure = self._read(run, functools.partial(self._allocate, load, run))
        if failure == "damaged":
            # Damage seldom comes alone. Found now, the rest of it is healed by the same save.
            for later in runs[place + 1 :]:
                if load._wants(run.start):
                    self._read(later, aligned_bytes)
        if failure:
            load._stop_at(run.start + len(blocks), failure)
        if len(blocks):
            self._ram.put(run.entry.header.id, run.positions[0], blocks)
            with self._disk.core_gate.passing(blocks.size):
                load._deliver(run.start, blocks, "disk")

    def _read(self, run: Run, allocate: Callable[[int], Bytes]) -> tuple[Bytes, str | None]:
        """The valid leading blocks, and why they are not all of them."""
        try:
            blocks = self._disk.read(run, allocate)
            why = "a block is cut short or fails its checksum"
        except (OSError, DamageError) as error:
            if not is_damage(error):
                raise
            blocks, why = aligned_bytes(0), str(error)
        if len(blocks) == run.stop - run.start:
            return blocks, None
        # Forgotten before the load ends, so that the engine's next lookup does not find the same bad block.
        if not self._disk.forget(run.entry, run.positions[0] + len(blocks)):
            return blocks, "evicted"
        self._counters.warn("errors.damaged_packs", f"{self._disk.catalog.files.path(run.entry.header.id)}: {why}")
        return blocks, "damaged"

    def _allocate(self, load: Load, run: Run, size: int) -> Bytes:
        if size > self._ram.arena.size:
            raise MemoryError(f"a pack of {size} bytes does not fit staging_size")
        while (array := self._ram.allocate(size)) is None:
            if not load._wants(run.start):
                raise TimeoutError
            time.sleep(0.001)
        return array

    def _ended(self, chain: Chain, hits_per_block: float, load: Load) -> None:
        self._under_way.discard(load)
        prompt_switching.end(load)
        if load.shortfall not in (None, "cancelled"):
            self._counters.add(f"miss.{load.shortfall}")
        if load.tiers:
            for tier, blocks in load.tiers.items():
                self._counters.add(f"hit_tokens.{tier}", round(blocks * hits_per_block) * chain.namespace.block_tokens)
            reached = load._reached
            self._saves.submit_change(lambda: self._disk.touch(chain, reached, hits=int(hits_per_block > 0)))
