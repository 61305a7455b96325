"""Every argument of `generate()` that is no input of the model, by what it does to a prompt's KV.

A call that uses any other, such as one that a new release of transformers adds, is bypassed.
"""

from kvoffload.connector.traits import set_of

# With these, the first forward pass is not the prompt, or its output is needed for every token.
OTHER_DECODING = (
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp", "custom_generate"),
    *("penalty_alpha", "dola_layers", "prefill_chunk_size", "output_hidden_states", "output_attentions"),
)
# `read_request` looks at their values.
CHECKED = frozenset(("inputs", "generation_config", "use_cache", "cache_implementation", *OTHER_DECODING))
# These choose, stop or report tokens, or change the prompt before its keys are made.
HARMLESS = set_of("""
    logits_processor stopping_criteria prefix_allowed_tokens_fn synced_gpus streamer tokenizer trust_remote_code
    negative_prompt_ids negative_prompt_attention_mask guidance_scale token_healing max_length max_new_tokens
    min_length min_new_tokens early_stopping max_time stop_strings do_sample temperature top_k top_p min_p top_h
    typical_p epsilon_cutoff eta_cutoff watermarking_config repetition_penalty encoder_repetition_penalty
    length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids renormalize_logits
    forced_bos_token_id forced_eos_token_id remove_invalid_values sequence_bias exponential_decay_length_penalty
    suppress_tokens begin_suppress_tokens num_beams num_beam_groups diversity_penalty constraints force_words_ids
    low_memory num_return_sequences output_scores output_logits return_dict_in_generate pad_token_id bos_token_id
    eos_token_id decoder_start_token_id is_assistant num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold speculation_type max_matching_ngram_size assistant_lookbehind target_lookbehind
    assistant_ensemble_weight cache_config max_cache_len compile_config disable_compile continuous_batching_config
    transformers_version _from_model_config _commit_hash
""")
