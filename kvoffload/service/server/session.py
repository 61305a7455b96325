"""One client's connection, and the segments that it has been given."""

import os
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable

from kvoffload.errors import InputError
from kvoffload.format.keyring import Keyring
from kvoffload.keys import Chain, Namespace
from kvoffload.service import proofs, protocol
from kvoffload.service.channel import Channel
from kvoffload.service.loads import Caller
from kvoffload.service.protocol import ProtocolError, WireChain
from kvoffload.tiers.ram.arena import Arena, Segment

_OPEN_TO_COMMANDS = (protocol.Describe, protocol.Alive, protocol.FindInRam, protocol.ListRam, protocol.MatchInRam)


class Session:
    def __init__(self, link: socket.socket, wake: Callable[[], None], keyring: Keyring | None) -> None:
        """With a `keyring`, the client gets no KV and no tokens until it has proven that it holds the key."""
        self._keyring, self.nonce, self.is_trusted = keyring, os.urandom(proofs.NONCE_BYTES), not keyring
        self.channel = Channel(link, wake)
        self.send = self.channel.send
        self.hello = protocol.Hello()
        self.has_joined = self.is_leaving = self.is_abandoned = False
        self.caller = Caller(None)
        self.namespace: Namespace | None = None  # the one that it is attached to
        self.heard_at = time.monotonic()
        self._described: OrderedDict[str, Namespace] = OrderedDict()
        self._segments: dict[int, bool] = {}  # with whether it was told to expect copies
        self._sharing = threading.Lock()  # so that no message names a segment before the one that brings it

    @property
    def is_silent(self) -> bool:
        return self.channel.is_mute or time.monotonic() > self.heard_at + protocol.SILENT_SECONDS

    def exchange_proofs(self, theirs: protocol.Proof) -> None:
        nonces = self.nonce + theirs.nonce
        if not (self._keyring and proofs.is_proven(self._keyring, "client", nonces, theirs.mac, self.channel.socket)):
            raise ProtocolError("a client could not prove that it holds the key")
        self.is_trusted = True
        self.send(protocol.Proof(self.nonce, proofs.make_proof(self._keyring, "service", nonces)))

    def check_rights(self, message: protocol.FromClient) -> None:
        """Without the key, a command learns only what the headers of encrypted packs would tell it too."""
        if not (self.is_trusted or message == protocol.Hello() or isinstance(message, _OPEN_TO_COMMANDS)):
            raise ProtocolError("a client that has not proven that it holds the key asked for more than a listing")

    def join(self, hello: protocol.Hello) -> None:
        self.hello, self.has_joined, self.caller = hello, True, Caller(hello.engine)

    def describe(self, message: protocol.Describe) -> None:
        try:
            namespace = Namespace.from_dict(message.namespace)
        except InputError as error:
            raise ProtocolError(str(error)) from None
        self._described[namespace.id] = namespace
        self._described.move_to_end(namespace.id)
        if len(self._described) > 2 * protocol.NAMESPACES_KEPT:
            self._described.popitem(last=False)

    def described(self, namespace_id: str) -> Namespace:
        if namespace_id not in self._described:
            raise ProtocolError("a namespace was named before it was described")
        return self._described[namespace_id]

    def chain(self, wire: WireChain, parts: Iterable[int] = ()) -> Chain:
        """Return a message's chain, whose namespace must have these parts."""
        namespace = self.described(wire.namespace)
        if any(part >= len(namespace.parts) for part in parts):
            raise ProtocolError("a part was named that the namespace lacks")
        return wire.within(namespace)

    def send_with_segments(self, message: protocol.EmptySlots | protocol.Delivery, segments: Iterable[Segment]) -> None:
        """Send a message that names slots, after those of their segments that the client has not got yet."""
        with self._sharing:
            for segment in segments:
                self._share(segment, is_in_use=isinstance(message, protocol.Delivery))
            self.send(message)

    def update_segments(self, arena: Arena, is_in_use: Callable[[int], bool], may_drop: Callable[[int], bool]) -> None:
        """Give a worker all segments of its namespace and rank, to pin before a hit needs them. Take back the rest."""
        own = (self.namespace and self.namespace.id, self.hello.rank)
        wanted = {it.number: it for it in list(arena.segments.values()) if it.pool[:2] == own}
        with self._sharing:
            for number in filter(may_drop, self._segments.keys() - wanted.keys()):
                del self._segments[number]
                self.send(protocol.DropSegment(number))
            for number in sorted((it for it in wanted if not self._segments.get(it)), reverse=True):
                self._share(wanted[number], is_in_use=is_in_use(number))

    def send_samples(self) -> None:
        if samples := self.caller.take_samples():
            self.send(protocol.Measured(samples))

    def _share(self, segment: Segment, *, is_in_use: bool) -> None:
        if segment.number not in self._segments:
            self._segments[segment.number] = False
            self.send(protocol.NewSegment(segment.number, segment.pool, segment.slots), segment)
        if is_in_use and not self._segments[segment.number]:
            self._segments[segment.number] = True
            self.send(protocol.ExpectCopies(segment.number))
