"""A worker's reads that no request waits for: prefetches, and trials that measure a tier."""

from collections.abc import Iterable

from kvoffload.client.engine import WorkerStore
from kvoffload.client.loads import RemotePrefetch
from kvoffload_vllm.messages import Fetch, Rank


class Fetching:
    def __init__(self, store: WorkerStore, rank: Rank) -> None:
        self._store, self._rank = store, rank
        self._prefetches: dict[str, RemotePrefetch] = {}

    def follow(self, cancelled: Iterable[str], fetches: Iterable[Fetch]) -> None:
        """Start and cancel prefetches. They need no check of identity: blocks enter RAM by key, and loads check."""
        for request_id in cancelled:
            if prefetch := self._prefetches.pop(request_id, None):
                prefetch.cancel()
        for request_id, hit, start, is_trial in fetches if self._rank.saves else ():
            parts = [index for index, part in enumerate(hit.namespace.parts) if part.rank == self._rank.stored]
            if not is_trial:
                self._prefetches[request_id] = self._store.start_prefetch(hit, parts, start)
            elif parts:
                self._store.start_trial(hit, parts[0], start)

    def take_ended(self) -> list[str]:
        if self._prefetches:
            self._store.receive()
        ended = [request_id for request_id, prefetch in self._prefetches.items() if prefetch.has_ended]
        for request_id in ended:
            del self._prefetches[request_id]
        return ended
