"""The part of an engine's config that decides its KV, as JSON.

Sub-configs are taken whole, less the fields listed here as harmless, so a field that vLLM adds can only cause a miss.
"""

import copy
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3

from kvoffload.connector.traits import any_of, as_json, digest_of
from kvoffload_vllm.identity.variables import deciding_variables
from kvoffload_vllm.versions import lookahead_tokens

# By the name of the config's class. Overrides are absent because the config that they were applied to is present.
_HARMLESS = {
    "ModelConfig": any_of("""
        model model_weights served_model_name hf_config_path config_format revision hf_token hf_overrides
        trust_remote_code tokenizer.* skip_tokenizer_init allowed_.*media.* io_processor_plugin renderer_.*
        (original_|spec_target_)?max_model_len enforce_eager seed config_updated allow_deprecated_quantization
        .*logprobs.* logits_processors .*generation_config masked_token_ids return_sampling_mask use_fp64_gumbel
        .*sleep.* enable_(cumem_allocator|nccl_comm_suspend|trace_replay|prompt_embeds|return_routed_experts)
        checkpoint_prepare_on_startup hf_text_config
    """),
    "CacheConfig": any_of("""
        .*memory.* num_.pu_blocks.* kv_cache_(size_tokens|max_concurrency) enable_extensible_kv_cache kv_offloading_.*
        enable_prefix_caching prefix_caching_hash_algo prefix_cache_retention_interval user_specified_.*
        effective_attention_block_size
    """),
    "MultiModalConfig": any_of("""
        limit_per_prompt media_io_kwargs mm_processor_cache_.* mm_shm_.* mm_hasher_algorithm mm_tensor_ipc mm_ipc_.*
        skip_mm_profiling interleave_mm_strings enable_mm_embeds .*_save_(path|margin)
    """),
    "SpeculativeConfig": any_of(
        "model revision enforce_eager max_model_len target_.*_config draft_(parallel|load)_config"
    ),
    "KernelConfig": any_of(".*(warmup|autotune) ir_op_priority"),
    "LoRAConfig": any_of("max_.* default_mm_loras specialize_active_lora fully_sharded_loras split_k_reduction"),
}
_SUB_CONFIGS = ("model", "cache", "attention", "mamba", "kernel", "engram")
_PARALLEL = any_of("(tensor|pipeline|prefill_context|decode_context)_parallel_size d?cp_kv_cache_interleave_size")
_ROPE_OF_ANY_LENGTH = {"default", "linear", "llama3", "yarn", "deepseek_yarn", "mrope", "proportional"}


def engine_traits(vllm_config: Any, max_model_len: int) -> dict[str, Any]:
    """Call it in a worker that has loaded its model, with the `max_model_len` that the model was built for."""
    traits = {name: plain(getattr(vllm_config, f"{name}_config", None)) for name in _SUB_CONFIGS}
    traits |= {
        "engine": engine_name(),
        "device": _device(),
        "parallel": {key: size for key, size in vars(vllm_config.parallel_config).items() if _PARALLEL.fullmatch(key)},
        "variables": deciding_variables(os.environ),
        "lora": _unusual_lora_settings(vllm_config),
        "speculative": plain(vllm_config.speculative_config) if _has_draft_kv(vllm_config) else None,
        "lookahead": lookahead_tokens(vllm_config),
        "additional": digest_of(plain(vllm_config.additional_config)) if vllm_config.additional_config else None,
        "encoder_scales": _encoder_scales(vllm_config),
        **_layer_traits(vllm_config),
    }
    if _rope_depends_on_length(traits):
        traits["max_model_len"] = max_model_len
    return {name: value for name, value in traits.items() if value}


def engine_name() -> str:
    """Patch releases share KV. A development build shares with no other."""
    from vllm import __version__

    return "vllm " + re.sub(r"^(\d+\.\d+)\.\d+(\.post\d+)?(?=$|\+)", r"\1", __version__)


def why_not_causal(vllm_config: Any) -> str | None:
    """Why a token's KV depends on more than the tokens before it, if it does."""
    model = vllm_config.model_config
    if model.is_encoder_decoder or getattr(model, "is_diffusion", False) or model.attn_type == "encoder_only":
        return f"{model.architecture} is not a causal decoder"
    if vllm_config.attention_config.use_non_causal:
        return "attention is set to use_non_causal"
    if model.runner_type == "pooling" and not model.is_prefix_caching_supported:
        return f"{model.architecture} pools over the whole prompt"
    if not vllm_config.cache_config.enable_prefix_caching and _model_forbids_prefix_caching(vllm_config):
        return f"vLLM turns prefix caching off for {model.architecture}"
    return None


def plain(value: Any) -> Any:
    return as_json(value, _HARMLESS)


def _device() -> str:
    """Kernels arrange a page to suit the hardware, and fp8 has more than one encoding."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        has_amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)()
        return f"cpu {os.uname().machine}{' amx' if has_amx else ''}"
    capability = current_platform.get_device_capability()
    return f"{current_platform.device_name} {capability.major if capability else ''} {current_platform.fp8_dtype()}"


def _layer_traits(vllm_config: Any) -> dict[str, Any]:
    """The backend that each layer chose, and the scales that it quantizes KV by."""
    layers = {
        name: [layer.get_attn_backend().get_name(), *(plain(getattr(layer, f"_{kv}_scale", None)) for kv in "kv")]
        for name, layer in vllm_config.compilation_config.static_forward_context.items()
        if hasattr(layer, "get_attn_backend")
    }
    return {"backends": dict(Counter(backend for backend, *_ in layers.values())), "layers": digest_of(layers)}


def _encoder_scales(vllm_config: Any) -> str | None:
    """The config has only the path of this file, which may be calibrated again in place."""
    path = getattr(vllm_config.model_config.multimodal_config, "mm_encoder_fp8_scale_path", None)
    return blake3(Path(path).read_bytes()).hexdigest(16) if path else None


def _unusual_lora_settings(vllm_config: Any) -> dict[str, Any]:
    """Return the LoRA settings that are not the defaults, so that engines with and without LoRA share base KV."""
    if (config := vllm_config.lora_config) is None:
        return {}
    usual = plain(type(config)()) | {"lora_dtype": plain(vllm_config.model_config.dtype)}
    return {name: value for name, value in plain(config).items() if value != usual.get(name)}


def _has_draft_kv(vllm_config: Any) -> bool:
    config = vllm_config.speculative_config
    return config is not None and not str(config.method).startswith(("ngram", "suffix"))


def _rope_depends_on_length(traits: Any) -> bool:
    if not isinstance(traits, dict):
        return False
    if "long_factor" in traits or traits.get("rope_type", "default") not in _ROPE_OF_ANY_LENGTH:
        return True
    return any(map(_rope_depends_on_length, traits.values()))


def _model_forbids_prefix_caching(vllm_config: Any) -> bool:
    """Tell the model's refusal from the operator's choice, by letting the model refuse again on a copy."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    if (hook := MODELS_CONFIG_MAP.get(vllm_config.model_config.architecture)) is None:
        return False
    trial = copy.copy(vllm_config)
    for name, config in vars(vllm_config).items():
        # The compilation config holds the model's layers.
        setattr(trial, name, copy.copy(config) if name == "compilation_config" else copy.deepcopy(config))
    trial.cache_config.enable_prefix_caching = True
    try:
        hook.verify_and_update_config(trial)
    except (ValueError, AssertionError):
        return True
    return not trial.cache_config.enable_prefix_caching
