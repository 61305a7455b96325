"""The service's loop: it admits clients, reads their messages, shares out memory, and notices who has gone."""

import contextlib
import logging
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable

import msgspec

from kvoffload import right_of_way
from kvoffload.service import addresses, protocol
from kvoffload.service.core import Core
from kvoffload.service.protocol import ProtocolError
from kvoffload.service.saves import most_for_saves
from kvoffload.service.server.calls import Calls
from kvoffload.service.server.dispatch import Client, Dispatcher
from kvoffload.service.server.garbage import GarbageCollector
from kvoffload.service.server.holder import WorkerHolder
from kvoffload.service.server.loads import WorkerLoads
from kvoffload.service.server.reports import CountRelay, LogRelay
from kvoffload.service.server.saves import WorkerSaves
from kvoffload.service.server.session import Session
from kvoffload.tiers.live import ServiceRecord
from kvoffload.units import MIB

SHUTDOWN_SECONDS = 20.0  # for the last writes, within the 30 that Kubernetes allows by default
DEAD_CLIENT_SECONDS = 3.0  # for which a client's slots stay leased, since a device's copy can outlast its socket
_FIRST_CLIENT_SECONDS = 30.0
_EAGER_SECONDS = 0.002
_STUCK_SECONDS = 10.0

_decoder: msgspec.msgpack.Decoder[protocol.FromClient] = msgspec.msgpack.Decoder(protocol.FromClient)
_log = logging.getLogger("kvoffload")


