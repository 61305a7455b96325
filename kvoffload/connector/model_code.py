"""The code that a model runs: its tree of modules, their hooks, and the methods and functions that they call."""

import functools
import gc
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_FUNCTIONS = (
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(functools.partial, staticmethod, classmethod, property),
)
# Trainers and torch.compile patch these, and no forward pass calls them.
_NOT_IN_FORWARD = re.compile(r".*(load_weights|weight_loader|after_loading).*|__(?!(call|getattr)__)\w+__")


def named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Every module of the models under each of its paths."""
    for number, model in enumerate(models):
        yield from model.named_modules(prefix=f"model{number or ''}", remove_duplicate=False)


def helpers_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The plain objects that a module holds, such as its config, its attention kernel and its quantization method."""
    for name, value in vars(module).items():
        if type(value).__module__ in ("builtins", "collections") or isinstance(value, torch.Tensor):
            continue
        if not callable(value) and isinstance(getattr(value, "__dict__", None), dict):
            yield name, value


class ModelCode:
    """A snapshot of the models' code, to compare with a later one in the same process."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._parts: dict[str, tuple[object, ...]] = {}  # a new one is a change
        self._functions: dict[str, tuple[object, ...]] = {}  # a new one was imported or built on first use
        self._shared: dict[str, tuple[object, ...]] = {}  # of helpers and libraries, which may come and go
        classes: set[type] = set()
        for kind in _HOOKS:
            self._parts[f"torch's global {kind.strip('_')}"] = _identities(_global_hooks(kind))
        for path, module in named_modules(models):
            self._parts[f"the module {path}"] = (type(module), module.training)
            for kind in _HOOKS:
                self._parts[f"the {kind.strip('_')} of {path}"] = _identities(getattr(module, kind).values())
            for label, owner in ((path, module), *((f"{path}.{name}", it) for name, it in helpers_of(module))):
                classes.add(type(owner))
                self._shared[f"the class of {label}"] = (type(owner),)
                for name, function in _functions_in(vars(owner)):
                    if hasattr(type(owner), name):
                        self._parts[f"{label}.{name}"] = _identities([function])
                    else:  # engines build a layer's kernel anew whenever they load its weights
                        into = self._functions if owner is module else self._shared
                        into[f"{label}.{name}"] = _definition(function)
        for cls in classes:
            inherited = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
            self._note_functions(f"{cls.__module__}.{cls.__qualname__}", inherited)
        for name in {"torch.nn.functional", *(base.__module__ for cls in classes for base in cls.__mro__[:-1])}:
            self._note_functions(name, getattr(sys.modules.get(name), "__dict__", {}))

    def change_since(self, before: "ModelCode") -> str | None:
        """Name something that is not as it was in `before`, or return None."""
        for name in (*before._parts, *self._parts):
            if self._parts.get(name) != before._parts.get(name):
                return name
        changed = [name for name, was in before._functions.items() if self._functions.get(name) != was]
        changed += [name for name, was in before._shared.items() if self._shared.get(name, was) != was]
        return next(iter(changed), None)

    def _note_functions(self, owner: str, members: dict[str, Any]) -> None:
        self._shared |= {f"{owner}.{name}": _identities([it]) for name, it in _functions_in(members)}


def foreign_code(models: Sequence[nn.Module], packages: Iterable[str]) -> str | None:
    """Name a hook or a replaced `forward` that comes neither from these packages nor with the model, or return None."""
    known = {"torch", *packages, *(type(model).__module__.partition(".")[0] for model in models)}
    found = [("a global forward hook", hook) for kind in _HOOKS for hook in _global_hooks(kind)]
    for path, module in named_modules(models):
        found += [(f"a forward hook on {path}", hook) for kind in _HOOKS for hook in getattr(module, kind).values()]
        if "forward" in vars(module):
            found.append((f"the replaced forward method of {path}", module.forward))
    return next((name for name, function in found if module_of(function).partition(".")[0] not in known), None)


def _global_hooks(kind: str) -> Iterable[Any]:
    hooks: dict[int, Any] = getattr(nn.modules.module, f"_global{kind}")
    return hooks.values()


def _functions_in(members: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in list(members.items()):
        is_code = issubclass(type(value), _FUNCTIONS)
        if (is_code or (name == "forward" and callable(value))) and not _NOT_IN_FORWARD.fullmatch(name):
            yield name, value


def _identities(functions: Iterable[Any]) -> tuple[object, ...]:
    """Values that are equal only for the same functions. They hold the functions, so that no id is used again."""
    plain = (it.__func__ if inspect.ismethod(it) else it for it in functions)
    return tuple((id(it), it, it.__code__ if inspect.isfunction(it) else None) for it in plain)


def _definition(function: Any) -> tuple[object, ...]:
    """A value that is equal for closures of the same code over the same numbers and texts."""
    if isinstance(function, functools.partial):
        code, bound = _definition(function.func), [*function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        code, bound = (function.__code__,), gc.get_referents(*function.__closure__ or ())
    else:
        return _identities([function])
    return *code, *(it for it in bound if isinstance(it, str | int | float))


def module_of(function: Any) -> str:
    """The Python module that defines a callable. `functools.wraps` copies `__module__`, but not the globals."""
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    module = function.__globals__.get("__name__", "") if inspect.isfunction(function) else type(function).__module__
    return str(module)
