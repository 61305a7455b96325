"""Brings runs from the disk into staging and the RAM tier, so that reads, checksums and copies overlap."""

import time
from collections import deque
from collections.abc import Sequence

from kvoffload.errors import DamageError
from kvoffload.keys import Chain
from kvoffload.tiers.disk.files import is_damage
from kvoffload.tiers.disk.io import PackRead
from kvoffload.tiers.disk.queues import DriveQueues
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.ram.arena import Pool
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import Source
from kvoffload.transfer.host import HostBlocks, ScatteredBlocks

_COPIES_PER_LOAD = 8  # more overlap better with the reads, and each takes the GIL from the engine
_WAIT_SECONDS = 0.01  # on a slow disk, a load shows its progress and notices its end this often


class Reads:
    def __init__(self, disk: DiskTier, ram: RamTier) -> None:
        self._disk, self._ram = disk, ram
        self.workers = DriveQueues("read", disk.catalog.drives)
        self._staged: dict[PackRead, int] = {}  # over all loads, with their sizes

    def deliver(self, load: Load, chain: Chain, part: int, runs: Sequence[Run]) -> None:
        """Return when the runs are delivered, or when the load wants no more."""
        waiting, reading = deque(runs), deque[PackRead]()
        batch = max(1, min(self.workers.threads, len(runs) // _COPIES_PER_LOAD))
        failure: tuple[int, str] | None = None
        try:
            # Damage seldom comes alone. Found now, the rest of it is healed by the same save.
            while waiting or reading:
                if not load._wants(failure[0] if failure else (reading[0].run if reading else waiting[0]).start):
                    break
                self._begin(Pool.of(chain.namespace, part), waiting, reading)
                if not reading:
                    load._await_copies()
                    time.sleep(0.001)  # the arena gets memory back without a word
                    continue
                reading[min(batch, len(reading)) - 1].batch.wait(min(load._seconds_left(), _WAIT_SECONDS))
                reading[0].batch.wait(min(load._seconds_left(), _WAIT_SECONDS))
                failure = self._deliver_ended(load, chain, part, reading, failure)
                if failure and failure[1] != "damaged":
                    break
        finally:
            for read in reading:
                read.batch.cancel()
                del self._staged[read]
        if failure:
            load._stop_at(*failure)

    def _begin(self, pool: Pool, waiting: deque[Run], reading: deque[PackRead]) -> None:
        """Twice the depth is queued, so that the disk has work while this thread waits for the GIL."""
        ram = self._ram
        # What is read displaces as much once it is in RAM, so it may do that a little earlier.
        most_staging = ram.staging_size + min(ram.staging_size // 2, ram.capacity // 8)
        while waiting and len(reading) < 2 * self.workers.threads:
            run = waiting[0]
            if (size := (run.stop - run.start) * pool.block_bytes) > ram.arena.size:
                raise MemoryError(f"a pack of {size} bytes does not fit staging_size")
            is_greedy = reading and sum(self._staged.copy().values()) + size > ram.staging_size // 2
            if is_greedy or (memory := ram.allocate(pool, run.start, run.stop, most_staging)) is None:
                return
            waiting.popleft()
            for blocks in memory.for_disk():
                reading.append(PackRead(self._disk, self.workers, Run(run.entry, blocks.start, blocks.stop), blocks))
                self._staged[reading[-1]] = blocks.nbytes

    def _deliver_ended(
        self, load: Load, chain: Chain, part: int, reading: deque[PackRead], failure: tuple[int, str] | None
    ) -> tuple[int, str] | None:
        """Return the first block that failed, and why."""
        pieces: list[HostBlocks] = []
        try:
            while reading and reading[0].batch.wait(0):
                del self._staged[read := reading.popleft()]
                blocks, why = self._verified(read)
                if blocks and not failure:
                    pieces += blocks.pieces
                    self._ram.add(chain, part, blocks, Source.of_header(read.run.entry.header))
                if why and not failure:
                    failure = (read.run.start + len(blocks or ()), why)
        finally:
            load._deliver(pieces, "disk")
        return failure

    def _verified(self, read: PackRead) -> tuple[ScatteredBlocks | None, str | None]:
        """The valid leading blocks, and why they are not all of them."""
        run = read.run
        try:
            blocks, why = read.valid_blocks(), "a block is cut short or fails its checksum"
        except (OSError, DamageError) as error:
            if not is_damage(error):
                self._disk.counters.warn("errors.load", f"a load failed: {error}")
                return None, "error"
            blocks, why = None, str(error)
        if blocks and blocks.stop == run.stop:
            return blocks, None
        # Forgotten before the load ends, so that the engine's next lookup does not find the same bad block.
        if not self._disk.forget(run.entry, run.positions[0] + len(blocks or ())):
            return blocks, "evicted"
        self._disk.counters.warn("errors.damaged_packs", f"{self._disk.catalog.files.path(run.entry.header.id)}: {why}")
        return blocks, "damaged"
