"""Finds rotary embeddings that rescale by the longest sequence of a step, as Transformers' dynamic ones do."""

from collections.abc import Iterable, Iterator

from torch import nn


def rope_limit(models: Iterable[nn.Module]) -> int | None:
    """Return the length from which one sequence changes the KV of every token of its step, if there is one."""
    return min((limit for model in models for module in model.modules() for limit in _limits(module)), default=None)


def is_rescaled_table(module: nn.Module, name: str) -> bool:
    """Whether this tensor of a module is one that each step sets anew, from a table that stays as it is."""
    is_table = name.endswith(("inv_freq", "cos_cached", "sin_cached")) and "original" not in name
    return is_table and any(True for _ in _limits(module))


def _limits(module: nn.Module) -> Iterator[int]:
    if not hasattr(module, "max_seq_len_cached"):  # the engines' own build one table, for the longest length
        return
    kinds = getattr(module, "rope_type", None)
    if kinds is None:
        # Code that comes with a checkpoint has a class for each kind, and some never scale back.
        if any(word in type(module).__name__.lower() for word in ("dynamic", "longrope", "suscaled")):
            yield 0
        return
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if "dynamic" in kind:
            yield getattr(module, "original_max_seq_len", 0)
        elif kind == "longrope":
            parameters = getattr(module.config, "rope_parameters", None) or {}
            yield parameters.get(layer_type, parameters).get("original_max_position_embeddings", 0)
