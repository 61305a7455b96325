"""What the scheduler side remembers of a request."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvoffload.keys import Chain
from kvoffload.settings import MODES
from kvoffload_vllm.identity.requests import RequestIdentity
from kvoffload_vllm.messages import LoadEnd
from kvoffload_vllm.scheduler.provenance import Producer
from kvoffload_vllm.scheduler.purges import Labels


@dataclass
class Attempt:
    """From a lookup until the request ends, is preempted or has a load fail."""

    began_at: int  # ns since the epoch, taken before the lookup so that a purge during it is not missed
    local: int = 0  # stored blocks' worth of the engine's own hit
    stored: int = 0  # leading blocks that the store has
    hit: Chain | None = None  # the chain of those
    miss_reason: str | None = None
    loaded: int = 0  # blocks that the engine accepted
    is_loading: bool = False
    load_ends: list[LoadEnd] = field(default_factory=list)

    is_running: bool = False
    producer: Producer | None = None  # None while it runs: it stands on KV of unknown origin
    computed_at: int = 0
    prefill: tuple[float, int] | None = None  # when it began, and its tokens
    cursors: list[int] = field(default_factory=list)  # for each group, the next block to save
    examined: int = 0  # blocks that saving has looked at
    retry_at: float = 0.0


class Probed(NamedTuple):
    last_hash: bytes
    began_at: int
    stored: int


@dataclass
class RequestState:
    request: Any
    identity: RequestIdentity
    mode: str
    attempt: Attempt
    labels: Labels | None = None
    asked_at: float = 0.0  # when the lookup that is still unanswered began
    is_answered: bool = False
    probed: Probed | None = None
    failed_loads: int = 0
    is_retry_offered: bool = False
    first_bad: int | None = None  # where a load failed; no later hit goes past it


def requested_mode(request: Any) -> str:
    """`"kv_transfer_params": {"kvoffload": "off"}` rules the cache out. So does a value that is not understood."""
    parameters = request.kv_transfer_params
    mode = parameters.get("kvoffload", "on") if isinstance(parameters, dict) else "on"
    return "on" if mode is True else mode if mode in MODES else "off"
