"""`Buffer`: the staging that a caller fills for a save."""

import weakref

import numpy as np

from kvoffload.errors import KVOffloadError
from kvoffload.transfer.host import Bytes, HostBlocks, ScatteredBlocks


class Buffer:
    """Staging for one save. Fill `array`, of shape [blocks, block_bytes], and submit it once, or just let go of it."""

    def __init__(self, slots: ScatteredBlocks) -> None:
        # Slots that are no neighbours cannot be one array, so they are filled from another when it is submitted.
        blocks = slots.pieces[0]
        if len(slots.pieces) > 1:
            blocks = HostBlocks.of(0, np.empty((len(slots), slots.block_bytes), np.uint8))
        array = blocks.rows(writable=True)
        self._held: tuple[ScatteredBlocks, HostBlocks, Bytes] | None = (slots, blocks, array)
        self._views = weakref.ref(array.base)  # alive while any array, memoryview or tensor over the bytes is

    @property
    def array(self) -> Bytes:
        if self._held is None:
            raise KVOffloadError("this buffer was already submitted")
        return self._held[2]

    def _hand_over(self, start: int) -> tuple[ScatteredBlocks, HostBlocks]:
        """Return the slots, as a chain's blocks from `start` on, and the memory that the caller fills."""
        self.array.flags.writeable = False
        assert self._held
        (slots, filled, _), self._held = self._held, None
        moved = [
            HostBlocks(it.start + start, it.stop + start, it.block_bytes, it.address, it.owner) for it in slots.pieces
        ]
        return ScatteredBlocks(moved), filled

    def _is_exposed(self) -> bool:
        """Whether the caller can still reach the bytes after handing them over."""
        return self._views() is not None
