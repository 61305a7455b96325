"""Counts what the cache did for a request, as that starts to run."""

from collections.abc import Callable

from kvoffload_vllm.scheduler.request_state import RequestState


def count_outcome(state: RequestState, block_tokens: int, count: Callable[[str, int], None]) -> None:
    """One that the engine's own cache served in full is neither a hit nor a miss, unless it waited for a load."""
    attempt, reason = state.attempt, state.attempt.miss_reason or ""
    if reason.startswith("bypass."):
        count(reason, 1)
    elif state.is_warmup:
        count("requests.warmup", 1)
    else:
        wanted = max(0, (state.request.num_tokens - 1) // block_tokens - attempt.local)
        if reason or attempt.declined not in (None, "ram"):
            count(reason or "miss.slow_tier", 1)
        if attempt.declined:
            count(f"declined_loads.{attempt.declined}", 1)
        if wanted or state.has_followed:
            is_hit = attempt.loaded or state.has_followed or attempt.audited is not None
            count("requests.hit" if is_hit else "requests.miss", 1)
            count("prompt_tokens.looked_up", wanted * block_tokens)
