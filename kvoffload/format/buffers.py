"""Arrays of bytes."""

from kvoffload.transfer.host import Bytes, aligned_bytes

__all__ = ["Bytes", "aligned_bytes"]
