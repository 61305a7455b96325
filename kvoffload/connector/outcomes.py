"""Counts what the cache did for a request, as that starts to run."""

from collections.abc import Callable
from typing import NamedTuple


class RequestOutcome(NamedTuple):
    wanted_tokens: int  # in whole blocks, beyond the engine's own hit
    is_hit: bool
    reason: str | None  # the counter of a bypass, or of a miss that has a cause
    declined: str | None  # the tier of blocks that are computed because that is sooner
    is_warmup: bool

    def record(self, count: Callable[[str, int], None]) -> None:
        """Count the request. One that the engine's cache served in full, with no load, is no hit and no miss."""
        if self.reason and self.reason.startswith("bypass."):
            count(self.reason, 1)
        elif self.is_warmup:
            count("requests.warmup", 1)
        else:
            if self.reason or self.declined not in (None, "ram"):
                count(self.reason or "miss.slow_tier", 1)
            if self.declined:
                count(f"declined_loads.{self.declined}", 1)
            if self.wanted_tokens or self.is_hit:
                count("requests.hit" if self.is_hit else "requests.miss", 1)
                count("prompt_tokens.looked_up", self.wanted_tokens)
