"""Tells a client that asks which keys its request had, so that `kvoffload warm` need not guess the namespace."""

from typing import Any

from kvoffload.keys import Namespace
from kvoffload.store.store import SchedulerStore
from kvoffload.warmup.engines import RECEIPT_FIELD
from kvoffload_vllm.scheduler.request_state import RequestState


def receipt(state: RequestState, namespace: Namespace, lookahead: int, store: SchedulerStore) -> dict[str, Any] | None:
    """For the reply's `kv_transfer_params`. It holds digests and sizes, and nothing of the config or of the store."""
    request = state.request
    if not isinstance(request.kv_transfer_params, dict) or request.kv_transfer_params.get(RECEIPT_FIELD) is not True:
        return None
    chain = state.identity.chain(request.num_prompt_tokens)
    if chain is None:
        return {RECEIPT_FIELD: None}
    return {
        RECEIPT_FIELD: {
            "namespace": namespace.id,
            "block_tokens": namespace.block_tokens,
            "block_bytes": sum(part.block_bytes for part in namespace.parts),
            "lookahead": lookahead,
            "lora": {"name": chain.lora.name, "digest": chain.lora.digest} if chain.lora else None,
            "saves": store.mode == "on",
            "has_disk": bool(store.settings.disk_size),
            "in_ram": store.hit_in_ram(chain),
            "stored": state.attempt.stored,
            "hashes": b"".join(chain.hashes).hex(),
        }
    }
