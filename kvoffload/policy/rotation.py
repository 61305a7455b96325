"""Keeps some sessions and lets the others miss, while sessions take turns and do not all fit.

Any order by age then evicts each session just before it comes back. Sizes are in capacities of the tier, and time is
counted in requests, so that neither depends on the traffic's pace or on what hits.
"""

import bisect
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from kvoffload.policy.verdict import ALL_BLOCKS

_MOST_VISITS = 16384
_GAPS = 48  # of the latest returns, which say when a session is overdue
_COMMON_GAP = 16  # up to which a shared prefix counts as a system prompt, and not as a session
_LAST_TURN = 63
_MARGIN_TO_START, _MARGIN_TO_GO_ON = 1.3, 1.05  # by which keeping sessions must beat the tier's hits
_MOST_EVIDENCE = 16.0  # in returns that would have hit and did not
_LEAST_ROOM, _MOST_ROOM = 0.25, 4.0
_PROBE = 0.03


@dataclass(eq=False, slots=True)
class Visit:
    """One request of a session. Its blocks [first, end) have not been used since."""

    number: int
    block_size: float
    first: int
    end: int
    kept_end: int  # of those that are kept
    recent_end: int  # of those that LRU would hold
    missing_from: int = ALL_BLOCKS  # the first that another tier had to give
    common_end: int = 0  # of the prefix that other prompts use all the time, which is always kept
    turn: int = 0
    gap: int = 0  # the requests since the session's last, or 0 for its first
    known_end: int = 0  # where that one ended
    is_counted: bool = False  # as having come back or not

    def size(self, end: int) -> float:
        return (end - self.first) * self.block_size if end > self.first else 0.0


