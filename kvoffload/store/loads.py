"""`Load`: what a caller holds of a load under way."""

import threading
import time
from collections.abc import Callable

from kvoffload.store.format.buffers import Bytes

Sink = Callable[[int, Bytes], object]
"""Gets the index of a first block and verified bytes of shape [blocks, block_bytes], which it must not change."""


class Load:
    """A load under way. Once it has ended, by its deadline too, no call of its sink runs or will run."""

    def __init__(self, start: int, stop: int, sink: Sink, timeout: float, on_end: Callable[["Load"], None]) -> None:
        self.tiers: dict[str, int] = {}  # blocks delivered from each tier, once it has ended
        self.shortfall: str | None = None  # why it delivered fewer blocks than asked for
        self._start, self._stop, self._reached = start, stop, start
        self._sink: Sink | None = sink
        self._on_end = on_end
        self._deadline = time.monotonic() + timeout
        self._delivered: dict[int, tuple[int, str]] = {}
        self._running_sinks = 0
        self._has_ended = False
        self._changed = threading.Condition()

    def poll(self) -> int | None:
        """The number of blocks delivered in a row from the start, or None while the load goes on."""
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        """As `poll`, but waits for the end, or for `timeout` seconds."""
        give_up = None if timeout is None else time.monotonic() + timeout
        with self._changed:
            while not self._has_ended:
                now = time.monotonic()
                if self._sink is not None and now >= self._deadline:
                    self._stop_at(self._reached, "timeout")
                elif give_up is not None and now >= give_up:
                    return None
                else:
                    times = [t for t in (give_up, self._deadline if self._sink else None) if t is not None]
                    self._changed.wait(min(times) - now if times else None)
            return self._reached - self._start

    def cancel(self) -> None:
        """Ends the load. It waits only for a sink that is already running."""
        self._stop_at(self._start, "cancelled")
        self.wait()

    def _wants(self, block: int) -> bool:
        with self._changed:
            if time.monotonic() >= self._deadline:
                self._stop_at(self._reached, "timeout")
            return self._sink is not None and block < self._stop

    def _stop_at(self, block: int, reason: str) -> None:
        with self._changed:
            if self._sink is not None and block < self._stop:
                self._stop, self.shortfall = max(block, self._reached), reason
            self._end_if_done()

    def _deliver(self, first: int, blocks: Bytes, tier: str) -> None:
        with self._changed:
            if not self._wants(first) or (sink := self._sink) is None:
                return
            self._running_sinks += 1
        is_delivered = False
        try:
            sink(first, blocks)
            is_delivered = True
        finally:
            with self._changed:
                self._running_sinks -= 1
                if is_delivered:
                    self._delivered[first] = (len(blocks), tier)
                while self._reached in self._delivered:
                    count, source = self._delivered.pop(self._reached)
                    self._reached += count
                    self.tiers[source] = self.tiers.get(source, 0) + count
                self._end_if_done()

    def _end_if_done(self) -> None:
        if self._reached >= self._stop:
            self._sink = None
            if not self._running_sinks and not self._has_ended:
                self._has_ended = True
                self._changed.notify_all()
                self._on_end(self)
