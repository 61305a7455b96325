"""A worker as the RAM tier knows it: one that holds blocks in its engine's own cache, and can copy them out again."""

import time
from collections.abc import Callable, Sequence

from kvoffload.keys import Chain
from kvoffload.service import protocol
from kvoffload.service.core import Core
from kvoffload.service.protocol import ProtocolError, WireChain
from kvoffload.service.server.session import Session
from kvoffload.tiers.records import Source

_TIGHT_SECONDS = 60.0  # after the last drop


class WorkerHolder:
    def __init__(self, core: Core, session: Session) -> None:
        self._core, self._session = core, session
        self._step_bytes, self._dropped_at = 0, -_TIGHT_SECONDS

    @property
    def engine(self) -> str | None:
        return self._session.hello.engine

    @property
    def is_silent(self) -> bool:
        return self._session.is_silent

    def worth_borrowing(self, nbytes: int) -> int:
        """How many of these bytes of empty slots the worker should get. A full tier lends none for a backlog."""
        is_tight = time.monotonic() < self._dropped_at + _TIGHT_SECONDS
        return min(nbytes, self._step_bytes) if is_tight else nbytes

    def hold(self, message: protocol.Holding) -> None:
        namespace, hello = self._session.described(message.namespace), self._session.hello
        if not (hello.saves and message.part < len(namespace.parts)):
            raise ProtocolError("a client holds blocks that it could not save")
        self._step_bytes = message.step_bytes
        with self._core.ram.in_engines() as in_engines:
            in_engines.hold(self, namespace, message.part, message.start, message.hashes)

    def release(self, message: protocol.NotHolding) -> None:
        with self._core.ram.in_engines() as in_engines:
            in_engines.release(self, (message.namespace, message.part), message.hashes)

    def note_landing(self) -> None:
        with self._core.ram.in_engines() as in_engines:
            in_engines.follow_saves()

    def leave(self) -> None:
        with self._core.ram.in_engines() as in_engines:
            in_engines.leave(self)

    def watch_writes(self) -> Callable[[], bool]:
        behind, shared = self._core.behind, self._core.shared
        ticket, written_at = behind.queue.last_ticket if behind else 0, list[float]()

        def have_ended() -> bool:
            if not written_at and (not behind or behind.queue.wait(ticket, 0)):
                written_at.append(time.monotonic())  # uploads are queued as the writes end
            return bool(written_at) and not (shared and shared.uploads.has_jobs_from(written_at[0]))

        return have_ended

    def tell_dropped(self, key: tuple[str, int], hashes: Sequence[bytes], source: Source) -> None:
        self._dropped_at = time.monotonic()
        self._session.send(protocol.Dropped(*key, list(hashes), source.computed_at, source.origin))

    def tell_wanted(self, chain: Chain, part: int, start: int) -> None:
        self._session.send(protocol.Wanted(WireChain.of(chain), part, start))
