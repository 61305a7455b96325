"""Which blocks a copy's source and target hold, and what is decided for each, in a temporary SQLite file."""

import functools
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec

from kvoffload.errors import StoreError
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.maintenance.copy.ends import Conversion, Segment
from kvoffload.policy.heat import heat

COPIED, PRESENT = "copied", "present"  # every other decision is a reason for dropping the block
UNKNOWN_HASH = bytes(HASH_BYTES)

_ROWS_PER_QUERY = 256
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -2048;
    CREATE TABLE segments (id INTEGER PRIMARY KEY, route, side, depth, last_task DEFAULT 0, segment);
    CREATE TABLE places (route, hash, side, part, segment, position, computed,
                         PRIMARY KEY (route, hash, side, part)) WITHOUT ROWID;
    CREATE TABLE tips (heat, depth, route, segment, stop);
    CREATE TABLE decisions (route, hash, decision, bytes, ends_chain, PRIMARY KEY (route, hash)) WITHOUT ROWID;
    CREATE TABLE paths (id INTEGER PRIMARY KEY, route, segment, tip_stop, stop);
    CREATE TABLE tasks (id INTEGER PRIMARY KEY, task);
    BEGIN;
"""


class CopySide(IntEnum):
    SOURCE = 0
    TARGET = 1


class BlockLocation(NamedTuple):
    """Where one part of a block lies at the source or the target."""

    segment: int
    position: int
    computed: bool  # by an engine, and not copied here from elsewhere


class ChainEnd(NamedTuple):
    """The chain that ends with the first `stop` blocks of a segment."""

    route: int
    segment: int
    stop: int


class BlockDecision(NamedTuple):
    """What happens to a block: it is copied, is present already, or is dropped for the reason in `name`."""

    name: str
    ends_chain: bool


class CopyTask(msgspec.Struct, array_like=True):
    """Blocks [start, stop) of one chain and conversion: a read for each source part, a pack for each target."""

    tip: ChainEnd
    conversion: int
    start: int
    stop: int
    sources: tuple[BlockLocation, ...]
    targets: tuple[int, ...]


class BlockTable:
    """The plan of a copy. A route is named by its index in the job's list. Any thread may call."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._lock = threading.Lock()
        self.segment = functools.lru_cache(256)(self._read_segment)

    def close(self) -> None:
        self._database.close()

    def add(self, route: int, side: CopySide, segment: Segment) -> None:
        header = segment.header
        ((number,),) = self._run("SELECT coalesce(max(id), 0) + 1 FROM segments")
        self._run(
            "INSERT INTO segments (id, route, side, depth, segment) VALUES (?, ?, ?, ?, ?)",
            *(number, route, side, header.depth, msgspec.msgpack.encode(segment)),
        )
        computed = header.origin == "engine"
        self._run_many(
            "INSERT OR IGNORE INTO places VALUES (?, ?, ?, ?, ?, ?, ?)",
            ((route, header.hash_at(at), int(side), header.part, number, at, computed) for at in range(segment.blocks)),
        )
        for place, (stop, used_at) in enumerate(segment.uses if side == CopySide.SOURCE else ()):
            hits = segment.hits[place] if segment.hits else 0
            self.use(
                ChainEnd(route, number, stop), header.depth + stop, used_at, hits, is_pinned=stop <= segment.pinned
            )

    def use(self, tip: ChainEnd, depth: int, used_at: int, hits: int = 0, *, is_pinned: bool = False) -> None:
        """Record a use of the chain up to this end, by which the hottest chains are planned first."""
        key = heat(hits=hits, used_at=used_at, is_pinned=is_pinned)
        self._run("INSERT INTO tips VALUES (?, ?, ?, ?, ?)", key, depth, *tip)

    def holders(self, route: int, block_hash: bytes) -> dict[tuple[int, int], BlockLocation]:
        """Return where a block's parts lie, by side and part."""
        rows = self._run(
            "SELECT side, part, segment, position, computed FROM places WHERE route = ? AND hash = ?", route, block_hash
        )
        return {
            (side, part): BlockLocation(segment, position, bool(computed))
            for side, part, segment, position, computed in rows
        }

    def hashes(self, tip: ChainEnd) -> tuple[list[bytes], int]:
        """Return a chain's hashes, and the depth from which all are known. Before it, only the first and last are."""
        header, stop, runs = self.segment(tip.segment).header, tip.stop, []
        while True:
            runs.append([header.hash_at(position) for position in range(stop)])
            holders = self.holders(tip.route, header.parent) if header.depth and header.parent else {}
            if (place := next(iter(holders.values()), None)) is None:
                break
            above = self.segment(place.segment).header
            if above.depth + place.position + 1 != header.depth:
                break
            header, stop = above, place.position + 1
        hashes = [UNKNOWN_HASH] * header.depth
        if hashes:
            hashes[0], hashes[-1] = header.root, header.parent or UNKNOWN_HASH
        return hashes + [block_hash for run in reversed(runs) for block_hash in run], header.depth

    def hottest_chains(self) -> Iterator[ChainEnd]:
        rows = self._in_order("SELECT route, segment, stop FROM tips ORDER BY heat DESC, depth DESC")
        return (ChainEnd(*row) for row in rows)

    def overlap(self, route: int, conversion: Conversion, most: int) -> list[bytes]:
        """A sample of blocks for which the source has all of a conversion, and an engine has computed all of it."""
        ends = [(CopySide.SOURCE, part) for part in conversion.sources] + [
            (CopySide.TARGET, part) for part in conversion.targets
        ]
        wanted = ", ".join(f"({int(side)}, {part})" for side, part in ends)
        rows = self._run(
            f"SELECT hash FROM places WHERE route = ? AND (side, part) IN (VALUES {wanted}) "
            "AND (side = ? OR computed) GROUP BY hash HAVING count(*) = ? ORDER BY hash LIMIT ?",
            *(route, CopySide.SOURCE, len(ends), most),
        )
        return [block_hash for (block_hash,) in rows]

    def decision(self, route: int, block_hash: bytes) -> BlockDecision | None:
        rows = self._run("SELECT decision, ends_chain FROM decisions WHERE route = ? AND hash = ?", route, block_hash)
        return BlockDecision(*rows[0]) if rows else None

    def decide(self, route: int, decisions: Iterable[tuple[bytes, str, int, bool]]) -> None:
        """Record each block's hash, decision, bytes, and whether its children are dropped with it."""
        self._run_many("INSERT OR IGNORE INTO decisions VALUES (?, ?, ?, ?, ?)", ((route, *row) for row in decisions))

    def mark_dropped(self, route: int, hashes: Sequence[bytes], reason: str, *, ends_chain: bool) -> None:
        """Record that blocks which were to be copied were dropped after all."""
        self._run_many(
            "UPDATE decisions SET decision = CASE decision WHEN ? THEN ? ELSE decision END, "
            "ends_chain = ends_chain OR ? WHERE route = ? AND hash = ?",
            ((COPIED, reason, ends_chain, route, block_hash) for block_hash in hashes),
        )

    def totals(self) -> dict[str, tuple[int, int]]:
        """Return the number of blocks and bytes for each decision."""
        rows = self._run("SELECT decision, count(*), sum(bytes) FROM decisions GROUP BY decision")
        return {decision: (blocks, size) for decision, blocks, size in rows}

    def add_path(self, tip: ChainEnd, stop: int) -> None:
        """Record that a chain will be at the target up to block `stop`."""
        self._run("INSERT INTO paths VALUES (NULL, ?, ?, ?, ?)", *tip, stop)

    def coldest_paths(self) -> Iterator[tuple[ChainEnd, int]]:
        rows = self._in_order("SELECT route, segment, tip_stop, stop FROM paths ORDER BY id DESC")
        return ((ChainEnd(route, segment, tip_stop), stop) for route, segment, tip_stop, stop in rows)

    def add_task(self, task: CopyTask) -> None:
        self._run("INSERT INTO tasks VALUES (NULL, ?)", msgspec.msgpack.encode(task))
        self._run_many(
            "UPDATE segments SET last_task = (SELECT max(id) FROM tasks) WHERE id = ?",
            ((place.segment,) for place in task.sources),
        )

    def tasks(self) -> Iterator[tuple[int, CopyTask]]:
        """Yield the tasks with their numbers, which begin at 1, parents before their children."""
        for number, task in self._in_order("SELECT id, task FROM tasks ORDER BY id"):
            yield number, msgspec.msgpack.decode(task, type=CopyTask)

    def source_segments(self, after_task: int = -1, up_to_task: int = 2**62) -> Iterator[int]:
        """Yield the source's segments that these tasks read last, the deepest first. Unread ones count as task 0's."""
        rows = self._in_order(
            "SELECT id FROM segments WHERE side = ? AND last_task > ? AND last_task <= ? ORDER BY depth DESC",
            *(CopySide.SOURCE, after_task, up_to_task),
        )
        return (number for (number,) in rows)

    def _read_segment(self, number: int) -> Segment:
        ((encoded,),) = self._run("SELECT segment FROM segments WHERE id = ?", number)
        return msgspec.msgpack.decode(encoded, type=Segment)

    def _in_order(self, query: str, *values: object) -> Iterator[Any]:
        cursor = self._guarded(lambda: self._database.execute(query, values))
        while rows := self._guarded(lambda: cursor.fetchmany(_ROWS_PER_QUERY)):
            yield from rows

    def _run(self, query: str, *values: object) -> Any:
        return self._guarded(lambda: self._database.execute(query, values).fetchall())

    def _run_many(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        self._guarded(lambda: self._database.executemany(query, rows))

    def _guarded(self, call: Any) -> Any:
        with self._lock:
            try:
                return call()
            except sqlite3.OperationalError as error:
                raise StoreError(f"cannot keep the plan in a temporary file (see TMPDIR): {error}") from None
