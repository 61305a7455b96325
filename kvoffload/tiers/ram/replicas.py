"""Loads for ranks that hold the same KV, as all do with MLA: one reads it and keeps it, and the others copy from there.

The leader's arena is shared memory. For each load it tells its followers where the blocks lie, and keeps those bytes
as they are until each follower has said that its copy has ended.
"""

import contextlib
import functools
import itertools
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NamedTuple

import numpy as np

from kvoffload.threads import ThreadPool
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.ram.arena import Arena
from kvoffload.transfer.host import Copy, HostBlocks, Target
from kvoffload.transfer.pinning import pin

_COPYING_THREADS = 2


class Invitation(NamedTuple):
    """What a follower needs to join. It is a secret, since it opens the leader's KV."""

    address: str
    key: bytes


class _Pieces(NamedTuple):
    load_id: object
    number: int
    places: list[tuple[int, int, int, int | bytes]]  # start, stop, block bytes, and the offset or the bytes themselves


class _End(NamedTuple):
    load_id: object
    reached: int
    shortfall: str


class Leader:
    def __init__(self, arena: Arena, followers: int) -> None:
        self.invitation = Invitation(f"\0kvoffload-{os.urandom(16).hex()}", os.urandom(32))
        self._arena, self._numbers = arena, itertools.count()
        self._listener = Listener(self.invitation.address, "AF_UNIX", followers, self.invitation.key)
        self._followers: list[tuple[Connection, dict[int, Sequence[HostBlocks]]]] = []  # with what each still reads
        self._sender = ThreadPool("replicas", 1)
        self._sender.start()
        threading.Thread(target=self._admit, args=(followers,), name="kvoffload-replicas", daemon=True).start()

    def sharing(self, load_id: object, target: Target) -> Target:
        """A target that also passes each piece on."""
        return _SharingTarget(target, functools.partial(self._share, load_id))

    def end(self, load_id: object, reached: int, shortfall: str | None) -> None:
        """Followers get no block of this load from `reached` on."""
        self._sender.submit(lambda: self._send(_End(load_id, reached, shortfall or "cancelled")))

    def close(self) -> None:
        self._sender.close()
        self._listener.close()

    def _admit(self, followers: int) -> None:
        with contextlib.suppress(OSError), self._listener:
            while len(self._followers) < followers:
                with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                    follower: tuple[Any, dict[int, Sequence[HostBlocks]]] = (self._listener.accept(), {})
                    self._followers.append(follower)
                    threading.Thread(target=_release, args=follower, name="kvoffload-replicas", daemon=True).start()
                    send_handle(follower[0], self._arena.descriptor, 0)

    def _share(self, load_id: object, pieces: Sequence[HostBlocks]) -> None:
        def send() -> None:
            message = _Pieces(load_id, next(self._numbers), [(*_shape(it), self._place(it)) for it in pieces])
            for _, being_read in self._followers:
                being_read[message.number] = pieces
            self._send(message)

        self._sender.submit(send)

    def _place(self, piece: HostBlocks) -> int | bytes:
        offset = piece.address - self._arena.address
        return offset if 0 <= offset < self._arena.size else piece.rows().tobytes()

    def _send(self, message: _Pieces | _End) -> None:
        for connection, being_read in self._followers:
            try:
                connection.send(message)
            except OSError:  # its process has ended
                being_read.clear()


class _SharingTarget(NamedTuple):
    target: Target
    share: Callable[[Sequence[HostBlocks]], None]

    def start_copy(self, pieces: Sequence[HostBlocks], may_wait: bool) -> Copy | None:
        if copy := self.target.start_copy(pieces, may_wait):
            self.share(pieces)
        return copy


@dataclass
class _Following:
    """A load that only the leader, or only this rank, may have begun yet."""

    early: list[_Pieces | _End] = field(default_factory=list)
    load: Load | None = None
    has_begun: bool = False


class Follower:
    def __init__(self, invitation: Invitation) -> None:
        """Raises OSError if the leader is out of reach."""
        self._connection = Client(invitation.address, "AF_UNIX", invitation.key)
        descriptor = recv_handle(self._connection)
        try:
            self._memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        finally:
            os.close(descriptor)
        self._unpin = pin(self._memory)
        self._loads: dict[object, _Following] = {}
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._pool = ThreadPool("replica", _COPYING_THREADS)
        self._pool.start()
        threading.Thread(target=self._receive, name="kvoffload-replica", daemon=True).start()

    def follow(self, load_id: object, load: Load | None) -> None:
        """Fill `load` with what the leader finds. Call it once for each of its loads, with None to skip one."""
        with self._lock:
            following = self._loads.setdefault(load_id, _Following())
            following.load, following.has_begun = load, True
            for message in following.early:
                self._handle(message)

    def close(self) -> None:
        self._pool.close()
        self._unpin()

    def _receive(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while message := self._connection.recv():
                with self._lock:
                    if (following := self._loads.setdefault(message.load_id, _Following())).has_begun:
                        self._handle(message)
                    else:
                        following.early.append(message)

    def _handle(self, message: _Pieces | _End) -> None:
        load = self._loads[message.load_id].load
        if isinstance(message, _Pieces):
            self._pool.submit(functools.partial(self._copy, load, message))
            return
        del self._loads[message.load_id]
        if load:
            load._stop_at(message.reached, message.shortfall)

    def _copy(self, load: Load | None, message: _Pieces) -> None:
        try:
            if load:
                load._deliver([self._piece(*place) for place in message.places], "replica")
                load._await_copies()
        finally:
            with self._sending, contextlib.suppress(OSError):
                self._connection.send(message.number)

    def _piece(self, start: int, stop: int, block_bytes: int, place: int | bytes) -> HostBlocks:
        if isinstance(place, bytes):
            return HostBlocks.of(start, np.frombuffer(place, np.uint8).reshape(stop - start, block_bytes))
        return HostBlocks(start, stop, block_bytes, self._memory.ctypes.data + place, self._memory)


def _shape(piece: HostBlocks) -> tuple[int, int, int]:
    return piece.start, piece.stop, piece.block_bytes


def _release(connection: Connection, being_read: dict[int, Sequence[HostBlocks]]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            being_read.pop(connection.recv(), None)
    being_read.clear()
