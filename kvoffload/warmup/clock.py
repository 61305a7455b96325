"""A job's deadline, which every wait in it obeys."""

import math
import threading
import time


class OutOfTime(Exception):
    """The deadline has passed, or the job was stopped."""


class Clock:
    def __init__(self, seconds: float | None = None) -> None:
        self._ends = math.inf if seconds is None else time.monotonic() + seconds
        self._stopped = threading.Event()

    @property
    def is_up(self) -> bool:
        return self._stopped.is_set() or time.monotonic() >= self._ends

    @property
    def remaining(self) -> float:
        return 0.0 if self.is_up else self._ends - time.monotonic()

    def stop(self) -> None:
        self._stopped.set()

    def left(self, at_most: float) -> float:
        """Return the seconds that a wait may take. Raises `OutOfTime` if there are none."""
        if self.is_up:
            raise OutOfTime
        return max(0.001, min(at_most, self.remaining))

    def sleep(self, seconds: float) -> None:
        self._stopped.wait(self.left(seconds))
        self.left(0)
