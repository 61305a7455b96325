"""A command's questions to the running services of a store. It starts none, and no service stays for its sake."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvoffload.client.connection import Connection
from kvoffload.errors import StoreError
from kvoffload.keys import Chain
from kvoffload.service import addresses, protocol
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.live import RamRecord, ram_records, service_name
from kvoffload.tiers.purging import Match
from kvoffload.tiers.tier import RamRuns

_GREETING_SECONDS = 3.0
_ANSWER_SECONDS = 30.0  # for a service that is not silent meanwhile


@dataclass
class RunningService:
    """A service that cannot be asked has a `failure`, and answers each question as if its RAM were empty."""

    record: RamRecord | None  # None for a `kvoffload serve` that may not write one
    address: str | None  # None for `kvoffload serve`
    greeting: protocol.Greeting | None = None
    failure: str | None = None
    is_silent: bool = False  # it was reached, and its failure is that it does not answer
    _connection: Connection | None = None
    _state: protocol.State | None = None
    _is_welcome: threading.Event = field(default_factory=threading.Event)

    @property
    def name(self) -> str:
        known = self.greeting or (self.record and self.record.service)
        return service_name(known.pid if known else None, is_standalone=self.address is None)

    @property
    def may_hold_blocks(self) -> bool:
        return self.record is None or bool(self.record.usage)

    def state(self) -> protocol.State | None:
        """Return its mode and sizes, with which it answers a hello."""
        if self._connection and not self._is_welcome.wait(_GREETING_SECONDS):
            self._give_up()
        return self._state

    def runs_of(self, chain: Chain) -> RamRuns | None:
        if not (chain.hashes and (connection := self._connection)):
            return None
        runs = self._ask(lambda number: protocol.FindInRam(number, connection.wire(chain)))
        return None if runs is None else msgspec.convert(runs, RamRuns)

    def runs(self) -> Iterator[protocol.ListedRun]:
        is_first = True
        while page := self._ask(functools.partial(protocol.ListRam, is_first=is_first)):
            yield from msgspec.convert(page, list[protocol.ListedRun])
            is_first = False

    def match(self, matches: Sequence[Match]) -> list[protocol.MatchedBlocks]:
        """Have it free what is purged, and return what these matches select of the rest."""
        found = self._ask(lambda number: protocol.MatchInRam(number, list(map(dict, matches))))
        return msgspec.convert(found or [], list[protocol.MatchedBlocks])

    def connect(self, layout: Layout) -> bool:
        """Return whether anything listens at its address."""
        try:
            link = addresses.connect_to(self.address) if self.address else addresses.connect_in_store(layout.root)
            if link is None:
                self.failure = "is out of reach (in another container, or ending)"
                return False
            if self.address and not addresses.is_same_user(link):
                link.close()
                self.failure = "admits only its engines' user"
            else:
                self._join(Connection(link, _GREETING_SECONDS))
        except (StoreError, BlockingIOError, ConnectionResetError):
            self._give_up()
        except OSError as error:
            self.failure = f"cannot be reached: {error.strerror}"
        return True

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _join(self, connection: Connection) -> None:
        self.greeting = connection.greeting
        if self.greeting.version != addresses.version():
            connection.channel.close()
            self.failure = f"runs kvoffload {self.greeting.version}, and this command {addresses.version()}"
            return

        def note_state(state: protocol.State) -> None:
            self._state = state
            self._is_welcome.set()
            connection.send(protocol.Alive({}))

        connection.on(protocol.State, note_state)
        connection.send(protocol.Hello())
        connection.start()
        self._connection = connection

    def _ask(self, make: Callable[[int], protocol.Call]) -> Any:
        result = self._connection.ask(make, _ANSWER_SECONDS) if self._connection else None
        if self._connection and result is None:
            self._give_up()
        return result

    def _give_up(self) -> None:
        self.close()
        self.failure, self.is_silent = "does not answer", True


@contextlib.contextmanager
def running_services(layout: Layout) -> Iterator[list[RunningService]]:
    """Connect to each service of a store, `kvoffload serve` first."""
    found = [RunningService(it, it.service.address) for it in ram_records(layout) if it.service]
    standalone = next((it for it in found if it.address is None), None) or RunningService(None, None)
    services = [standalone, *(it for it in found if it.address)]
    try:
        # A killed service leaves its socket behind, which is in doubt only to a user who may not try it.
        yield [it for it in services if (it.connect(layout) and (it.greeting or it.is_silent)) or it.record]
    finally:
        for service in services:
            service.close()


def unseen_ram(services: Sequence[RunningService]) -> list[str]:
    """Name each service whose RAM could not be looked at, with the reason."""
    return [f"{it.name}, which {it.failure}" for it in services if it.failure and it.may_hold_blocks]
