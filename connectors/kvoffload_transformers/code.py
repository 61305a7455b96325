"""The functions that a model's forward pass can reach by name, and whether its identity covers them.

A library's version stands for its functions only while nobody has patched them, before or after the model was made.
Code from elsewhere counts by its content, and by the numbers and tensors that it reads.
"""

import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvoffload.connector.functions import closure_of, digest_code, digest_data, names_in
from kvoffload.connector.model_code import module_of
from kvoffload_transformers.bypass import Bypass

VERSIONED = ("torch", "transformers", "peft")  # whose versions are in the namespace or the adapter's digest
# The libraries' own companions wrap their functions. Of the standard library, only mocks stand in for one.
_TRUSTED = {*VERSIONED, "accelerate", "kernels", "huggingface_hub", "typing_extensions", "kvoffload_transformers"}
_TRUSTED |= sys.stdlib_module_names - {"unittest"}
_FOLLOWED = re.compile(r"(transformers|peft|torch\.nn)(\..*)?")
_DEVICE_MODULES = (torch.cuda, getattr(torch, "accelerator", None))  # they compute nothing, and vLLM patches them
_ARGUMENT_CLASSES = (torch.Tensor, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)
REGISTERED = ""  # the name of a held function that every forward pass may call


class Calls(NamedTuple):
    """Where a forward pass can begin."""

    classes: frozenset[type]  # of the modules
    held: frozenset[tuple[str, Any]]  # functions that a module holds itself, or that a registry gives it, by name


class Code:
    """What one set of `Calls` reaches. It holds as long as `is_current`."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.patch: str | None = None  # the name of a library's function that was replaced
        self._bindings: dict[tuple[int, str], tuple[Mapping[str, Any], str, object]] = {}
        self._members: dict[type, set[str]] = {}  # since a new one may hide what the class inherits
        self._functions: dict[types.FunctionType, types.CodeType] = {}
        self._waiting: list[types.FunctionType] = []
        self._own: list[types.FunctionType] = []
        self._names: set[str] = set()
        # A class from elsewhere, and its forward method, count by their whole files.
        own = [it for cls in calls.classes for it in (cls, cls.forward) if not _is_trusted(it.__module__)]  # type: ignore[attr-defined]
        self._own_modules = {it.__module__ for it in own}
        self._classes = {base for cls in (*calls.classes, *_ARGUMENT_CLASSES) for base in cls.__mro__[:-1]}
        self._reach({"forward", "__call__", REGISTERED})
        while self._waiting:
            self._follow(self._waiting.pop())

    @property
    def is_current(self) -> bool:
        is_bound_alike = all(scope.get(name) is was for scope, name, was in self._bindings.values())
        has_same_code = all(function.__code__ is was for function, was in self._functions.items())
        return is_bound_alike and has_same_code and all(vars(cls).keys() == was for cls, was in self._members.items())

    def own_code(self) -> list[str]:
        """Describe what code from elsewhere depends on besides its classes' files. Raises `Bypass` for a patch."""
        if self.patch:
            raise Bypass("hooks", f"{self.patch} was replaced, which may change what the model computes")
        described = set()
        for function in self._own:
            if module_of(function) not in self._own_modules:
                described.add(f"{function.__qualname__} {digest_code(function)}")
            described |= {f"{function.__qualname__} {name} {it}" for name, it in digest_data(function).items()}
        return sorted(described)

    def _reach(self, names: set[str]) -> None:
        """Take in the methods and held functions with these names, since any `x.name` may be one of them."""
        names = names - self._names
        self._names |= names
        for cls in self._classes:
            self._bind(cls, names)
        for name, function in self.calls.held:
            if name in names:
                is_own = not all(_is_trusted(module_of(layer)) for layer in _layers(function))
                if is_own and any(name in vars(cls) for cls in self._classes):
                    self.patch = f"the method {name} of a module"
                self._take(function, is_own=is_own)

    def _follow(self, function: types.FunctionType) -> None:
        names = {name for name in names_in(function.__code__) if not name.startswith("__")}
        self._reach(names)
        owners, seen, is_own = [sys.modules.get(module_of(function))], set(), function in self._own
        while owners:
            if (owner := owners.pop()) is not None and id(owner) not in seen:
                seen.add(id(owner))
                values = self._bind(owner, names) if is_own or _is_library(owner) else []
                owners += [it for it in values if issubclass(type(it), type | types.ModuleType)]

    def _bind(self, owner: Any, names: set[str]) -> list[Any]:
        """Record and check what a class or a Python module holds under these names, and return that."""
        scope, module, is_library = vars(owner), _home(owner), _is_library(owner)
        if (not is_library and _is_trusted(module)) or any(owner is it for it in _DEVICE_MODULES):
            return []
        if isinstance(owner, type):
            self._members.setdefault(owner, set(scope))
        for name in names & scope.keys():
            if (id(owner), name) in self._bindings or not _is_code(value := scope[name]):
                continue
            self._bindings[id(owner), name] = (scope, name, value)
            is_keyed_forward = name == "forward" and getattr(value, "__module__", None) in self._own_modules
            if is_library and not is_keyed_forward and _is_patch(owner, module, name, value):
                self.patch = f"{owner.__name__}.{name}"
            else:
                self._take(value, is_own=is_keyed_forward or not is_library)
        return [scope[name] for name in names & scope.keys()]

    def _take(self, value: Any, *, is_own: bool) -> None:
        for function in _layers(value):
            if not inspect.isfunction(function) or function in self._functions:
                continue
            module = module_of(function)
            if is_own and not _is_trusted(module):
                self._own.append(function)
                # Another installed package counts by the functions that are called, and not by all behind them.
                is_ours = module.partition(".")[0] in {it.partition(".")[0] for it in self._own_modules}
                if not is_ours and "-packages" in function.__code__.co_filename:
                    self._functions[function] = function.__code__
                    continue
            elif not _FOLLOWED.fullmatch(module):
                continue
            self._functions[function] = function.__code__
            self._waiting.append(function)


