"""Whether two namespaces hold the same KV in different arrangements, and the route from one to the other."""

import re
from collections.abc import Iterator
from typing import Any

from kvoffload.errors import InputError
from kvoffload.keys import KEY_SCHEMA, Namespace
from kvoffload.maintenance.copy.ends import Conversion, Route
from kvoffload_migrations.pages import conversions_between, shares_of

# Traits that decide where values lie or how they are rounded, and not what they are. All others must be equal, since a
# proof on one prompt cannot see what a setting does to a longer one.
_ARRANGEMENT = re.compile(
    r"""(other_ranks\.[0-9]+\.)?(
        engine | engine_version | torch_version | transformers | device | matmul_precision | geometry | layout | layers
        | backends | kernel | attention | mamba\..*(backend|algorithm)
        | parallel\.(tensor|pipeline)_parallel_size | variables\..*(LAYOUT|PARTITION|ATTN|ATTENTION).*
        | cache\.(kv_cache_layout|effective_attention_block_size|.*page_size_padded)
    )""",
    re.VERBOSE,
)
# Each release adds and drops fields of its own configs. The checkpoint's config lies deeper and gets no such leave.
_ENGINE_FIELD = re.compile(r"(other_ranks\.[0-9]+\.)?(model|model\.model_arch_config|cache|mamba)\.[^.]*")
# Older namespaces do not list a model's copies of its configs, and only Llama 4's say more than the checkpoint does.
_COPIED_CONFIG = re.compile(r"(other_ranks\.[0-9]+\.)?loaded_configs\.(?!Llama4)[^.]*")
# Version 0.1.0 did not note these, so the proof alone says whether they were the same.
_NOTED_SINCE = re.compile(r"(other_ranks\.[0-9]+\.)?(tokenizer|weights_digest)")
_ABSENT = object()


def route_between(old: Namespace, new: Namespace) -> Route:
    """Return how one namespace's blocks convert to another's. Raises `InputError` with the reason if they do not."""
    if old == new:
        raise InputError("they are the same namespace")
    if {old.key_schema, new.key_schema} != {KEY_SCHEMA}:
        raise InputError(f"only keys of schema {KEY_SCHEMA} can be trusted, and one of them has another")
    if old.weights != new.weights:
        raise InputError("their weights differ")
    if old.block_tokens != new.block_tokens:
        raise InputError(f"their block sizes differ ({old.block_tokens} and {new.block_tokens} tokens)")
    if (dtypes := _dtypes(old)) != _dtypes(new):
        raise InputError(f"their dtypes differ ({dtypes} and {_dtypes(new)})")
    before, after = old.traits, new.traits
    is_upgrade = before.get("engine") != after.get("engine")
    for path, first, second in _differences(before, after, ""):
        may_be_absent = _COPIED_CONFIG.fullmatch(path) or (is_upgrade and _ENGINE_FIELD.fullmatch(path))
        if not (may_be_absent and _ABSENT in (first, second)) and not (
            first is _ABSENT and _NOTED_SINCE.fullmatch(path)
        ):
            raise InputError(f"their model configs differ in {path} ({_brief(first)} and {_brief(second)})")
    windows = {part.group: part.window for part in new.parts}
    if windows != {part.group: part.window for part in old.parts}:
        raise InputError("their KV groups differ")
    return Route(new, tuple(conversion for group in windows for conversion in _conversions(old, new, group)))


def _conversions(old: Namespace, new: Namespace, group: int) -> list[Conversion]:
    before, after = ([(at, part) for at, part in enumerate(ns.parts) if part.group == group] for ns in (old, new))
    try:
        sources, targets = shares_of(old, group), shares_of(new, group)
    except InputError:
        # What cannot be rearranged, such as recurrent state, can still be copied.
        if [part for _, part in before] != [part for _, part in after]:
            raise
        return [Conversion((source,), (target,)) for (source, _), (target, _) in zip(before, after, strict=True)]
    return conversions_between(sources, targets)


def _differences(first: Any, second: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if _ARRANGEMENT.fullmatch(path):
        return
    if path == "other_ranks":
        first, second = ({str(rank): traits for rank, traits in enumerate(_or(side, []))} for side in (first, second))
    if isinstance(first, dict) or isinstance(second, dict):
        is_new_field = _ABSENT in (first, second) and _ENGINE_FIELD.fullmatch(path)
        if not is_new_field and isinstance(_or(first, {}), dict) and isinstance(_or(second, {}), dict):
            first, second = _or(first, {}), _or(second, {})
            for name in sorted(first | second):
                yield from _differences(
                    first.get(name, _ABSENT), second.get(name, _ABSENT), f"{path}.{name}".strip(".")
                )
            return
    if _or(first, None) != _or(second, None):
        yield path, first, second


def _or(value: Any, default: Any) -> Any:
    return default if value is _ABSENT else value


def _dtypes(namespace: Namespace) -> str:
    return "+".join(sorted({part.dtype for part in namespace.parts}))


def _brief(value: Any) -> str:
    return "unset" if value is _ABSENT else repr(value)[:60]
