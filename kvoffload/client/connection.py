"""One connection to a service: its socket, the thread that reads it, and the calls that wait for a reply."""

import contextlib
import itertools
import logging
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec

from kvoffload.errors import StoreError
from kvoffload.format.keyring import Keyring
from kvoffload.keys import Chain, Namespace
from kvoffload.service import proofs, protocol
from kvoffload.service.channel import Channel
from kvoffload.service.protocol import WireChain

_Message = TypeVar("_Message")
_decoder: msgspec.msgpack.Decoder[protocol.FromService] = msgspec.msgpack.Decoder(protocol.FromService)
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()
_log = logging.getLogger("kvoffload")


class Connection:
    """The service takes a closed socket to mean that no copy uses its slots, so it stays open while one is `held`."""

    def __init__(self, link: socket.socket, seconds: float) -> None:
        """Raises `StoreError` unless the service greets within this time."""
        self._woken = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._woken).atexit = False
        self.channel = Channel(link, self._wake, is_client=True)
        _channels.add(self.channel)
        self.send = self.channel.send
        self.lock = threading.RLock()  # held while a message is handled
        self.is_open = True
        self.numbers = itertools.count()
        self._handlers: dict[type, Callable[[Any], None]] = {protocol.Reply: self._note_reply}
        self._endings: list[Callable[[], None]] = []
        self._calls: dict[int, Future[Any]] = {}
        self._described: set[str] = set()
        self._holds, self._heard_at = 0, time.monotonic()
        try:
            self.greeting = self._read_first(protocol.Greeting, seconds)
        except BaseException:
            self.channel.close()
            raise

    @property
    def is_up(self) -> bool:
        """Whether the service is there and answering."""
        if self.is_open and time.monotonic() > self._heard_at + protocol.SILENT_SECONDS:
            self.receive()  # it may be this process that was held up
        return self.is_open and time.monotonic() <= self._heard_at + protocol.SILENT_SECONDS

    def exchange_proofs(self, keyring: Keyring, seconds: float) -> bool:
        """Before `start`: prove to the service that this process holds the key, and return whether it does too."""
        nonces = self.greeting.nonce + (own := os.urandom(proofs.NONCE_BYTES))
        self.send(protocol.Proof(own, proofs.make_proof(keyring, "client", nonces)))
        with contextlib.suppress(ConnectionResetError, StoreError):
            theirs = self._read_first(protocol.Proof, seconds)
            return proofs.is_proven(keyring, "service", nonces, theirs.mac, self.channel.socket)
        return False

    def on(self, kind: type, handler: Callable[[Any], None]) -> None:
        self._handlers[kind] = handler

    def on_end(self, ending: Callable[[], None]) -> None:
        self._endings.append(ending)

    def start(self) -> None:
        threading.Thread(target=self._run, name="kvoffload-connection", daemon=True).start()

    def receive(self) -> None:
        """Handle the messages that have arrived. A busy engine calls it too, since it would keep the GIL from ours."""
        with self.lock:
            try:
                for body in self.channel.receive() if self.is_open else ():
                    self._heard_at, message = time.monotonic(), _decoder.decode(body)
                    self._handlers[type(message)](message)
            except EOFError:
                self.close()
            except Exception:
                _log.exception("kvoffload could not follow its cache service, and joins it again")
                self.close()

    def name(self, namespace: Namespace) -> str:
        """Return a namespace's id, for a message that is sent next."""
        if namespace.id not in self._described:
            with self.lock:
                if len(self._described) >= protocol.NAMESPACES_KEPT:
                    self._described.clear()
                self.send(protocol.Describe(namespace.to_dict()))
                self._described.add(namespace.id)
        return namespace.id

    def wire(self, chain: Chain, *, with_tokens: bool = False) -> WireChain:
        self.name(chain.namespace)
        return WireChain.of(chain, with_tokens=with_tokens)

    def call(self, make: Callable[[int], protocol.Call]) -> Future[Any]:
        """Send the call that `make` builds from its number. The result is None if it fails, or the service goes."""
        future: Future[Any] = Future()
        with self.lock:
            if self.is_open:
                self._calls[number := next(self.numbers)] = future
                self.send(make(number))
            else:
                future.set_result(None)
        return future

    def ask(self, make: Callable[[int], protocol.Call], seconds: float | None) -> Any:
        """As `call`, and wait for the result for at most this long, and only while the service answers."""
        future, deadline = self.call(make), time.monotonic() + (float("inf") if seconds is None else seconds)
        while self.is_up and not future.done() and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                future.result(min(left, protocol.HEARTBEAT_SECONDS))
        return future.result() if future.done() else None

    def hold(self) -> None:
        """Note that a copy is about to use slots. Call it with the lock held, while the connection is open."""
        self._holds += 1

    def let_go(self) -> None:
        with self.lock:
            self._holds -= 1
            if not (self._holds or self.is_open):
                self._wake()

    def close(self) -> None:
        """End all that waits for the service. The socket closes once the last copy has ended."""
        with self.lock:
            if self.is_open:
                self.is_open = False
                calls, self._calls = self._calls, {}
                for future in calls.values():
                    future.set_result(None)
                endings, self._endings = self._endings, []
                for ending in endings:
                    ending()
                self._wake()

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._woken, select.POLLIN)
        while self.is_open:
            poller.register(self.channel.socket, select.POLLIN | (select.POLLOUT if self.channel.has_backlog else 0))
            if any(descriptor == self._woken for descriptor, _ in poller.poll()):
                os.eventfd_read(self._woken)
            if self.channel.has_backlog:
                self.channel.flush()
            self.receive()
            if self.channel.is_mute:
                self.close()
        with contextlib.suppress(KeyError):
            poller.unregister(self.channel.socket)
        while self._holds:
            poller.poll()
            os.eventfd_read(self._woken)
        with self.lock:
            self._handlers.clear()  # which refer to the segments
            self.channel.close()

    def _read_first(self, kind: type[_Message], seconds: float) -> _Message:
        """Wait for a message that the service sends alone, before the reading thread has started."""
        poller, deadline = select.poll(), time.monotonic() + seconds
        poller.register(self.channel.socket, select.POLLIN)
        try:
            while not (bodies := self.channel.receive()):
                if not poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
                    raise StoreError(f"the cache service has not answered in {seconds:.0f} s")
            self._heard_at = time.monotonic()
            return msgspec.msgpack.decode(bodies[0], type=kind)
        except (EOFError, protocol.ProtocolError, msgspec.MsgspecError):
            raise ConnectionResetError("the cache service ended as it was joined") from None

    def _note_reply(self, reply: protocol.Reply) -> None:
        self._calls.pop(reply.number).set_result(reply.result)

    def _wake(self) -> None:
        os.eventfd_write(self._woken, 1)


def _close_in_child() -> None:
    """A child that kept the socket would keep its parent's leases, and the service, alive."""
    for channel in _channels:
        channel.is_mute = True
        channel.socket.close()


os.register_at_fork(after_in_child=_close_in_child)
