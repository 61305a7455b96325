"""The tree of stored prefixes, put together from packs. A prefix ends where prompts part, end, or differ in hits."""

import bisect
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvoffload.errors import DamageError
from kvoffload.format.header import Header
from kvoffload.inspection.scratch import scratch_database
from kvoffload.keys.hashing import HASH_BYTES, TOKEN_BYTES, unpack_tokens
from kvoffload.maintenance.selection import by_short_id
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.tables import LiveTables, Usage
from kvoffload.tiers.entry import Entry


class Span(NamedTuple):
    """Positions [first, stop) of a pack."""

    header: Header
    first: int
    stop: int


@dataclass
class Node:
    """The blocks from the end of the parent's prefix to the end of this one."""

    parent: "Node | None"
    spans: list[Span] = field(default_factory=list)
    own_bytes: int = 0
    disk_bytes: int = 0  # from the first block on
    hits: int = 0
    used_at: int = 0

    @property
    def header(self) -> Header:
        return self.spans[-1].header

    @property
    def blocks(self) -> int:
        return self.header.depth + self.spans[-1].stop

    @property
    def id(self) -> str:
        """The hash of its last block, which the same prompt has in every namespace."""
        return self.header.hash_at(self.spans[-1].stop - 1).hex()

    def hashes(self) -> bytes:
        """Return the joined hashes of its blocks, from the prompt's first on."""
        return b"".join(header.hashes[first * HASH_BYTES : stop * HASH_BYTES] for header, first, stop in self.path())

    def path(self) -> list[Span]:
        nodes = [self]
        while nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return [span for node in reversed(nodes) for span in node.spans]


class Lead(NamedTuple):
    """The part that stands for a namespace's blocks, and the bytes of all parts for each of its own."""

    part: int
    scale: float


def lead_parts(rows: list[Usage]) -> dict[str, Lead]:
    sizes: defaultdict[str, Counter[tuple[bool, int]]] = defaultdict(Counter)
    for row in rows:
        sizes[row.namespace][row.checkpoint, row.part] += row.disk_bytes
    return {name: Lead(min(parts)[1], parts.total() / parts[min(parts)]) for name, parts in sizes.items()}


def walk(catalog: Catalog, wanted: Callable[[Header], bool] = lambda header: True) -> Iterator[Node]:
    """Every prefix that a lookup can reach, each before those that extend it. Only the present path is in memory."""
    tables = LiveTables(catalog.read)
    leads = lead_parts(tables.usage())
    with scratch_database() as database:
        packs = _Packs(database)
        for entry in tables.entries():
            if (lead := leads.get((header := entry.header).namespace)) and lead.part == header.part and wanted(header):
                packs.add(entry)
        for root in packs.roots():
            waiting = [(root, Node(None))]
            while waiting:
                row, node = waiting.pop()
                entry = packs.entry(row)
                yield from _split(entry, node, packs.children(entry), leads[entry.header.namespace], waiting)


def find(catalog: Catalog, short_id: str, wanted: Callable[[Header], bool]) -> list[Node]:
    """Return the prefix with this id, in each namespace that holds it."""
    nodes = [node for node in walk(catalog, wanted) if node.id.startswith(short_id.lower())]
    by_short_id(short_id, (node.id for node in nodes), "prefix")
    return nodes


def kept_tokens(catalog: Catalog, spans: list[Span]) -> list[int] | None:
    """Return the token ids of these spans, or None unless all of them were saved with keep_tokens."""
    packed = b""
    for header, first, stop in spans:
        try:
            tokens = catalog.encryption.kept_tokens(header)
        except (OSError, DamageError):
            return None
        if not tokens:
            return None
        packed += tokens[first * header.block_tokens * TOKEN_BYTES : stop * header.block_tokens * TOKEN_BYTES]
    return unpack_tokens(packed)


def _hits(entry: Entry, position: int) -> int:
    return next(stretch.hits for stretch in entry.stretches if stretch.end > position)


class _Packs:
    """A copy of the entries that can be looked up by parent, as the index cannot."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(
            "create table packs (entry);"
            "create table links (parent, row, hits, primary key (parent, row)) without rowid;"
            "create table forks (tree, depth, primary key (tree, depth)) without rowid;"  # where a pack hangs on
        )

    def add(self, entry: Entry) -> None:
        header, execute = entry.header, self._database.execute
        row = execute("insert into packs values (?)", [msgspec.msgpack.encode(entry)]).lastrowid
        # Checkpoints do not hang on each other, so a model that has nothing else has no tree.
        parent = b"" if header.checkpoint or not header.parent else _link(header, header.parent)
        execute("insert into links values (?, ?, ?)", [parent, row, _hits(entry, 0)])
        if parent:
            execute("insert or ignore into forks values (?, ?)", [_link(header, header.root), header.depth])

    def roots(self) -> Iterator[int]:
        return (row for (row,) in self._database.execute("select row from links where parent = ?", [b""]))

    def entry(self, row: int) -> Entry:
        (encoded,) = self._database.execute("select entry from packs where rowid = ?", [row]).fetchone()
        return msgspec.msgpack.decode(encoded, type=Entry)

    def children(self, entry: Entry) -> dict[int, list[tuple[int, int]]]:
        """The row and the hits of each pack that goes on from this one, by how many of its blocks they follow."""
        header, execute, children = entry.header, self._database.execute, {}
        within = [_link(header, header.root), header.depth + 1, header.depth + entry.blocks]
        for (depth,) in execute("select depth from forks where tree = ? and depth between ? and ?", within):
            parent = _link(header, header.hash_at(depth - header.depth - 1))
            if found := execute("select row, hits from links where parent = ?", [parent]).fetchall():
                children[depth - header.depth] = found
        return children


def _link(header: Header, block_hash: bytes) -> bytes:
    return block_hash[:16] + bytes.fromhex(header.namespace)


def _split(
    entry: Entry,
    node: Node,
    children: dict[int, list[tuple[int, int]]],
    lead: Lead,
    waiting: list[tuple[int, Node]],
) -> Iterator[Node]:
    """Adds a pack to `node`. Yields the prefixes that end in it, and queues the packs that follow."""
    ends, first = [stretch.end for stretch in entry.stretches], 0
    for stop in sorted({*ends, *children}):
        _, node.used_at, node.hits = entry.stretches[bisect.bisect_left(ends, stop)]
        node.spans.append(Span(entry.header, first, stop))
        node.own_bytes += round((entry.disk_bytes(stop) - entry.disk_bytes(first)) * lead.scale)
        node.disk_bytes = node.own_bytes + (node.parent.disk_bytes if node.parent else 0)
        branches, first = children.get(stop, []), stop
        onward = [hits for _, hits in branches] + ([_hits(entry, stop)] if stop < entry.blocks else [])
        if onward == [node.hits]:
            waiting += [(row, node) for row, _ in branches]
            continue
        yield node
        waiting += [(row, Node(node)) for row, _ in branches]
        node = Node(node)
