"""Takes KV out of reach in SGLang's own cache, which can only be flushed whole, and only while it is idle.

The radix tree keeps requests with different salts apart. So after a purge, the requests that it covers get a new
suffix on the salt that the tree sees. What they had there is never matched again, and is evicted in its turn.
"""

import time
from typing import NamedTuple

from kvoffload.connector.purges import EVERYTHING
from kvoffload.tiers.records import Labels, Purges

_MOST_PURGES = 256  # that each request is held against


class Partition(NamedTuple):
    suffix: str
    began_at: int  # ns since the epoch. None of its KV is older, so only a later purge bars it from the store.


class Partitions:
    def __init__(self, secret: str, *, is_tree_empty: bool) -> None:
        """`secret` keeps a client from naming a partition in its own salt."""
        self._secret = secret
        self.count = 0  # of the partitions after the first
        self._first = Partition("", time.time_ns())
        self._purges: list[tuple[Purges, Partition]] = []
        if not is_tree_empty:
            self.leave_behind(EVERYTHING)

    def leave_behind(self, purged: Purges) -> None:
        """Move later requests that `purged` covers to a new partition. All ranks call it at the same point."""
        if purged is EVERYTHING or len(self._purges) >= _MOST_PURGES:
            self._purges, purged = [], EVERYTHING
        self.count += 1
        self._purges.append((purged, Partition(f":{self._secret}:{self.count}", time.time_ns())))

    def of(self, labels: Labels | None, *, is_set_apart: bool) -> Partition:
        """Return the partition for a request with these labels, or its side branch if the request `is_set_apart`."""
        found = next((new for purged, new in reversed(self._purges) if purged.may_cover(labels)), self._first)
        return found._replace(suffix=f"{found.suffix}:{self._secret}:apart") if is_set_apart else found
