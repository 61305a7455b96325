"""Every field of a request as it reaches SGLang's scheduler, by what it does to KV. Any other is bypassed when used."""

from typing import Any

import msgspec

from kvoffload.connector.refusals import Refusal
from kvoffload.connector.traits import set_of

# `RequestKeys` puts these into the keys, or refuses the request for them.
KEYED = set_of("""
    input_ids mm_inputs lora_id extra_key cache_salt session_id session_params input_embeds positional_embed_overrides
    token_type_ids multi_item_delimiter_indices bidir_prefix_len
""")
# SGLang answers these from records that it keeps beside each page, which a load does not restore.
NEEDS_RECORDS = frozenset(("return_routed_experts", "return_indexer_topk"))
HARMLESS = set_of("""
    rid http_worker_ipc input_text stream no_logs time_stats priority routing_key routed_dp_rank lora_name kv_hints
    sampling_params custom_logit_processor require_reasoning filler_seed mm_routing_labels return_logprob
    logprob_start_len top_logprobs_num token_ids_logprob token_ids_logprob_rows return_sampling_mask
    return_flat_raw_top_logprobs sampling_logprobs_mode return_hidden_states routed_experts_start_len return_bytes
    return_entropy dimensions encoding_format return_pooled_hidden_states token_indices_to_pool decision_layout
    bootstrap_host bootstrap_port bootstrap_room bootstrap_pair_key decode_tp_size disagg_prefill_dp_rank
    need_wait_for_mm_inputs num_items_assigned encoder_urls pp_prefetch_ticketed external_cache_hit_length
    external_cache_store_start
""")
HARMLESS_SAMPLING = set_of("""
    max_new_tokens min_new_tokens stop stop_token_ids stop_regex stop_strs stop_regex_strs stop_str_max_len
    stop_regex_max_len ignore_eos no_stop_trim temperature top_p top_k min_p frequency_penalty presence_penalty
    repetition_penalty logit_bias sampling_seed watermark n beam_width json_schema regex ebnf ebnf_full_assistant
    structural_tag skip_special_tokens spaces_between_special_tokens stream_interval is_normalized custom_params
""")
# Ours, and those of SGLang's grammars and logit processors. `uocr_doc_page_base`, for one, moves positions.
HARMLESS_CUSTOM = set_of("""
    kvoffload kvoffload_save_generated kvoffload_receipt kvoffload_warmup __req__ __uncommitted_output_ids__
    __sglang_reasoning_end_token_ids __sglang_reasoning_in_grammar __sglang_reasoning_open __sglang_answer_frame
    __sglang_inkling_json thinking_budget token_ids ngram_size ngram_output_only window_size whitelist_token_ids
    eos_token_id rep_min_pattern_size rep_max_pattern_size rep_min_count max_page_tokens page_token_id page_stop_only
    box_start_token_id box_end_token_id coord_start_token_id coord_end_token_id none_token_id supernode_peer
""")

_ATTRIBUTE = "kvoffload_refusal"
_UNSEEN = Refusal("unknown_field", "a request was made in a way that kvoffload does not follow")
_LONGEST_NAME = 64  # in the log, since a client chooses it


def note_message(request: Any, message: Any) -> None:
    """Record on SGLang's `Req` whether the message that it was made from uses a field that no list has."""
    sampling = message.sampling_params
    custom = sampling.custom_params or {}
    unlisted = [
        *_used(message, KEYED | HARMLESS),
        *(f"sampling_params.{name}" for name in _used(sampling, HARMLESS_SAMPLING)),
        *(f"custom_params.{name}" for name in custom if name not in HARMLESS_CUSTOM and custom[name] is not None),
    ]
    cause = f"a request uses the field {unlisted[0][:_LONGEST_NAME]!r}" if unlisted else None
    setattr(request, _ATTRIBUTE, Refusal("unknown_field", cause) if cause else None)


def is_noted(request: Any) -> bool:
    return hasattr(request, _ATTRIBUTE)


def refusal_of(request: Any) -> Refusal | None:
    """Return why a request's fields keep it from the cache, or None."""
    if refusal := getattr(request, _ATTRIBUTE, _UNSEEN):
        return refusal
    media = request.multimodal_inputs
    # A client that sends a processor's output may put positions into it, which no digest of the media covers.
    if media and media.mrope_positions is not None and any(item.format.name != "NORMAL" for item in media.mm_items):
        return Refusal("unknown_field", "a request's processed media may come with mrope_positions of its own")
    return None


def _used(struct: Any, listed: frozenset[str]) -> list[str]:
    """The fields of a msgspec struct that are not listed, and not at their defaults."""
    names = struct.__struct_fields__
    defaults = dict(zip(reversed(names), reversed(struct.__struct_defaults__), strict=False))
    return [name for name in names if name not in listed and not _is_default(getattr(struct, name), defaults.get(name))]


def _is_default(value: object, default: Any) -> bool:
    default = default.factory() if hasattr(default, "factory") else default
    is_plain = isinstance(value, str | int | float | list | tuple | dict | set)
    return value is default or (is_plain and value == default) or (value is None and default is msgspec.NODEFAULT)
