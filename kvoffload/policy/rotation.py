"""Keeps some sessions and lets the others miss, while sessions take turns and do not all fit.

Any order by age then evicts each session just before it comes back. Sizes are in capacities of the tier, and time is
counted in requests, so that neither depends on the traffic's pace or on what hits.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvoffload.policy.returns import LAST_TURN, LONGEST_GAP, Returns
from kvoffload.policy.verdict import ALL_BLOCKS

_MARGIN_TO_START, _MARGIN_TO_GO_ON = 1.3, 1.05  # by which keeping sessions must beat the tier's hits
_MOST_EVIDENCE = 16.0  # in returns that would have hit and did not
_LEAST_ROOM, _MOST_ROOM = 0.25, 4.0
_PROBE = 0.03  # by which the room grows in a round with no loss
_TIGHT_SHARE = 2 / 3
_MOST_WITHOUT_RETURNS = 1.5  # saved with no session coming back, after which the traffic is taken to have no reuse


@dataclass(eq=False, slots=True)
class Visit:
    """One request of a session. Its blocks [first, end) have not been used since."""

    number: int
    block_size: float
    first: int
    end: int
    kept_end: int  # the blocks from here on are the first to go
    missing_from: int = ALL_BLOCKS  # the first block that another tier had to give
    common_end: int = 0  # of the prefix that other prompts use all the time, which is always kept
    turn: int = 0
    gap: int = 0  # since the session's last request, or 0 for its first
    known_end: int = 0  # where that one ended
    is_counted: bool = False  # as having come back or not

    def size(self, end: int) -> float:
        return (end - self.first) * self.block_size if end > self.first else 0.0


class _Visits:
    """Visits, the oldest first, each up to some block, and their size."""

    def __init__(self) -> None:
        self.ends: OrderedDict[Visit, int] = OrderedDict()
        self.size = 0.0

    def put(self, visit: Visit, end: int) -> None:
        self.size += visit.size(end) - visit.size(self.ends.get(visit, 0))
        if end > visit.first:
            self.ends[visit] = end
        else:
            self.ends.pop(visit, None)

    def give_up(self, visit: Visit, before: int) -> None:
        """Stop counting a visit's blocks before this one, which is about to become its first."""
        if end := self.ends.get(visit):
            self.size -= visit.size(min(before, end))
            if before >= end:
                del self.ends[visit]

    def take_older(self, number: float) -> list[Visit]:
        taken = []
        while self.ends and (visit := next(iter(self.ends))).number < number:
            self.size -= visit.size(self.ends.pop(visit))
            taken.append(visit)
        return taken

    def trim(self, room: float) -> None:
        """Evict as LRU would."""
        while self.ends and self.size > room:
            visit, end = next(iter(self.ends.items()))
            self.put(visit, end - int((self.size - room) / visit.block_size) - 1)


