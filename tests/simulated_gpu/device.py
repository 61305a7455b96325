"""`SimulatedGpu`, which stands where `torch.cuda` would, over the stand-in driver. Its tensors are the CPU's."""

import contextlib
import ctypes
import functools
import importlib.metadata
import subprocess
import threading
import types
from collections import Counter
from ctypes import byref, c_double, c_float, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kvoffload.transfer import driver, pinning
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from tests.rig.forks import scratch
from tests.rig.once import once

INDEX = 1  # of the device, as in driver.c
KERNEL_RATE = 1e12  # bytes a second, of a gather or a scatter
_NOT_READY = 600
_COUNTS = "batches pieces longest_batch to_device_bytes to_host_bytes pageable_bytes pinned_bytes refusals"


class Traits(NamedTuple):
    """An H200 on PCIe 5. docs/benchmarks.md says where each figure is from."""

    scale: float = 1  # the bytes that each real one stands for
    bus_rate: float = 53e9
    pageable_rate: float = 10e9
    piece_seconds: float = 0.25e-6  # of the bus, for each copy in a batch
    submit_seconds: float = 0.5e-6  # of the caller's thread, for each of them
    pin_rate: float = 10e9
    driver_version: int = 13000
    can_use_host_pointer: bool = True  # not on WSL2


@once
def built_driver():
    """Compile the stand-in against the `cuda.h` in NVIDIA's runtime wheel, and return the library's path."""
    header = next(it for it in importlib.metadata.files("nvidia-cuda-runtime") if it.name == "cuda.h")
    library, flags = scratch() / "libcuda-stand-in.so", ["-O2", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    source = Path(__file__).with_name("driver.c")
    subprocess.run(
        ["cc", *flags, "-Wl,-Bsymbolic", f"-I{header.locate().parent}", "-o", library, source, "-lm"], check=True
    )
    return str(library)


def _check(status):
    if status:
        raise RuntimeError(f"CUDA error {status}")


def _lists(*arrays):
    return [np.ascontiguousarray(it, np.int64).ctypes for it in arrays]


class _Stream:
    def __init__(self, gpu, device=None, priority=0):
        self._gpu, self._state = gpu, (c_double * 3)()
        self.cuda_stream = ctypes.addressof(self._state)

    @property
    def waited(self):
        """The seconds for which its work has waited for other streams."""
        return self._state[2]

    def launch(self, seconds, targets=(), sources=(), sizes=()):
        """Queue a kernel that takes this long and makes these copies."""
        count = c_size_t(np.size(sizes))
        _check(self._gpu.quick.sim_launch(self._state, c_double(seconds), *_lists(targets, sources, sizes), count))

    def wait_event(self, event):
        _check(self._gpu.quick.cuStreamWaitEvent(self._state, event.state, 0))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self):
        (event := self._gpu.Event()).record(self)
        return event

    def synchronize(self):
        _check(self._gpu.blocking.cuStreamSynchronize(self._state))


class _Event:
    def __init__(self, gpu, enable_timing=False, blocking=False):
        self._gpu, self._is_timed, self.state = gpu, enable_timing, (c_double * 1)()

    def record(self, stream):
        _check(self._gpu.quick.cuEventRecord(self.state, c_void_p(stream.cuda_stream)))

    def query(self):
        self._gpu.note_call()
        status = self._gpu.quick.cuEventQuery(self.state)
        _check(status != _NOT_READY and status)
        return not status

    def synchronize(self):
        self._gpu.note_call()
        _check(self._gpu.blocking.cuEventSynchronize(self.state))

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        _check(self._gpu.quick.cuEventElapsedTime_v2(byref(milliseconds := c_float()), self.state, end.state))
        return milliseconds.value


