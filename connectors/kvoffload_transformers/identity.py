"""Everything about a model in memory that decides its KV."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvoffload import Lora, Namespace, hash_media
from kvoffload.connector.rope import rope_limit as modules_rope_limit
from kvoffload.keys.fingerprint import model_label
from kvoffload_transformers.bypass import Bypass, Reason
from kvoffload_transformers.code import REGISTERED, Calls, Code
from kvoffload_transformers.layout import BLOCK_TOKENS, LAYOUT_VERSION, Layout, measure
from kvoffload_transformers.modules import Description, Survey, survey
from kvoffload_transformers.tensors import TensorDigests

# Every other field of a config counts, so that a new one causes a miss.
_LABELS = {"_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache"}
_ADAPTER_LABELS = {"base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"}
_FIXED_ROPES = {"default", "linear", "llama3", "mrope", "proportional", "yarn", "axial"}


@dataclass(frozen=True)
class Identity:
    weights: str
    traits: str  # JSON
    lora: Lora | None
    devices: tuple[torch.device, ...]
    rope_limit: int | None  # from this many tokens on, the KV of every token depends on the prompt's length


class Identifier:
    """Works out a model's identity afresh for each call, since its owner may change anything in between."""

    def __init__(self, model: Any, weights_id: str | None) -> None:
        self._model = model
        self._weights_id = weights_id
        self._base_digests, self._adapter_digests = TensorDigests(), TensorDigests()
        self._layouts: dict[object, Layout | tuple[Reason, str]] = {}  # or why there is none
        self._code: Code | None = None
        self._first_writes: dict[str, int] = {}
        self._first_texts: dict[str, str] = {}

    def identify(self) -> Identity:
        model = self._model
        found = survey(model)
        config = _plain(model.config.to_dict(), _LABELS)
        # The modules have their own say: the config may have been edited since they were built, or not name the type.
        limits = [*_rope_limits(model.config.get_text_config(decoder=True).to_dict()), modules_rope_limit([model])]
        rope_limit = min((limit for limit in limits if limit is not None), default=None)
        device = model.device.type
        traits = {
            "engine": "transformers",
            "engine_version": _minor_version("transformers"),
            "torch_version": _minor_version("torch"),
            "config": config,
            "modules": _digest(found.base.facts),
            "attention": model.config.get_text_config(decoder=True)._attn_implementation,
            "dtypes": sorted({str(tensor.dtype) for tensor in found.base.tensors.values()}),
            "device": device,
            "autocast": _autocast(device),
            "matmul_precision": _matmul_precision() if device == "cuda" else None,
        }
        traits |= self._code_traits(found)
        lora = self._lora(list(found.adapter_names), found.adapters) if found.adapters.facts else None
        weights = self._weights(found.base, rope_limit)
        devices = tuple(tensor.device for tensor in found.base.tensors.values())
        return Identity(weights, json.dumps(traits, sort_keys=True), lora, devices, rope_limit)

    def namespace(self, identity: Identity, prompt_tokens: int) -> tuple[Namespace, Layout]:
        if identity.rope_limit is not None and prompt_tokens >= identity.rope_limit:
            raise Bypass("rope", f"from {identity.rope_limit} tokens on, this model's RoPE depends on the length")
        key = (identity.traits, identity.devices)
        if (layout := self._layouts.get(key)) is None:
            try:
                layout = measure(self._model)
            except Bypass as bypass:
                layout = (bypass.reason, str(bypass))
            self._layouts[key] = layout
        if not isinstance(layout, Layout):
            raise Bypass(*layout)
        namespace = Namespace(
            model=model_label(self._model.name_or_path) or type(self._model).__name__,
            weights=identity.weights,
            block_tokens=BLOCK_TOKENS,
            block_shape=(BLOCK_TOKENS, layout.token_bytes // layout.dtype.itemsize),
            dtype=layout.dtype,
            traits=json.loads(identity.traits) | {"layout": LAYOUT_VERSION},
        )
        return namespace, layout

    def _code_traits(self, found: Survey) -> dict[str, str]:
        """What decides KV besides the libraries' versions and the modules' classes. Most models have none of it."""
        configs = [self._model.config, *(it for it in vars(self._model.config).values() if hasattr(it, "to_dict"))]
        kinds = {getattr(config, "_attn_implementation", None) for config in configs}
        registries = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)
        attention = {(REGISTERED, registry[kind]) for registry in registries for kind in kinds if kind in registry}
        held = found.base.functions | found.adapters.functions | attention
        calls, code = Calls(frozenset(found.base.classes | found.adapters.classes), frozenset(held)), self._code
        if code is None or code.calls != calls or not code.is_current:
            code = self._code = Code(calls)
        # A text may differ from process to process, as a path does, so only its changes count.
        texts = {name: it for name, it in found.base.texts.items() if self._first_texts.setdefault(name, it) != it}
        return {name: _digest(it) for name, it in (("code", code.own_code()), ("changed_settings", texts)) if it}

    def _weights(self, base: Description, rope_limit: int | None) -> str:
        if self._weights_id and self._was_written(base.tensors):
            self._weights_id = None  # it named the weights as they were
        if self._weights_id:
            return _digest(self._weights_id)
        if base.opaque:
            raise Bypass("weights", f"{base.opaque[0]} is not a tensor, so its content is unknown; set weights_id")
        tensors = base.tensors
        if rope_limit is not None:  # each call sets these tables anew from the originals
            tensors = {n: t for n, t in tensors.items() if not n.endswith("inv_freq") or "original" in n}
        return self._base_digests.digest(tensors)

    def _was_written(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        """Whether torch has counted a write to a parameter since it was first seen, which costs no read."""
        counted = {
            n: t._version for n, t in tensors.items() if isinstance(t, torch.nn.Parameter) and not t.is_inference()
        }
        return any(self._first_writes.setdefault(name, count) < count for name, count in counted.items())

    def _lora(self, names: list[str], adapters: Description) -> Lora:
        if adapters.opaque:
            raise Bypass("weights", f"{adapters.opaque[0]} is not a tensor, so its content is unknown")
        configs = getattr(self._model, "peft_config", {})
        settings = [_plain(configs[name].to_dict(), _ADAPTER_LABELS) for name in names if name in configs]
        described = [_minor_version("peft"), settings, adapters.facts, self._adapter_digests.digest(adapters.tensors)]
        return Lora("+".join(names), _digest(described))


def _rope_limits(config: Mapping[str, Any]) -> Iterator[int]:
    parameters = config.get("rope_parameters") or config.get("rope_scaling") or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, Mapping)]
    for rope in per_layer_type or [parameters]:
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind in ("dynamic", "longrope"):
            name = "max_position_embeddings"
            yield min(source[key] for source in (rope, config) for key in (name, f"original_{name}") if source.get(key))
        elif kind not in _FIXED_ROPES:
            raise Bypass("rope", f"RoPE of type {kind!r} may depend on the prompt's length")


def _autocast(device: str) -> str | None:
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return str(torch.get_autocast_dtype(device)) if enabled else None


def _matmul_precision() -> str:
    """Return the float32 matmul precision. torch refuses the older getter once `fp32_precision` has been set."""
    return str(getattr(torch.backends.cuda.matmul, "fp32_precision", None) or torch.get_float32_matmul_precision())


def _minor_version(package: str) -> str:
    return ".".join(sys.modules[package].__version__.split(".")[:2])


def _digest(value: object) -> str:
    return hash_media(json.dumps(value, sort_keys=True).encode())


def _plain(value: object, without: set[str]) -> object:
    if isinstance(value, Mapping):
        return {str(key): _plain(item, without) for key, item in value.items() if key not in without}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return [_plain(item, without) for item in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)
