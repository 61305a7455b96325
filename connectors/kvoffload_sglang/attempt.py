"""What a rank remembers of a request, from a lookup until it ends, is retracted or is looked up again."""

import weakref
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvoffload.client.loads import RemotePrefetch
from kvoffload.connector.choosing import Choice, Hit
from kvoffload.connector.request import TrackedRequest
from kvoffload.keys import Chain

if TYPE_CHECKING:
    from kvoffload_sglang.identity.requests import Keys

_ATTRIBUTE = "kvoffload_attempt"


@dataclass(eq=False)
class Attempt(TrackedRequest):
    """One lookup of a request and what follows from it. Its phase may differ between ranks.

    The fields from `handle` to `audit` are the same on all.
    """

    handle: Any
    request: weakref.ref[Any]
    salt: str | None  # SGLang's own, without the suffix of a partition
    tokens: int
    generation: int  # of the weights, when it was keyed
    keys: "Keys | None" = None  # None if the request is bypassed
    chain: Chain | None = None  # of its tokens when it came
    loadable: int = 0  # blocks, since at least the last token is computed
    start: int = 0  # the tokens of the engine's own hit when it came
    expected: int = 0  # the tokens that the tree should hold when its turn comes
    retries: int = 0
    may_wait: bool = True  # for earlier requests
    has_started: bool = False
    has_inserted: bool = False
    audit: int | None = None  # the number of one that waits for its block

    on_node: int | None = None  # leading blocks on this host, once that is known
    stored: int | None = None  # and with the shared tier
    answer: Future[Any] | None = None  # that SGLang waits for
    hit: Hit | None = None  # if it goes beyond the engine's own
    hit_bytes: int = 0
    prefetch: RemotePrefetch | None = None
    choice: Choice | None = None
    can_audit: bool | None = None  # None while the store is asked for the checkpoint before the hit's last
    stop: int = 0  # the block at which its load is to end, or has ended
    is_hit: bool = False
    saved_to: int = 0  # leading full-attention blocks that need no save

    def __post_init__(self) -> None:
        setattr(self.request(), _ATTRIBUTE, self)

    @property
    def wanted(self) -> Chain:
        """The blocks that this rank may load."""
        assert self.chain is not None
        return self.chain.head(min(self.loadable, self.first_bad or self.loadable))

    @property
    def is_awaited(self) -> bool:
        return self.answer is not None and not self.answer.done()

    @property
    def is_gone(self) -> bool:
        return (request := self.request()) is None or request.finished()

    @staticmethod
    def of(request: Any) -> "Attempt | None":
        return getattr(request, _ATTRIBUTE, None)
