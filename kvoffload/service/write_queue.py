"""Saves and uses on their way to the disk, in order, and when the writer and the committer take the next group."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvoffload.format.header import PACK_BYTES
from kvoffload.keys import Chain
from kvoffload.tiers.disk.commit import Save, Use
from kvoffload.tiers.disk.io import PackWrite
from kvoffload.transfer.host import ScatteredBlocks
from kvoffload.units import MIB

LINGER_SECONDS = 0.1  # each group costs some fifty system calls
QUIET_SECONDS = 0.005  # after this long without a save, there is nothing to linger for
GROUP_BYTES = 4 * PACK_BYTES  # this much does not linger
MAX_QUEUED = 4096
_LEAST_CHAIN_BYTES = 8 * MIB  # that the chains of all items may take, however small staging is
_BYTES_PER_HASH = 88  # as an object in a tuple
_MOST_TAKEN = 128  # each has a file open


@dataclass(eq=False)
class Item:
    change: Save | Use
    blocks: ScatteredBlocks | None = None
    is_new: bool = True  # to the shared tier
    owner: object = None
    ticket: int = 0
    queued_at: float = field(default_factory=time.monotonic)
    is_started: bool = False
    write: PackWrite | None = None
    error: Exception | None = None
    chain: Chain = field(init=False)  # as it was queued, whatever becomes of `change`

    def __post_init__(self) -> None:
        self.chain = self.change.chain

    @property
    def reuse_percentile(self) -> float:
        change = self.change
        return (
            0.0 if isinstance(change, Use) or change.start < change.verdict.shared else change.verdict.reuse_percentile
        )

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes if self.blocks else 0


class _HeldChains:
    """The memory of the chains that items keep alive. The packs of one save share a chain, which counts once."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._holders: Counter[int] = Counter()

    def count(self, chain: Chain, change: int) -> None:
        before = self._holders.pop(id(chain), 0)
        if after := before + change:
            self._holders[id(chain)] = after
        if not (before and after):
            self.nbytes += change * (_BYTES_PER_HASH * len(chain) + len(chain.tokens or b""))


