"""Passes the service's log and counts on to the engines, whose logs and metrics are the ones that operators watch."""

import logging
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from kvoffload.service import protocol
from kvoffload.service.server.session import Session
from kvoffload.tiers.counters import Counters

_MOST_UNSENT_LINES = 256


class LogRelay(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._lines: deque[protocol.Logged] = deque(maxlen=_MOST_UNSENT_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(protocol.Logged(record.levelno, self.format(record).encode(errors="replace").decode()))

    def send(self, sessions: Sequence[Session]) -> None:
        """Send what was logged to one process of each engine. With no engine, it waits for the next."""
        hearers = {it.hello.engine: it for it in reversed(sessions) if it.hello.engine} if self._lines else {}
        while hearers and self._lines:
            line = self._lines.popleft()
            for session in hearers.values():
                session.send(line)


class CountRelay:
    """The service keeps the engines' counts with its own, for the store's lifetime ones, and sends on only its own."""

    def __init__(self, counters: Counters) -> None:
        self._counters, self._known, self._version = counters, Counter[str](), -1

    def add(self, counts: Mapping[str, int]) -> None:
        self._known.update(counts)
        for name, amount in counts.items():
            self._counters.add(name, amount)

    def send(self, sessions: Sequence[Session]) -> None:
        if self._version != self._counters.version and (
            hearer := next((it for it in sessions if it.hello.saves and not it.is_silent), None)
        ):
            self._version, counts = self._counters.version, self._counters.snapshot()
            if new := counts - self._known:
                hearer.send(protocol.Counted(dict(new)))
            self._known = counts
