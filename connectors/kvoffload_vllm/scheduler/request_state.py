"""What the scheduler side remembers of a request."""

import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvoffload.connector.choosing import Hit
from kvoffload.connector.cost_model import Budget, LoadPlan
from kvoffload.connector.request import Phase, TrackedRequest
from kvoffload.keys import Chain
from kvoffload.tiers.records import Labels
from kvoffload_vllm.identity.requests import RequestIdentity
from kvoffload_vllm.messages import LoadEnd
from kvoffload_vllm.scheduler.limits import Limits
from kvoffload_vllm.scheduler.partial_hits import PartialHit, Search
from kvoffload_vllm.scheduler.provenance import Producer


@dataclass
class Overlap:
    """The plan of a request that computes its front while the back of its hit is read into RAM."""

    hit: Hit
    way: LoadPlan  # of the back, as it was first planned
    lowest: int  # the first block that is read
    meets_at: int  # the token up to which the request may be computed for now
    fetched_bytes: int  # the engine's count when it began, by which the tier's pace is told
    seconds_on_loads: float  # the same of the tier's time for loads
    lookup_seconds: float  # that an idle engine waited for the lookup
    began_at: float = field(default_factory=time.monotonic)
    waits_since: float = 0.0  # with no step under way
    extra_steps: int = 0  # which chunks that were cut short have cost

    @property
    def tier(self) -> str:
        return self.way.tier

    @property
    def block_tokens(self) -> int:
        return self.hit.chain.namespace.block_tokens


@dataclass
class Attempt:
    """A request's state from a lookup or a hand-over until it ends, is preempted or has a load fail."""

    began_at: int  # ns since the epoch, taken before the lookup so that a purge during it is not missed
    local: int = 0  # stored blocks' worth of the engine's own hit
    stored: int = 0  # leading blocks that the store has
    on_node: int = 0  # those of them that need no shared tier
    branch: int = 0  # where the prompt leaves the stored ones, if no checkpoint ends there
    hit: Chain | None = None  # the chain of `stored`
    partial_tokens: int = 0  # where the hit ends, if its last block is partly filled
    way: LoadPlan | None = None  # of the load that was offered
    overlap: Overlap | None = None  # which follows that load
    declined: str | None = None  # the tier of blocks that are computed because that is sooner
    measures_prefill: bool = False  # by computing blocks that could be loaded
    audited: int | None = None  # the hit's last block, if it is computed and compared
    budget: Budget | None = None
    loaded: int = 0  # blocks that the engine accepted
    loader: Producer | None = None  # of those blocks
    waits_since: float = 0.0  # for its lookup and its load, if the engine had nothing else to do
    detour_seconds: float = 0.0  # that it lost before a hand-over
    load_ends: list[LoadEnd] = field(default_factory=list)

    producer: Producer | None = None  # None while it runs: it stands on KV of unknown origin
    first_token: int = 0  # that it computes
    copied_private_kv: bool = False  # past that token, in a page from a request whose KV may not all be stored
    saved_partly: Chain | None = None  # the chain of the partial block that it saved
    computed_at: int = 0
    cursors: dict[int, int] = field(default_factory=dict)  # for each group, the next block to save
    examined: int = 0  # blocks that saving has looked at


class Probed(NamedTuple):
    """The store's answers for a chain, each None while it is not in."""

    last_hash: bytes
    began_at: int
    on_node: int | None = None
    stored: int | None = None
    branch: int = 0
    is_cut: bool = False  # short of the disk's hit, since the request may not read that
    partial: PartialHit | None = None  # which `stored` then counts as a block
    search: Search | None = None  # for one, while that is under way
    whole_blocks: int | None = None  # of the hit, without a partial one


@dataclass
class Prefetched:
    hit: Hit  # whose `local` is the first block that is still wanted
    ranks_at_work: int
    held_bytes: int  # of RAM, for one rank
    is_cut: bool  # since RAM has no room for all of it

    def is_whole(self, hit: Chain) -> bool:
        return not self.is_cut and len(self.hit.chain) >= len(hit)


@dataclass(eq=False)
class RequestState(TrackedRequest):
    request: Any
    identity: RequestIdentity
    attempt: Attempt
    limits: Limits = field(default_factory=Limits)  # its own, and that of `save_generated`
    most_saved_tokens: int = sys.maxsize  # that limit, as far as it completes the key of a block
    tokens_ahead: int = 0  # that an engine with no cache would have had to compute first
    shared_tokens: int | None = None  # that the engine has, or will have from an earlier request
    tokens_in_ram: int = 0  # when it was considered for a prefetch
    labels: Labels | None = None
    asked_at: float = 0.0  # when the lookup that is still unanswered began
    is_answered: bool = False
    probed: Probed | None = None
    prefetched: Prefetched | None = None
    fronts: list[range] = field(default_factory=list)  # the tokens that it computed before each hand-over
    own_tokens: int | None = None  # the engine's own hit before the first hand-over
    saves_from: int = sys.maxsize  # the first block that a backward prefetch left on no disk of this node
    is_counted: bool = False  # as a hit or a miss
    needs_no_prefetch: bool = False
    waits_since: float = 0.0  # for its prefetch, or for another request's load
    leader: "RequestState | None" = None  # whose load it waits for
    followed_from: int | None = None  # the engine's own hit when it last waited for another request's load
    has_followed: bool = False  # and gained by it
    may_follow: bool = True
    is_barred: bool = False  # an audit of its chain has failed
    lifted_bars: int = 0  # that the engine put on its loads, after a failure of any connector

    def may_wait_on(self, timeout: float) -> bool:
        """Start or go on waiting, unless the request has done so for this long."""
        now = time.monotonic()
        self.waits_since = self.waits_since or now
        if may_wait := now < self.waits_since + timeout:
            self.move_to(Phase.WAITING)
        return may_wait
