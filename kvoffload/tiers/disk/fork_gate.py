"""Keeps threads out of LMDB while the process forks.

A child must close the environments that it inherits before it can open them again, and py-lmdb's `close` waits for
every call that was under way.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

_FORK_SECONDS = 1.0  # that a fork waits, after which its child cannot use the disk tier
_POLL_SECONDS = 0.0005


class ForkGate:
    """Keeps a fork and threads in LMDB apart. The GIL orders its steps, since a child could inherit a held lock."""

    def __init__(self) -> None:
        self._inside: list[int] = []  # threads, once for each time that they have passed
        self._forking: list[int] = []
        self._was_empty = True

    @contextlib.contextmanager
    def passed(self) -> Iterator[None]:
        thread, inside = threading.get_ident(), self._inside
        is_free = thread in inside or thread in self._forking
        inside.append(thread)
        try:
            while self._forking and not is_free:
                inside.remove(thread)
                try:
                    time.sleep(_POLL_SECONDS)
                finally:
                    inside.append(thread)
            yield
        finally:
            inside.remove(thread)

    def close(self) -> None:
        self._forking.append(thread := threading.get_ident())
        deadline = time.monotonic() + _FORK_SECONDS
        while (others := set(self._inside) - {thread}) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._was_empty = not others

    def open(self) -> None:
        self._forking.remove(threading.get_ident())

    def reset_in_child(self) -> bool:
        """Return whether no other thread was in LMDB at the fork."""
        self._inside, self._forking = [], []
        return self._was_empty


fork_gate = ForkGate()
