"""What to drop, and in which order. It only plans: the disk tier applies the cuts.

Every use stamps a chain from its root down, in all parts, with one time. So a parent is never older than its child, and
taking the oldest time first, deepest block first, never strands a block or parts one rank from another.
"""

import bisect
import itertools
import time
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from kvoffload.keys import KEY_SCHEMA, Chain
from kvoffload.store.disk.search import Run
from kvoffload.store.disk.tables import OpenUse, Tables
from kvoffload.store.entry import Entry
from kvoffload.store.policy.sharing import LONG_BLOCKS, OPEN_USES, is_recent
from kvoffload.store.records import PinnedBlocks
from kvoffload.units import NS_PER_SECOND

_CLOCK_SLACK_SECONDS = 1
_ORDER_SECONDS = 600
_LARGE_COHORT_PACKS, _BITES = 64, 16


class Cohort(NamedTuple):
    """Packs with blocks that were last used together. Those blocks, and all older ones in the packs, go as one."""

    used_at: int
    entries: list[Entry]


class Truncation(NamedTuple):
    """Leaves a pack with its first `keep` blocks, of the `had` that earlier cuts of the plan leave."""

    entry: Entry
    had: int
    keep: int
    reason: str

    @property
    def blocks(self) -> int:
        return self.had - self.keep

    @property
    def disk_bytes(self) -> int:
        return self.entry.disk_bytes(self.had) - self.entry.disk_bytes(self.keep)


class Order:
    """The cohorts, least recently used first. It remembers how far they were all pinned, and begins after that."""

    def __init__(self, pinned: PinnedBlocks) -> None:
        self.pinned = pinned
        self._since: dict[int | str, int] = {}
        self._made_at = time.monotonic()

    def is_old(self) -> bool:
        """Another process's rebuild may have put blocks among the pinned ones, so no order should be kept for ever."""
        return time.monotonic() - self._made_at > _ORDER_SECONDS

    def stale_first(self, tables: Tables) -> Iterator[Cohort]:
        for key_schema in sorted(tables.key_schemas(), key=lambda schema: schema == KEY_SCHEMA):
            yield from self.within(tables, key_schema)

    def within(self, tables: Tables, scope: int | str) -> Iterator[Cohort]:
        """The cohorts of a key schema or a tenant that have blocks which are not pinned."""
        totals, since = tables.totals, self._since.get(scope, 0)
        if not tables.is_whole or since > totals.clock:  # a rebuild and a clock that was ahead add earlier times
            self._since, since = {}, 0
        # A time that is still in use may get more blocks.
        closed_until = min((use.used_at for use in totals.open_uses), default=totals.clock) if tables.is_whole else 0
        for used_at, rows in itertools.groupby(tables.by_age(scope, since), key=lambda row: row[0]):
            entries = [entry for _, key in rows if (entry := tables.entry(key))]
            if any(self.pinned.within(entry) < entry.used_after(used_at - 1) for entry in entries):
                closed_until = 0
                yield Cohort(used_at, entries)
            elif used_at < closed_until:
                self._since[scope] = used_at + 1


def open_use(tables: Tables, chain: Chain, start: int = 0) -> OpenUse | None:
    """The use that a save from block `start` on goes on with, or each pack and rank would stamp all the others."""
    totals, now = tables.totals, time.time_ns()
    for use in reversed(totals.open_uses):
        is_same_chain = use.depth < len(chain) and _key(chain, use.depth) == use.tip
        if is_same_chain and (use.used_at == totals.clock or start >= LONG_BLOCKS):
            return use if is_recent(now - use.used_at, use.depth) else None
    return None


def time_of_use(tables: Tables, chain: Chain, blocks: int, start: int = 0) -> int:
    """The time to stamp on a use of the chain's first `blocks` blocks. No other chain has it."""
    totals, now = tables.totals, time.time_ns()
    if (use := open_use(tables, chain, start)) is None:
        totals.clock = max(now, totals.clock + 1)
        others = [
            it for it in totals.open_uses if it.depth + 1 >= LONG_BLOCKS and is_recent(now - it.used_at, it.depth)
        ]
        totals.open_uses = [*others[-OPEN_USES:], use := OpenUse(totals.clock, b"", 0)]
    use.depth = max(use.depth, blocks - 1)
    use.tip = _key(chain, use.depth)
    return use.used_at


def _key(chain: Chain, depth: int) -> bytes:
    return bytes.fromhex(chain.namespace.id) + chain.hashes[depth]