class _QueuedCopies(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.Tensor.copy_:
            return func(*args, **kwargs or {})
        target, source = args
        arguments = (target.data_ptr(), source.data_ptr(), target.nbytes, self._gpu.current_stream().cuda_stream)
        _check(self._gpu.blocking.cuMemcpyAsync(*map(c_void_p, arguments)))
        return target


class SimulatedGpu:
    """The process's one device. Making another resets it."""

    def __init__(self, traits=None, library=None):
        self.traits, self.library = traits or Traits(), library or built_driver()
        # As in torch, only the calls that may take long let go of the GIL.
        self.quick, self.blocking = ctypes.PyDLL(self.library), ctypes.CDLL(self.library)
        self.blocking.sim_reset()
        (c_double * len(self.traits)).in_dll(self.quick, "sim_traits")[:] = self.traits
        self.Stream, self.Event = functools.partial(_Stream, self), functools.partial(_Event, self)
        self.compute = self.Stream()
        self._stray_calls, self._thread = 0, threading.local()
        self._thread.device = INDEX

    def install(self, replace=setattr):
        """Have every `Copier` of this process, and `pin`, take this for their device."""
        replace(Copier, "__init__", functools.partialmethod(Copier.__init__, backend=self))
        replace(driver, "LIBRARY", self.library)
        replace(pinning, "_gpu", (self, INDEX))
        replace(PagedKV, "gather", lambda *arguments: self._move_pages(*arguments, into_pages=False))
        replace(PagedKV, "scatter", lambda *arguments: self._move_pages(*arguments, into_pages=True))
        return self

    def counts(self):
        """What the driver has seen. `stray_calls` were made on device 0, and would have created a context there."""
        values = (c_double * len(_COUNTS.split())).in_dll(self.quick, "sim_counts")
        own = {"stray_calls": self._stray_calls, "compute_waited": self.compute.waited}
        return Counter(dict(zip(_COUNTS.split(), values, strict=True)) | own)

    @contextlib.contextmanager
    def capturing(self):
        """As while some thread captures a CUDA graph."""
        flag = c_int.in_dll(self.quick, "sim_is_capturing")
        flag.value = True
        try:
            yield
        finally:
            flag.value = False

    def copy_batch(self, targets, sources, sizes):
        """Queue copies on the current stream, as vLLM's own kernel does."""
        _check(self.quick.cuGetProcAddress(b"cuMemcpyBatchAsync", byref(found := c_void_p()), 13000, c_size_t(0)))
        in_stream_order, first, stream = (c_int * 6)(1), c_size_t(0), self.current_stream().cuda_stream
        call = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 8)(found.value)
        _check(call(*_lists(targets, sources, sizes), len(sizes), in_stream_order, byref(first), 1, stream))

    def note_call(self):
        self._stray_calls += self.current_device() != INDEX

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def device(self, device):
        return self._setting("device", device if isinstance(device, int) else INDEX, self.current_device())

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.compute)

    @contextlib.contextmanager
    def stream(self, stream):
        with self._setting("stream", stream, self.current_stream()), _QueuedCopies(self):
            yield

    def get_device_properties(self, device):
        return types.SimpleNamespace(pci_domain_id=0, pci_bus_id=0x3A + device, pci_device_id=0)

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, flags):
        self.note_call()
        return self.blocking.cuMemHostRegister_v2(c_void_p(address), c_size_t(size), flags)

    def cudaHostUnregister(self, address):
        self.note_call()
        return self.blocking.cuMemHostUnregister(c_void_p(address))

    @contextlib.contextmanager
    def _setting(self, name, value, previous):
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            setattr(self._thread, name, previous)

    def _move_pages(self, pages, ids, packed, *, into_pages):
        """torch's indexing kernel, over the views and the index that the production code gives it."""
        for region in pages.regions:
            rows, slots = region.rows, region.within(packed, ids.size)
            starts = region.index(ids.reshape(-1)).numpy().reshape(-1, 1) * rows.stride(0) * rows.itemsize
            sides = (starts + _addresses(rows[0])).ravel(), _addresses(slots)
            sizes = np.full(len(sides[0]), rows.shape[-1] * rows.itemsize)
            seconds = self.traits.scale * slots.nbytes / KERNEL_RATE
            self.current_stream().launch(seconds, *(sides if into_pages else sides[::-1]), sizes)


def _addresses(view):
    """Of each of a tensor's innermost rows, which are contiguous."""
    steps = (np.arange(size) * view.stride(axis) * view.itemsize for axis, size in enumerate(view.shape[:-1]))
    return np.ravel(sum(np.ix_(*steps), view.data_ptr()))
