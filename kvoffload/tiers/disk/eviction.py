"""What to drop, and in which order. It only plans: the disk tier applies the cuts.

Taking the lowest rank or the oldest time first, and then the deepest block, never strands a block or parts an engine's
ranks: see `uses.py`.
"""

import bisect
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Literal, NamedTuple

from kvoffload.keys import KEY_SCHEMA
from kvoffload.policy.verdict import CAPACITY, LEAST_LIFETIME, lowest_rank
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.records import PinnedBlocks

_LARGE_COHORT_PACKS, _CUTS_PER_LARGE_COHORT = 64, 16
_NEVER = 2**64
_Order = Literal["age", "first to go", "rank"]
_Cursor = tuple[_Order, int | str]  # with the key schema or tenant


class Cohort(NamedTuple):
    """Blocks of one rank or time of use, which are evicted together: each pack, with how many of its blocks stay."""

    packs: list[tuple[Entry, int]]


class Truncation(NamedTuple):
    """A planned cut of a pack down to `keep` blocks, from the `had` that earlier cuts of the plan leave."""

    entry: Entry
    had: int
    keep: int
    reason: str

    @property
    def blocks(self) -> int:
        return self.had - self.keep

    @property
    def rank(self) -> int:
        return next(rank for stretch, rank in self.entry.ranked() if stretch.end > self.keep)

    @property
    def disk_bytes(self) -> int:
        return self.entry.disk_bytes(self.had) - self.entry.disk_bytes(self.keep)


class EvictionOrder:
    """The cohorts in their order of eviction. It remembers how far they were all pinned, and begins after that.

    It is for one thread at a time, and for one file of the index.
    """

    def __init__(self, pinned: PinnedBlocks) -> None:
        self.pinned, self._epoch = pinned, 0
        self._since: dict[_Cursor, int] = {}  # the first time or rank that has not been passed as pinned
        # Where those that were passed lie, by the namespace and hash of the last block that they have in each pack.
        self._passed: defaultdict[tuple[str, bytes], dict[tuple[_Cursor, bytes], int]] = defaultdict(dict)
        self._unpinned: defaultdict[_Cursor, set[int]] = defaultdict(set)  # those of them that need another look

    def follow(self, pinned: PinnedBlocks) -> None:
        """Go on with the store's present pins."""
        removed, self.pinned = pinned.removed_since(self.pinned), pinned
        if removed is None:
            self._forget()
        for pin in removed or ():
            hashes = pin.block_hashes()
            for block_hash in hashes[pinned.leading(pin.namespace, hashes) :]:
                for (cursor, _), mark in self._passed.pop((pin.namespace, block_hash), {}).items():
                    self._unpinned[cursor].add(mark)

    def stale_first(self, tables: Tables, spared_since: int | None = None) -> Iterator[Cohort]:
        """Yield all cohorts in their order of eviction, those of other key schemas first."""
        for key_schema in sorted(tables.key_schemas(), key=lambda schema: schema == KEY_SCHEMA):
            yield from self.within(tables, key_schema, spared_since)

    def within(self, tables: Tables, scope: int | str, spared_since: int | None = None) -> Iterator[Cohort]:
        """Yield a key schema's or a tenant's cohorts. What was used since `spared_since` goes last, at any rank."""
        yield from self.unused(tables, scope, tables.epoch)
        if spared_since is not None:
            for cohort in self._by_rank(tables, scope):
                yield Cohort([(it, max(keep, it.used_after(spared_since - 1))) for it, keep in cohort.packs])
        yield from self._by_rank(tables, scope)

    def unused(self, tables: Tables, scope: int | str, until: int) -> Iterator[Cohort]:
        """Yield the cohorts that were last used at or before this time, the oldest first."""
        open_from = min((use.used_at for use in tables.totals.open_uses), default=tables.totals.clock)
        return self._walk(tables, ("age", scope), 0, until, open_from)

    def _by_rank(self, tables: Tables, scope: int | str) -> Iterator[Cohort]:
        """New blocks join the order in two places, so each has its own memory of what was pinned before it."""
        clock = tables.ledger.clock
        lowest, open_from = lowest_rank(clock), lowest_rank(clock - int(LEAST_LIFETIME * CAPACITY))
        yield from self._walk(tables, ("first to go", scope), 0, lowest, open_from)
        yield from self._walk(tables, ("rank", scope), lowest + 1, _NEVER, clock)

    def _walk(self, tables: Tables, cursor: _Cursor, first: int, last: int, open_from: int) -> Iterator[Cohort]:
        """Yield the cohorts with a time or rank from `first` to `last`. No more blocks can come before `open_from`."""
        # A rebuild and a clock that was ahead add earlier times, and each begins an epoch.
        if self._epoch != tables.epoch or not tables.is_whole:
            self._forget()
            self._epoch = tables.epoch
        closed_until = open_from if tables.is_whole else 0
        rows = functools.partial(tables.by_age if cursor[0] == "age" else tables.by_rank, cursor[1])
        for mark in sorted(it for it in self._unpinned.get(cursor, ()) if it <= last):
            if cohort := self._unless_pinned(tables, cursor, mark, _up_to(mark, rows(mark)), is_passed=True):
                yield cohort
            else:
                self._unpinned[cursor].discard(mark)
        since = max(first, self._since.get(cursor, 0))
        for mark, group in itertools.groupby(_up_to(last, rows(since)), lambda row: row[0]):
            if cohort := self._unless_pinned(tables, cursor, mark, group, is_passed=mark < closed_until):
                closed_until = 0
                yield cohort
            elif mark < closed_until:
                self._since[cursor] = mark + 1

    def _unless_pinned(
        self, tables: Tables, cursor: _Cursor, mark: int, rows: Iterable[tuple[int, bytes]], *, is_passed: bool
    ) -> Cohort | None:
        """Return the cohort of these rows, or None if it is all pinned. With `is_passed`, remember where that lies."""
        above = Entry.used_after if cursor[0] == "age" else Entry.ranked_above
        ends = [(entry, above(entry, mark - 1)) for _, key in rows if (entry := tables.entry(key))]
        if any(self.pinned.within(entry) < end for entry, end in ends):
            return Cohort([(entry, above(entry, mark)) for entry, _ in ends])
        for entry, end in ends if is_passed else ():
            self._passed[entry.header.namespace, entry.header.hash_at(end - 1)][cursor, entry.key] = mark
        return None

    def _forget(self) -> None:
        for memory in (self._since, self._passed, self._unpinned):
            memory.clear()


