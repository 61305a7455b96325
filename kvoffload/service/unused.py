"""Bounds the blocks in RAM that were fetched and that no load has come for."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kvoffload.service.loads import LoadRange
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.transfer.host import HostBlocks

RAM_SHARE = 0.5

_Key = tuple[str, int, bytes]  # the namespace, the part and the first block


class _Piece(NamedTuple):
    request: LoadRange
    address: int
    nbytes: int


class UnusedBlocks:
    def __init__(self, ram: RamTier, counters: Counters) -> None:
        self._ram, self._counters = ram, counters
        self._pieces: OrderedDict[_Key, _Piece] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    @property
    def most_bytes(self) -> int:
        return int(RAM_SHARE * self._ram.capacity)

    def note_fetched(self, request: LoadRange, pieces: Sequence[HostBlocks]) -> None:
        for piece in pieces if self.most_bytes else ():
            self._counters.add("bytes.prefetched", piece.nbytes)
            unused = _Piece(request._replace(start=piece.start, stop=piece.stop), piece.address, piece.nbytes)
            with self._lock:
                self._forget(key := _key(request, piece))
                self._pieces[key], self._nbytes = unused, self._nbytes + piece.nbytes
        self.make_room(0)

    def note_used(self, request: LoadRange, pieces: Sequence[HostBlocks]) -> None:
        if self._pieces:
            with self._lock:
                for piece in pieces:
                    self._forget(_key(request, piece))

    def make_room(self, nbytes: int) -> None:
        """Make room at the cost of earlier fetches that nobody came for, and of nothing else."""
        while self._pieces and self._nbytes + nbytes > self.most_bytes:
            with self._lock:
                oldest = self._forget(next(iter(self._pieces))) if self._pieces else None
            if oldest:
                self._ram.drop(*oldest.request[:4], oldest.address)

    def _forget(self, key: _Key) -> _Piece | None:
        if piece := self._pieces.pop(key, None):
            self._nbytes -= piece.nbytes
        return piece


def _key(request: LoadRange, piece: HostBlocks) -> _Key:
    return request.chain.namespace.id, request.part, request.chain.hashes[piece.start]
