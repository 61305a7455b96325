"""Which releases of vLLM the connector runs on, and every difference between them."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvoffload.errors import KVOffloadError

OLDEST = (0, 30)  # the newest that kvcached runs on
NEWEST = (0, 36)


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
    else:
        why = "kvoffload relies on how the scheduler treats its blocks, and has not been tested on a release this old"
    raise KVOffloadError(
        f"kvoffload cannot run on vLLM {vllm.__version__}: {why}. "
        f"Install vLLM {name(OLDEST)} to {name(NEWEST)}, or remove the connector."
    )


def name(release: tuple[int, int]) -> str:
    return f"{release[0]}.{release[1]}"


def layer_specs(group: Any) -> dict[str, Any]:
    """Return each layer of a KV group with its spec. Up to 0.34 a group has one spec, which may wrap several."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    wrapped = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {layer: wrapped.get(layer, group.kv_cache_spec) for layer in group.layer_names}


def lookahead_tokens(config: Any) -> int:
    """How many tokens past a block its draft KV depends on. vLLM's own hashes cover them from 0.33."""
    if hasattr(config, "num_prefill_lookahead_tokens"):
        return int(getattr(config, "num_hash_lookahead_tokens", None) or config.num_prefill_lookahead_tokens)
    if (drafter := config.speculative_config) is None or not drafter.use_eagle():
        return 0
    return int(drafter.num_speculative_tokens) if drafter.use_multi_module_mtp() else 1


def tensor_replicas(cache_config: Any) -> int:
    """How many tensor ranks in a row hold the same KV. 0.30 does not say, so each keeps its own."""
    return int(getattr(cache_config, "kv_tp_replicas", 1))


def event_extra_keys(keys: list[Any]) -> Any:
    """The blocks' extra keys without their tags, which 0.30 does not have."""
    from vllm.v1.core import kv_cache_utils

    return getattr(kv_cache_utils, "to_event_extra_keys", list)(keys)


def leaks_adapters(config: Any) -> bool:
    """Whether a request without an adapter gets one applied when it shares a step with one: on the CPU, to 0.32."""
    return installed() <= (0, 32) and config.lora_config is not None and config.device_config.device_type == "cpu"


def must_be_computed(request: Any) -> bool:
    """Whether the engine would discard a hit, as it does for prompt logprobs. Renamed in 0.34."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def allow_another_load(request: Any) -> bool:
    """Lift the bar that 0.36 puts on all of a request's loads once one has failed. Return whether there was one."""
    was_barred = bool(getattr(request, "has_failed_kv_load", False))
    if was_barred:
        request.has_failed_kv_load = False
    return was_barred


def boundary_states(output: Any) -> Mapping[str, Sequence[tuple[int, int, int]]]:
    """For each request, the recurrent states that a step leaves, as (group, block id, tokens).

    Up to 0.35, all that end on a block are in the request's table.
    """
    is_offered = hasattr(output, "mamba_prefill_checkpoints") and output.kv_connector_block_state
    return output.kv_connector_block_state.boundary_state_offloads if is_offered else {}


def hits_inside_blocks(manager: Any) -> bool:
    """Whether the engine resumes a hybrid inside a block. What releases before 0.36 compute there is not relied on."""
    return installed() >= (0, 36) and bool(manager.coordinator.enable_partial_hash_hits)


def can_hand_over() -> bool:
    """Whether a running request can be made to wait for a load. That takes the scheduler's private members."""
    return (0, 36) <= installed() <= NEWEST


def fetch_in_progress() -> str:
    """The name of the stage in which 0.36 counts a request whose load is under way."""
    from vllm.v1.metrics.stats import KV_FETCH_IN_PROGRESS

    return str(KV_FETCH_IN_PROGRESS)


def hit_sources(by_tier: Mapping[str, int]) -> dict[Any, int]:
    """A hit's tokens under vLLM's names for the tiers, which 0.30 lacks and never asks for."""
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    names = {"ram": "HOST", "disk": "DISK", "shared": "EXTERNAL_UNSPECIFIED"}
    return {CacheHitSource[names[tier]]: tokens for tier, tokens in by_tier.items()}


class HintActions(NamedTuple):
    retains: dict[str, float]  # seconds by lease
    releases: Sequence[str]
    invalidations: Sequence[str] = ()  # leases whose blocks are dropped too
    invalidates_request: bool = False


def hint_actions(request: Any) -> HintActions | None:
    """What a request's `kv_hints` ask of RAM. They came with 0.35, and 0.36 adds sessions and invalidation."""
    if not (hints := getattr(request, "kv_hints", None)):
        return None
    from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

    if "session_id" not in inspect.signature(parse_cpu_actions).parameters:
        releases, retains = parse_cpu_actions(hints)
        return HintActions(retains, releases)
    actions = parse_cpu_actions(hints, request.session_id)
    return HintActions(actions.retains, actions.releases, actions.invalidations, actions.invalidate_request)


def cached_tokens(manager: Any, request: Any) -> int:
    """The request's hit in the engine's own cache, found with no side effect. Later releases take the length too."""
    find = manager.coordinator.find_longest_cache_hit
    length = [request.num_tokens] * (len(inspect.signature(find).parameters) > 2)
    return int(find(request.block_hashes, request.num_tokens - 1, *length)[1])


def block_hasher(config: Any, hash_tokens: int) -> Any:
    """What the engine gives its requests for their block hashes. From 0.33 those may cover later tokens."""
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher

    lookahead = [config.num_hash_lookahead_tokens] if hasattr(config, "num_hash_lookahead_tokens") else []
    function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
    return get_request_block_hasher(hash_tokens, function, *lookahead)