class WriteQueue:
    """An item is queued, taken by the writer, started, and finished by the committer. Only a queued one can be shed."""

    def __init__(self, most_taken_bytes: Callable[[], int]) -> None:
        self.finished = 0
        self.is_closed = False
        self._moved_at = 0.0
        self._busy_at = 0.0  # when the last item was put
        self._most_taken_bytes = most_taken_bytes
        self._queued: deque[Item] = deque()
        self._taken: deque[Item] = deque()
        self._queued_bytes = self._taken_bytes = self._issued = self._hurried = 0
        self._chains = _HeldChains()
        lock = threading.Lock()
        self._may_take, self._has_started, self._has_finished = (threading.Condition(lock) for _ in range(3))

    def is_full(self) -> bool:
        """Whether no more items may be put. Their blocks lie within staging, but their chains do not."""
        most_chain_bytes = max(_LEAST_CHAIN_BYTES, self._most_taken_bytes())
        return len(self._queued) >= MAX_QUEUED or self._chains.nbytes >= most_chain_bytes

    def is_stalled(self, seconds: float) -> bool:
        """Whether writes have been under way for this long, and none has finished."""
        return bool(self._taken) and time.monotonic() - self._moved_at > seconds

    def put(self, item: Item) -> None:
        with self._may_take:
            item.ticket = self._issued = self._issued + 1
            self._queued.append(item)
            self._chains.count(item.chain, +1)
            self._busy_at = item.queued_at
            self._queued_bytes += item.nbytes
            if len(self._queued) == 1 or self._is_large_enough():
                self._may_take.notify()

    def hurry(self) -> int:
        """Let nothing that is queued now linger. Return its last ticket."""
        with self._may_take:
            if self._hurried < self._issued:
                self._hurried = self._issued
                self._may_take.notify()
            return self._issued

    def put_hottest_first(self) -> None:
        """Reorder a long queue, of which there may be time for only some."""
        with self._may_take:
            if self._queued_bytes > self._most_taken_bytes():
                tickets = [item.ticket for item in self._queued]
                self._queued = deque(sorted(self._queued, key=lambda item: item.reuse_percentile))
                for item, ticket in zip(self._queued, tickets, strict=True):
                    item.ticket = ticket

    def wait(self, ticket: int, seconds: float) -> bool:
        """Wait until any item finishes. Return whether all up to this ticket have."""
        with self._has_finished:
            if not self._has_passed(ticket):
                self._has_finished.wait(seconds)
            return self._has_passed(ticket)

    def shed(self, is_dispensable: Callable[[Item], bool]) -> int:
        """Remove the half of such items that is least likely to be reused, a prompt's end first. Return how many."""
        with self._may_take:
            queued = list(self._queued)
        found = sorted(filter(is_dispensable, queued), key=lambda item: item.reuse_percentile)
        return len(self._remove(set(found[len(found) // 2 :]))) if found else 0

    def close(self) -> list[Item]:
        """Return the items that will never be taken."""
        with self._may_take:
            self.is_closed = True
            self._may_take.notify()
            self._has_started.notify()
            queued = set(self._queued)
        return self._remove(queued)

    def take(self) -> list[Item]:
        """Wait for the next group to write. It is empty once the queue is closed."""
        with self._may_take:
            while not self.is_closed and (seconds := self._seconds_until_due()) != 0:
                self._may_take.wait(seconds)
            group: list[Item] = []
            self._moved_at = self._moved_at if self._taken else time.monotonic()
            while not self.is_closed and self._queued and self._has_room():
                group.append(item := self._queued.popleft())
                self._taken.append(item)
                self._queued_bytes, self._taken_bytes = (
                    self._queued_bytes - item.nbytes,
                    self._taken_bytes + item.nbytes,
                )
            return group

    def mark_started(self, group: list[Item]) -> None:
        with self._has_started:
            for item in group:
                item.is_started = True
            self._has_started.notify()

    def take_written(self) -> list[Item]:
        """Wait for the next group to commit: what ends soon after the first, while the disk has more to do."""
        with self._has_started:
            self._has_started.wait_for(lambda: self._taken[0].is_started if self._taken else self.is_closed)
        group: list[Item] = []
        until, room = None, self._most_taken_bytes() // 2
        while (room > 0 or not self._queued) and (started := self._started_after(len(group))):
            for item in started:
                if item.write and not item.write.batch.wait(None if until is None else until - time.monotonic()):
                    return group
                group.append(item)
                until, room = until or time.monotonic() + LINGER_SECONDS, room - item.nbytes
                if room <= 0 and self._queued:  # which wait for this room
                    break
        return group

    def finish(self, count: int) -> None:
        with self._has_finished:
            for _ in range(count):
                item = self._taken.popleft()
                self._taken_bytes -= item.nbytes
                self._chains.count(item.chain, -1)
                item.blocks = item.write = item.error = None  # whoever hears of this finds the memory free
            self.finished, self._moved_at = self.finished + count, time.monotonic()
            self._has_finished.notify_all()
            if self._queued:
                self._may_take.notify()

    def _started_after(self, count: int) -> list[Item]:
        with self._has_started:
            return list(itertools.takewhile(lambda item: item.is_started, itertools.islice(self._taken, count, None)))

    def _remove(self, items: set[Item]) -> list[Item]:
        with self._may_take:
            removed = [item for item in self._queued if item in items]
            self._queued = deque(item for item in self._queued if item not in items)
            for item in removed:
                self._queued_bytes, item.blocks = self._queued_bytes - item.nbytes, None
                self._chains.count(item.chain, -1)
            self._has_finished.notify_all()
            return removed

    def _has_passed(self, ticket: int) -> bool:
        oldest = self._taken or self._queued
        return not oldest or oldest[0].ticket > ticket

    def _has_room(self) -> bool:
        size = self._taken_bytes + self._queued[0].nbytes
        return not self._taken or (len(self._taken) < _MOST_TAKEN and size <= self._most_taken_bytes())

    def _is_large_enough(self) -> bool:
        return self._queued_bytes >= min(GROUP_BYTES, self._most_taken_bytes() // 2) or len(self._queued) >= _MOST_TAKEN

    def _seconds_until_due(self) -> float | None:
        if not (self._queued and self._has_room()):
            return None
        if self._is_large_enough() or self._queued[0].ticket <= self._hurried:
            return 0
        return max(0, min(self._queued[0].queued_at + LINGER_SECONDS, self._busy_at + QUIET_SECONDS) - time.monotonic())
