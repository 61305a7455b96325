"""Counts what the cache did for a request, as that starts to run and as it ends."""

from collections.abc import Callable

from kvoffload.connector.silence import SilenceWatch
from kvoffload_vllm.scheduler.request_state import RequestState

_FOREIGN_PREFIX = "they began on KV that another connector supplied, or that kvoffload did not see computed"


def count_outcome(state: RequestState, block_tokens: int, count: Callable[[str, int], None]) -> None:
    attempt = state.attempt
    if state.is_counted:
        return
    state.is_counted, own = True, attempt.local if state.own_tokens is None else state.own_tokens // block_tokens
    wanted = max(0, (state.request.num_tokens - 1) // block_tokens - own) * block_tokens
    is_hit = bool(attempt.loaded or state.has_followed or attempt.audited is not None)
    state.count_outcome(count, wanted, is_hit=is_hit, declined=attempt.declined)


def watch_for_silence(state: RequestState, watch: SilenceWatch) -> None:
    """Tell the watch of a request that has ended, unless it was meant to leave nothing."""
    request, attempt = state.request, state.attempt
    prompt = request.num_prompt_tokens
    is_free_to_save = state.mode == "on" and state.limits.saved_tokens >= prompt and not state.is_barred
    if attempt.loaded:
        watch.note_hit()
    elif is_free_to_save and request.num_computed_tokens >= prompt and watch.wants(prompt - attempt.first_token):
        chain = attempt.saved_partly or state.identity.chain(prompt)
        watch.note_computed(chain, None if attempt.producer else _FOREIGN_PREFIX)
