"""What the scheduler and the workers tell each other. vLLM pickles these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvoffload.connector.auditing import AuditEnd
from kvoffload.connector.cost_model import Budget
from kvoffload.keys import Chain, Namespace
from kvoffload.service.fetch import Priority
from kvoffload.tiers.rates import Sample
from kvoffload.tiers.records import Pin, Tombstone
from kvoffload_vllm.identity.adapters import Claim
from kvoffload_vllm.identity.worker import IdentityReport, IdentityUpdate


class Rank(NamedTuple):
    """Where a worker stands. Runs of `replicas` tensor ranks, on one host, hold the same KV, as with MLA."""

    stage: int
    tensor: int
    tensor_size: int
    replicas: int

    @property
    def stored(self) -> int:
        """The rank of its parts in the store."""
        return (self.stage * self.tensor_size + self.tensor) // self.replicas

    @property
    def saves(self) -> bool:
        return self.tensor % self.replicas == 0

    def part(self, namespace: Namespace, group: int) -> int:
        """Return which of the namespace's parts holds this rank's share of a KV group."""
        wanted = (self.stored, group)
        return next(index for index, part in enumerate(namespace.parts) if (part.rank, part.group) == wanted)


@dataclass
class Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    rank: Rank
    identity: IdentityReport
    geometry: dict[int, dict[str, Any]]  # for each KV group that has layers here
    place: str  # equal for processes that use the same service
    problem: str | None


class Run(NamedTuple):
    """Stored blocks [start, stop) of one group. A load lacks the ids of leading engine blocks outside its window."""

    group: int
    start: int
    stop: int
    block_ids: list[int]
    is_spare: bool = False  # a checkpoint that a hit at the prompt's end does not need


class Transfer(NamedTuple):
    """A load with no runs is one that must fail."""

    request_id: str
    chain: Chain
    claim: Claim | None
    runs: list[Run]
    hit_blocks: int = 0  # that a load spares the engine
    number: int = 0  # of an audit
    budget: Budget | None = None  # of a load
    audits: frozenset[int] = frozenset()  # the numbers of those that a save's KV stands on
    is_partial: bool = False  # its chain ends with a partly filled block


class Fetch(NamedTuple):
    """A hit to bring into RAM from block `start` on."""

    request_id: str
    hit: Chain
    start: int
    priority: Priority


class Retain(NamedTuple):
    lease_id: str
    chain: Chain
    seconds: float


class Release(NamedTuple):
    lease_id: str
    tenant: str | None
    evicts: bool = False  # the lease's blocks from RAM


class HostOrders(NamedTuple):
    """What a step asks of the workers whose store is not the scheduler's."""

    namespace: Namespace
    hosts: Sequence[Sequence[int]]  # the stored ranks of each
    questions: dict[int, Chain]  # by number
    purges: list[Tombstone]
    pins: list[Pin] | None  # all of them, if they have changed


class HostUpdate(NamedTuple):
    rank: int
    answers: dict[int, int]  # for each question, the hit in this rank's parts
    mode: str | None  # of its host's store, if that has changed
    purges: list[Tombstone]


@dataclass
class CacheChanges:
    """What has changed in the engine's own prefix cache, for late copies. Blocks are the engine's."""

    number: int  # by which workers say that they have copied those that are `leaving`
    step_blocks: int  # the most that one step takes
    disowned: list[int] = field(default_factory=list)  # their KV is purged or in doubt
    # Those that stay cached, each with the depth of its stored block, by the time of their use.
    kept: list[tuple[int, dict[int, int]]] = field(default_factory=list)
    leaving: list[int] = field(default_factory=list)  # they are the next to be reused, in this order


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)
    uses: list[Chain] = field(default_factory=list)  # that the engine's own cache served
    is_idle: bool = False  # nothing is computed in this step
    computed_before: int = 0  # how many earlier steps were not idle
    fetches: list[Fetch] = field(default_factory=list)
    skips: dict[str, int] = field(default_factory=dict)  # for requests that are fetched, the first block still wanted
    cancelled: list[str] = field(default_factory=list)  # requests whose prefetches are not needed any more
    # Engine blocks that may be written from this step on. With None, none can be trusted to hold what it did.
    reused_blocks: list[int] | None = None
    cache_changes: CacheChanges | None = None
    audits: list[Transfer] = field(default_factory=list)  # each of the block that ends its chain
    open_audits: frozenset[int] = frozenset()
    failed_audits: list[int] = field(default_factory=list)  # since the last step
    leases: list[Retain | Release] = field(default_factory=list)
    superseded: list[str] = field(default_factory=list)  # the namespaces of weights that the engine has left
    hosts: HostOrders | None = None
    is_elastic: bool = False  # blocks lose their memory between steps, as under kvcached
    awaits_gathers: bool = False  # since nothing else would before that happens


class LoadEnd(NamedTuple):
    """One rank's account of a load."""

    request_id: str
    seconds: float
    first_bad: int | None  # the block at which it failed
    timed_out: bool
    late_at: float | None = None  # its progress, if it was given up as slower than computing


class BacklogChange(NamedTuple):
    """A rank has put off copying these engine blocks or, with none, has nothing left to copy."""

    rank: int
    block_ids: list[int]


class LateCopyState(NamedTuple):
    rank: int
    has_dropped: bool  # RAM has left blocks to the engine
    copied_through: int  # the number of the last `CacheChanges` whose copies have all started
    is_copying: bool  # some are due


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):  # type: ignore[misc]
    load_ends: list[LoadEnd] = field(default_factory=list)
    audit_ends: list[AuditEnd] = field(default_factory=list)
    prefetch_ends: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    backlog_changes: list[BacklogChange] = field(default_factory=list)
    late_copies: list[LateCopyState] = field(default_factory=list)
    news: list[IdentityUpdate] = field(default_factory=list)
    host_updates: list[HostUpdate] = field(default_factory=list)

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        return WorkerReport(**{name: value + getattr(other, name) for name, value in vars(self).items()})
