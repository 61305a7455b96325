"""What a model's small files tell: the bytes of KV that a token takes, and the text of tokens."""

import contextlib
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kvoffload.errors import InputError
from kvoffload.keys.part import DTYPE_BYTES
from kvoffload.maintenance.selection import select_namespaces
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.units import MIB

Decode = Callable[[list[int]], str]

_MAX_CONFIG_BYTES = 16 * MIB


class TokenSize(NamedTuple):
    """A token's KV bytes in full-attention layers, over all ranks. Other state does not grow with a prompt."""

    bytes: int
    source: str


def token_size(model: str, catalog: Catalog | None = None) -> TokenSize:
    """Return a token's KV size, from the model's namespace where it is largest, or else from its config.json."""
    with contextlib.suppress(InputError):
        sizes = [
            TokenSize(size // namespace.block_tokens, f"namespace {namespace.id[:12]}")
            for name in (select_namespaces(catalog, models=[model]) if catalog else ())
            if catalog and (namespace := catalog.records.namespace(name))
            if (size := sum(part.block_bytes for part in namespace.parts if part.window is None))
        ]
        if sizes:
            return max(sizes)
    path = _model_file(model, "config.json")
    try:
        with path.open("rb") as file:
            size = _bytes_per_token(json.loads(file.read(_MAX_CONFIG_BYTES)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise InputError(f"{path} does not give a transformer's layers, heads and head size") from None
    if size <= 0:
        raise InputError(f"{model} has no full-attention layer, so its KV does not grow token by token")
    return TokenSize(size, "its config.json")


def decoder(model: str) -> Decode:
    """Turns kept token ids back into text, special tokens included."""
    path = _model_file(model, "tokenizer.json")
    try:
        tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(path))
    except ImportError:
        raise InputError("showing text needs the tokenizers package: pip install 'kvoffload[transformers]'") from None
    except Exception as error:  # it raises nothing narrower
        raise InputError(f"cannot load {path}: {error}") from None
    return lambda tokens: str(tokenizer.decode(tokens, skip_special_tokens=False))


def _model_file(model: str, name: str) -> Path:
    path = Path(model).expanduser()
    if (found := path / name).is_file() or (found := path).is_file():
        return found
    with contextlib.suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(model, name), str):
            return Path(cached)
    raise InputError(f"{model} is neither a folder with a {name} nor a downloaded Hugging Face model")


def _bytes_per_token(whole: dict[str, Any]) -> int:
    config = whole | (whole.get("text_config") or whole.get("llm_config") or {})

    def first(*names: str) -> int:
        values = [config[name] for name in names if config.get(name)]
        return int(values[0])

    layers = first("num_hidden_layers", "n_layer")
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        layers = sum(kind in ("full_attention", "attention", "hybrid") for kind in kinds)
    elif pattern := config.get("hybrid_override_pattern"):
        layers = pattern.count("*")
    else:
        periods = map(config.get, ("sliding_window_pattern", "full_attention_interval", "attn_layer_period"))
        layers //= next((period for period in periods if isinstance(period, int)), 1)
    if config.get("kv_lora_rank"):  # latent attention
        values = first("kv_lora_rank") + int(config.get("qk_rope_head_dim", 0))
    else:
        heads = first("num_attention_heads", "n_head")
        head_size = int(config.get("head_dim") or first("hidden_size", "n_embd") // heads)
        values = 2 * head_size * (1 if config.get("multi_query") else int(config.get("num_key_value_heads") or heads))
    return layers * values * DTYPE_BYTES.get(config.get("dtype") or config.get("torch_dtype") or "", 2)
