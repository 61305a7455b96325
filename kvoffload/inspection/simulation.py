"""Replays traffic through the store's own index, search and eviction, with entries that have no files behind them."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import lmdb

from kvoffload.inspection.traces import Request
from kvoffload.keys import KEY_SCHEMA, Chain, Namespace
from kvoffload.store.admin import (
    Entry,
    Order,
    PinnedBlocks,
    Plan,
    Search,
    Stretch,
    Tables,
    record_use,
    time_of_use,
)
from kvoffload.store.format.header import PACK_BLOCKS, PAGE_BYTES, Header

# A block is one page and a header is nothing, so that a capacity is an exact number of blocks.
_NAMESPACE = Namespace("simulation", "00", 1, (PAGE_BYTES,), "uint8")
_REQUESTS_PER_TRANSACTION = 1000


class Outcome(NamedTuple):
    hit_blocks: int
    held_blocks: int  # at the end


class Recording:
    """Requests kept in a temporary file, to be replayed once for each capacity."""

    def __init__(self, file: IO[bytes], requests: Iterable[Request]) -> None:
        self._file = file
        self.requests = self.tokens = 0
        for request in requests:
            pickle.dump(request.hashes, file)
            self.requests += 1
            self.tokens += request.tokens

    def replay(self, capacity_blocks: int | None, advance: Callable[[int], None] = lambda requests: None) -> Outcome:
        """From an empty store. None is a store without a limit."""
        self._file.seek(0)
        hit_blocks = held_bytes = 0
        with _temporary_index() as index:
            for first in range(0, self.requests, _REQUESTS_PER_TRANSACTION):
                count = min(_REQUESTS_PER_TRANSACTION, self.requests - first)
                with index.begin(write=True) as transaction:
                    tables = Tables(transaction)
                    for number in range(first, first + count):
                        hit_blocks += _serve(tables, Chain(_NAMESPACE, pickle.load(self._file)), number)
                        if capacity_blocks is not None:
                            _evict(tables, capacity_blocks)
                    held_bytes = tables.totals.disk_bytes
                    tables.finish()
                advance(count)
        return Outcome(hit_blocks, held_bytes // PAGE_BYTES)


@contextlib.contextmanager
def recorded(requests: Iterable[Request]) -> Iterator[Recording]:
    with tempfile.TemporaryFile() as file:
        yield Recording(file, requests)


@contextlib.contextmanager
def _temporary_index() -> Iterator[lmdb.Environment]:
    with (
        tempfile.TemporaryDirectory(prefix="kvoffload-") as folder,
        lmdb.open(str(Path(folder, "index")), 2**36, subdir=False, lock=False, sync=False, metasync=False) as index,
    ):
        yield index


def _serve(tables: Tables, chain: Chain, number: int) -> int:
    """Returns the blocks that hit, and stores the rest."""
    if not chain.hashes:
        return 0
    runs = Search(tables, chain, lambda entry: entry.blocks).needed(len(chain))
    hit, used_at = runs[-1].stop if runs else 0, time_of_use(tables, chain, len(chain))
    record_use(tables, runs, used_at, hits=1)
    for depth in range(hit, len(chain), PACK_BLOCKS):
        header = _header(chain, depth, f"{number:016x}{depth:016x}")
        tables.replace(None, Entry(header, 0, (Stretch(header.blocks, used_at, 0),)))
    return hit


def _evict(tables: Tables, capacity_blocks: int) -> None:
    plan = Plan(Order(PinnedBlocks(())))
    plan.free(tables.totals.disk_bytes - capacity_blocks * PAGE_BYTES, plan.order.stale_first(tables), "size")
    for cut in plan.cuts:
        tables.replace(cut.entry.cut(cut.had), cut.entry.cut(cut.keep))


def _header(chain: Chain, depth: int, pack_id: str) -> Header:
    hashes = chain.hashes[depth : depth + PACK_BLOCKS]
    return Header(
        id=pack_id,
        key_schema=KEY_SCHEMA,
        namespace=_NAMESPACE.id,
        part=0,
        dtype="uint8",
        block_bytes=PAGE_BYTES,
        block_tokens=1,
        depth=depth,
        root=chain.hashes[0],
        parent=chain.hashes[depth - 1] if depth else None,
        hashes=b"".join(hashes),
        checksums=bytes(8 * len(hashes)),
        payload_checksum=b"",
        origin="simulation",
        computed_at=0,
        created_at=0,
    )