class Rotation:
    def __init__(self) -> None:
        self.is_on = False
        self._requests, self._evidence, self._usual_size = 0, 0.0, 0.0
        self._room = 1.0  # for kept sessions. Pins and hot prefixes make it less, and compression more
        self._waiting: OrderedDict[Visit, None] = OrderedDict()  # the oldest first
        self._recent: OrderedDict[Visit, None] = OrderedDict()  # those that LRU would hold
        self._overdue: deque[Visit] = deque(maxlen=_MOST_VISITS)
        self._waiting_size = self._recent_size = self._kept_size = 0.0
        self._gaps: deque[int] = deque()
        self._sorted_gaps: list[int] = []
        self._patience = self._usual_gap = float(_MOST_VISITS)
        self._common_gap, self._spread = float(_COMMON_GAP), 1.0
        self._came_back, self._counted = [0.0] * (_LAST_TURN + 2), [0.0] * (_LAST_TURN + 2)  # by turn, and then of all

    @property
    def _chance(self) -> float:
        """That any request's session comes back."""
        return (self._came_back[-1] + 1) / (self._counted[-1] + 1)

    @property
    def has_quick_returns(self) -> bool:
        """Whether many requests follow their session's last at once, as retries and short tool calls do."""
        return self._sorted_gaps[len(self._sorted_gaps) // 8] <= 2

    def begin(self, start: int, block_size: float) -> Visit:
        self._requests += 1
        self._expire()
        return Visit(self._requests, block_size, start, start, start, start)

    def use(self, visit: Visit, earlier: Iterable[tuple[Visit, int, bool]], served: int, stop: int) -> int:
        """Let a request reach block `stop`, and return how many of its leading blocks are kept.

        `earlier` has the last users of its blocks in the chain's order, each with the end of those blocks and whether
        several prompts share them. The first `served` blocks did not have to be computed.
        """
        last, was_whole = None, visit.kept_end >= visit.end
        for before, end, is_shared in earlier:
            if before is not visit and end > before.first:
                if is_shared and end < before.end and visit.number - before.number <= self._common_gap:
                    visit.common_end = end
                else:
                    self._note_return(visit, last := before, end, served)
                self._take_over(before, end)
        if visit.end > visit.first and visit not in self._waiting:  # so long ago that it is off the books
            return ALL_BLOCKS if not self.is_on else visit.kept_end
        self._waiting[visit] = self._recent[visit] = None
        self._waiting_size += visit.size(stop) - visit.size(visit.end)
        self._recent_size += visit.size(stop) - visit.size(visit.recent_end)
        kept_end = stop
        if self.is_on:
            kept_end = max(visit.kept_end, visit.common_end, self._admitted(visit, last, stop) if was_whole else 0)
            self._kept_size += visit.size(kept_end) - visit.size(visit.kept_end)
        visit.end = visit.recent_end = stop
        visit.kept_end = kept_end
        self._evict_as_lru()
        return ALL_BLOCKS if kept_end >= stop else kept_end

    def _admitted(self, visit: Visit, last: Visit | None, stop: int) -> int:
        """Return how far a request is kept: whole if it fits, or else as far as the others will not grow."""
        if not self._is_promising(visit):
            return 0
        free, growth, wanted = self._room - self._kept_size, stop - visit.known_end, stop
        if last and stop <= last.end:  # an engine tells of a hit, or of a first chunk, before the rest
            free, growth = free + last.size(last.kept_end), last.end - last.known_end if last.turn else 0
            wanted = last.end + growth
        if (fitting := visit.kept_end + int(free / visit.block_size)) >= wanted:
            return stop
        return min(stop, fitting - int(self._room * max(0, growth) / wanted / visit.block_size))

    def _is_promising(self, visit: Visit) -> bool:
        """Return whether requests of this turn come back often enough, and its session soon enough."""
        overall = self._chance
        chance = (self._came_back[visit.turn] + 2 * overall) / (self._counted[visit.turn] + 2)
        return (
            chance >= overall * (1 - 1 / max(1.5, self._waiting_size / self._room) ** 2)
            and visit.gap <= 1.5 * self._usual_gap
        )

    def _note_return(self, visit: Visit, before: Visit, end: int, served: int) -> None:
        gap, size = visit.number - before.number, before.size(end)
        hit_end = min(end, served, before.missing_from)
        if gap > visit.gap:
            visit.turn, visit.gap, visit.known_end = min(before.turn + 1, _LAST_TURN), gap, before.end
            self._note_gap(gap)
            self._count(before, has_come_back=True)
        hit = before.size(min(end, before.recent_end)) / size
        if self.is_on:
            kept_end = min(end, before.kept_end)
            if hit_end + 1 < kept_end:  # an engine computes a prompt's last block in any case
                self._room = max(_LEAST_ROOM, self._room - before.size(kept_end) + before.size(hit_end))
            elif self._kept_size + 2 * size > self._room:
                probe = _PROBE + max(0.0, 1 - self._room) / 4
                self._room = min(_MOST_ROOM, self._room + probe * before.size(kept_end))
        else:
            hit = max(hit, before.size(hit_end) / size)
        self._usual_size += (size - self._usual_size) / 8 if self._usual_size else size
        expected = min(1.0, self._room / max(self._waiting_size, 1e-9)) if gap <= self._patience else 0.0
        self._weigh(min(2.0, size / self._usual_size), expected, hit)

    def _weigh(self, weight: float, expected: float, hit: float) -> None:
        """Sum what keeping sessions gains, never below nothing, so that a change in the traffic shows at once."""
        # The more requests never come back, the more the learned lifetimes can gain over LRU by telling them apart.
        margin = (_MARGIN_TO_GO_ON if self.is_on else _MARGIN_TO_START) / self._chance
        self._evidence = min(_MOST_EVIDENCE, max(0.0, self._evidence + weight * (expected - margin * hit)))
        if self._spread > 0.6 > self._chance:  # chats, for which they do better in any case
            self._evidence = 0.0
        if self.is_on:
            if not self._evidence:
                self.is_on, self._room = False, 1.0
        elif self._evidence >= self._needed_evidence():
            self.is_on, self._evidence = True, self._evidence + 1
            for visit in self._waiting:
                visit.kept_end = visit.recent_end
            self._kept_size = sum(it.size(it.kept_end) for it in self._waiting)

    def _needed_evidence(self) -> float:
        """A few misses are enough if all gaps are alike. Sessions that come back at random miss in runs by chance."""
        return min(_MOST_EVIDENCE, 1 + self._usual_gap / 64 + 24 * self._spread**2)

    def _note_gap(self, gap: int) -> None:
        gaps = self._sorted_gaps
        self._gaps.append(gap)
        bisect.insort(gaps, gap)
        if len(gaps) > _GAPS:
            gaps.remove(self._gaps.popleft())
        self._patience = min(_MOST_VISITS, 1.1 * gaps[len(gaps) * 15 // 16] + 1)
        self._usual_gap = gaps[(bisect.bisect(gaps, self._patience / 8) + len(gaps)) // 2]  # but for quick returns
        self._common_gap = max(2, min(self._patience / 5, _COMMON_GAP))
        self._spread = 1 - gaps[len(gaps) // 4] / gaps[len(gaps) * 7 // 8]  # 0 in a cycle, and 0.86 at random
        while self._overdue and self._requests - self._overdue[-1].number <= self._patience:
            if (visit := self._overdue.pop()) not in self._waiting:
                self._waiting[visit] = None
                self._waiting.move_to_end(visit, last=False)
                self._waiting_size += visit.size(visit.end)

    def _count(self, visit: Visit, *, has_come_back: bool) -> None:
        for at in (visit.turn, -1):
            fading = 1.0 if visit.is_counted else 0.99
            self._counted[at] = fading * self._counted[at] + (not visit.is_counted)
            self._came_back[at] = min(self._counted[at], fading * self._came_back[at] + has_come_back)
        visit.is_counted = True

    def _take_over(self, before: Visit, end: int) -> None:
        if before in self._waiting:
            self._waiting_size -= before.size(min(end, before.end))
            self._kept_size -= before.size(min(end, before.kept_end))
        self._recent_size -= before.size(min(end, before.recent_end))
        before.first = end
        if end >= before.end:
            self._waiting.pop(before, None)
            self._recent.pop(before, None)

    def _expire(self) -> None:
        """Take overdue sessions off the books. They are the oldest in the tier, so new ones evict them."""
        waiting, due = self._waiting, self._requests - self._patience
        while waiting and (visit := next(iter(waiting))).number < due:
            del waiting[visit]
            self._waiting_size -= visit.size(visit.end)
            self._kept_size -= visit.size(visit.kept_end)
            visit.kept_end = 0
            self._overdue.append(visit)
            if not visit.is_counted:
                self._count(visit, has_come_back=False)

    def _evict_as_lru(self) -> None:
        recent, room = self._recent, self._room
        while recent and (self._recent_size > room or len(recent) > _MOST_VISITS):
            visit = next(iter(recent))
            excess = int((self._recent_size - room) / visit.block_size) + 1 if self._recent_size > room else ALL_BLOCKS
            end = max(0, visit.recent_end - excess)
            self._recent_size -= visit.size(visit.recent_end) - visit.size(end)
            visit.recent_end = end
            if end <= visit.first:
                del recent[visit]