def _is_patch(owner: Any, module: str, name: str, value: Any) -> bool:
    """Whether what a library holds under this name is not what its source puts there."""
    layers, (path, source) = list(_layers(value)), _source(module)
    for package in {module_of(layer).partition(".")[0] for layer in layers} - _TRUSTED:
        if not re.search(rf"^\s*(from|import) {re.escape(package)}\b", source, re.MULTILINE):
            return True
    if isinstance(owner, type):
        is_defined = name == "forward" and owner is not torch.nn.Module and "def forward(" in source
    else:
        is_defined = f"\ndef {name}(" in source
    codes = [layer.__code__ for layer in layers if inspect.isfunction(layer)]
    is_another_function = inspect.isroutine(value) and not any(
        (code.co_filename, code.co_name) == (path, name) for code in codes
    )
    return is_defined and is_another_function


@functools.cache
def _source(module: str) -> tuple[str | None, str]:
    path = getattr(sys.modules.get(module), "__file__", None)
    return path, Path(path).read_text(encoding="utf-8") if path and path.endswith(".py") else ""


def _home(owner: Any) -> str:
    return str(owner.__module__ if isinstance(owner, type) else owner.__name__)


def _is_library(owner: Any) -> bool:
    return _home(owner).partition(".")[0] in VERSIONED


def _is_trusted(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _TRUSTED


def _is_code(value: object) -> bool:
    is_descriptor = issubclass(type(value), classmethod | property)
    return is_descriptor or (callable(value) and not issubclass(type(value), type | types.ModuleType))


def _layers(value: Any) -> Iterator[Any]:
    """A callable and all that it wraps."""
    waiting, seen = [value], set()
    while waiting:
        if id(layer := waiting.pop()) in seen or not _is_code(layer):
            continue
        seen.add(id(layer))
        yield layer
        if inspect.isfunction(layer):
            waiting += [vars(layer).get("__wrapped__"), *filter(inspect.isroutine, closure_of(layer).values())]
        elif isinstance(layer, types.MethodType | staticmethod | classmethod):
            waiting.append(layer.__func__)
        elif isinstance(layer, functools.partial | property):
            waiting.append(layer.func if isinstance(layer, functools.partial) else layer.fget)
        else:
            method = "forward" if issubclass(type(layer), torch.nn.Module) else "__call__"
            inner = (inspect.getattr_static(layer, name, None) for name in ("__wrapped__", method))
            waiting += filter(inspect.isfunction, inner)