class Rotation:
    def __init__(self, in_engines: Callable[[], float]) -> None:
        """`in_engines` gives the size of the latest requests' blocks that the tier may leave to engines' caches."""
        self.is_on, self.returns, self._in_engines = False, Returns(), in_engines
        self._requests, self._evidence, self._usual_size = 0, 0.0, 0.0
        self._room = 1.0  # for kept sessions. Pins and hot prefixes make it less, and compression more
        self._waiting, self._kept, self._in_lru = _Visits(), _Visits(), _Visits()
        self._overdue: deque[Visit] = deque(maxlen=LONGEST_GAP)

    def begin(self, start: int, block_size: float) -> Visit:
        """Begin a request. Overdue sessions leave their room: as the oldest in the tier, they are evicted first."""
        self._requests = now = self._requests + 1
        for visit in self._waiting.take_older(now - self.returns.overdue_gap):
            self._overdue.append(visit)
            if not visit.is_counted:
                self.returns.count(visit.turn, has_come_back=False)
            visit.kept_end, visit.is_counted = 0, True
        if self.is_on:  # by the time that this request leaves an engine's cache, the oldest will have come back
            self._kept.take_older(now - self.returns.overdue_gap * self._demand() / max(self._waiting.size, 1e-9))
        self._in_lru.take_older(now - LONGEST_GAP)
        return Visit(now, block_size, start, start, start)

    def use(self, visit: Visit, earlier: Iterable[tuple[Visit, int, bool]], served: int, stop: int) -> int:
        """Let a request reach block `stop`, and return how many of its leading blocks are kept.

        `earlier` has the last users of its blocks in the chain's order, each with the end of those blocks and whether
        several prompts share them. The first `served` blocks did not have to be computed.
        """
        last, was_whole = None, visit.kept_end >= visit.end
        for before, end, is_shared in earlier:
            if before is not visit and end > before.first:
                if is_shared and end < before.end and visit.number - before.number <= self.returns.common_gap:
                    visit.common_end = end
                else:
                    self._note_return(visit, last := before, end, served)
                for visits in (self._waiting, self._kept, self._in_lru):
                    visits.give_up(before, end)
                before.first = end
        if not self.is_on:
            visit.kept_end = stop
        elif was_whole:
            visit.kept_end = max(visit.kept_end, visit.common_end, self._admitted(visit, last, stop))
            self._kept.put(visit, visit.kept_end)
        visit.end = stop
        self._waiting.put(visit, stop)
        self._in_lru.put(visit, stop)
        self._in_lru.trim(self._room + self._in_engines())
        return ALL_BLOCKS if visit.kept_end >= stop else visit.kept_end

    def is_tight(self) -> bool:
        """Whether the sessions that may come back nearly fill the tier. A full one may hold little but ended ones."""
        has_returns = self.returns.overdue_gap < LONGEST_GAP
        return self._waiting.size > _TIGHT_SHARE and (has_returns or self._waiting.size < _MOST_WITHOUT_RETURNS)

    def _demand(self) -> float:
        """The room that all waiting sessions would take."""
        return max(self._waiting.size - self._in_engines(), 1e-9)

    def _admitted(self, visit: Visit, last: Visit | None, stop: int) -> int:
        """Return how far a request is kept: whole if it fits, or else as far as the others will not grow."""
        returns, choice = self.returns, max(1.5, self._demand() / self._room)
        # The more there are to choose from, the more likely a session must be to come back.
        if returns.chance_after(visit.turn) < returns.chance * (1 - choice**-2) or visit.gap > 1.5 * returns.usual_gap:
            return 0
        free, growth, wanted = self._room - self._kept.size, stop - visit.known_end, stop
        if last and stop <= last.end:  # an engine tells of a hit, or of a first chunk, before the rest
            free += last.size(self._kept.ends.get(last, 0))
            growth = max(0, last.end - last.known_end) if last.turn else 0
            wanted = last.end + growth
        if (fitting := visit.kept_end + int(free / visit.block_size)) >= wanted:
            return stop
        return min(stop, fitting - int(self._room * max(0, growth) / wanted / visit.block_size))

    def _note_return(self, visit: Visit, before: Visit, end: int, served: int) -> None:
        """Hear that a request uses an earlier one's blocks up to `end`."""
        gap, size, hit_end = visit.number - before.number, before.size(end), min(end, served, before.missing_from)
        if gap > visit.gap:
            visit.turn, visit.gap, visit.known_end = min(before.turn + 1, LAST_TURN), gap, before.end
            self.returns.count(before.turn, has_come_back=True, was_counted=before.is_counted)
            before.is_counted = True
            self.returns.note_gap(gap)
            self._wait_longer()
        other_hit_end = min(end, self._in_lru.ends.get(before, 0))
        if self.is_on:
            self._adjust_room(before, min(end, before.kept_end), hit_end)
        else:
            other_hit_end = max(other_hit_end, hit_end)
        self._usual_size += (size - self._usual_size) / 8 if self._usual_size else size
        expected = min(1.0, self._room / self._demand()) if gap <= self.returns.overdue_gap else 0.0
        self._weigh(min(2.0, size / self._usual_size), expected, before.size(other_hit_end) / size)

    def _wait_longer(self) -> None:
        """Take back those that are no longer overdue, since the gaps have grown."""
        while self._overdue and self._requests - self._overdue[-1].number <= self.returns.overdue_gap:
            if (visit := self._overdue.pop()).end > visit.first:
                self._waiting.put(visit, visit.end)
                self._waiting.ends.move_to_end(visit, last=False)

    def _adjust_room(self, visit: Visit, kept_end: int, hit_end: int) -> None:
        """Shrink the room by what a kept session has lost, and otherwise try a little more, if it is full."""
        if hit_end + 1 < kept_end:  # an engine computes a prompt's last block in any case
            self._room = max(_LEAST_ROOM, self._room - visit.size(kept_end) + visit.size(hit_end))
        elif self._kept.size + 2 * (size := visit.size(kept_end)) > self._room:
            self._room = min(_MOST_ROOM, self._room + size * (_PROBE + max(0.0, 1 - self._room) / 4))

    def _weigh(self, weight: float, expected: float, hit: float) -> None:
        """Sum what keeping sessions gains, never below nothing, so that a change in the traffic shows at once.

        `expected` is the share of a return that would hit if sessions were kept, and `hit` the share without that.
        """
        returns = self.returns
        # The more requests never come back, the more the learned lifetimes can gain by telling them apart.
        margin = (_MARGIN_TO_GO_ON if self.is_on else _MARGIN_TO_START) / returns.chance
        self._evidence = min(_MOST_EVIDENCE, max(0.0, self._evidence + weight * (expected - margin * hit)))
        if returns.spread > 0.6 > returns.chance:  # chats, for which they do better in any case
            self._evidence = 0.0
        if self.is_on and not self._evidence:
            self.is_on, self._room, self._kept = False, 1.0, _Visits()
        elif not self.is_on and self._evidence >= self._needed_evidence():
            self._start()

    def _needed_evidence(self) -> float:
        """A few misses are enough if all gaps are alike. Sessions that come back at random miss in runs by chance."""
        return min(_MOST_EVIDENCE, 0.5 + self.returns.usual_gap / 128 + 24 * self.returns.spread**2)

    def _start(self) -> None:
        """Keep the latest sessions, which the tier has."""
        self.is_on, self._evidence = True, self._evidence + 1
        for visit, end in self._waiting.ends.items():
            self._kept.put(visit, end)
        self._kept.trim(self._room)
        for visit in self._waiting.ends:
            visit.kept_end = self._kept.ends.get(visit, 0)
