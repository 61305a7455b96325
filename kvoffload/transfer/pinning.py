"""Page-locks host memory in place, so that a GPU copies to and from it without a bounce buffer."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger("kvoffload.transfer")

PCI_DEVICES = Path("/sys/bus/pci/devices")
_PORTABLE = 1  # cudaHostRegisterPortable: locked for every device, not only the current one


def pin(array: NDArray[np.uint8]) -> Callable[[], None]:
    """Page-lock a contiguous array, and return the call that undoes it. Make that call before freeing the memory.

    A process that has not used a GPU is left alone: registering would create a device context in a scheduler or a
    command. A refusal by the driver is logged and costs only speed. Pages that were never touched are placed on
    the NUMA node of the current GPU.
    """
    torch = sys.modules.get("torch")
    if torch is None or not array.nbytes or not torch.cuda.is_initialized():
        return lambda: None
    runtime = torch.cuda.cudart()
    locked = [array.ctypes.data]  # not the array: a reference to it would keep its mmap from closing

    def succeeded(status: int) -> bool:
        if int(status):
            # CUDA reports a failed call again at the next kernel launch. Let that launch be ours, not the engine's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device="cuda")
        return not int(status)

    def unpin() -> None:
        if locked:
            succeeded(runtime.cudaHostUnregister(locked.pop()))

    with _on_cores(_cores_near_gpu(torch)):
        status = runtime.cudaHostRegister(locked[0], array.nbytes, _PORTABLE)
    if not succeeded(status):
        locked.clear()
        logger.warning(
            "Could not page-lock %d MiB of host memory (CUDA error %d), so copies to and from the GPU will be slower. "
            "Lower ram_size, or raise the limit on locked memory.",
            array.nbytes >> 20,
            int(status),
        )
    return unpin


def _cores_near_gpu(torch: Any) -> set[int]:
    """Empty where the system does not say."""
    try:
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        mask = int((PCI_DEVICES / address / "local_cpus").read_text().replace(",", ""), 16)
    except (OSError, ValueError, AttributeError):
        return set()
    return {core for core in range(mask.bit_length()) if mask >> core & 1}


@contextlib.contextmanager
def _on_cores(cores: set[int]) -> Iterator[None]:
    """Linux places a page near the thread that first touches it. Containers often forbid asking for a node outright."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed & cores or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
