"""The simulated GPU itself: it keeps time, moves bytes late, and refuses as CUDA does."""

import ctypes

import numpy as np
import pytest

from kvoffload.errors import KVOffloadError
from kvoffload.transfer.driver import cuda_batch_copy
from kvoffload.units import GIB, MIB
from tests.simulated_gpu.device import INDEX

PAGE = 4096


def queue_copy(stream, target, source):
    cuda_batch_copy(INDEX)(*(np.array([it]) for it in (target.ctypes.data, source.ctypes.data, source.nbytes)), stream)


def test_a_copy_follows_the_event_it_waits_for_and_takes_the_time_of_the_bus(simulate):
    gpu, host, device = simulate(scale=1000, pin_rate=1e15), np.ones(MIB, np.uint8), np.zeros(MIB, np.uint8)
    stream, (began, ended) = gpu.Stream(), (gpu.Event(enable_timing=True) for _ in range(2))
    assert gpu.cudaHostRegister(host.ctypes.data, MIB, 1) == 0
    gpu.compute.launch(0.5)
    stream.wait_stream(gpu.compute)
    began.record(stream)
    queue_copy(stream, device, host)
    ended.record(stream)
    assert not ended.query() and not device.any()
    ended.synchronize()
    assert device.all() and began.elapsed_time(ended) == pytest.approx(1e3 * 1000 * MIB / 53e9, rel=0.01)
    assert stream.waited > 0 == gpu.compute.waited


def test_registrations_that_are_too_large_or_overlap_and_copies_across_two_are_refused(simulate):
    gpu, host, device = simulate(), np.ones(2 * PAGE, np.uint8), np.zeros(2 * PAGE, np.uint8)
    start = host.ctypes.data
    assert gpu.cudaHostRegister(1 << 46, 512 * GIB, 1) == 1
    assert [gpu.cudaHostRegister(start + offset, PAGE, 1) for offset in (0, PAGE, 1)] == [0, 0, 712]
    with pytest.raises(KVOffloadError, match=r"CUDA error 1$"):
        queue_copy(gpu.compute, device, host)
    queue_copy(gpu.compute, device[PAGE:], host[PAGE:])
    gpu.compute.synchronize()
    assert device.sum() == device[PAGE:].sum() == PAGE
    assert [gpu.cudaHostUnregister(start) for _ in range(2)] == [0, 713]


def test_a_batch_is_refused_on_the_default_stream(simulate):
    simulate()
    default = type("Stream", (), {"cuda_stream": ctypes.c_void_p()})
    with pytest.raises(KVOffloadError, match=r"CUDA error 1$"):
        queue_copy(default, np.zeros(8, np.uint8), np.ones(8, np.uint8))


def test_a_batch_ends_the_context_where_pinned_memory_has_another_address_on_the_device(simulate):
    gpu, host, device = simulate(can_use_host_pointer=False), np.ones(PAGE, np.uint8), np.zeros(PAGE, np.uint8)
    gpu.cudaHostRegister(host.ctypes.data, PAGE, 1)
    for call in (lambda: gpu.copy_batch([device.ctypes.data], [host.ctypes.data], [PAGE]), gpu.compute.synchronize):
        with pytest.raises(RuntimeError, match="CUDA error 700"):
            call()
