"""Reads the bytes of KV as numbers."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvoffload.keys import Namespace

Values = NDArray[np.floating[Any]]


def true_dtype(namespace: Namespace, dtype: str) -> str:
    """vLLM keeps 8-bit floats in tensors of plain bytes."""
    cache = namespace.traits.get("cache")
    named = cache.get("cache_dtype") if isinstance(cache, dict) and dtype == "uint8" else None
    known = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
    return known.get(str(named), dtype)


def as_values(data: NDArray[np.uint8], dtype: str) -> Values:
    """8-bit floats come up to a common factor, which a relative error does not see."""
    if dtype.startswith("float8"):
        return np.asarray(_float8_table(dtype).take(data))
    if dtype == "bfloat16":
        return np.asarray((data.view("<u2").astype("<u4") << 16).view("<f4"))
    return data.view(dtype).astype(np.float64 if dtype == "float64" else np.float32)


@functools.cache
def _float8_table(dtype: str) -> Values:
    mantissa_bits, codes = (2 if "e5m2" in dtype else 3), np.arange(256)
    exponent, mantissa = (codes & 127) >> mantissa_bits, codes % 2**mantissa_bits
    size = np.where(exponent, (mantissa + 2**mantissa_bits) * 2.0 ** (exponent - 1), mantissa)
    return np.asarray(np.where(codes < 128, size, -size), np.float32)
