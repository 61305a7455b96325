"""Many copies between host and device in one call of the CUDA driver, which has had it since 12.8."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvoffload.errors import KVOffloadError

Addresses = NDArray[np.int64]
BatchCopy = Callable[[Addresses, Addresses, Addresses, Any], None]
"""Takes targets, sources, sizes and a torch stream. The copies come in the stream's order, and in none among them."""

_API_VERSION = 12080  # later ones have a call of the same name with other arguments
_READ_IN_STREAM_ORDER = 1


class _Attributes(ctypes.Structure):
    """CUmemcpyAttributes."""

    _fields_ = (("source_access_order", c_uint), ("location_hints", c_int * 4), ("flags", c_uint))


_Signature = ctypes.CFUNCTYPE(
    c_int, *[c_void_p] * 3, c_size_t, POINTER(_Attributes), POINTER(c_size_t), c_size_t, POINTER(c_size_t), c_void_p
)


def cuda_batch_copy(library: str = "libcuda.so.1") -> BatchCopy:
    """Raises if there is no such driver, or if it is too old."""
    found = c_void_p()
    status = ctypes.CDLL(library).cuGetProcAddress(b"cuMemcpyBatchAsync", byref(found), _API_VERSION, c_uint64(0))
    if status or not found.value:
        raise KVOffloadError("this driver has no cuMemcpyBatchAsync, which needs CUDA 12.8")
    call = _Signature(found.value)

    def copy(targets: Addresses, sources: Addresses, sizes: Addresses, stream: Any) -> None:
        lists = [np.ascontiguousarray(values, np.int64) for values in (targets, sources, sizes)]
        attributes, first, failed = _Attributes(_READ_IN_STREAM_ORDER), c_size_t(0), c_size_t(0)
        addresses = (values.ctypes.data for values in lists)
        if status := call(*addresses, lists[0].size, attributes, first, 1, failed, stream.cuda_stream):
            raise KVOffloadError(f"cuMemcpyBatchAsync failed with CUDA error {status}")

    return copy
