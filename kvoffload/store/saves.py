"""`Buffer`: the staging that a caller fills for a save."""

import weakref
from collections.abc import Callable

from kvoffload.errors import KVOffloadError
from kvoffload.store.format.buffers import Bytes


class Buffer:
    """Staging for one save. Fill `array`, of shape [blocks, block_bytes], and submit it once, or just let go of it."""

    def __init__(self, array: Bytes, give_back: Callable[[], None]) -> None:
        self._array: Bytes | None = array
        self._give_back = weakref.finalize(self, give_back)

    @property
    def array(self) -> Bytes:
        if self._array is None:
            raise KVOffloadError("this buffer was already submitted")
        return self._array

    def _hand_over(self) -> tuple[Bytes, Callable[[], object]]:
        array, self._array = self.array, None
        array.flags.writeable = False  # it goes on into the RAM tier, which does not check it again
        return array, self._give_back
