"""A KV cache for LLM engines that outlives the GPU and the process, and never serves wrong KV."""

from typing import TYPE_CHECKING, Any

from kvoffload.errors import DamageError, InputError, KVOffloadError, StoreError
from kvoffload.keys import KEY_SCHEMA, Chain, Lora, Media, Namespace, Part, fingerprint, hash_media

if TYPE_CHECKING:
    from kvoffload.client.store import Store

__all__ = [
    "KEY_SCHEMA",
    "Chain",
    "DamageError",
    "InputError",
    "KVOffloadError",
    "Lora",
    "Media",
    "Namespace",
    "Part",
    "Store",
    "StoreError",
    "fingerprint",
    "hash_media",
]


def __getattr__(name: str) -> Any:
    # On first use, so that commands which move no tensors start without numpy.
    if name == "Store":
        from kvoffload.client.store import Store

        return Store
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