class Service:
    def __init__(self, core: Core, listener: socket.socket, log: LogRelay, *, is_standalone: bool) -> None:
        """Unless it `is_standalone`, its RAM is the sum of what its engines bring, and it ends with the last."""
        self.core, self._log, self._is_standalone = core, log, is_standalone
        self.clients: list[Client] = []  # that have said hello, the oldest first
        self._connected: dict[int, Client] = {}  # by descriptor
        self._gone: deque[tuple[float, Client]] = deque()  # with when their leases end
        self._counts = CountRelay(core.counters)
        self._right_of_way, self._is_in_turn = right_of_way.RightOfWay(self._has_work), False
        self._dispatcher = Dispatcher(core, self.clients, self._counts, self._right_of_way.offer_back)
        self._tasks: deque[Callable[[], None]] = deque()
        self._poller, self._woken = select.epoll(), os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._woken, select.EPOLLIN)
        self._awaiting_room: set[int] = set()
        self._listener: socket.socket | None = None
        self._parting: tuple[Session, protocol.Leave] | None = None
        self._is_stopping = False
        self._beat_at = self._began_at = time.monotonic()
        self._has_served, self._largest_steps = False, 0
        self._address = None if is_standalone else os.fsdecode(listener.getsockname())
        self.listen(listener)
        self._announce()
        self._garbage = GarbageCollector()

    @property
    def is_healthy(self) -> bool:
        return not self._is_stopping and time.monotonic() < self._beat_at + _STUCK_SECONDS

    def post(self, task: Callable[[], None]) -> None:
        """Have the loop run a task. Any thread or signal handler may call it."""
        self._tasks.append(task)
        self._wake()

    def stop(self) -> None:
        self._is_stopping = True
        self._wake()

    def listen(self, listener: socket.socket | None) -> None:
        if self._listener:
            self._poller.unregister(self._listener)
            self._listener.close()
        self._listener = listener
        if listener:
            listener.setblocking(False)
            self._poller.register(listener, select.EPOLLIN)

    def run(self) -> None:
        """Serve until `stop`, and then write the hottest of what is only in RAM."""
        right_of_way.establish(self._right_of_way)
        try:
            while not self._is_stopping:
                try:
                    self._turn()
                except Exception as error:  # whatever it is, it must not cost the whole node its RAM
                    self.core.counters.warn("errors.service", f"a turn of the service's loop failed: {error!r}")
                    time.sleep(_EAGER_SECONDS)
        finally:
            right_of_way.establish(None)
            self._finish()

    def _turn(self) -> None:
        dispatcher = self._dispatcher
        is_eager = dispatcher.lookups.is_waiting or any(client.saves.is_eager for client in self.clients)
        seconds = _EAGER_SECONDS if is_eager else self._beat_at + protocol.HEARTBEAT_SECONDS - time.monotonic()
        self._poll(0 if dispatcher.unanswered else max(0, seconds))
        if lookups := dispatcher.unanswered:
            dispatcher.unanswered = []
            self._poll(0)  # once more, so that these lookups see each save that was sent before them
        for session, message, chain in lookups:
            try:
                dispatcher.lookups.start(session, message, chain)
            except Exception as error:
                self._abandon(session, error)
        dispatcher.lookups.poll_shared()
        self._refill()
        while self._tasks:
            self._tasks.popleft()()
        if time.monotonic() >= self._beat_at + protocol.HEARTBEAT_SECONDS:
            self._beat()
        self._watch_backlogs()

    def _poll(self, seconds: float) -> None:
        if seconds:
            self._is_in_turn = False
            self._right_of_way.offer_back()
        ready, self._is_in_turn = self._poller.poll(seconds), True
        for descriptor, events in ready:
            if client := self._connected.get(descriptor):
                self._serve(client, events)
            elif descriptor == self._woken:
                os.eventfd_read(self._woken)
            elif self._listener and descriptor == self._listener.fileno():
                self._accept(self._listener)

    def _has_work(self) -> bool:
        """Any thread may ask. A look at the sockets takes no event from the loop."""
        return self._is_in_turn or self._dispatcher.lookups.is_asking_disk or bool(self._poller.poll(0, 1))

    def _accept(self, listener: socket.socket) -> None:
        try:
            link, _ = listener.accept()
        except OSError as error:
            self.core.counters.warn("errors.service", f"a client could not be accepted: {error}")
            return
        if not (self._is_standalone or addresses.is_same_user(link)):
            link.close()
            return
        core = self.core
        session = Session(link, self._wake, core.keyring if self._is_standalone else None)
        loads = WorkerLoads(core, session, self._dispatcher.tell_engine)
        calls = Calls(core, session, lambda session, reply: self.post(lambda: self._reply(session, reply)))
        saves, holder = WorkerSaves(core, session), WorkerHolder(core, session)
        self._connected[link.fileno()] = Client(session, loads, saves, calls, holder)
        self._poller.register(link, select.EPOLLIN)
        settings, key_ids = core.settings, list(core.keyring.ids)
        uploads = bool(settings.shared) and settings.shared_mode == "on"
        greeting = protocol.Greeting(addresses.version(), os.getpid(), self._is_standalone, key_ids, settings.shared)
        greeting.uploads, greeting.ttl, greeting.nonce = uploads, settings.ttl, session.nonce
        session.send(greeting)

    def _serve(self, client: Client, events: int) -> None:
        session = client.session
        if events & select.EPOLLOUT:
            session.channel.flush()
        try:
            if session.is_abandoned:
                session.channel.discard_input()
            for body in () if session.is_abandoned else session.channel.receive():
                session.heard_at = time.monotonic()
                self._handle(client, _decoder.decode(body))
        except EOFError:
            self._remove(client)
        except Exception as error:
            self._abandon(session, error)

    def _handle(self, client: Client, message: protocol.FromClient) -> None:
        session = client.session
        if isinstance(message, protocol.Proof):
            session.exchange_proofs(message)
            return
        session.check_rights(message)
        if not session.has_joined:
            if not isinstance(message, protocol.Hello):
                raise ProtocolError("a client did not begin with hello")
            session.join(message)
            self.clients.append(client)
            self._has_served |= bool(message.engine)
            self._share_out()
            self._dispatcher.inherit_namespace(client)
            self._log.send(self._sessions())
            for each in self.clients:
                each.session.send(self._state())
        elif isinstance(message, protocol.Leave):
            self._leave(client, message)
        else:
            self._dispatcher.handle(client, message)

    def _abandon(self, session: Session, error: Exception) -> None:
        """Stop talking to a client. Its slots stay leased until it closes, since it may still be copying."""
        self.core.counters.warn("errors.service", f"a client's message could not be served: {error!r}")
        session.is_abandoned = True
        session.channel.mute()

    def _leave(self, client: Client, message: protocol.Leave) -> None:
        """The last process of the last engine waits for the last writes, since its container may end with it."""
        client.session.is_leaving = True
        staying = [it for it in self.clients if it.session.hello.engine and not it.session.is_leaving]
        if not (staying or self._is_standalone):
            self._parting, self._is_stopping = (client.session, message), True
        elif self._is_standalone or all(it.session.hello.engine == client.session.hello.engine for it in staying):
            self._reply(client.session, protocol.Reply(message.number, True))
        else:
            client.calls.start(message)

    def _remove(self, client: Client) -> None:
        channel = client.session.channel
        self._awaiting_room.discard(channel.socket.fileno())
        del self._connected[channel.socket.fileno()]
        self._poller.unregister(channel.socket)
        channel.close()
        if client.session.has_joined:
            self.clients.remove(client)
            client.loads.cancel_all()
            client.holder.leave()
            client.saves.fail_unlanded()
            self._gone.append((time.monotonic() + DEAD_CLIENT_SECONDS, client))
        if self._has_served:
            self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        is_joining = any(not it.session.has_joined and not it.session.is_silent for it in self._connected.values())
        if not (self._is_standalone or is_joining or any(it.session.hello.engine for it in self.clients)):
            self._is_stopping = True

    def _share_out(self) -> None:
        """Size the tier for the engines that are here, and say how many empty slots each worker holds."""
        core, ram = self.core, self.core.ram
        hellos = [it.session.hello for it in (*self.clients, *(client for _, client in self._gone))]
        if not self._is_standalone and (staging := sum(hello.staging_size for hello in hellos)):
            core.resize(sum(hello.ram_size for hello in hellos), max(MIB, staging))
        savers = [it for it in self.clients if it.session.hello.saves]
        # Workers that staging cannot serve, being many or taking large steps, borrow up to a quarter of the tier.
        most_each = (core.saves.most_staging + ram.capacity // 4) // max(1, len(savers))
        for client in savers:
            usual = most_for_saves(ram.staging_size if self._is_standalone else client.session.hello.staging_size)
            client.saves.share = min(max(usual, client.holder.worth_borrowing(client.saves.largest_step)), most_each)

    def _refill(self) -> None:
        ram, most_staging = self.core.ram, self.core.saves.most_staging
        if self._largest_steps != (largest_steps := sum(it.saves.largest_step for it in self.clients)):
            self._largest_steps = largest_steps
            self._share_out()
        # What a client holds costs the tier room, and never another client its own share of staging.
        clients = (*self.clients, *(client for _, client in self._gone))
        borrowed = max(0, sum(it.saves.held_bytes for it in clients) - most_staging)
        ram.overdraft = min(ram.capacity, borrowed + sum(it.loads.leased_bytes for it in clients))
        for client in self.clients:
            client.saves.refill(most_staging)

    def _beat(self) -> None:
        now = self._beat_at = time.monotonic()
        while self._gone and self._gone[0][0] <= now:
            _, client = self._gone.popleft()
            client.loads.release_all()
            client.saves.release_all()
        for client in self.clients:
            client.saves.forget_old_steps()
        self._share_out()
        self._announce()
        self._report()
        state = self._state()
        for client in self.clients:
            client.session.send_samples()
            if client.session.hello.rank is not None:
                client.update_segments(self.core)
            if not client.session.channel.has_backlog:
                client.session.send(state)
        if self._has_served or now > self._began_at + _FIRST_CLIENT_SECONDS:
            self._stop_if_unused()
        self._garbage.collect_if_due()

    def _announce(self) -> None:
        if housekeeping := self.core.housekeeping:
            engines, size = {it.session.hello.engine for it in self.clients} - {None}, self.core.ram.capacity
            housekeeping.announce(ServiceRecord(addresses.version(), os.getpid(), self._address, len(engines), size))

    def _state(self) -> protocol.State:
        core = self.core
        plain = {name: it for name, it in core.file_settings.items() if isinstance(it, str | int | float)}
        settings, barred_until = core.settings, core.shared.purges.barred_until if core.shared else 0
        return protocol.State(settings.mode, plain, settings.disk_size, core.ram.capacity, core.depth, barred_until)

    def _sessions(self) -> list[Session]:
        return [client.session for client in self.clients]

    def _report(self) -> None:
        self._counts.send(self._sessions())
        self._log.send(self._sessions())

    def _reply(self, session: Session, reply: protocol.Reply) -> None:
        self._report()  # so that whoever has waited for a flush finds it counted
        try:
            session.send(reply)
        except (ValueError, OverflowError) as error:
            self.core.counters.warn("errors.service", f"a reply could not be sent: {error}")
            session.send(protocol.Reply(reply.number, None))

    def _watch_backlogs(self) -> None:
        for descriptor, client in self._connected.items():
            if (has_backlog := client.session.channel.has_backlog) != (descriptor in self._awaiting_room):
                self._awaiting_room ^= {descriptor}
                self._poller.modify(descriptor, select.EPOLLIN | (select.EPOLLOUT if has_backlog else 0))

    def _wake(self) -> None:
        os.eventfd_write(self._woken, 1)

    def _finish(self) -> None:
        self._is_stopping = True
        self.listen(None)
        parting = self._parting and self._parting[0]
        for client in self._connected.values():
            client.saves.fail_unlanded()
            if client.session is not parting:  # so that the engines stop waiting for answers
                client.session.channel.mute()
        self.core.close(min(self._parting[1].timeout, 3600) if self._parting else SHUTDOWN_SECONDS)
        if self._parting:
            self._log.send([self._parting[0]])
            with contextlib.suppress(OSError):
                self._parting[0].send(protocol.Reply(self._parting[1].number, True))
