"""Arrays of bytes."""

import numpy as np

from kvoffload.format.header import PAGE_BYTES
from kvoffload.transfer.host import Bytes

__all__ = ["Bytes", "aligned_bytes"]


def aligned_bytes(size: int) -> Bytes:
    """Page-aligned bytes from the heap, as direct I/O needs them."""
    room = np.empty(size + PAGE_BYTES, np.uint8)
    start = -room.ctypes.data % PAGE_BYTES
    return room[start : start + size]
