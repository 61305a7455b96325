"""The configs that a loaded model holds. A part of a model may get a copy of one, and change that as it is built.

Llama 4's language model does, by `max_model_len` and the generation config, and the engine's own config never shows it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kvoffload_vllm.identity.traits import plain

TRAIT = "loaded_configs"
_SET_BY_THE_ENGINE = ("attn_temperature_tuning",)  # listed even where the engine chose what the checkpoint says


def loaded_config_traits(vllm_config: Any, models: Iterable[Any]) -> dict[str, Any]:
    """Return how the models' copies of each config differ from the engine's own. Nothing if they hold no copy."""
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    own = list(_configs_in([vllm_config.model_config.hf_config, getattr(draft, "hf_config", None)]))
    held = _configs_in(value for model in models for module in model.modules() for value in vars(module).values())
    copies = {id(config): config for config in held if not any(config is original for original in own)}
    changes: dict[str, set[str]] = {}
    for config in copies.values():
        original: dict[str, Any] = next((plain(it) for it in own if type(it) is type(config)), {})
        changed = {
            name: value
            for name, value in plain(config).items()
            if name in _SET_BY_THE_ENGINE or name not in original or original[name] != value
        }
        # An object's address differs in every process.
        text = re.sub(r" at 0x[0-9a-f]+", "", json.dumps(changed, sort_keys=True))
        changes.setdefault(type(config).__name__, set()).add(text)
    return {TRAIT: {name: list(map(json.loads, sorted(texts))) for name, texts in changes.items()}} if changes else {}


def depends_on_the_engine(trait: dict[str, list[dict[str, Any]]]) -> bool:
    """Whether engines with one checkpoint may differ in it, so that KV stored without the trait is in doubt."""
    return any(name in changed for copies in trait.values() for changed in copies for name in _SET_BY_THE_ENGINE)


def _configs_in(values: Iterable[Any]) -> Iterator[Any]:
    from transformers import PretrainedConfig

    for value in values:
        if isinstance(value, PretrainedConfig):
            yield value
            yield from _configs_in(vars(value).values())
