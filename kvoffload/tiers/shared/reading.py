"""Finds and reads a chain's packs in the shared tier. Every call blocks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kvoffload.errors import DamageError
from kvoffload.format.buffers import Bytes
from kvoffload.format.header import PACK_BLOCKS, TAG_BYTES, Header, decode_head, head_length, round_up
from kvoffload.format.keyring import NO_KEYS, Keyring
from kvoffload.format.pack import valid_blocks
from kvoffload.keys import Chain
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.entry import Entry, Stretch
from kvoffload.tiers.shared import names
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.recent import Recent
from kvoffload.tiers.shared.storage import SharedError, Slice
from kvoffload.units import NS_PER_SECOND

REMEMBER_SECONDS = 300.0
_REMEMBERED_PACKS = 8192


class Piece(NamedTuple):
    """Verified blocks of a chain from `start` on, as [count, block_bytes], and the header of their pack."""

    header: Header
    start: int
    blocks: Bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.blocks)


def head_bytes(blocks: int = PACK_BLOCKS) -> int:
    """Enough for the head of such a pack, unless its labels are very long."""
    return round_up(1024 + 48 * blocks)


def read_header(link: Link, name: str, first_bytes: Slice) -> tuple[Header, int]:
    """The header of a pack or a mark, and where it ends."""
    head, size = first_bytes
    length = head_length(bytes(head[:64]))
    if len(head) < length <= size:
        head = longer.data if (longer := link.read(name, 0, length)) else head
    return decode_head(bytes(head[:length]))[0], length


def read_entry(link: Link, name: str, first_bytes: Slice) -> Entry:
    """What a pack holds, going by its header and its length."""
    header, length = read_header(link, name, first_bytes)
    if names.pack_of(header) != name:
        raise DamageError("it holds another pack")
    if not (blocks := header.blocks_within(first_bytes.object_bytes - length)):
        raise DamageError("it is cut short")
    return Entry(header, length, (Stretch(blocks, header.created_at, 0),))


def is_expired(header: Header, ttl: float) -> bool:
    """Return whether a shared pack has outlived a `ttl`. That counts from its upload, since reads leave no trace."""
    return bool(ttl) and header.created_at <= time.time_ns() - int(ttl * NS_PER_SECOND)


def is_current(link: Link, entry: Entry) -> bool:
    """Whether this very pack is still there. If not, a read of it that fell short was no damage."""
    name = names.pack_of(entry.header)
    with contextlib.suppress(DamageError):
        found = link.read(name, 0, entry.payload_offset)
        return found is not None and read_entry(link, name, found).header.id == entry.header.id
    return False


def read_blocks(
    link: Link, entry: Entry, first: int, stop: int, first_bytes: Slice | None = None, *, keyring: Keyring = NO_KEYS
) -> Bytes:
    """The leading valid blocks of positions [first, stop) of a pack. `first_bytes` may hold them already."""
    begin, end = (entry.payload_offset + entry.header.payload_bytes(blocks) for blocks in (first, stop))
    if first_bytes and len(first_bytes.data) >= end:
        stored = first_bytes.data[begin:end]
    else:
        found = link.read(names.pack_of(entry.header), begin, end)
        stored = found.data if found else memoryview(b"")
    return valid_blocks(entry.header, first, np.frombuffer(stored, np.uint8), keyring=keyring)


class Reader:
    def __init__(
        self,
        link: Link,
        is_purged: Callable[[Header], bool],
        may_write: Callable[[], bool],
        keyring: Keyring,
        ttl: Callable[[], float],
    ) -> None:
        self._ttl = ttl
        self.link, self.is_purged, self.may_write, self.keyring = link, is_purged, may_write, keyring
        # These only lead the way past blocks that are not asked for. What is asked for is always read afresh.
        self.seen: Recent[Entry] = Recent(_REMEMBERED_PACKS, REMEMBER_SECONDS)
        self._damaged: Recent[bool] = Recent(_REMEMBERED_PACKS, REMEMBER_SECONDS)

    def run_at(self, chain: Chain, part: int, depth: int, wanted: int = 0) -> Run | None:
        """The run in the pack that begins at this block. One that ends by block `wanted` may be a remembered one."""
        for key_id in self.keyring.ids:
            remembered = self._run(chain, part, self.seen.get(names.pack_at(chain, part, depth, key_id)))
            if remembered and remembered.stop <= wanted:
                return remembered
        return self._open(chain, part, depth, 0)[0]

    def covering(self, chain: Chain, part: int, position: int) -> Run | None:
        """The run that holds this block, wherever in its cell it begins."""
        spec = chain.namespace.parts[part]
        depth = cell = position - position % names.stride(spec)
        if spec.window is not None:
            runs = (self.run_at(chain, part, depth, position) for depth in range(position, cell - 1, -1))
            return next((run for run in runs if run and run.stop > position), None)
        while (run := self.run_at(chain, part, depth, position)) and run.stop <= position:
            depth = run.stop
        # Past a hole, a pack may still begin right here.
        return run or (self.run_at(chain, part, position) if depth < position else None)

    def reach(self, chain: Chain, part: int, start: int, stop: int) -> int:
        """Where blocks [start, stop) of one cell run out."""
        while start < stop and (run := self.covering(chain, part, start)):
            start = run.stop
        return min(start, stop)

    def pieces(self, chain: Chain, part: int, start: int, stop: int) -> Iterator[Piece]:
        """Blocks [start, stop) of one cell, as far as they exist. After the valid ones, damage raises DamageError."""
        spec = chain.namespace.parts[part]
        position, stored_bytes = start, spec.block_bytes + (TAG_BYTES if self.keyring else 0)
        while position < stop:
            run = first_bytes = None
            # A pack begins with each cell and where the last one ended, so one request gets its head and its blocks.
            if position > start or position % names.stride(spec) == 0:
                run, first_bytes = self._open(chain, part, position, (stop - position) * stored_bytes)
            elif (run := self.covering(chain, part, position)) is None:
                return
            if run is None and not (spec.window and (run := self.covering(chain, part, position))):
                return
            header, end = run.entry.header, min(run.stop, stop)
            first_bytes = first_bytes if run.start == position else None
            blocks = read_blocks(
                self.link, run.entry, position - run.start, end - run.start, first_bytes, keyring=self.keyring
            )
            is_damaged = len(blocks) < end - position and self._condemn(run.entry)
            if len(blocks) and not self.is_purged(header):
                yield Piece(header, position, blocks)
            if is_damaged:
                raise DamageError("a block fails its checksum")
            if len(blocks) < end - position or self.is_purged(header):
                return
            position = end

    def clear_way(self, chain: Chain, part: int, depth: int) -> None:
        """Deletes the pack that begins at this block, if it was seen to be purged, expired or damaged."""
        entry = self.seen.get(names.pack_at(chain, part, depth, self.keyring.writing_id))
        if entry and self._run(chain, part, entry) is None:
            self.remove(entry)

    def remove(self, entry: Entry) -> None:
        """Deletes this very pack, and not one that has taken its name since."""
        name = names.pack_of(entry.header)
        if is_current(self.link, entry):
            self.link.delete([name])
        self.seen.discard(name)

    def _open(self, chain: Chain, part: int, depth: int, payload_bytes: int) -> tuple[Run | None, Slice | None]:
        """The pack under the first key that has one of use."""
        length = head_bytes(names.stride(chain.namespace.parts[part])) + payload_bytes
        for key_id in self.keyring.ids:
            entry, found = self._read(names.pack_at(chain, part, depth, key_id), length)
            if run := self._run(chain, part, entry):
                return run, found
        return None, None

    def _read(self, name: str, length: int) -> tuple[Entry | None, Slice | None]:
        found = self.link.read(name, 0, length)
        try:
            entry = found and read_entry(self.link, name, found)
            if entry and not self.keyring.trusts(entry.header):  # whose name is of one of our keys
                raise DamageError("its header fails authentication")
        except DamageError as error:
            self._discard(name, str(error))
            entry = None
        if not entry:
            self.seen.discard(name)
            return None, None
        self.seen.put(name, entry)
        return entry, found

    def _run(self, chain: Chain, part: int, entry: Entry | None) -> Run | None:
        if entry is None or self.is_purged(entry.header) or self._damaged.get(entry.header.id):
            return None
        if is_expired(header := entry.header, self._ttl()):
            return None
        blocks = entry.matching(chain.hashes) if header.block_bytes == chain.namespace.parts[part].block_bytes else 0
        return Run(entry, header.depth, header.depth + blocks) if blocks else None

    def _condemn(self, entry: Entry) -> bool:
        """Whether a short read was damage."""
        if not is_current(self.link, entry):
            return False
        self._damaged.put(entry.header.id, True)
        self._discard(names.pack_of(entry.header), "a block fails its checksum")
        return True

    def _discard(self, name: str, why: str) -> None:
        """Deleting it lets the next node that computes these blocks upload valid ones."""
        self.link.counters.warn("errors.damaged_shared_packs", f"{name} in {self.link.url}: {why}")
        if self.may_write():
            with contextlib.suppress(SharedError):
                self.link.delete([name])