def pull_back_clock(tables: Tables) -> None:
    """After the machine's clock was ahead, bring times of use that lie in the future back to now, in their order."""
    now = time.time_ns()
    if tables.totals.clock <= now + _CLOCK_SLACK_SECONDS * NS_PER_SECOND:
        return
    ahead = [row for key_schema in tables.key_schemas() for row in tables.by_age(key_schema, now)]
    times = {used_at: now + rank for rank, used_at in enumerate(sorted({used_at for used_at, _ in ahead}))}
    for entry in filter(None, map(tables.entry, {key for _, key in ahead})):
        stretches = tuple(it._replace(used_at=times.get(it.used_at, it.used_at)) for it in entry.stretches)
        tables.replace(entry, Entry(entry.header, entry.payload_offset, stretches))
    tables.totals.clock, tables.totals.open_uses = now + len(times), []


def record_use(tables: Tables, runs: Iterable[Run], used_at: int, hits: int = 0) -> None:
    for run in {run.entry.header.id: run for run in runs}.values():
        tables.replace(run.entry, run.entry.used(run.positions[1], used_at, hits))


class Plan:
    """Cuts chosen from the index, children before parents. Pinned blocks are spared."""

    def __init__(self, order: Order, max_cuts: int | None = None) -> None:
        """With `max_cuts` it is one of many small plans, which may each take a little more than they must."""
        self.cuts: list[Truncation] = []
        self.disk_bytes = 0
        self.order, self._pinned, self._max_cuts = order, order.pinned, max_cuts
        self._left: dict[str, int] = {}

    def left(self, entry: Entry) -> int:
        """The blocks of a pack that the plan has not taken."""
        return self._left.get(entry.header.id, entry.blocks)

    def cut(self, entry: Entry, keep: int, reason: str, *, spare_pinned: bool = True) -> None:
        keep = max(keep, self._pinned.within(entry) if spare_pinned else 0)
        if keep < self.left(entry):
            self.cuts.append(Truncation(entry, self.left(entry), keep, reason))
            self.disk_bytes += self.cuts[-1].disk_bytes
            self._left[entry.header.id] = keep

    def free(self, disk_bytes: int, cohorts: Iterator[Cohort], reason: str) -> None:
        """Frees this many more bytes, or all that it can."""
        goal = self.disk_bytes + disk_bytes
        while self.disk_bytes < goal and not self._is_full() and (cohort := next(cohorts, None)):
            wanted = goal - self.disk_bytes
            # Reading a long prompt's cohort costs much, so the next few saves should not have to.
            if self._max_cuts and len(cohort.entries) > _LARGE_COHORT_PACKS:
                wanted = max(wanted, sum(entry.disk_bytes() for entry in cohort.entries) // _BITES)
            self._take(cohort, self._depth_that_frees(cohort, wanted), reason)

    def free_files(self, count: int, cohorts: Iterator[Cohort], reason: str) -> None:
        """Has this many packs go whole, counting those that already do, or all that can."""
        count -= sum(not cut.keep for cut in self.cuts)
        while count > 0 and not self._is_full() and (cohort := next(cohorts, None)):
            before, depths = len(self.cuts), sorted(entry.header.depth for entry in cohort.entries)
            self._take(cohort, 0 if _has_checkpoint(cohort) else depths[-count:][0], reason)
            count -= sum(not cut.keep for cut in self.cuts[before:])

    def expire(self, tables: Tables, unused_since: int, reason: str, namespaces: Container[str] | None = None) -> None:
        """Takes what was last used at or before this time, in these namespaces or in all."""
        for key_schema in tables.key_schemas():
            for cohort in self.order.within(tables, key_schema):
                if cohort.used_at > unused_since or self._is_full():
                    break
                chosen = [e for e in cohort.entries if namespaces is None or e.header.namespace in namespaces]
                self._take(Cohort(cohort.used_at, chosen), 0, reason)

    def _is_full(self) -> bool:
        return self._max_cuts is not None and len(self.cuts) >= self._max_cuts

    def _take(self, cohort: Cohort, depth: int, reason: str) -> None:
        for entry in sorted(cohort.entries, key=lambda entry: -entry.header.depth):
            self.cut(entry, max(entry.used_after(cohort.used_at), depth - entry.header.depth), reason)

    def _depth_that_frees(self, cohort: Cohort, disk_bytes: int) -> int:
        """The deepest point at which cutting the cohort's chain frees enough, or else 0."""
        if _has_checkpoint(cohort):
            return 0
        spans = [(e, max(e.used_after(cohort.used_at), self._pinned.within(e)), self.left(e)) for e in cohort.entries]

        def frees_too_little(depth: int) -> bool:
            return disk_bytes > sum(
                entry.disk_bytes(left) - entry.disk_bytes(min(left, max(spared, depth - entry.header.depth)))
                for entry, spared, left in spans
            )

        deepest = max(entry.header.depth + left for entry, _, left in spans)
        return max(0, bisect.bisect(range(deepest), False, key=frees_too_little) - 1)


def _has_checkpoint(cohort: Cohort) -> bool:
    """Without the checkpoint at its end, the rest of a cohort would be of no use."""
    return any(entry.header.checkpoint for entry in cohort.entries)
