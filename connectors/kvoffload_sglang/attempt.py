"""What a rank remembers of a request, from a lookup until it ends, is retracted or is looked up again."""

import time
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvoffload.client.loads import RemotePrefetch
from kvoffload.connector.choosing import Choice, Hit
from kvoffload.keys import Chain
from kvoffload_sglang.identity.requests import Keys

_ATTRIBUTE = "kvoffload_attempt"


@dataclass(eq=False)
class Attempt:
    """One lookup of a request and what follows from it. The fields up to `audit` are the same on all ranks."""

    handle: Any
    request: weakref.ref[Any]
    salt: str | None  # SGLang's own, without the suffix of a partition
    tokens: int
    mode: str
    is_warmup: bool
    generation: int  # of the weights, when it was keyed
    keys: Keys | None = None  # None if the request is bypassed
    chain: Chain | None = None  # of its tokens when it came
    loadable: int = 0  # blocks, since at least the last token is computed
    start: int = 0  # the tokens of the engine's own hit when it came
    expected: int = 0  # the tokens that the tree should hold when its turn comes
    retries: int = 0
    may_wait: bool = True  # for earlier requests
    has_inserted: bool = False
    audit: int | None = None  # the number of one that waits for its block

    arrived_at: float = field(default_factory=time.monotonic)
    reason: str | None = None  # of a bypass or a miss
    on_node: int | None = None  # leading blocks on this host, once that is known
    stored: int | None = None  # and with the shared tier
    answer: Future[Any] | None = None  # that SGLang waits for
    hit: Hit | None = None  # if it goes beyond the engine's own
    hit_bytes: int = 0
    prefetch: RemotePrefetch | None = None
    choice: Choice | None = None
    can_audit: bool | None = None  # None while the store is asked for the checkpoint before the hit's last
    is_audit_due: bool | None = None
    stop: int = 0  # the block at which its load is to end, or has ended
    has_loaded: bool | None = None  # None until its load has ended or is known to be none
    is_hit: bool = False
    was_late: bool = False  # a load was given up as slower than computing
    timed_out: bool = False
    saved_to: int = 0  # leading full-attention blocks that need no save
    has_started: bool = False

    def __post_init__(self) -> None:
        setattr(self.request(), _ATTRIBUTE, self)

    @property
    def is_awaited(self) -> bool:
        return self.answer is not None and not self.answer.done()

    @property
    def is_gone(self) -> bool:
        return (request := self.request()) is None or request.finished()

    @staticmethod
    def of(request: Any) -> "Attempt | None":
        return getattr(request, _ATTRIBUTE, None)
