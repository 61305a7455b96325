"""Replays recorded traffic through simulated tiers, and through the best eviction that there could be."""

import array
import contextlib
import heapq
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from kvoffload.inspection.traffic import TracedRequest
from kvoffload.tiers.simulated import NodeSizes, SimulatedNode
from kvoffload.units import NS_PER_SECOND

# A budget may be spent in a burst once. Spreading the traffic over many days shows what holds after that.
_DAYS, _DAY_NS = 30, 86400 * NS_PER_SECOND
_NEVER = 2**32 - 1


class SimulatedCounts(NamedTuple):
    hit_blocks: int
    written_blocks: int
    engine_hits: int = 0  # of the blocks that hit, those in an engine's own cache
    ram_hits: int = 0  # and those that only RAM could add to them


class Recording:
    """Requests kept in a temporary file, to be replayed many times. Sizes are in blocks."""

    def __init__(self, file: IO[bytes], requests: Iterable[TracedRequest], block_tokens: int) -> None:
        self._file, self._block_tokens = file, block_tokens
        self.on_request: Callable[[], None] = lambda: None
        self.requests = self.tokens = 0
        self._next_uses = array.array("I")  # for each block of each request, the next request that has it
        last_uses: dict[int, int] = {}
        first_time, last_time = float("inf"), float("-inf")
        for request in requests:
            pickle.dump(request.hashes, file)
            for key in map(hash, request.hashes):
                if key in last_uses:
                    self._next_uses[last_uses[key]] = self.requests
                last_uses[key] = len(self._next_uses)
                self._next_uses.append(_NEVER)
            if request.seconds is not None:
                first_time, last_time = min(first_time, request.seconds), max(last_time, request.seconds)
            self.requests, self.tokens = self.requests + 1, self.tokens + request.tokens
        self.distinct_blocks, self.seconds = len(last_uses), max(0.0, last_time - first_time)

    def replay(self, sizes: NodeSizes, eviction: str = "auto", writes: float | None = None) -> SimulatedCounts:
        """Replay the traffic through a node that begins empty. `writes` is the budget for all of it."""
        if sizes.total == sizes.disk >= self.distinct_blocks and writes is None:
            return SimulatedCounts(len(self._next_uses) - self.distinct_blocks, self.distinct_blocks)
        node = SimulatedNode(sizes, eviction, None if writes is None else writes / (_DAYS + 1), self._block_tokens)
        hits = sum(node.serve(it, _DAYS * _DAY_NS * number // self.requests) for number, it in self._chains())
        return SimulatedCounts(hits, node.written_blocks, node.engine_hits, node.ram_hits)

    def best_hits(self, capacity: int) -> int:
        """Return the hits of the optimal policy, which evicts the block that is needed last."""
        held: dict[bytes, int] = {}
        queue: list[tuple[int, int, bytes]] = []
        hits, next_uses = 0, iter(self._next_uses)
        for _, hashes in self._chains():
            hits += next((depth for depth, it in enumerate(hashes) if it not in held), len(hashes))
            for depth, block_hash in enumerate(hashes):
                held[block_hash] = next(next_uses)
                heapq.heappush(queue, (-held[block_hash], -depth, block_hash))
            while len(held) > capacity:  # earlier entries of a block lie in the past, so its latest comes first
                del held[heapq.heappop(queue)[2]]
            if len(queue) > 4 * capacity + 1024:
                heapq.heapify(queue := [it for it in queue if held.get(it[2]) == -it[0]])
        return hits

    def _chains(self) -> Iterator[tuple[int, tuple[bytes, ...]]]:
        self._file.seek(0)
        for number in range(self.requests):
            yield number, pickle.load(self._file)
            self.on_request()


@contextlib.contextmanager
def recorded(requests: Iterable[TracedRequest], block_tokens: int) -> Iterator[Recording]:
    with tempfile.TemporaryFile() as file:
        yield Recording(file, requests, block_tokens)
