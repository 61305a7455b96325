"""Lets the threads that answer clients go before the one that writes to the disk.

Python hands the GIL to a waiting thread only after the holder has kept it for a whole switch interval. The writer lets
go of it for a microsecond at each call to the index, so it would keep a lookup waiting for as long as its group takes,
and wake that thread in vain at each call. So it steps aside of its own accord, between packs.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LOOKS = 0.0002
_MOST_SECONDS = 0.02  # of one wait. The writer then goes on for as long, so that it is never starved.


class RightOfWay:
    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` says whether a client is waiting. Call `offer_back` whenever that may have ended."""
        self._is_wanted, self._changed = is_wanted, threading.Condition()
        self._look_at = 0.0

    def give(self) -> None:
        """Wait while a client does."""
        if time.monotonic() >= self._look_at:
            with self._changed:
                has_ended = self._changed.wait_for(lambda: not self._is_wanted(), _MOST_SECONDS)
            self._look_at = time.monotonic() + (_SECONDS_BETWEEN_LOOKS if has_ended else _MOST_SECONDS)

    def offer_back(self) -> None:
        with self._changed:
            if not self._is_wanted():
                self._changed.notify_all()


_of_process: RightOfWay | None = None  # as the GIL is. Only a service has one.


def establish(right: RightOfWay | None) -> None:
    global _of_process
    _of_process = right


def giving_way(items: Iterable[_Item]) -> Iterator[_Item]:
    """Yield the items of some background work, and give way before each. Hold no lock that a lookup needs."""
    for item in items:
        give_way()
        yield item


def give_way() -> None:
    if _of_process:
        _of_process.give()
