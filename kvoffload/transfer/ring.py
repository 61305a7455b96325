"""The device memory that saves pass through on their way to the host."""

from collections import deque
from typing import Any

import torch

from kvoffload.transfer.paged import WIDEST_WORD


class Ring:
    """Hands out its bytes in turn. All copies out of it are on one stream, so an event covers those before it."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.size, self._memory = len(memory), memory
        self._start = self._head = 0  # of the last claim and the next; they count on past the ring's end
        self._leaving: deque[tuple[int, Any]] = deque()  # (start, event of its copy to the host), oldest first
        self._overtaken: Any = None  # the event of the last copy whose bytes were handed out again

    def claim(self, nbytes: int) -> tuple[torch.Tensor, Any]:
        """Return the next bytes and, if they may still hold an earlier save, the event after which they do not."""
        start = self._head
        if start % self.size + nbytes > self.size:
            start += -start % self.size
        self._start, self._head = start, aligned(start + nbytes)
        while self._leaving and self._leaving[0][0] + self.size < start + nbytes:
            self._overtaken = self._leaving.popleft()[1]
        if self._overtaken and self._overtaken.query():
            self._overtaken = None
        return self._memory.narrow(0, start % self.size, nbytes), self._overtaken

    def release_after(self, event: Any) -> None:
        """Name the end of the copy that takes the last claim's bytes to the host."""
        self._leaving.append((self._start, event))


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % WIDEST_WORD
