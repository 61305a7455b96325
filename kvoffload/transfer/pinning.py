"""Page-locks host memory in place, so that a GPU copies to and from it without a bounce buffer."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvoffload.transfer.driver import beside_graph_capture

logger = logging.getLogger("kvoffload.transfer")

PCI_DEVICES = Path("/sys/bus/pci/devices")
_PORTABLE = 1  # cudaHostRegisterPortable: locked for every device, not only the current one

_gpu: tuple[Any, int] | None = None  # as `note_gpu` was told


def note_gpu(cuda: Any, index: int) -> None:
    """Name the GPU that this process copies to, since a new thread starts on device 0. `cuda` is as `torch.cuda`."""
    global _gpu
    _gpu = cuda, index


Pinner = Callable[[NDArray[np.uint8]], Callable[[], None]]


def pinner() -> Pinner | None:
    """Return `pin` for the calling thread's GPU, to be called on any thread. None if this process has used no GPU."""
    return functools.partial(pin, gpu=gpu) if (gpu := _gpu or _current_gpu()) else None


def pin(array: NDArray[np.uint8], gpu: tuple[Any, int] | None = None) -> Callable[[], None]:
    """Page-lock a contiguous array, and return the call that undoes it. Make that call before freeing the memory.

    Any thread may do either once a `Copier` exists. Until then, the calling thread's device counts. A process that has
    not used a GPU is left alone: registering would create a device context in a scheduler or a command. A refusal by
    the driver is logged and costs only speed. Pages that were never touched are placed on the GPU's NUMA node.

    It takes 0.1 s for each GB, in which the driver holds up the engine's launches. No copy may span two such arrays.
    """
    if not (array.nbytes and (gpu := gpu or _gpu or _current_gpu())):
        return lambda: None
    cuda, index = gpu
    locked = [array.ctypes.data]  # not the array: a reference to it would keep its mmap from closing

    def call(name: str, *arguments: int) -> int:
        with cuda.device(index), beside_graph_capture():
            if status := int(getattr(cuda.cudart(), name)(*arguments)):
                # CUDA reports a failed call again at the thread's next launch. Let that be ours, not the engine's.
                with contextlib.suppress(RuntimeError, AssertionError):  # which a torch without CUDA raises
                    sys.modules["torch"].ones(1, device="cuda")
        return status

    def unpin() -> None:
        if locked:
            call("cudaHostUnregister", locked.pop())

    with _on_cores(_cores_near_gpu(cuda, index)):
        status = call("cudaHostRegister", locked[0], array.nbytes, _PORTABLE)
    if status:
        locked.clear()
        logger.warning(
            "Could not page-lock %d MiB of host memory (CUDA error %d), so copies to and from the GPU will be slower. "
            "Lower ram_size, or raise the limit on locked memory.",
            array.nbytes >> 20,
            status,
        )
    return unpin


def _current_gpu() -> tuple[Any, int] | None:
    torch = sys.modules.get("torch")
    return (torch.cuda, torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else None


def _cores_near_gpu(cuda: Any, index: int) -> set[int]:
    """Empty where the system does not say."""
    try:
        gpu = cuda.get_device_properties(index)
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
