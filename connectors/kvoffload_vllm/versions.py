"""Which releases of vLLM the connector runs on, and every difference between them."""

import inspect
import re
from typing import Any

from kvoffload.errors import KVOffloadError

OLDEST = (0, 32)
NEWEST = (0, 35)
LAST_UNTAGGED = (0, 30)


def installed() -> tuple[int, int]:
    """The major and minor version."""
    import vllm

    numbers = re.match(r"(\d+)\.(\d+)", vllm.__version__)
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)


def require_supported() -> None:
    import vllm

    release = installed()
    if release >= OLDEST:
        return
    if release < (0, 2):
        why = "this build does not say which release it is"
    elif release <= LAST_UNTAGGED:
        why = (
            "up to 0.30 its block hashes are untagged, so an adapter and a cache salt of the same name share KV "
            "in its own prefix cache, and that KV would be stored for good"
        )
    else:
        why = "kvoffload relies on how the scheduler treats its blocks, and has not been tested on a release this old"
    raise KVOffloadError(
        f"kvoffload cannot run on vLLM {vllm.__version__}: {why}. "
        f"Install vLLM {name(OLDEST)} to {name(NEWEST)}, or remove the connector."
    )


def name(release: tuple[int, int]) -> str:
    return f"{release[0]}.{release[1]}"


def layer_specs(group: Any) -> dict[str, Any]:
    """Each layer of a KV group with its spec. Up to 0.34 a group has one spec, which may wrap several."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    wrapped = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {layer: wrapped.get(layer, group.kv_cache_spec) for layer in group.layer_names}


def lookahead_tokens(config: Any) -> int:
    """How many tokens past a block its draft KV depends on. vLLM's own hashes cover them from 0.33."""
    return int(getattr(config, "num_hash_lookahead_tokens", None) or config.num_prefill_lookahead_tokens)


def leaks_adapters(config: Any) -> bool:
    """Whether a request without an adapter gets one applied when it shares a step with one, as on 0.32's CPU."""
    return installed() == (0, 32) and config.lora_config is not None and config.device_config.device_type == "cpu"


def must_be_computed(request: Any) -> bool:
    """Whether the engine would discard a hit, as it does for prompt logprobs. Renamed in 0.34."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def cached_tokens(manager: Any, request: Any) -> int:
    """The request's hit in the engine's own cache, found with no side effect. Later releases take the length too."""
    find = manager.coordinator.find_longest_cache_hit
    length = [request.num_tokens] * (len(inspect.signature(find).parameters) > 2)
    return int(find(request.block_hashes, request.num_tokens - 1, *length)[1])
