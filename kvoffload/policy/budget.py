"""How much of the traffic is written under `disk_writes_per_day`, and which."""

import msgspec

from kvoffload.policy.verdict import ALL_BLOCKS, Verdict
from kvoffload.units import NS_PER_SECOND

_HOUR, _DAY = 3600 * NS_PER_SECOND, 86400 * NS_PER_SECOND
_FREELY_SPENT = 0.25  # of a day's budget, so that a burst within the budget loses nothing


class Wear(msgspec.Struct, array_like=True):
    """What has been written to a store's disk."""

    spent: float = 0.0  # of the budget, as of `at`. It falls by one budget a day
    at: int = 0
    by_hour: list[tuple[int, int]] = []  # hours since the epoch and their bytes, for the last day

    def add(self, nbytes: int, budget: int | None, now: int) -> None:
        if budget:
            self.spent, self.at = self.spent_by(now, budget) + nbytes, now
        hours = dict(self._last_day(now))
        self.by_hour = list((hours | {now // _HOUR: hours.get(now // _HOUR, 0) + nbytes}).items())

    def bytes_a_day(self, now: int) -> int:
        return sum(nbytes for _, nbytes in self._last_day(now))

    def share(self, budget: int, now: int, more_bytes: int) -> float:
        """The share of the traffic to write, with this much on its way. It settles where writes equal the budget."""
        left = 1 - (self.spent_by(now, budget) + more_bytes) / budget
        return max(0.0, left / (1 - _FREELY_SPENT))

    def spent_by(self, now: int, budget: int) -> float:
        return max(0.0, min(self.spent, 2.0 * budget) - budget * max(0, now - self.at) / _DAY)

    def _last_day(self, now: int) -> list[tuple[int, int]]:
        return [it for it in self.by_hour if 0 <= now // _HOUR - it[0] < 24]


def blocks_worth_writing(verdict: Verdict, share: float) -> int:
    """How many leading blocks of a use are within this share of the traffic."""
    return ALL_BLOCKS if verdict.reuse_percentile < share else verdict.shared if share else 0
