"""A worker whose store the scheduler cannot read, as on another host, answers for its own rank.

The first rank of each such host also passes on its store's purges and mode, and takes in those of the others.
"""

from kvoffload.client.engine import WorkerStore
from kvoffload.keys import Chain
from kvoffload.tiers.hosts import Host
from kvoffload_vllm.messages import HostOrders, HostUpdate, Rank

_MOST_QUESTIONS = 4096


class RemoteLookups:
    def __init__(self, store: WorkerStore, rank: Rank) -> None:
        self._store, self._rank = store, rank
        self.is_first = False  # of a host other than the scheduler's
        self._has_joined = False
        self._host: Host | None = None
        self._questions: dict[int, Chain] = {}
        self._told_mode: str | None = None

    def follow(self, orders: HostOrders) -> None:
        ranks = next((it for it in orders.hosts if self._rank.stored in it), None)
        if ranks is None or not self._rank.saves:
            return
        if not self._has_joined:
            self._has_joined, self.is_first = True, self._rank.stored == ranks[0]
            self._store.ranks = frozenset({self._rank.stored})
            self._store.attach(orders.namespace)
            self._store.preload(orders.namespace, self._store.ranks)
            self._host = self._store.open_host(orders.namespace, ranks) if self.is_first else None
        if self._host:
            self._host.adopt(orders.purges, orders.pins)
        self._questions |= orders.questions
        for number in list(self._questions)[:-_MOST_QUESTIONS]:  # a hung disk answers none
            del self._questions[number]
        for chain in () if self._is_adopting else orders.questions.values():
            self._store.expect(chain)  # so that the answer is in by the end of this step

    def take_updates(self) -> list[HostUpdate]:
        asked = () if self._is_adopting else self._questions.items()
        found = {number: self._store.probe(chain, local=True) for number, chain in asked}
        answers = {number: blocks for number, blocks in found.items() if blocks is not None}
        for number in answers:
            del self._questions[number]
        mode = self._store.mode if self.is_first and self._store.mode != self._told_mode else None
        self._told_mode = mode or self._told_mode
        purges = self._host.take_purges() if self._host else []
        return [HostUpdate(self._rank.stored, answers, mode, purges)] if answers or mode or purges else []

    def close(self) -> None:
        if self._host:
            self._host.close()

    @property
    def _is_adopting(self) -> bool:
        return bool(self._host and self._host.is_adopting)
