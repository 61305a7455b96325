"""How soon sessions have lately come back, and how many did. A gap is the number of requests between two turns."""

import bisect
from collections import deque

LONGEST_GAP = 16384
LAST_TURN = 63  # later ones are counted with it
_GAPS = 48
_LONGEST_COMMON_GAP = 16
_FADING = 0.99  # for each request that is counted


class Returns:
    def __init__(self) -> None:
        self.usual_gap = float(LONGEST_GAP)
        self.overdue_gap = float(LONGEST_GAP)  # after which a session is taken to have ended
        self.common_gap = float(_LONGEST_COMMON_GAP)  # up to which a shared prefix is a system prompt, not a session
        self.spread = 1.0  # of the gaps: 0 in a cycle, and 0.86 if sessions come back at random
        self.has_quick_ones = False  # that follow their last turn at once, as retries and short tool calls do
        self.chance = 1.0  # that any request's session comes back
        self._gaps: deque[int] = deque()
        self._sorted_gaps: list[int] = []
        self._came_back, self._counted = [0.0] * (LAST_TURN + 2), [0.0] * (LAST_TURN + 2)  # by turn, and then of all

    def chance_after(self, turn: int) -> float:
        return (self._came_back[turn] + 2 * self.chance) / (self._counted[turn] + 2)

    def note_gap(self, gap: int) -> None:
        gaps = self._sorted_gaps
        self._gaps.append(gap)
        bisect.insort(gaps, gap)
        if len(gaps) > _GAPS:
            gaps.remove(self._gaps.popleft())
        count = len(gaps)
        self.overdue_gap = min(LONGEST_GAP, 1.1 * gaps[count * 15 // 16] + 1)
        self.usual_gap = gaps[(bisect.bisect(gaps, gaps[count * 15 // 16] // 8) + count) // 2]  # but for quick ones
        self.common_gap = max(2, min(self.overdue_gap / 5, _LONGEST_COMMON_GAP))
        self.spread = 1 - gaps[count // 4] / gaps[count * 7 // 8] if count > 1 else 1.0
        self.has_quick_ones = gaps[count // 8] <= 2

    def count(self, turn: int, *, has_come_back: bool, was_counted: bool = False) -> None:
        """Count a request whose session has come back or is overdue. One that comes back late `was_counted`."""
        fading = 1.0 if was_counted else _FADING
        for at in (turn, -1):
            self._counted[at] = fading * self._counted[at] + (not was_counted)
            self._came_back[at] = min(self._counted[at], fading * self._came_back[at] + has_come_back)
        self.chance = (self._came_back[-1] + 1) / (self._counted[-1] + 1)
