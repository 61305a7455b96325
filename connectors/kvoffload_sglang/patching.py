"""Puts a table of hooks into SGLang, all of them or none."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

Call = Callable[..., Any]


def apply_hooks(hooks: Mapping[str, Call]) -> list[str]:
    """Wrap each function under `sglang.srt` in its hook. Return those that are gone or take other arguments."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if missing := [target for target, hook in hooks.items() if not _fits(f"sglang.srt.{target}", hook)]:
        return missing
    for target, hook in hooks.items():
        # The registry's public way would skip a function that another plugin has hooked already.
        HookRegistry._apply_target(f"sglang.srt.{target}", [(HookType.AROUND, hook, None)])
    return []


def _fits(target: str, hook: Call) -> bool:
    try:
        original = pkgutil.resolve_name(target)
        parameters = inspect.signature(original).parameters.values()
        by_name = {it.name: None for it in parameters if it.kind is it.KEYWORD_ONLY}
        by_position = [None for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        inspect.signature(hook).bind(original, *by_position, **by_name)
    except (ImportError, AttributeError, TypeError, ValueError):
        return False
    return True
