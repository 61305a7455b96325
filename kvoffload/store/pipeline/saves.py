"""Background changes to the disk tier. Packs are written side by side, and everything is committed in order."""

import collections
import contextlib
import errno
import functools
import threading
import time
from collections.abc import Callable

from kvoffload.errors import KVOffloadError
from kvoffload.keys import Chain
from kvoffload.store.disk.tier import DiskTier, SaveDroppedError
from kvoffload.store.format.buffers import Bytes
from kvoffload.store.format.header import PACK_BYTES
from kvoffload.store.pipeline.threads import ThreadPool
from kvoffload.store.ram.tier import RamTier
from kvoffload.store.saves import Buffer

STALL_SECONDS = 30.0  # a caller that chose to wait gives up when nothing has finished for this long
_WRITERS = 6
_SAVES_AHEAD = 4
_MAX_QUEUED_TASKS = 4096
_SECONDS_BETWEEN_SWEEPS = 1.0

_Turn = Callable[[], None]


class Saves:
    def __init__(self, disk: DiskTier, ram: RamTier, max_queued_bytes: int) -> None:
        self._disk, self._ram, self._counters = disk, ram, disk.counters
        self.max_queued_bytes, self.queued_bytes = max_queued_bytes, 0
        self._pool = ThreadPool("save", _WRITERS)
        self._changed = threading.Condition()
        # A forgotten buffer's finalizer runs on any thread, under any lock, so it only appends here.
        self._given_back: collections.deque[int] = collections.deque()
        self._last_flush = threading.local()
        self._issued = self._finished = self._dropped = 0
        self._swept_at: float | None = None
        self._abandoned = False
        self.share: Callable[[Chain, int, int, int], None] | None = None  # hears of (chain, part, start, stop) saved

    def reserve(self, blocks: int, block_bytes: int, queue_bytes: int) -> Buffer | None:
        """Staging, if the queue stays within `queue_bytes` with it. An empty queue takes whatever the arena holds."""
        size = blocks * block_bytes
        with self._changed:
            while self._given_back:
                self.queued_bytes -= self._given_back.popleft()
            is_full = self.queued_bytes and self.queued_bytes + size > min(queue_bytes, self.max_queued_bytes)
            if is_full or self._is_backed_up() or (array := self._ram.allocate(size)) is None:
                return None
            self.queued_bytes += size
        return Buffer(array.reshape(blocks, block_bytes), functools.partial(self._given_back.append, size))

    def reserve_waiting(self, blocks: int, block_bytes: int, queue_bytes: int) -> Buffer | None:
        finished, deadline = -1, 0.0
        while (buffer := self.reserve(blocks, block_bytes, queue_bytes)) is None:
            with self._changed:
                if finished != self._finished:
                    finished, deadline = self._finished, time.monotonic() + STALL_SECONDS
                elif time.monotonic() > deadline:
                    return None
                self._changed.wait(0.005)  # the arena also gets memory back without a word
        return buffer

    def submit(
        self,
        chain: Chain,
        part: int,
        start: int,
        buffer: Buffer,
        ready: Callable[[], object] | None,
        is_new: bool = True,
    ) -> None:
        """Blocks that came from the shared tier are not new, and do not go back to it."""
        blocks, give_back = buffer._hand_over()

        def save(wait_for_turn: _Turn) -> None:
            nonlocal buffer
            try:
                if ready is not None:
                    ready()
                self._save(chain, part, start, blocks, wait_for_turn)
                if self.share and is_new:
                    self.share(chain, part, start, start + len(blocks))
            except SaveDroppedError as dropped:
                self.drop(dropped.reason)
            except Exception as error:
                is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
                self.drop("disk_full" if is_full else "error", f"a save failed: {error}")
            finally:
                give_back()
                del buffer  # held until here, or its finalizer would give the room back early

        if not self._enqueue(save):
            with contextlib.suppress(Exception):
                if ready is not None:
                    ready()  # or a device's copy could land in these bytes after they have gone to another block
            self.drop("error", "no thread could be started for a save")

    def submit_change(self, change: Callable[[], None]) -> None:
        """Queues bookkeeping behind the saves before it. It is skipped when the queue is backed up."""

        def run(wait_for_turn: _Turn) -> None:
            wait_for_turn()
            try:
                if self._may_write():
                    change()
            except (OSError, KVOffloadError) as error:
                self._counters.warn("errors.index", f"cannot update the index: {error}")

        if self._may_write() and not self._is_backed_up():
            self._enqueue(run)

    def drop(self, reason: str, message: str | None = None) -> None:
        with self._changed:
            self._dropped += 1
        if message or reason == "disk_full":
            self._counters.warn(f"dropped_saves.{reason}", message or "the filesystem is at its floor of free space")
        else:
            self._counters.add(f"dropped_saves.{reason}")

    def flush(self, timeout: float | None) -> bool:
        """Whether all that was queued has finished, and no save was dropped since this thread's last flush."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._changed:
            goal = self._issued
            while (finished := self._finished) < goal:
                left = STALL_SECONDS if deadline is None else deadline - time.monotonic()
                if not self._changed.wait_for(lambda: self._finished > finished, left):
                    return False
            dropped_before, self._last_flush.dropped = getattr(self._last_flush, "dropped", 0), self._dropped
            return dropped_before == self._dropped

    def close(self) -> None:
        """Whatever is still queued is dropped."""
        self._abandoned = True
        self._pool.close()

    def _save(self, chain: Chain, part: int, start: int, blocks: Bytes, wait_for_turn: _Turn) -> None:
        disk, stop = self._disk, start + len(blocks)
        self._check_mode()
        self._sweep()
        # Earlier saves of this chain may not be indexed yet, so a gap before `start` counts only at the commit.
        first = disk.search(chain, lambda search: search.guess_missing(part, start, stop))
        if first == stop:
            wait_for_turn()
            first = max(start, disk.keep(chain, part, start, stop))  # it may have been evicted while we waited

        def before_commit() -> None:
            wait_for_turn()
            self._check_mode()

        while first < stop:
            pack = disk.pack(chain, part, first, blocks[first - start :])
            try:
                missing = disk.add(chain, pack, before_commit)
            except FileNotFoundError:  # somebody deleted a folder of the store
                disk.catalog.rebuild()
                missing = disk.add(chain, pack, before_commit)
            if missing == first:
                self._ram.put(pack.header.id, 0, blocks[first - start :])
                # While the RAM tier grows, each save takes new pages, and an engine's own thread is the first to write.
                if self._ram.used + blocks.size < self._ram.capacity and self._may_write():
                    self._pool.submit(functools.partial(self._ram.arena.touch_ahead, _SAVES_AHEAD * blocks.size))
                return
            if missing < start:
                raise SaveDroppedError("no_parent")
            first = missing  # another writer got there first, or eviction did

    def _sweep(self) -> None:
        if self._swept_at is None or time.monotonic() - self._swept_at > _SECONDS_BETWEEN_SWEEPS:
            self._swept_at = time.monotonic()
            self._disk.catalog.files.abandoned(delete=True)

    def _enqueue(self, task: Callable[[_Turn], None]) -> bool:
        with self._changed:
            is_queued = self._pool.submit(functools.partial(self._run, self._issued, task))
            self._issued += is_queued
            return is_queued

    def _run(self, ticket: int, task: Callable[[_Turn], None]) -> None:
        def wait_until_within(places: int) -> None:
            with self._changed:
                self._changed.wait_for(lambda: ticket - self._finished < places)

        try:
            # Packs not yet committed lie outside the size limit, so a small store gets one at a time.
            wait_until_within(max(1, self._disk.settings.disk_size // (64 * PACK_BYTES)))
            task(lambda: wait_until_within(1))
        finally:
            wait_until_within(1)
            with self._changed:
                self._finished += 1
                self._changed.notify_all()

    def _is_backed_up(self) -> bool:
        return self._issued - self._finished >= _MAX_QUEUED_TASKS

    def _may_write(self) -> bool:
        return self._disk.settings.mode == "on" and not self._abandoned

    def _check_mode(self) -> None:
        if not self._may_write():
            raise SaveDroppedError("closed" if self._abandoned else "mode")
