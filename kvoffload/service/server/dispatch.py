"""Acts on clients' messages. It runs on the loop's thread, so nothing here waits for a disk, a network or a client."""

from collections.abc import Callable
from typing import NamedTuple

from kvoffload.keys import Chain, Namespace
from kvoffload.service import protocol
from kvoffload.service.core import Core
from kvoffload.service.protocol import ProtocolError
from kvoffload.service.server.calls import Calls
from kvoffload.service.server.holder import WorkerHolder
from kvoffload.service.server.loads import WorkerLoads
from kvoffload.service.server.lookups import Lookups
from kvoffload.service.server.reports import CountRelay
from kvoffload.service.server.saves import WorkerSaves
from kvoffload.service.server.session import Session


class Client(NamedTuple):
    """All that the service holds for one connection."""

    session: Session
    loads: WorkerLoads
    saves: WorkerSaves
    calls: Calls
    holder: WorkerHolder

    def update_segments(self, core: Core) -> None:
        spare = self.loads.keep_memory_spare()
        self.session.update_segments(
            core.ram.arena,
            lambda number: number in spare or core.ram.has_blocks_in(number),
            lambda number: not self.saves.holds_slots_of(number),
        )


class Dispatcher:
    def __init__(self, core: Core, clients: list[Client], counts: CountRelay, on_answer: Callable[[], None]) -> None:
        self._core, self._clients, self._counts = core, clients, counts
        self.lookups = Lookups(core, on_answer)
        self.unanswered: list[tuple[Session, protocol.Lookup, Chain]] = []

    def handle(self, client: Client, message: protocol.FromClient) -> None:
        core, (session, loads, saves, calls, holder) = self._core, client
        match message:
            case protocol.Lookup():
                self.unanswered.append((session, message, session.chain(message.chain)))
            case protocol.Save():
                saves.save(message)
            case protocol.Landed():
                saves.land(message)
                holder.note_landing()
            case protocol.Holding():
                holder.hold(message)
            case protocol.NotHolding():
                holder.release(message)
            case protocol.StartLoad():
                loads.start(message)
            case protocol.Release():
                loads.release(message)
            case protocol.Alive():
                self._counts.add(message.counts)
            case protocol.Use():
                if self._speaks_for_engine(session):
                    chain = session.chain(message.chain)
                    core.use(chain, len(chain), min(message.hits, 1), uses_disk=session.hello.uses_disk)
            case protocol.StartPrefetch():
                loads.start_prefetch(message)
            case protocol.SkipTo():
                loads.skip(message)
            case protocol.Cancel():
                loads.cancel(message)
            case protocol.GiveBack():
                saves.give_back(message)
            case protocol.Describe():
                session.describe(message)
            case protocol.Attach():
                self._attach(client, session.described(message.namespace))
            case protocol.Retain():
                core.ram.retain(message.hint_id, session.chain(message.chain), message.seconds)
            case protocol.EndRetain():
                core.ram.release(message.tenant, message.hint_id, evicts=message.evicts)
            case protocol.Preload():
                if core.preload and session.hello.uses_disk:
                    core.preload.start(session.described(message.namespace), set(message.parts))
            case protocol.Supersede():
                core.ram.demote(message.namespace)
            case protocol.NoteSpeeds():
                if core.housekeeping:
                    core.housekeeping.speeds[session.described(message.namespace).id] = message.speeds
            case protocol.Audit():
                calls.audit(message, saves)
            case protocol.Hello() | protocol.Proof():
                raise ProtocolError("a client has said hello twice")
            case _:
                calls.start(message)

    def tell_engine(self, session: Session, message: protocol.FromService) -> None:
        """Send a message to the scheduler of a session's engine. Any thread may call it."""
        for other in self.engine_of(session):
            if other.session.hello.rank is None:
                other.session.send(message)

    def engine_of(self, session: Session) -> list[Client]:
        engine = session.hello.engine
        return [
            it for it in self._clients.copy() if it.session is session or (engine and it.session.hello.engine == engine)
        ]

    def inherit_namespace(self, client: Client) -> None:
        """Attach a worker that joins after its scheduler, as it may when the service has been restarted."""
        for other in self.engine_of(client.session):
            if other.session.hello.rank is None and other.session.namespace:
                self._attach(client, other.session.namespace)

    def _attach(self, client: Client, namespace: Namespace) -> None:
        """A scheduler attaches its workers too, so that they hold empty slots before their first step."""
        for each in self.engine_of(client.session) if client.session.hello.rank is None else [client]:
            if each.session.namespace != namespace:
                each.session.namespace = namespace
                if each.session.hello.rank is not None:
                    each.session.send(protocol.EmptySlots(namespace.id, []))
                    each.saves.refill(self._core.saves.most_staging)
                    each.update_segments(self._core)

    def _speaks_for_engine(self, session: Session) -> bool:
        """Every rank reports a use, and one report covers all parts."""
        ranks = (it.session.hello.rank for it in self.engine_of(session) if it.session.hello.saves)
        return session.hello.rank == min((rank for rank in ranks if rank is not None), default=session.hello.rank)
