"""Has the interpreter hand over the GIL promptly while a request waits for a load.

A thread that wants the GIL back from a busy one waits for the switch interval, 5 ms by default. A load wants it several
times for each pack, and holds it for microseconds. So the engine's loop loses no more time to it this way, only sooner.
"""

import os
import sys
import threading

PROMPT_SECONDS = 0.0001


class _PromptSwitching:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal's handler may close a store
        self._users: set[object] = set()
        self._usual = self._ours = sys.getswitchinterval()

    def begin(self, user: object) -> None:
        with self._lock:
            if not self._users:
                self._usual = sys.getswitchinterval()
                _set_interval(min(self._usual, PROMPT_SECONDS))
                self._ours = sys.getswitchinterval()
            self._users.add(user)

    def end(self, user: object) -> None:
        with self._lock:
            if len(self._users) == 1 and user in self._users:
                self._restore()
            self._users.discard(user)

    def forget_after_fork(self) -> None:
        if self._users:
            self._restore()
        self._lock, self._users = threading.RLock(), set()

    def _restore(self) -> None:
        if sys.getswitchinterval() == self._ours:  # or the program has set one of its own meanwhile
            _set_interval(self._usual)


def _set_interval(seconds: float) -> None:
    """CPython cuts it down to whole microseconds, so what it reported could come back as one less."""
    sys.setswitchinterval(seconds + 0.5e-6)


prompt_switching = _PromptSwitching()
os.register_at_fork(after_in_child=prompt_switching.forget_after_fork)
