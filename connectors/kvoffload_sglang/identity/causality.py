"""Finds models whose KV for a prefix also depends on later tokens, or on the other requests of a step."""

from typing import Any

from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from kvoffload.connector.refusals import UnsupportedError
from kvoffload.connector.rope import rope_limit


def check_causal(runner: Any) -> None:
    """Raise `UnsupportedError` unless the KV of a text prefix follows from that prefix alone."""
    if runner.model_config.is_encoder_decoder:
        raise UnsupportedError("kvoffload cannot keep the KV of an encoder-decoder model")
    # SGLang's own dynamic RoPE is one fixed table. That of the Transformers backend is rescaled in each step.
    limits = [limit] if (limit := rope_limit([runner.model])) is not None else []
    for module in runner.model.modules():
        if isinstance(module, RadixAttention) and module.attn_type != AttentionType.DECODER:
            raise UnsupportedError("this model's tokens attend to later ones, so no prefix has KV of its own")
        if hasattr(module, "long_factor"):  # one position beyond the limit switches a whole step to the long factors
            limits.append(module.original_max_position_embeddings)
    if limits and runner.model_config.context_len > (limit := min(limits)):
        remedy = f": set --context-length {limit}" if limit else ""
        raise UnsupportedError(f"this model's RoPE changes with the longest request of a step{remedy}")


def attends_within_images(model: Any) -> bool:
    """Return whether an image's tokens attend to each other in both directions, as in Gemma 3 and 4.

    SGLang falls back to causal attention for an image that a hit or a prefill chunk cuts, and so computes other KV.
    """
    return hasattr(model, "prepare_attn_masks")
