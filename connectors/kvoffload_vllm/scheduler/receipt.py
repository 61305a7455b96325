"""Tells a client that asks which keys its request had, so that `kvoffload warm` need not guess the namespace."""

from typing import Any

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.parameters import receipt_of, wants_receipt
from kvoffload.warmup.engines import RECEIPT_FIELD
from kvoffload_vllm.scheduler.request_state import RequestState


def receipt(state: RequestState, lookahead: int, store: SchedulerStore, *, spans_hosts: bool) -> dict[str, Any] | None:
    """Return what a reply's `kv_transfer_params` tell `warm` of the request's keys, if it asked."""
    request = state.request
    if not wants_receipt(request.kv_transfer_params):
        return None
    chain = state.identity.chain(request.num_prompt_tokens)
    if chain is None:
        return {RECEIPT_FIELD: None}
    return {
        RECEIPT_FIELD: receipt_of(chain, lookahead, min(state.attempt.stored, len(chain)), store)
        | {"spans_hosts": spans_hosts}
    }
