"""Tells the service which blocks the engine's own cache holds, and hears which of those RAM has dropped."""

from collections import deque
from collections.abc import Sequence

from kvoffload.client.connection import Connection
from kvoffload.keys import Namespace
from kvoffload.service import protocol

Notice = protocol.Dropped | protocol.Wanted


class Holding:
    """It lasts as long as its connection. The next service knows nothing of what was said here."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._notices: deque[Notice] = deque()
        connection.on(protocol.Dropped, self._notices.append)
        connection.on(protocol.Wanted, self._notices.append)

    def hold(self, namespace: Namespace, part: int, start: int, hashes: Sequence[bytes], step_bytes: int) -> None:
        """Promise to copy these blocks out again if RAM drops them. The first lies at depth `start`."""
        name = self._connection.name(namespace)
        self._connection.send(protocol.Holding(name, part, start, tuple(hashes), step_bytes))

    def release(self, namespace_id: str, part: int, hashes: Sequence[bytes]) -> None:
        """Withdraw that promise. A notice that RAM has dropped them may still be on its way."""
        self._connection.send(protocol.NotHolding(namespace_id, part, tuple(hashes)))

    def take_notices(self) -> list[Notice]:
        return [self._notices.popleft() for _ in range(len(self._notices))]