class EvictionPlan:
    """Cuts chosen from the index, children before parents. Pinned blocks are spared."""

    def __init__(self, order: EvictionOrder, max_cuts: int | None = None) -> None:
        """Begin an empty plan. With `max_cuts` it is one of many small ones, which may each take a little extra."""
        self.cuts: list[Truncation] = []
        self.disk_bytes = 0
        self.tenant_bytes: Counter[str | None] = Counter()
        self.order, self._pinned, self._max_cuts = order, order.pinned, max_cuts
        self._left: dict[str, int] = {}

    def left(self, entry: Entry) -> int:
        """The blocks of a pack that the plan has not taken."""
        return self._left.get(entry.header.id, entry.blocks)

    def cut(self, entry: Entry, keep: int, reason: str, *, spare_pinned: bool = True) -> None:
        keep = max(keep, self._pinned.within(entry) if spare_pinned else 0)
        if keep < self.left(entry):
            self.cuts.append(Truncation(entry, self.left(entry), keep, reason))
            self.disk_bytes += (freed := self.cuts[-1].disk_bytes)
            self.tenant_bytes[entry.header.tenant] += freed
            self._left[entry.header.id] = keep

    def free(self, disk_bytes: int, cohorts: Iterator[Cohort], reason: str) -> None:
        """Plan to free this many more bytes, or as many as the cohorts allow."""
        goal = self.disk_bytes + disk_bytes
        while self.disk_bytes < goal and not self._is_full() and (cohort := next(cohorts, None)):
            wanted = goal - self.disk_bytes
            # Reading a long prompt's cohort costs much, so the next few saves should not have to.
            if self._max_cuts and len(cohort.packs) > _LARGE_COHORT_PACKS:
                wanted = max(wanted, sum(entry.disk_bytes() for entry, _ in cohort.packs) // _CUTS_PER_LARGE_COHORT)
            self._take(cohort, self._depth_that_frees(cohort, wanted), reason)

    def free_files(self, count: int, cohorts: Iterator[Cohort], reason: str) -> None:
        """Plan to delete this many packs whole, counting those that already are, or as many as can be."""
        count -= sum(not cut.keep for cut in self.cuts)
        while count > 0 and not self._is_full() and (cohort := next(cohorts, None)):
            before, depths = len(self.cuts), sorted(entry.header.depth for entry, _ in cohort.packs)
            self._take(cohort, 0 if _has_checkpoint(cohort) else depths[-count:][0], reason)
            count -= sum(not cut.keep for cut in self.cuts[before:])

    def expire(self, tables: Tables, unused_since: int, reason: str, namespaces: Container[str] | None = None) -> None:
        """Plan to evict what was last used at or before this time, in these namespaces or in all."""
        for key_schema in tables.key_schemas():
            for cohort in self.order.unused(tables, key_schema, unused_since):
                if self._is_full():
                    break
                chosen = [it for it in cohort.packs if namespaces is None or it[0].header.namespace in namespaces]
                self._take(Cohort(chosen), 0, reason)

    def _is_full(self) -> bool:
        return self._max_cuts is not None and len(self.cuts) >= self._max_cuts

    def _take(self, cohort: Cohort, depth: int, reason: str) -> None:
        for entry, keep in sorted(cohort.packs, key=lambda it: -it[0].header.depth):
            self.cut(entry, max(keep, depth - entry.header.depth), reason)

    def _depth_that_frees(self, cohort: Cohort, disk_bytes: int) -> int:
        """The deepest point at which cutting the cohort's chain frees enough, or else 0."""
        if _has_checkpoint(cohort):
            return 0
        spans = [(e, max(keep, self._pinned.within(e)), self.left(e)) for e, keep in cohort.packs]

        def frees_too_little(depth: int) -> bool:
            return disk_bytes > sum(
                entry.disk_bytes(left) - entry.disk_bytes(min(left, max(spared, depth - entry.header.depth)))
                for entry, spared, left in spans
            )

        deepest = max(entry.header.depth + left for entry, _, left in spans)
        return max(0, bisect.bisect(range(deepest), False, key=frees_too_little) - 1)


def _up_to(last: int, rows: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    return itertools.takewhile(lambda row: row[0] <= last, rows)


def _has_checkpoint(cohort: Cohort) -> bool:
    """Return whether the cohort ends in a checkpoint, without which the rest of it would be of no use."""
    return any(entry.header.checkpoint for entry, _ in cohort.packs)
