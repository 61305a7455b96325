"""What to drop, and in which order. It only plans: the disk tier applies the cuts.

Every use stamps a chain from its root down, in all parts, with one time. So a parent is never older than its child, and
taking the oldest time first, deepest block first, never strands a block or parts one rank from another.
"""

import bisect
import itertools
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from kvoffload.keys import KEY_SCHEMA, Chain
from kvoffload.store.disk.search import Run
from kvoffload.store.disk.tables import Tables
from kvoffload.store.entry import Entry
from kvoffload.store.records import PinnedBlocks
from kvoffload.units import NS_PER_SECOND

_CLOCK_SLACK_SECONDS = 1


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


Policy = Callable[[Tables], Iterator[Cohort]]
"""Yields cohorts in the order in which they are to go. A child's must not come after its parent's."""


def stale_then_least_recent(tables: Tables) -> Iterator[Cohort]:
    for key_schema in sorted(tables.key_schemas(), key=lambda schema: schema == KEY_SCHEMA):
        yield from oldest_first(tables, key_schema)


def oldest_first(tables: Tables, scope: int | str) -> Iterator[Cohort]:
    """The cohorts of a key schema or a tenant."""
    for used_at, rows in itertools.groupby(tables.by_age(scope), key=lambda row: row[0]):
        if entries := [entry for _, key in rows if (entry := tables.entry(key))]:
            yield Cohort(used_at, entries)


def continues_last_use(tables: Tables, chain: Chain) -> bool:
    """The packs and ranks of one request share a time, or each of them would stamp all the others again.

    No block with that time has been cut, so each of them still has its parents.
    """
    totals = tables.totals
    is_same_chain = totals.tip_depth < len(chain) and chain.keys[totals.tip_depth] == totals.tip
    return is_same_chain and totals.is_unbroken and 0 <= time.time_ns() - totals.clock < NS_PER_SECOND


def time_of_use(tables: Tables, chain: Chain, blocks: int, continues: bool | None = None) -> int:
    """The time to stamp on a use of the chain's first `blocks` blocks, later than any other chain's."""
    totals = tables.totals
    if not (continues_last_use(tables, chain) if continues is None else continues):
        totals.clock, totals.tip_depth, totals.is_unbroken = max(time.time_ns(), totals.clock + 1), 0, True
    totals.tip_depth = max(totals.tip_depth, blocks - 1)
    totals.tip = chain.keys[totals.tip_depth]
    return totals.clock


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
    tables.totals.clock, tables.totals.is_unbroken = now + len(times), False


def record_use(tables: Tables, runs: Iterable[Run], used_at: int, hits: int = 0) -> None:
    for run in {run.entry.header.id: run for run in runs}.values():
        tables.replace(run.entry, run.entry.used(run.positions[1], used_at, hits))


class Plan:
    """Cuts chosen from the index, children before parents. Pinned blocks are spared."""

    def __init__(self, pinned: PinnedBlocks, max_cuts: int | None = None) -> None:
        self.cuts: list[Truncation] = []
        self.disk_bytes = 0
        self._pinned, self._max_cuts = pinned, max_cuts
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
            self._take(cohort, self._depth_that_frees(cohort, goal - self.disk_bytes), reason)

    def expire(self, tables: Tables, unused_since: int, reason: str, namespaces: Container[str] | None = None) -> None:
        """Takes what was last used at or before this time, in these namespaces or in all."""
        for key_schema in tables.key_schemas():
            for cohort in oldest_first(tables, key_schema):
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
        # Without the checkpoint at its end, the rest of the cohort would be of no use.
        if any(entry.header.checkpoint for entry in cohort.entries):
            return 0
        spans = [(e, max(e.used_after(cohort.used_at), self._pinned.within(e)), self.left(e)) for e in cohort.entries]

        def frees_too_little(depth: int) -> bool:
            return disk_bytes > sum(
                entry.disk_bytes(left) - entry.disk_bytes(min(left, max(spared, depth - entry.header.depth)))
                for entry, spared, left in spans
            )

        deepest = max(entry.header.depth + left for entry, _, left in spans)
        return max(0, bisect.bisect(range(deepest), False, key=frees_too_little) - 1)
