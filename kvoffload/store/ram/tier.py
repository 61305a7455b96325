"""The RAM tier: verified blocks of recently used packs, in the same arena as staging."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from kvoffload.store.format.buffers import Bytes
from kvoffload.store.format.header import round_up
from kvoffload.store.ram.arena import Arena


@dataclass(frozen=True)
class _Slot:
    first: int
    blocks: Bytes
    size: int


class RamTier:
    """Slots go by pack id, which is never used twice, and are reached only through the index.

    So a slot can never answer for another key, and what was evicted or purged from disk is not served from here.
    """

    def __init__(self, arena: Arena, capacity: int) -> None:
        self.arena, self.capacity, self.used = arena, capacity, 0
        self._slots: OrderedDict[str, _Slot] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, pack_id: str, first: int, stop: int) -> Bytes | None:
        """The blocks at these positions of the pack, if all of them are here."""
        with self._lock:
            slot = self._slots.get(pack_id)
            if slot is None or first < slot.first or stop > slot.first + len(slot.blocks):
                return None
            self._slots.move_to_end(pack_id)
            return slot.blocks[first - slot.first : stop - slot.first]

    def put(self, pack_id: str, first: int, blocks: Bytes) -> None:
        """Takes over an arena buffer, which nobody may write again."""
        size = round_up(getattr(blocks.base, "nbytes", blocks.nbytes))
        if size > self.capacity or not len(blocks):
            return
        with self._lock:
            if replaced := self._slots.pop(pack_id, None):
                self.used -= replaced.size
            self._slots[pack_id] = _Slot(first, blocks, size)
            self.used += size
            while self.used > self.capacity:
                self._evict()

    def holds(self, pack_id: str) -> bool:
        return pack_id in self._slots

    def offer(self, pack_id: str, blocks: Bytes) -> bool:
        """As `put` from the pack's start, but it displaces nothing and is the next to go. False if there is no room."""
        size = round_up(getattr(blocks.base, "nbytes", blocks.nbytes))
        with self._lock:
            if self.used + size > self.capacity:
                return False
            if pack_id not in self._slots:
                self._slots[pack_id] = _Slot(0, blocks, size)
                self._slots.move_to_end(pack_id, last=False)
                self.used += size
            return True

    def allocate(self, size: int) -> Bytes | None:
        """Staging from the arena, for which cached blocks give way."""
        while (array := self.arena.take(size)) is None:
            with self._lock:
                if not self._slots or size > self.arena.size:
                    return None
                self._evict()
        return array

    def clear(self) -> None:
        with self._lock:
            self._slots.clear()
            self.used = 0

    def _evict(self) -> None:
        self.used -= self._slots.popitem(last=False)[1].size
