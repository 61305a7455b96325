"""Digests of Python functions that no library's version stands for, equal in every process."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from kvoffload.keys.media import hash_media

_DEEPEST = 3  # of containers within containers


def digest_code(function: types.FunctionType) -> str:
    return hash_media(_bytecode(function.__code__).encode())


def digest_data(function: types.FunctionType) -> dict[str, str]:
    """Digest the numbers and tensors that a function reads from its module and its closure, by their names."""
    read = {name: function.__globals__.get(name) for name in names_in(function.__code__)} | closure_of(function)
    found = {name: list(_data_in(value, _DEEPEST)) for name, value in read.items()}
    return {name: hash_media(data) for name, data in found.items() if data}


def names_in(code: types.CodeType) -> set[str]:
    """The global names and attributes that some code uses, that of its inner functions included."""
    return set(code.co_names).union(*map(names_in, _inner_code(code)))


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return found


def _data_in(value: object, depth: int) -> Iterator[object]:
    if isinstance(value, int | float):
        yield repr(value).encode()
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in list(value.values() if isinstance(value, Mapping) else value):
            yield from _data_in(item, depth - 1)


def _inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    return (it for it in code.co_consts if isinstance(it, types.CodeType))


def _bytecode(code: types.CodeType) -> str:
    """Code as text that holds no path, address or order of a set."""
    plain = (it for it in code.co_consts if not isinstance(it, types.CodeType))
    constants = [sorted(map(repr, it)) if isinstance(it, frozenset) else it for it in plain]
    return ascii((code.co_code, code.co_names, constants, list(map(_bytecode, _inner_code(code)))))
