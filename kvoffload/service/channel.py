"""Messages and descriptors over a Unix socket, in either direction, without ever waiting for the other side."""

import array
import contextlib
import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec

from kvoffload.service.protocol import ProtocolError
from kvoffload.units import KIB, MIB

MOST_QUEUED_BYTES = 64 * MIB  # in each direction, and so for one message too
_LENGTH_BYTES = 4
_READ_BYTES = 256 * KIB
_MOST_READS = 16  # at a time, so that one talkative client holds up no other


class HasDescriptor(Protocol):
    descriptor: int


class _Outgoing(NamedTuple):
    data: memoryview
    attached: HasDescriptor | None  # which keeps its descriptor open


class Channel:
    """Any thread may send. One at a time receives."""

    def __init__(self, link: socket.socket, on_backlog: Callable[[], None], *, is_client: bool = False) -> None:
        """`on_backlog` asks the owner to call `flush` once the socket has room again."""
        link.setblocking(False)
        self.socket, self._on_backlog = link, on_backlog
        self.descriptors: deque[int] = deque()  # received, in the order of the messages that they came with
        self.is_mute = False  # nothing more is sent
        self._is_client, self._ancillary_bytes = is_client, socket.CMSG_SPACE(64) if is_client else 0
        self._outbox: deque[_Outgoing] = deque()
        self._outbox_bytes = 0
        self._inbox, self._buffer = bytearray(), memoryview(bytearray(_READ_BYTES))
        self._sending = threading.Lock()

    @property
    def has_backlog(self) -> bool:
        return bool(self._outbox)

    def send(self, message: msgspec.Struct, attached: HasDescriptor | None = None) -> None:
        """Queue a message. If the other side has left too many unread, it gets no more."""
        body = msgspec.msgpack.encode(message)
        with self._sending:
            if self._outbox_bytes + len(body) > MOST_QUEUED_BYTES:
                self._mute()
            if self.is_mute:
                return
            was_empty, data = not self._outbox, len(body).to_bytes(_LENGTH_BYTES, "little") + body
            self._outbox.append(_Outgoing(memoryview(data), attached))
            self._outbox_bytes += len(data)
            if was_empty and not self._flush():
                self._on_backlog()

    def flush(self) -> None:
        with self._sending:
            self._flush()

    def mute(self) -> None:
        """Send nothing more, and let the other side read the end of the stream."""
        with self._sending:
            self._mute()

    def receive(self) -> list[bytes]:
        """Return the messages that have arrived. Raises EOFError once the other side has closed, and none is left."""
        is_open = self._read()
        inbox, messages, position = self._inbox, [], 0
        while (start := position + _LENGTH_BYTES) <= len(inbox):
            if (length := int.from_bytes(inbox[position:start], "little")) > MOST_QUEUED_BYTES:
                inbox.clear()
                raise ProtocolError(f"a message claims to have {length} bytes")
            if start + length > len(inbox):
                break
            messages.append(bytes(inbox[start : (position := start + length)]))
        del inbox[:position]
        if not (is_open or messages):
            raise EOFError
        return messages

    def discard_input(self) -> None:
        """As `receive`, for a stream that has stopped making sense."""
        is_open = True
        with contextlib.suppress(ProtocolError):
            is_open = self._read()
        self._inbox.clear()
        if not is_open:
            raise EOFError

    def close(self) -> None:
        with self._sending:
            self.is_mute = True
            self._outbox.clear()
            self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _read(self) -> bool:
        for _ in range(_MOST_READS):
            try:
                count, ancillary, flags, _ = self.socket.recvmsg_into(
                    [self._buffer], self._ancillary_bytes, socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                break
            except OSError:
                return False
            for _, _, data in ancillary:
                self.descriptors.extend(array.array("i", data))
            if flags & socket.MSG_CTRUNC:  # or each later descriptor would be taken for another segment's
                raise ProtocolError("a descriptor was lost, as happens at the limit of open files")
            if not count:
                return False
            self._inbox += self._buffer[:count]
            if count < _READ_BYTES and not ancillary:  # the kernel ends a read at each descriptor
                break
        return True

    def _flush(self) -> bool:
        while self._outbox:
            data, attached = self._outbox[0]
            rights = (
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [attached.descriptor]))] if attached else []
            )
            try:
                sent = self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            except OSError:
                self._mute()
                break
            self._outbox_bytes -= sent
            if sent < len(data):
                self._outbox[0] = _Outgoing(data[sent:], None)
            else:
                self._outbox.popleft()
        return True

    def _mute(self) -> None:
        self.is_mute, self._outbox_bytes = True, 0
        self._outbox.clear()
        if self._is_client:  # whose end of the stream would end its leases, perhaps under a copy
            self._on_backlog()
        else:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
