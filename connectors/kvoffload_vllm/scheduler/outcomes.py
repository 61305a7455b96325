"""Counts what the cache did for a request, as that starts to run."""

from collections.abc import Callable

from kvoffload.connector.outcomes import RequestOutcome
from kvoffload_vllm.scheduler.request_state import RequestState


def count_outcome(state: RequestState, block_tokens: int, count: Callable[[str, int], None]) -> None:
    attempt = state.attempt
    wanted = max(0, (state.request.num_tokens - 1) // block_tokens - attempt.local) * block_tokens
    is_hit = bool(attempt.loaded or state.has_followed or attempt.audited is not None)
    RequestOutcome(wanted, is_hit, attempt.miss_reason, attempt.declined, state.is_warmup).record(count)
