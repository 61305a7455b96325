"""A set of slots, which hands out neighbouring ones where it has them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

_SEGMENTS_SEARCHED = 32  # for a run that is long enough, so that taking does not cost more in a large tier
_PRESENT, _ABSENT = b"\1", b"\0"


class SlotRun(NamedTuple):
    """Slots [start, stop) of the segment with this number."""

    segment: int
    start: int
    stop: int


class SlotSet:
    """Slots of one size: the free ones of a pool, or the empty ones that a worker holds."""

    def __init__(self) -> None:
        self.count = 0
        self._flags: dict[int, bytearray] = {}  # a byte for each slot, of the segments that have any here

    def has_segment(self, segment: int) -> bool:
        return segment in self._flags

    def next_segments(self, count: int) -> Iterator[int]:
        """The segments from which about the next `count` slots will be taken."""
        for segment, flags in itertools.islice(self._flags.items(), _SEGMENTS_SEARCHED):
            if count <= 0:
                return
            count -= flags.count(_PRESENT)
            yield segment

    def add(self, run: SlotRun) -> None:
        flags = self._flags.setdefault(run.segment, bytearray())
        flags.extend(bytes(max(0, run.stop - len(flags))))
        flags[run.start : run.stop] = _PRESENT * (run.stop - run.start)
        self.count += run.stop - run.start

    def remove(self, run: SlotRun) -> bool:
        """Remove these slots if all are here, and return whether they were."""
        flags = self._flags.get(run.segment, bytearray())
        if not 0 <= run.start < run.stop <= len(flags) or flags.find(_ABSENT, run.start, run.stop) >= 0:
            return False
        flags[run.start : run.stop] = bytes(run.stop - run.start)
        self.count -= run.stop - run.start
        if _PRESENT not in flags:
            del self._flags[run.segment]
        return True

    def remove_segment(self, segment: int) -> None:
        self.count -= self._flags.pop(segment, b"").count(_PRESENT)

    def take_run(self, count: int) -> SlotRun | None:
        """Take this many neighbouring slots, if they are quick to find."""
        wanted = _PRESENT * count
        for segment, flags in itertools.islice(self._flags.items(), _SEGMENTS_SEARCHED):
            if (start := flags.find(wanted)) >= 0:
                self.remove(run := SlotRun(segment, start, start + count))
                return run
        return None

    def take(self, count: int) -> list[SlotRun]:
        """Take this many slots, or all if there are fewer."""
        if 0 < count <= self.count and (run := self.take_run(count)):
            return [run]
        runs = []
        while count > 0 and self._flags:
            segment, flags = next(iter(self._flags.items()))
            start = flags.find(_PRESENT)
            stop = min(start + count, len(flags) if (gap := flags.find(_ABSENT, start)) < 0 else gap)
            self.remove(run := SlotRun(segment, start, stop))
            runs.append(run)
            count -= stop - start
        return runs
