"""A worker's reads that no request waits for: prefetches, and trials that measure a tier."""

from kvoffload.client.engine import WorkerStore
from kvoffload.client.loads import RemotePrefetch
from kvoffload.service.fetch import Priority
from kvoffload_vllm.messages import Rank, Step


class Fetching:
    def __init__(self, store: WorkerStore, rank: Rank) -> None:
        self._store, self._rank = store, rank
        self._prefetches: dict[str, RemotePrefetch] = {}

    def follow(self, step: Step) -> None:
        """Start and cancel prefetches. They need no check of identity: blocks enter RAM by key, and loads check."""
        for request_id in step.cancelled:
            if prefetch := self._prefetches.pop(request_id, None):
                prefetch.cancel()
        for request_id, hit, start, priority in step.fetches if self._rank.saves else ():
            parts = [index for index, part in enumerate(hit.namespace.parts) if part.rank == self._rank.stored]
            prefetch = self._store.start_prefetch(hit, parts, max(start, step.skips.get(request_id, 0)), priority)
            if priority != Priority.TRIAL:
                self._prefetches[request_id] = prefetch
        for request_id, block in step.skips.items():
            if request_id in self._prefetches:
                self._prefetches[request_id].skip_to(block)

    def take_ended(self) -> list[str]:
        if self._prefetches:
            self._store.receive()
        ended = [request_id for request_id, prefetch in self._prefetches.items() if prefetch.has_ended]
        for request_id in ended:
            del self._prefetches[request_id]
        return ended
