"""The calls of the CUDA driver that torch lacks. One makes many copies between host and device, since CUDA 12.8."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvoffload.errors import KVOffloadError

Addresses = NDArray[np.int64]
BatchCopy = Callable[[Addresses, Addresses, Addresses, Any], None]
"""Takes targets, sources, sizes and a torch stream. The copies come in the stream's order, and in none among them."""

LIBRARY = "libcuda.so.1"
_API_VERSION = 12080  # later ones have a call of the same name with other arguments
_READ_IN_STREAM_ORDER = 1
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
_CAPTURE_MODE_RELAXED = 2


class _Attributes(ctypes.Structure):
    """CUmemcpyAttributes."""

    _fields_ = (("source_access_order", c_uint), ("location_hints", c_int * 4), ("flags", c_uint))


_Signature = ctypes.CFUNCTYPE(
    c_int, *[c_void_p] * 3, c_size_t, POINTER(_Attributes), POINTER(c_size_t), c_size_t, POINTER(c_size_t), c_void_p
)


def cuda_batch_copy(device_index: int) -> BatchCopy:
    """Raises if there is no such driver, if it is too old, or if the call is not safe on this device."""
    library, found, device, is_safe = ctypes.CDLL(LIBRARY), c_void_p(), c_int(), c_int()
    if library.cuGetProcAddress(b"cuMemcpyBatchAsync", byref(found), _API_VERSION, c_uint64(0)) or not found.value:
        raise KVOffloadError("this driver has no cuMemcpyBatchAsync, which needs CUDA 12.8")
    # Without this, as on WSL2, a batch that touches pinned memory ends the context, so it must not even be tried.
    if not library.cuDeviceGet(byref(device), device_index):
        library.cuDeviceGetAttribute(byref(is_safe), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device)
    if not is_safe.value:
        raise KVOffloadError("this device cannot reach pinned memory by its host address")
    call = _Signature(found.value)

    def copy(targets: Addresses, sources: Addresses, sizes: Addresses, stream: Any) -> None:
        lists = [np.ascontiguousarray(values, np.int64) for values in (targets, sources, sizes)]
        attributes, first, failed = _Attributes(_READ_IN_STREAM_ORDER), c_size_t(0), c_size_t(0)
        addresses = (values.ctypes.data for values in lists)
        if status := call(*addresses, lists[0].size, attributes, first, 1, failed, stream.cuda_stream):
            raise KVOffloadError(f"cuMemcpyBatchAsync failed with CUDA error {status}")

    return copy


@contextlib.contextmanager
def beside_graph_capture() -> Iterator[None]:
    """Let this thread pin memory while another captures a CUDA graph. Otherwise both would fail."""
    try:
        exchange = ctypes.CDLL(LIBRARY).cuThreadExchangeStreamCaptureMode
    except OSError:  # as on ROCm
        yield
        return
    exchange(byref(mode := c_int(_CAPTURE_MODE_RELAXED)))
    try:
        yield
    finally:
        exchange(byref(mode))
