"""What a node remembers of the shared tier. Others change it without a word, so nothing is remembered for long."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    def __init__(self, capacity: int, seconds: float) -> None:
        self._capacity, self._seconds = capacity, seconds
        self._items: OrderedDict[Hashable, tuple[float, _Value]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Value | None:
        item = self._items.get(key)
        return item[1] if item and time.monotonic() < item[0] else None

    def put(self, key: Hashable, value: _Value) -> None:
        with self._lock:
            self._items[key] = (time.monotonic() + self._seconds, value)
            self._items.move_to_end(key)
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._items.pop(key, None)

    def values(self) -> list[_Value]:
        """The expired ones too."""
        with self._lock:
            return [value for _, value in self._items.values()]

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
