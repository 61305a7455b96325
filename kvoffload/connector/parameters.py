"""What a client may ask of the cache, in the field of a request that its engine leaves to extensions."""

from typing import Any

from kvoffload.client.engine import LookupStore
from kvoffload.keys import Chain
from kvoffload.settings import MODES, Settings
from kvoffload.warmup.engines import RECEIPT_FIELD, WARMUP_FIELD


def requested_mode(parameters: object) -> str:
    """Return the mode in a request's `kvoffload` field. A value that is not understood counts as "off"."""
    mode = parameters.get("kvoffload", "on") if isinstance(parameters, dict) else "on"
    return "on" if mode is True else mode if mode in MODES else "off"


def is_warmup(parameters: object) -> bool:
    return isinstance(parameters, dict) and parameters.get(WARMUP_FIELD) is True


def saves_generated(parameters: object, settings: Settings) -> bool:
    """Return whether to save a request's output too. Its `kvoffload_save_generated` can only turn that off."""
    wish = parameters.get("kvoffload_save_generated", True) if isinstance(parameters, dict) else True
    return settings.save_generated and str(wish).lower() in ("true", "1", "none")


def wants_receipt(parameters: object) -> bool:
    return isinstance(parameters, dict) and parameters.get(RECEIPT_FIELD) is True


def receipt_of(chain: Chain, lookahead: int, stored: int, store: LookupStore) -> dict[str, Any]:
    """A request's keys, for `kvoffload warm`. It holds digests and sizes, and nothing of the config or of the store."""
    namespace = chain.namespace
    return {
        "namespace": namespace.id,
        "block_tokens": namespace.block_tokens,
        "block_bytes": sum(part.block_bytes for part in namespace.parts),
        "lookahead": lookahead,
        "lora": {"name": chain.lora.name, "digest": chain.lora.digest} if chain.lora else None,
        "saves": store.mode == "on",
        "has_disk": bool(store.settings.disk_size),
        "in_ram": store.hit_in_ram(chain, asks=True),
        "stored": stored,
        "hashes": b"".join(chain.hashes).hex(),
    }
