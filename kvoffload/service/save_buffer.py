"""`Buffer`: the staging that a caller fills for a save."""

import weakref

from kvoffload.errors import KVOffloadError
from kvoffload.transfer.host import Bytes, HostBlocks


class Buffer:
    """Staging for one save. Fill `array`, of shape [blocks, block_bytes], and submit it once, or just let go of it."""

    def __init__(self, blocks: HostBlocks) -> None:
        array = blocks.rows(writable=True)
        self._held: tuple[HostBlocks, Bytes] | None = (blocks, array)
        self._views = weakref.ref(array.base)  # alive while any array, memoryview or tensor over the bytes is

    @property
    def array(self) -> Bytes:
        if self._held is None:
            raise KVOffloadError("this buffer was already submitted")
        return self._held[1]

    def _hand_over(self, start: int) -> HostBlocks:
        """The bytes, as a chain's blocks from `start` on."""
        self.array.flags.writeable = False
        assert self._held
        blocks, self._held = self._held[0], None
        return HostBlocks(start, start + len(blocks), blocks.block_bytes, blocks.address, blocks.owner)

    def _is_exposed(self) -> bool:
        """Whether the caller can still reach the bytes after handing them over."""
        return self._views() is not None
