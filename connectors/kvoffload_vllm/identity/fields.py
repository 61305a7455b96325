"""Every field of a request, as part of its keys or as harmless. A request that uses any other is bypassed."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from kvoffload.warmup.engines import RECEIPT_FIELD, WARMUP_FIELD


class Fields(NamedTuple):
    keyed: frozenset[str]  # or holding fields that have a list of their own
    harmless: frozenset[str]

    def lists(self, name: str) -> bool:
        return name in self.keyed or name in self.harmless


def _fields(keyed: str = "", harmless: str = "") -> Fields:
    return Fields(frozenset(keyed.split()), frozenset(harmless.split()))


FIELDS = {
    "Request": _fields(
        """prompt_token_ids prompt_embeds prompt_is_token_ids mm_features lora_request cache_salt resumable
        sampling_params pooling_params""",
        """request_id client_index arrival_time priority trace_headers block_hasher block_hashes session_id kv_hints
        reasoning_ended reasoning_parser_kwargs abort_immediately""",
    ),
    # They choose tokens, and the keys go by the tokens that were chosen.
    "SamplingParams": _fields(
        "extra_args",
        """n presence_penalty frequency_penalty repetition_penalty temperature top_p top_k min_p seed stop ignore_eos
        stop_token_ids max_tokens min_tokens logprobs prompt_logprobs prompt_logprob_token_ids prompt_logprob_start
        logprob_token_ids flat_logprobs detokenize skip_special_tokens spaces_between_special_tokens watermarking
        include_stop_str_in_output output_kind stream_interval skip_clone output_text_buffer_length structured_outputs
        logit_bias allowed_token_ids bad_words skip_reading_prefix_cache thinking_token_budget repetition_detection
        routed_experts_prompt_start trace_decode_token_ids _eos_token_id _all_stop_token_ids _stop_token_ids_set
        _watermarking_skipped _bad_words_token_ids _detokenize_logprobs""",
    ),
    "PoolingParams": _fields(
        "extra_kwargs",
        """use_activation dimensions step_tag_id returned_token_ids task requires_token_ids skip_reading_prefix_cache
        late_interaction_params late_chunking_params output_kind""",
    ),
    "LoRARequest": _fields("lora_name lora_path is_3d_lora_weight", "lora_int_id base_model_name load_inplace"),
    "MultiModalFeatureSpec": _fields(
        "data modality identifier mm_position is_metadata_only",
        "mm_hash skip_mm_cache encoder_input_is_fallback shm_encoder_input_source",
    ),
    "PlaceholderRange": _fields("offset length is_embed"),
    "extra_args": _fields(
        "kv_transfer_params",
        # The rest are read by logits processors.
        """ec_transfer_params kv_cache_report_mode no_repeat_ngram_size ngram_size window_size whitelist_token_ids
        page_token_id eos_token_id max_page_tokens""",
    ),
    "extra_kwargs": _fields(),
    # They say where KV comes from or goes to. What another connector supplies is never saved.
    "kv_transfer_params": _fields(
        harmless=f"""kvoffload kvoffload_save_generated {WARMUP_FIELD} {RECEIPT_FIELD}
        max_offload_tokens max_load_tokens kv_load_tiers prompt_token_ids kv_checksums
        do_remote_decode do_remote_prefill transfer_id transfer_mode tp_size pp_size dcp_size is_request_leader
        remote_block_ids remote_block_size remote_blocks_expiry_time remote_bootstrap_addr remote_decoder
        remote_dp_rank remote_dp_rank_override remote_dp_size remote_dp_size_local remote_engine_id
        remote_handshake_port remote_host remote_hosts remote_kv_source remote_lease_extension remote_moriio_meta
        remote_notify_port remote_num_tokens remote_port remote_prefill_cached_tokens remote_prefiller
        remote_registration_generation remote_request_id remote_tp_size _p_side_truncated _remote_blocks_processed
        disagg_spec cached_token_stats hidden_states_path include_output_tokens"""
    ),
}
POSITION_SHIFT = "mrope_position_delta"  # changes KV, and no key has it; a prefiller passes on 0 for plain text
_OF_LMCACHE = "lmcache."


def unlisted_field(request: Any) -> str | None:
    """Name a field that the request uses, and that is neither keyed nor harmless."""
    return next(_unlisted(request), None)


@functools.cache
def unlisted_in(cls: type, kind: str) -> dict[str, object]:
    """The fields of one of vLLM's classes that its list lacks, with their defaults."""
    defaults: dict[str, object]
    if issubclass(cls, msgspec.Struct):
        defaults = {it.name: it.default for it in msgspec.structs.fields(cls)}
    elif dataclasses.is_dataclass(cls):
        defaults = {it.name: it.default for it in dataclasses.fields(cls)}
    else:
        parameters = inspect.signature(cls).parameters.values()
        defaults = {it.name: it.default for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)}
    return {name: default for name, default in defaults.items() if not FIELDS[kind].lists(name)}


def _unlisted(request: Any) -> Iterator[str]:
    sampling, pooling = request.sampling_params, request.pooling_params
    objects = [("Request", request), ("SamplingParams", sampling), ("PoolingParams", pooling)]
    objects.append(("LoRARequest", request.lora_request))
    for feature in request.mm_features:
        objects += [("MultiModalFeatureSpec", feature), ("PlaceholderRange", feature.mm_position)]
    for kind, it in objects:
        for name, default in unlisted_in(it.__class__, kind).items() if it is not None else ():
            # One that is kept under another name may be in use.
            if not (hasattr(it, name) and _is_unset(getattr(it, name), default)):
                yield name
    yield from _unlisted_keys("extra_args", sampling and sampling.extra_args)
    yield from _unlisted_keys("extra_kwargs", pooling and pooling.extra_kwargs)
    yield from _unlisted_keys("kv_transfer_params", request.kv_transfer_params)


def _unlisted_keys(kind: str, given: object) -> Iterator[str]:
    for name, value in given.items() if isinstance(given, Mapping) else ():
        is_idle = value is None or (name == POSITION_SHIFT and value == 0)
        if not (is_idle or FIELDS[kind].lists(name) or str(name).startswith(_OF_LMCACHE)):
            yield f"{kind}.{name}"


def _is_unset(value: object, default: object) -> bool:
    if isinstance(default, str | int | float):
        return type(value) is type(default) and value == default
    return value is None or value is default or (isinstance(value, list | tuple | dict | set | frozenset) and not value)
