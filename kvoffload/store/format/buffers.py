"""Arrays of bytes."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvoffload.store.format.header import PAGE_BYTES

Bytes: TypeAlias = NDArray[np.uint8]


def aligned_bytes(size: int) -> Bytes:
    """Page-aligned bytes from the heap, as direct I/O needs them."""
    room = np.empty(size + PAGE_BYTES, np.uint8)
    start = -room.ctypes.data % PAGE_BYTES
    return room[start : start + size]
