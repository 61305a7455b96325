"""Lands saved blocks in the RAM tier, in order, and passes them on to the next tier."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from kvoffload.format.header import PACK_BYTES, longest_pack
from kvoffload.keys import Chain, Part
from kvoffload.service.save_buffer import Buffer
from kvoffload.service.write_behind import WriteBehind
from kvoffload.service.write_queue import GROUP_BYTES, MAX_QUEUED
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.ram.arena import Pool
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import Source, dated
from kvoffload.transfer.host import Bytes, ScatteredBlocks

STALL_SECONDS = 30.0  # a caller that chose to wait gives up when nothing has finished for this long
_KEPT_FOR_LOADS = 8 * PACK_BYTES


class SaveRange(NamedTuple):
    """Blocks [start, stop) of a chain, to be saved in pieces of at most `step`."""

    chain: Chain
    part: int
    start: int
    stop: int
    step: int
    owner: object = None  # by which their writes can be spared from shedding


def blocks_per_save(part: Part, tier_size: int, staging_size: int) -> int:
    """The most blocks that are saved as one piece, which becomes one pack."""
    return longest_pack(part, min(PACK_BYTES, tier_size // 16, staging_size // 4))


def most_for_saves(staging_size: int) -> int:
    return staging_size - min(max(_KEPT_FOR_LOADS, staging_size // 8), staging_size // 2)


def spare_for_loads(staging_size: int) -> int:
    return min(_KEPT_FOR_LOADS, staging_size - most_for_saves(staging_size))


class Drops:
    """Counts the saves that were given up."""

    def __init__(self, counters: Counters) -> None:
        self._counters, self._count = counters, 0
        self._seen, self._lock = threading.local(), threading.Lock()

    def add(self, reason: str, message: str | None = None) -> None:
        with self._lock:
            self._count += 1
        if message or reason == "disk_full":
            self._counters.warn(f"dropped_saves.{reason}", message or "the filesystem is at its floor of free space")
        else:
            self._counters.add(f"dropped_saves.{reason}")

    def take_any(self) -> bool:
        """Whether there was one since this thread last asked."""
        before, self._seen.count = getattr(self._seen, "count", 0), self._count
        return bool(before != self._seen.count)


class Saves:
    def __init__(self, ram: RamTier, behind: WriteBehind | None, drops: Drops) -> None:
        self._ram, self._behind, self.drops = ram, behind, drops
        self._lander = ThreadPool("land", 1)
        self._landed = threading.Condition()
        self._issued = self._finished = 0
        self._stalled_at: int | None = None  # how much had finished when a caller last gave up waiting
        self._share: Callable[[Chain, int, int, int], None] | None = None

    @property
    def most_staging(self) -> int:
        """The share of staging that saves may take. The rest is kept for loads."""
        return most_for_saves(self._ram.staging_size)

    def share_with(self, offer: Callable[[Chain, int, int, int], None]) -> None:
        """Have `offer` called with (chain, part, start, stop) once the last local tier has those blocks."""
        if self._behind:
            self._behind.share = offer
        else:
            self._share = offer

    def allocate(self, pool: Pool, start: int, stop: int, most_staging: int | None = None) -> ScatteredBlocks | None:
        """Memory for these blocks of a chain. Writes are shed to make room only for what the RAM tier will keep."""
        may_shed = stop * pool.block_bytes <= self._ram.capacity
        while (blocks := self._ram.allocate(pool, start, stop, most_staging or self.most_staging)) is None:
            if not self.make_room(may_shed=may_shed):
                return None
        return blocks if self._issued - self._finished < MAX_QUEUED else None

    def allocate_for_load(self, chain: Chain, part: int, start: int, stop: int) -> ScatteredBlocks | None:
        """As `allocate`, for blocks that a load or an audit waits for. It may take what is kept for loads."""
        return self.allocate(Pool.of(chain.namespace, part), start, stop, self._ram.staging_size)

    def make_room(self, *, may_shed: bool, spared: Collection[object] = ()) -> bool:
        """Hurry the queued writes, and return whether any was shed. None of a `spared` owner is."""
        if not self._behind:
            return False
        self._behind.queue.hurry()
        return may_shed and self._behind.shed(spared)

    def submit(self, chain: Chain, part: int, start: int, buffer: Buffer, ready: Callable[[], object] | None) -> None:
        (slots, filled), waits = buffer._hand_over(start), [ready] if ready else []

        def land() -> None:
            while waits:
                waits.pop()()  # and let go of it, since it may be the last to have a view of the buffer
            is_in_place, blocks = len(slots.pieces) == 1, slots
            if is_in_place and buffer._is_exposed():
                private = self._ram.allocate(Pool.of(chain.namespace, part), start, slots.stop, self._ram.arena.size)
                if private is None:
                    return self.drops.add("queue_full")
                is_in_place, blocks = False, private
            if not is_in_place:
                blocks.fill_from(filled.rows())
            return self._keep(chain, part, blocks, is_new=True)

        self._in_order(land, must_wait=bool(waits))

    def keep(self, chain: Chain, part: int, blocks: ScatteredBlocks, *, is_new: bool) -> None:
        """Save blocks from `allocate` that are filled, and that nobody will write again."""
        self._in_order(functools.partial(self._keep, chain, part, blocks, is_new=is_new))

    def save(self, wanted: SaveRange, copy_out: Callable[[int, Bytes], None]) -> None:
        """Have `copy_out` fill rows with the blocks from a given one on. It waits for the disk rather than shed."""
        chain, part = wanted.chain, wanted.part
        for start, stop in self._not_in_ram(wanted):
            if (blocks := self._allocate_waiting(Pool.of(chain.namespace, part), start, stop)) is None:
                self.drops.add("queue_full", f"no save has finished for {STALL_SECONDS:.0f} s")
                return
            for piece in blocks.pieces:
                copy_out(piece.start, piece.rows(writable=True))
            self.keep(chain, part, blocks, is_new=True)

    def pass_on(
        self, chain: Chain, part: int, packs: Sequence[ScatteredBlocks], *, is_new: bool, owner: object = None
    ) -> None:
        """Hand consecutive packs that have landed to the tier after RAM."""
        if chain.namespace.is_short_lived or chain.last_used_at:  # a late copy had its turn when it was first saved
            return
        if self._behind:
            files = [it for pack in packs for it in pack.for_disk()]
            self._behind.write(chain, part, files, is_new=is_new, owner=owner)
        elif self._share and is_new:
            for pack in packs:
                self._share(chain, part, pack.start, pack.stop)

    def flush(self, timeout: float | None) -> bool:
        """Whether all that was queued has finished, and no save was dropped since this thread's last flush."""
        deadline, goal = None if timeout is None else time.monotonic() + timeout, self._issued

        def has_landed(seconds: float) -> bool:
            with self._landed:
                return self._landed.wait_for(lambda: self._finished >= goal, min(seconds, 0.1))

        if not self._wait(has_landed, deadline):
            return False
        if (behind := self._behind) and not self._wait(
            functools.partial(behind.queue.wait, behind.queue.hurry()), deadline
        ):
            return False
        return not self.drops.take_any()

    def close(self) -> None:
        self._lander.close()

    def _not_in_ram(self, wanted: SaveRange) -> Iterator[tuple[int, int]]:
        """The pieces to copy. Leading blocks that RAM has need no copy, and go to the next tier from there."""
        chain, part, start, stop, step, _ = wanted
        held = self._ram.find(chain, part, start, stop, unbroken=True)
        for blocks, source, pending in held if held and self._ram.rules.watch.is_current() else ():
            start = blocks.stop
            if not pending:  # or they are on their way already
                pass_on = functools.partial(self.pass_on, dated(chain, source), part, is_new=True)
                self._in_order(functools.partial(pass_on, [ScatteredBlocks([blocks])]))
        if start > wanted.start:
            self._ram.save_again(chain, part, wanted.start, start)
        del held  # which would keep evicted blocks in staging
        for first in range(start, stop, step):
            yield first, min(first + step, stop)

    def _allocate_waiting(self, pool: Pool, start: int, stop: int) -> ScatteredBlocks | None:
        behind, found = self._behind, []
        # Enough to keep the disk busy. A longer queue would only touch more memory.
        most = min(self.most_staging, behind.most_taken_bytes() + GROUP_BYTES) if behind else self.most_staging

        def attempt(seconds: float) -> bool:
            if not (behind and behind.queue.is_full()) and (blocks := self._ram.allocate(pool, start, stop, most)):
                found.append(blocks)
            elif not behind or behind.queue.wait(behind.queue.hurry(), min(seconds, 0.05)):
                time.sleep(0.001)  # the arena gets memory back without a word
            return bool(found)

        if self._stalled_at != self._progress() and self._wait(attempt, None):
            return found.pop()
        self._stalled_at = self._progress()
        return self.allocate(pool, start, stop)

    def _progress(self) -> int:
        return self._behind.queue.finished if self._behind else self._finished

    def _wait(self, attempt: Callable[[float], bool], deadline: float | None) -> bool:
        """Repeat a call, which waits for at most the seconds given. With no deadline, a stall ends that."""
        progress, give_up = None, 0.0
        while True:
            if progress != (progress := (self._finished, self._progress())):
                give_up = time.monotonic() + STALL_SECONDS if deadline is None else deadline
            if (left := give_up - time.monotonic()) <= 0:
                return attempt(0)
            if attempt(left):
                return True

    def _keep(self, chain: Chain, part: int, blocks: ScatteredBlocks, *, is_new: bool) -> None:
        self._ram.add(chain, part, blocks, Source.of_chain(chain), is_new=is_new)
        self.pass_on(chain, part, [blocks], is_new=is_new)

    def _in_order(self, task: Callable[[], None], *, must_wait: bool = False) -> None:
        """Run a task after those before it: at once if it can, and otherwise on the thread that waits for copies."""

        def run() -> None:
            try:
                task()
            except Exception as error:
                self.drops.add("error", f"a save failed: {error}")

        def run_and_count() -> None:
            run()
            with self._landed:
                self._finished += 1
                self._landed.notify_all()

        with self._landed:
            if (must_wait or self._finished < self._issued) and self._lander.submit(run_and_count):
                self._issued += 1
                return
        run()  # also with no thread, or a device's copy could land in bytes that have gone to another block
