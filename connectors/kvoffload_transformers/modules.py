"""A description of a model's tree of modules as it is now, with its PEFT adapters set apart from the base model."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from kvoffload import hash_media
from kvoffload.connector.model_code import module_of
from kvoffload_transformers.bypass import Bypass
from kvoffload_transformers.code import VERSIONED

_VERSIONED_PACKAGES = tuple(f"{package}." for package in VERSIONED)
_HARMLESS_HOOKS = ("kvoffload_transformers.", "transformers.utils.output_capturing", "transformers.modeling_utils")
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
_PLACEMENT = ("forward", "_old_forward")  # which `_check` knows from accelerate and torch.compile
_RUNNING_STATE = ("training", "gradient_checkpointing", "max_seq_len_cached")


@dataclass
class Description:
    facts: dict[str, object] = field(default_factory=dict)  # the class and plain settings of each module
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    opaque: list[str] = field(default_factory=list)  # state that is neither
    texts: dict[str, str] = field(default_factory=dict)  # the other settings, which may name a path or a process
    classes: set[type] = field(default_factory=set)
    functions: set[tuple[str, Any]] = field(default_factory=set)  # that modules hold themselves, by name


@dataclass
class Survey:
    base: Description = field(default_factory=Description)
    adapters: Description = field(default_factory=Description)
    adapter_names: dict[str, None] = field(default_factory=dict)  # in the order in which they apply


def survey(model: nn.Module) -> Survey:
    """Describe a model's modules and tensors. A layer with idle adapters counts as the layer that it wraps."""
    hooks = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise Bypass("hooks", "a global forward hook may change what the model computes")
    for mode in (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()):
        if not type(mode).__module__.startswith("torch."):
            raise Bypass("hooks", f"the torch mode {type(mode).__name__} may change what the model computes")
    found = Survey()
    _visit(model, "model", found, known_adapters=set(getattr(model, "peft_config", ())))
    return found


def _visit(module: nn.Module, path: str, found: Survey, known_adapters: set[str]) -> None:
    _check(module, path)
    wrapped = module._modules.get("base_layer") or module._modules.get("original_module")
    if wrapped is not None and hasattr(type(module), "adapter_layer_names"):
        _visit_wrapper(module, wrapped, path, found, known_adapters)
        _visit(wrapped, path, found, known_adapters)
        return
    _describe(module, path, found.base, _number)
    for name, child in module._modules.items():
        if child is not None:
            _visit(child, f"{path}.{name}", found, known_adapters)


def _visit_wrapper(wrapper: Any, wrapped: nn.Module, path: str, found: Survey, known_adapters: set[str]) -> None:
    merged = list(getattr(wrapper, "merged_adapters", ()))
    if wrapper.disable_adapters:
        if merged:
            raise Bypass("weights", "a merged adapter is disabled, so PEFT rewrites the weights during this call")
        return
    active = list(dict.fromkeys([*merged, *wrapper.active_adapters]))
    idle = known_adapters.difference(active)
    found.adapter_names.update(dict.fromkeys(active))

    def setting(value: object) -> object:
        if isinstance(value, Mapping):
            return [(name, setting(value[name])) for name in active if name in value] or None
        if isinstance(value, list | tuple):
            return [setting(item) for item in value]
        if isinstance(value, torch.Tensor):
            return hash_media(value)
        return value if value is None or isinstance(value, str | int | float) else type(value).__qualname__

    def visit(module: nn.Module, path: str) -> None:
        _check(module, path)
        skip = idle if hasattr(module, "keys") else set()  # PEFT files what adapters own in dicts, by their names
        _describe(module, path, found.adapters, setting, skip)
        for name, child in module._modules.items():
            if child is not None and child is not wrapped and name not in skip:
                visit(child, f"{path}.{name}")

    if _holds(wrapper, wrapped, active):
        while path in found.adapters.facts:  # wrappers can nest
            path += ".wrapped"
        visit(wrapper, path)
        found.adapters.facts[f"{path}:active"] = active


def _holds(module: nn.Module, wrapped: nn.Module, adapters: list[str]) -> bool:
    """Whether one of these adapters has anything in this layer, which may have been wrapped for another one."""
    if any(name in module._modules or name in module._parameters or name in module._buffers for name in adapters):
        return True
    return any(_holds(child, wrapped, adapters) for child in module.children() if child is not wrapped)


def _check(module: nn.Module, path: str) -> None:
    if module.training:
        raise Bypass("training", f"{path} is in training mode; call model.eval()")
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if not module_of(hook).startswith(_HARMLESS_HOOKS):
            raise Bypass("hooks", f"a forward hook on {path} may change what the model computes")
    forward = vars(module).get("forward")
    if forward is not None:
        # accelerate's device placement and torch.compile wrap the class's own method.
        original = inspect.unwrap(forward, stop=inspect.ismethod)
        wrapper_is_known = forward is original or "_hf_hook" in vars(module) or _is_compiled(forward)
        if not wrapper_is_known or getattr(original, "__func__", None) is not type(module).forward:
            raise Bypass("hooks", f"the forward method of {path} was replaced")


def _is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def _number(value: object) -> object:
    return value if isinstance(value, int | float) else None


def _describe(
    module: nn.Module, path: str, into: Description, setting: Callable[[object], object], skip: set[str] | None = None
) -> None:
    settings = {
        name: kept
        for name, value in vars(module).items()
        if name[0] != "_" and not name.endswith(_RUNNING_STATE) and (kept := setting(value)) is not None
    }
    kind: Any = type(module)
    into.facts[path] = (_code_identity(kind, kind.forward), sorted(settings.items()))
    into.classes.add(kind)
    is_library = kind.__module__.startswith(_VERSIONED_PACKAGES)
    for name, value in vars(module).items():
        if isinstance(value, str) and name not in settings:
            into.texts[f"{path}.{name}"] = value
        elif isinstance(value, _FUNCTIONS) and name not in _PLACEMENT:
            function = getattr(value, "__func__", value)
            into.functions.add((name, function))
            into.texts[f"{path}.{name}"] = getattr(function, "__qualname__", "")
        elif not is_library and isinstance(value, torch.Tensor) and "cache" not in name:
            into.tensors[f"{path}.{name}"] = value

    # Quantized layers add their scales to the saved state. RoPE tables are not saved, yet model.to(dtype) rounds them.
    state: dict[str, object] = dict(module._buffers)
    module._save_to_state_dict(state, "", keep_vars=True)
    for name, value in state.items():
        if value is None or name in (skip or ()):
            continue
        if isinstance(value, torch.Tensor):
            into.tensors[f"{path}.{name}"] = value
        else:
            into.opaque.append(f"{path}.{name}")


@functools.cache
def _code_identity(cls: type, forward: Callable[..., object]) -> tuple[str, ...]:
    """Identify a module's code: by name in a library whose version is in the namespace, and else by its source."""
    sources = [cls.__qualname__]
    for code in (cls, forward):
        if (getattr(code, "__module__", None) or "").startswith(_VERSIONED_PACKAGES):
            continue
        try:
            sources.append(hash_media(Path(inspect.getfile(code)).read_bytes()))
        except (OSError, TypeError):
            raise Bypass(
                "model", f"the source of {cls.__qualname__} is in no file, so a change would go unseen"
            ) from None
    return tuple(sources)
