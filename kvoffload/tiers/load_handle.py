"""`Load`: what a caller holds of a load under way."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvoffload.errors import InputError
from kvoffload.transfer.host import Bytes, Copy, FinishedCopy, HostBlocks, Target

Sink = Callable[[int, Bytes], object]
"""Gets the index of a first block and read-only bytes of shape [blocks, block_bytes]."""

_POLL_SECONDS = 0.001  # a copy cannot be waited for with a timeout


class _Delivery(NamedTuple):
    copy: Copy
    pieces: Sequence[HostBlocks]  # which keeps their memory from being reused
    tier: str


class _FunctionTarget(NamedTuple):
    sink: Sink

    def start_copy(self, pieces: Sequence[HostBlocks], may_wait: bool) -> Copy | None:
        if not may_wait:
            return None
        for piece in pieces:
            self.sink(piece.start, piece.rows())
        return FinishedCopy()


class Load:
    """A load under way. Once it has ended, by its deadline too, nothing writes to its sink or will."""

    def __init__(
        self, start: int, stop: int, sink: Sink | Target, timeout: float, on_end: Callable[["Load"], None]
    ) -> None:
        self.tiers: dict[str, int] = {}  # blocks delivered from each tier, once it has ended
        self.shortfall: str | None = None  # why it delivered fewer blocks than asked for
        self.seconds = 0.0  # from its start until its end was seen
        self._start, self._stop, self._reached = start, stop, start
        self._target: Target | None = sink if hasattr(sink, "start_copy") else _FunctionTarget(sink)
        self._on_end = on_end
        self._began = time.monotonic()
        self._deadline = self._began + timeout
        self._starting: list[int] = []  # the threads that are in a call of the target
        self._copying: list[_Delivery] = []
        self._delivered: dict[int, tuple[int, str]] = {}  # beyond a gap, by their first block
        self._failure: Exception | None = None
        self._has_ended = False
        self._handed_over = 0  # blocks whose copies have started
        self._on_delivery: Callable[[Load, Sequence[HostBlocks], str], None] | None = None
        self._changed = threading.Condition()

    def poll(self) -> int | None:
        """The number of blocks delivered in a row from the start, or None while the load goes on."""
        with self._changed:
            self._update()
            return self._reached - self._start if self._has_ended else None

    def wait(self, timeout: float | None = None) -> int | None:
        """As `poll`, but waits for the end, or for `timeout` seconds."""
        if timeout is None and threading.get_ident() in self._starting:
            raise InputError("a sink cannot wait for its own load, which ends only when the sink has returned")
        give_up = float("inf") if timeout is None else time.monotonic() + timeout
        if timeout is None:
            self._await_copies()
        with self._changed:
            while (blocks := self.poll()) is None and (now := time.monotonic()) < give_up:
                until = now + _POLL_SECONDS if self._copying and timeout is not None else float("inf")
                until = min(until, give_up, self._deadline if self._target else now + _POLL_SECONDS)
                self._changed.wait(until - now)
            return blocks

    def abort(self) -> None:
        """Starts no more copies, and does not wait. The load ends when those under way have."""
        self._stop_at(self._start, "cancelled")

    def cancel(self) -> None:
        """Ends the load. Unless its own sink calls this, it waits for the copies that are already under way."""
        self.abort()
        if threading.get_ident() not in self._starting:
            self.wait()

    def _unless_ended(self, call: Callable[[], None]) -> None:
        with self._changed:
            if not self._has_ended:
                call()

    def _seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _wants(self, block: int) -> bool:
        with self._changed:
            self._update()
            return self._target is not None and block < self._stop

    def _stop_at(self, block: int, reason: str) -> None:
        with self._changed:
            self._shorten(block, reason)
            self._update()

    def _deliver(self, pieces: Sequence[HostBlocks], tier: str, *, may_wait: bool = True) -> bool:
        """Start one copy of the pieces that are still wanted. False if that would wait, and may not.

        A thread that nobody polls for calls `_await_copies` afterwards.
        """
        if isinstance(self._target, _FunctionTarget) and len(pieces) > 1:  # so that a deadline holds between its calls
            return all(self._deliver([piece], tier, may_wait=may_wait) for piece in pieces)
        with self._changed:
            self._update()
            target, pieces = self._target, [piece for piece in pieces if piece.start < min(piece.stop, self._stop)]
            if target is None or not pieces:
                return True
            self._starting.append(threading.get_ident())
        copy = None
        try:
            copy = target.start_copy(pieces, may_wait)
        finally:
            with self._changed:
                self._starting.remove(threading.get_ident())
                if copy is not None:
                    self._copying.append(_Delivery(copy, pieces, tier))
                    self._handed_over += sum(map(len, pieces))
                    self._note_delivery(pieces, tier)
                self._update()
        return copy is not None

    def _note_delivery(self, pieces: Sequence[HostBlocks], tier: str) -> None:
        if self._on_delivery:
            self._on_delivery(self, pieces, tier)

    def _await_copies(self) -> None:
        for delivery in reversed(self._copying.copy()):  # the last tends to end last, and is then the only wait
            with contextlib.suppress(Exception):  # `_collect` sees it too
                delivery.copy.wait()
        self.poll()

    def _shorten(self, block: int, reason: str) -> None:
        if self._target is not None and block < self._stop:
            self._stop, self.shortfall = max(block, self._reached), reason

    def _update(self) -> None:
        if self._has_ended:
            return
        self._copying = [delivery for delivery in self._copying if not self._collect(delivery)]
        while self._reached in self._delivered:
            count, tier = self._delivered.pop(self._reached)
            self._reached += count
            self.tiers[tier] = self.tiers.get(tier, 0) + count
        if time.monotonic() >= self._deadline and self._reached < self._stop:
            self._shorten(self._reached, "timeout")
        if self._reached >= self._stop:
            self._target = None
            if not (self._starting or self._copying):
                self._has_ended, self.seconds = True, time.monotonic() - self._began
                self._changed.notify_all()
                self._on_end(self)

    def _collect(self, delivery: _Delivery) -> bool:
        """Return whether its copy has ended, and count its blocks if that went well."""
        try:
            if not delivery.copy.has_ended():
                return False
            delivery.copy.wait()
        except Exception as error:
            self._failure = error.with_traceback(None)
            self._shorten(delivery.pieces[0].start, "error")
        else:
            self._delivered |= {piece.start: (len(piece), delivery.tier) for piece in delivery.pieces}
        return True
