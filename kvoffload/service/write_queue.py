"""Saves and uses on their way to the disk, in order, and when the next group is written or committed."""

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
_POLL_SECONDS = 0.005  # between looks at the queue, while writes are under way


@dataclass(eq=False)
class Item:
    change: Save | Use
    blocks: ScatteredBlocks | None = None
    is_new: bool = True  # to the shared tier
    owner: object = None
    ticket: int = 0
    queued_at: float = field(default_factory=time.monotonic)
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

    def has_ended(self, until: float) -> bool:
        """Return whether its write has ended, if it has one, after waiting until this time at most."""
        return not self.write or self.write.batch.wait(max(0, until - time.monotonic()))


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
    """Any thread may queue an item. One takes it, to write it, and finishes it. Only a queued one can be shed."""

    def __init__(self, most_taken_bytes: Callable[[], int]) -> None:
        self.finished = 0
        self.is_closed = False
        self._moved_at = 0.0
        self._busy_at = self._taken_at = 0.0  # when the last item was put, and the last group was taken
        self._most_taken_bytes = most_taken_bytes
        self._queued: deque[Item] = deque()
        self._taken: deque[Item] = deque()
        self._queued_bytes = self._taken_bytes = self._issued = self._hurried = 0
        self._chains = _HeldChains()
        lock = threading.Lock()
        self._may_take, self._has_finished = threading.Condition(lock), threading.Condition(lock)

    @property
    def last_ticket(self) -> int:
        return self._issued

    def is_full(self) -> bool:
        """Whether no more items may be put. Their blocks lie within staging, but their chains do not."""
        most_chain_bytes = max(_LEAST_CHAIN_BYTES, self._most_taken_bytes())
        return len(self._queued) >= MAX_QUEUED or self._chains.nbytes >= most_chain_bytes

    def is_stalled(self, seconds: float) -> bool:
        """Whether writes have been under way for this long, and none has finished."""
        return bool(self._taken) and time.monotonic() - self._moved_at > seconds

    def put(self, *items: Item) -> None:
        with self._may_take:
            was_empty = not self._queued
            for item in items:
                item.ticket = self._issued = self._issued + 1
                self._queued.append(item)
                self._chains.count(item.chain, +1)
                self._busy_at = item.queued_at
                self._queued_bytes += item.nbytes
            if was_empty or self._is_large_enough():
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
            queued = set(self._queued)
        return self._remove(queued)

    def await_work(self) -> bool:
        """Wait until items are due or taken. Return False once the queue is closed and all of them have finished."""
        with self._may_take:
            while not (self._taken or self.is_closed) and (seconds := self._seconds_until_due()) != 0:
                self._may_take.wait(seconds)
            return bool(self._taken) or not self.is_closed

    def take(self) -> list[Item]:
        """Return the next group to write, if one is due."""
        with self._may_take:
            group: list[Item] = []
            if self.is_closed or self._seconds_until_due() != 0:
                return group
            most_bytes, now = self._most_taken_bytes(), time.monotonic()
            self._moved_at, self._taken_at = self._moved_at if self._taken else now, now
            while self._queued and len(self._taken) < _MOST_TAKEN:
                if self._taken_bytes + (size := self._queued[0].nbytes) > most_bytes and self._taken:
                    break
                group.append(item := self._queued.popleft())
                self._taken.append(item)
                self._queued_bytes, self._taken_bytes = self._queued_bytes - size, self._taken_bytes + size
            return group

    def written(self) -> list[Item]:
        """Wait a moment for the writes. Return the leading items that have ended, unless more are worth waiting for."""
        is_overdue = self.is_stalled(LINGER_SECONDS)
        until = time.monotonic() + (LINGER_SECONDS if is_overdue else _POLL_SECONDS)
        wanted, room = list[Item](), self._most_taken_bytes() // 2
        for item in self._taken:
            wanted.append(item)
            if (room := room - item.nbytes) <= 0 and self._queued:  # which wait for this room, to keep the disk busy
                break
        if is_overdue and wanted and wanted[0].has_ended(until):
            return list(itertools.takewhile(lambda item: item.has_ended(0), wanted))
        # The last first, so that one wait mostly serves for all.
        return wanted if all(item.has_ended(until) for item in reversed(wanted)) else []

    def finish(self, count: int) -> None:
        with self._has_finished:
            for _ in range(count):
                item = self._taken.popleft()
                self._taken_bytes -= item.nbytes
                self._chains.count(item.chain, -1)
                item.blocks = item.write = item.error = None  # whoever hears of this finds the memory free
            self.finished, self._moved_at = self.finished + count, time.monotonic()
            self._has_finished.notify_all()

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

    def _is_large_enough(self) -> bool:
        return self._queued_bytes >= min(GROUP_BYTES, self._most_taken_bytes() // 2) or len(self._queued) >= _MOST_TAKEN

    def _seconds_until_due(self) -> float | None:
        if not self._queued:
            return None
        if self._is_large_enough() or self._queued[0].ticket <= self._hurried:
            return 0
        # Soon after a group, a pause is more likely the gap between two engines' steps than the end of the traffic.
        quiet_at = max(self._busy_at + QUIET_SECONDS, self._taken_at + LINGER_SECONDS / 2)
        return max(0, min(self._queued[0].queued_at + LINGER_SECONDS, quiet_at) - time.monotonic())
