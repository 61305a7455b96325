"""Turns an engine's configs into the traits of a namespace."""

import dataclasses
import enum
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

Harmless = Mapping[str, re.Pattern[str]]
"""By the name of a dataclass, its fields that decide no KV."""


def any_of(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of these expressions, which white space separates."""
    return re.compile("|".join(pattern.split()))


def set_of(names: str) -> frozenset[str]:
    """The set of these names, which white space separates."""
    return frozenset(names.split())


_HARMLESS_IN_HF_CONFIG = any_of("_name_or_path _commit_hash transformers_version id2label label2id")


def as_json(value: Any, harmless: Harmless | None = None) -> Any:
    """A JSON value that differs whenever `value` does. What has no stable form gets its repr, which can only miss."""
    plain = functools.partial(as_json, harmless=harmless)
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else repr(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "to_dict"):
        return _without_labels(plain(value.to_dict()))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if dataclasses.is_dataclass(value):
        return _plain_fields(value, harmless or {})
    return repr(value)


def _plain_fields(config: Any, harmless: Harmless) -> dict[str, Any]:
    left_out = harmless.get(type(config).__name__, any_of(""))
    # Fields and whatever was worked out from them, but no cached property: those come and go.
    names = {field.name for field in dataclasses.fields(config)}
    names |= {name for name in getattr(config, "__dict__", ()) if not hasattr(type(config), name)}
    kept = (name for name in sorted(names) if not name.startswith("_") and not left_out.fullmatch(name))
    return {name: as_json(getattr(config, name, None), harmless) for name in kept}


def _without_labels(hf_config: Any) -> Any:
    if not isinstance(hf_config, dict):
        return hf_config
    return {key: _without_labels(item) for key, item in hf_config.items() if not _HARMLESS_IN_HF_CONFIG.fullmatch(key)}


def digest_of(value: Any) -> str:
    return blake3(ascii(value).encode()).hexdigest(16)


def merged_traits(by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the first rank's traits, with the other ranks' differences from them if there are any."""
    first, *others = map(dict, by_rank)
    differences = [
        {name: other.get(name) for name in first | other if other.get(name) != first.get(name)} for other in others
    ]
    return first | ({"other_ranks": differences} if any(differences) else {})
