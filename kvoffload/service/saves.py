"""Lands saved blocks in the RAM tier, in order, and passes them on to the next tier."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from kvoffload import native
from kvoffload.format.header import PACK_BYTES
from kvoffload.keys import Chain
from kvoffload.service.save_buffer import Buffer
from kvoffload.service.write_behind import WriteBehind
from kvoffload.service.write_queue import GROUP_BYTES, MAX_QUEUED
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.ram.directory import PendingCopy
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import Source, dated
from kvoffload.transfer.host import Bytes, Copy, HostBlocks

STALL_SECONDS = 30.0  # a caller that chose to wait gives up when nothing has finished for this long
_MOST_KEPT_FOR_LOADS = 8 * PACK_BYTES
_SAVES_AHEAD = 4


class SaveRange(NamedTuple):
    """Blocks [start, stop) of a chain, to be saved in pieces of at most `step`."""

    chain: Chain
    part: int
    start: int
    stop: int
    step: int
    owner: object = None  # by which their writes can be spared from shedding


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
        self._most_staging = ram.staging_size - min(_MOST_KEPT_FOR_LOADS, ram.staging_size // 2)
        self._lander, self._toucher = ThreadPool("land", 1), ThreadPool("touch", 1)
        self._landed = threading.Condition()
        self._issued = self._finished = 0
        self._stalled_at: int | None = None  # how much had finished when a caller last gave up waiting
        self._share: Callable[[Chain, int, int, int], None] | None = None

    def start_threads(self) -> None:
        self._lander.start()
        self._toucher.start()

    def share_with(self, offer: Callable[[Chain, int, int, int], None]) -> None:
        """Have `offer` called with (chain, part, start, stop) once the last local tier has those blocks."""
        if self._behind:
            self._behind.share = offer
        else:
            self._share = offer

    def allocate(self, start: int, stop: int, block_bytes: int, spared: Collection[object] = ()) -> HostBlocks | None:
        """Memory for these blocks of a chain. Writes are shed to make room only for what the RAM tier will keep."""
        may_shed = stop * block_bytes <= self._ram.capacity
        while (blocks := self._take(start, stop, block_bytes, self._most_staging)) is None:
            if self._behind:
                self._behind.queue.hurry()
            if not (may_shed and self._behind and self._behind.shed(spared)):
                return None
        return blocks if self._issued - self._finished < MAX_QUEUED else None

    def borrow(self, position: int, block_bytes: int) -> HostBlocks | None:
        """Memory for one block that will not be saved. It may come from what is kept for loads."""
        return self._take(position, position + 1, block_bytes, self._ram.staging_size)

    def submit(self, chain: Chain, part: int, start: int, buffer: Buffer, ready: Callable[[], object] | None) -> None:
        blocks, waits = buffer._hand_over(start), [ready] if ready else []

        def land() -> None:
            while waits:
                waits.pop()()  # and let go of it, since it may be the last to have a view of the buffer
            if private := self._private_copy(blocks) if buffer._is_exposed() else blocks:
                self._keep(chain, part, private, is_new=True)
            else:
                self.drops.add("queue_full")

        self._in_order(land, must_wait=bool(waits))

    def keep(self, chain: Chain, part: int, blocks: HostBlocks, *, is_new: bool) -> None:
        """Save blocks from `allocate` that are filled, and that nobody will write again."""
        self._in_order(functools.partial(self._keep, chain, part, blocks, is_new=is_new))

    def save(self, wanted: SaveRange, copy_out: Callable[[int, Bytes], None]) -> None:
        """Have `copy_out` fill rows with the blocks from a given one on. It waits for the disk rather than shed."""
        chain, part = wanted.chain, wanted.part
        for start, stop in self._not_in_ram(wanted):
            if (blocks := self._allocate_waiting(start, stop, chain.namespace.parts[part].block_bytes)) is None:
                self.drops.add("queue_full", f"no save has finished for {STALL_SECONDS:.0f} s")
                return
            copy_out(start, blocks.rows(writable=True))
            self.keep(chain, part, blocks, is_new=True)

    def gather(
        self,
        wanted: Sequence[SaveRange],
        fill: Callable[[list[list[HostBlocks]]], Copy],
        is_valid: Callable[[], bool] | None,
        spared: Collection[object],
    ) -> list[int]:
        """Save with one copy, which `fill` starts into each run's pieces. Return how far there was room for each.

        The pieces enter the RAM tier before their bytes do, so that a step may save more than staging holds.
        `is_valid` is asked on another thread once they have landed, and may still refuse them all. No write of a
        `spared` owner is shed to make room, so that a long prompt's end does not cost its beginning.
        """
        landing, reached = PendingCopy(), [run.stop for run in wanted]
        pieces: list[list[HostBlocks]] = [[] for _ in wanted]
        left_out: set[tuple[int, bytes]] = set()
        try:
            for place, run in enumerate(wanted):
                chain, spec = run.chain, run.chain.namespace.parts[run.part]
                # The disk takes no block before its parent.
                if spec.window is None and any(at <= run.start and chain.hashes[at] == it for at, it in left_out):
                    reached[place] = run.start
                    continue
                for start, stop in self._not_in_ram(run):
                    if (blocks := self.allocate(start, stop, spec.block_bytes, spared)) is None:
                        reached[place] = start
                        left_out.add((start, chain.hashes[start]))
                        break
                    pieces[place].append(blocks)
                    self._ram.add(chain, run.part, blocks, Source.of_chain(chain), landing, is_new=True)
            if not any(pieces):
                return reached
            copy = fill(pieces)
        except BaseException:
            landing.end(has_failed=True)
            raise

        def land() -> None:
            has_landed = False
            try:
                copy.wait()
                has_landed = not is_valid or is_valid()
            finally:
                landing.end(has_failed=not has_landed)
                for run in () if has_landed else wanted:
                    self._ram.find(run.chain, run.part, run.start, run.stop)  # which drops them
            for run, its_pieces in zip(wanted, pieces, strict=True):
                for blocks in its_pieces if has_landed else ():
                    self._pass_on(run.chain, run.part, blocks, is_new=True, owner=run.owner)

        self._in_order(land, must_wait=bool(is_valid) or not copy.has_ended())
        return reached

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
        self._toucher.close()

    def _not_in_ram(self, wanted: SaveRange) -> Iterator[tuple[int, int]]:
        """The pieces to copy. Leading blocks that RAM has need no copy, and go to the next tier from there."""
        chain, part, start, stop, step, owner = wanted
        held = self._ram.find(chain, part, start, stop, unbroken=True)
        for blocks, source, landing in held if held and self._ram.rules.watch.is_current() else ():
            start = blocks.stop
            if not landing:  # or they are on their way already
                self._in_order(
                    functools.partial(self._pass_on, dated(chain, source), part, blocks, is_new=True, owner=owner)
                )
        if start > wanted.start:
            self._ram.save_again(chain, part, wanted.start, start)
        del held  # which would keep evicted blocks in staging
        for first in range(start, stop, step):
            yield first, min(first + step, stop)

    def _take(self, start: int, stop: int, block_bytes: int, most_staging: int) -> HostBlocks | None:
        size, arena = (stop - start) * block_bytes, self._ram.arena
        if (extent := self._ram.allocate(size, most_staging)) is None:
            return None
        # While the RAM tier grows, each save takes new pages, and an engine's own thread is the first to write.
        ahead = min(_SAVES_AHEAD * max(size, PACK_BYTES // 4), self._ram.capacity - self._ram.used - size)
        if ahead > 0 and (touch := arena.claim_untouched(ahead)):
            self._toucher.submit(touch)
        return HostBlocks(start, stop, block_bytes, extent.address, extent)

    def _private_copy(self, blocks: HostBlocks) -> HostBlocks | None:
        if copy := self._take(blocks.start, blocks.stop, blocks.block_bytes, self._ram.arena.size):
            native.copy(copy.rows(writable=True), blocks.rows())
        return copy

    def _allocate_waiting(self, start: int, stop: int, block_bytes: int) -> HostBlocks | None:
        behind, found = self._behind, []
        # Enough to keep the disk busy. A longer queue would only touch more memory.
        most = min(self._most_staging, behind.most_taken_bytes() + GROUP_BYTES) if behind else self._most_staging

        def attempt(seconds: float) -> bool:
            if not (behind and behind.queue.is_full()) and (blocks := self._take(start, stop, block_bytes, most)):
                found.append(blocks)
            elif not behind or behind.queue.wait(behind.queue.hurry(), min(seconds, 0.05)):
                time.sleep(0.001)  # the arena gets memory back without a word
            return bool(found)

        if self._stalled_at != self._progress() and self._wait(attempt, None):
            return found.pop()
        self._stalled_at = self._progress()
        return self.allocate(start, stop, block_bytes)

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

    def _keep(self, chain: Chain, part: int, blocks: HostBlocks, *, is_new: bool) -> None:
        self._ram.add(chain, part, blocks, Source.of_chain(chain), is_new=is_new)
        self._pass_on(chain, part, blocks, is_new=is_new)

    def _pass_on(self, chain: Chain, part: int, blocks: HostBlocks, *, is_new: bool, owner: object = None) -> None:
        if chain.namespace.is_short_lived:
            return
        if self._behind:
            self._behind.write(chain, part, blocks, is_new=is_new, owner=owner)
        elif self._share and is_new:
            self._share(chain, part, blocks.start, blocks.stop)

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
