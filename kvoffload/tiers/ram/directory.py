"""Which blocks the RAM tier holds, and which go first. It takes no lock and does no I/O.

As on disk, every use of a chain raises its ranks from the root down, and eviction takes the lowest rank first and the
deepest block first. So no block outlives its parent, and a hot head does not keep its cold tail.
"""

from __future__ import annotations

import bisect
import itertools
import operator
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from sortedcontainers import SortedKeyList

from kvoffload.keys import Chain, Namespace
from kvoffload.policy.sharing import LONG_BLOCKS, OPEN_USES, is_recent
from kvoffload.policy.verdict import FETCHED, Verdict, ticks
from kvoffload.tiers.disk.tables import Usage
from kvoffload.tiers.records import Source
from kvoffload.transfer.host import HostBlocks

_TIMES_KEPT = 8192


class PendingCopy:
    """An engine's copy into the arena that may still be under way. Only that engine's loads wait for it."""

    def __init__(self, engine: str | None) -> None:
        self.engine, self.began_at = engine, time.monotonic()
        self.ended = threading.Event()
        self.has_failed = False
        self._waiting: deque[Callable[[], None]] = deque()

    def end(self, *, has_failed: bool) -> None:
        self.has_failed = has_failed
        self.ended.set()
        self._call_waiting()

    def when_ended(self, call: Callable[[], None]) -> None:
        """Have it called once, by whoever ends the copy, or now. It must not wait."""
        self._waiting.append(call)
        if self.ended.is_set():
            self._call_waiting()

    def _call_waiting(self) -> None:
        while True:
            try:
                call = self._waiting.popleft()
            except IndexError:
                return
            call()


@dataclass(eq=False, slots=True)
class Cohort:
    """The spans of one chain that have one rank."""

    rank: int
    tenant: str | None
    number: int = field(default_factory=itertools.count().__next__)  # which orders equal ranks
    is_queued: bool = False
    is_fetched: bool = False  # from another tier, for a load whose verdict may yet lower the rank
    spans: dict[Span, None] = field(default_factory=dict)
    by_depth: list[Span] = field(default_factory=list)  # the same, the deepest last, once eviction has needed it


@dataclass(eq=False, slots=True)
class Span:
    """Consecutive blocks of one part. They are never written again, and `blocks.owner` is an extent of their own."""

    namespace: Namespace
    part: int
    hashes: Sequence[bytes]
    blocks: HostBlocks
    source: Source
    pending: PendingCopy | None
    used_at: int
    parent: bytes | None  # the hash of the block before its first
    cohort: Cohort = field(init=False)


@dataclass(eq=False, slots=True)
class Use:
    """A use of a chain's first blocks, which later saves may go on with."""

    used_at: int
    verdict: Verdict
    cohorts: list[tuple[int, Cohort]]  # each for the blocks before an end
    namespace: str
    began: int  # by the clock of ranks
    blocks: int = 0
    tip: bytes = b""
    is_past: bool = False  # its blocks have entered before, so they do not advance the clock

    def is_of(self, chain: Chain) -> bool:
        is_as_long = self.namespace == chain.namespace.id and self.blocks <= len(chain)
        return is_as_long and chain.hashes[self.blocks - 1] == self.tip

    def is_recent(self, now: int) -> bool:
        return is_recent(now - self.used_at, self.blocks)


class Directory:
    def __init__(
        self,
        capacity: Callable[[], int],
        visible: Callable[[Span], tuple[int, str]],
        kept: Callable[[Span], int],
        count: Callable[[str, int], None],
    ) -> None:
        """`visible` gives a span's leading blocks that may be served, and why the rest may not.

        `kept` gives those that may not be evicted. Call `requeue_kept` when they may have become fewer.
        """
        self._capacity, self._kept, self._clock = capacity, kept, 0
        self.used = 0  # bytes
        self.used_by: Counter[str | None] = Counter()  # by tenant
        self.usage: dict[tuple[object, ...], Usage] = {}
        self.namespaces: dict[str, Namespace] = {}
        self.version = 0  # changes with the contents
        self.by_segment: dict[int, dict[Span, None]] = {}
        self._visible, self._count = visible, count
        self._spans: dict[tuple[str, int], dict[bytes, Span]] = {}  # by namespace and part, then by each block's hash
        self._order = SortedKeyList(key=_turn)  # the next to go first
        self._order_by_tenant: dict[str, SortedKeyList] = {}
        self._pinned: dict[Cohort, None] = {}  # out of the order, so that no eviction walks past them
        self._open_uses: list[Use] = []  # the latest last
        self._clock_by_time: list[tuple[int, int]] = [(0, 0)]  # sparser towards the past

    def runs(
        self, namespace_id: str, part: int, hashes: Sequence[bytes], start: int, stop: int, *, unbroken: bool = False
    ) -> Iterator[tuple[Span, int, int]]:
        """Yield each span with the chain's blocks that it holds in [start, stop). Drop what may not be served."""
        spans, position = self._spans.get((namespace_id, part)), start
        while spans and position < stop:
            if (span := spans.get(hashes[position])) is None:
                if unbroken:
                    return
                rest = range(position, stop)
                position = next(itertools.compress(rest, map(spans.__contains__, map(hashes.__getitem__, rest))), stop)
            elif self.check(span):
                end, first = min(span.blocks.stop, stop), span.blocks.start
                # Each hash covers all before it, so blocks match up to some point and never after.
                while span.hashes[end - 1 - first] != hashes[end - 1]:
                    end -= 1
                yield span, position, end
                position = end

    def has(self, namespace_id: str, part: int, block_hash: bytes) -> bool:
        return block_hash in self._spans.get((namespace_id, part), ())

    def check(self, span: Span) -> bool:
        """Drop what may not be served of a span. Return whether all of it may."""
        keep, reason = self._visible(span)
        if keep >= len(span.hashes):
            return True
        self.truncate(span, keep, reason)
        return False

    def use(self, chain: Chain, blocks: int, now: int, verdict: Verdict, saved_from: int = 0) -> Use:
        """Stamp what a hit of the chain's first `blocks` blocks reads. A request's saves go on with one stamp."""
        namespace, uses = chain.namespace, self._open_uses
        candidates = reversed(uses) if saved_from >= LONG_BLOCKS else uses[-1:]
        alike = (it for it in candidates if it.verdict.levels == verdict.levels and it.is_of(chain))
        use = next((it for it in alike if it.is_recent(now) and verdict.is_fresh(it.began, self._clock)), None)
        if use is None:
            self._clock += 1
            cohorts = [
                (end, Cohort(rank, chain.tenant, is_fetched=verdict is FETCHED))
                for end, rank in verdict.ranks(self._clock)
            ]
            uses[:] = [it for it in uses[-OPEN_USES:] if it.blocks >= LONG_BLOCKS and it.is_recent(now)]
            uses.append(use := Use(now, verdict, cohorts, namespace.id, self._clock))
            self._clock_by_time.append((now, self._clock))
            if len(self._clock_by_time) > _TIMES_KEPT:
                del self._clock_by_time[1 : _TIMES_KEPT // 2 : 2]
        return self._stamp(chain, blocks, use)

    def past_use(self, chain: Chain, blocks: int, used_at: int, verdict: Verdict) -> Use:
        """As `use`, for blocks that come back from an engine. They get the ranks that they would have kept here."""
        after = bisect.bisect(self._clock_by_time, used_at, key=operator.itemgetter(0))
        began = self._clock_by_time[after][1] if after < len(self._clock_by_time) else self._clock
        # A prompt comes back in pieces, of which the deeper must go first.
        cohorts = [(end, Cohort(rank - blocks, chain.tenant)) for end, rank in verdict.ranks(began)]
        return self._stamp(chain, blocks, Use(used_at, verdict, cohorts, chain.namespace.id, began, is_past=True))

    def add(self, new: Span, use: Use | None = None) -> None:
        """Keep those of its blocks that are not here yet. With no `use`, they go first."""
        if use:
            cohort = next(cohort for end, cohort in use.cohorts if end >= new.blocks.stop)
        else:
            cohort = Cohort(min([self._clock, *(it.rank for it in self._order[:1])]) - 1, new.source.tenant)
        spans = self._spans.setdefault((new.namespace.id, new.part), {})
        for known in {spans[block_hash] for block_hash in spans.keys() & new.hashes}:
            self.check(known)
        spans, rest = self._spans.setdefault((new.namespace.id, new.part), spans), new
        while True:
            is_known = rest.hashes[0] in spans
            alike = next((at for at, it in enumerate(rest.hashes) if (it in spans) != is_known), len(rest.hashes))
            tail = _cut_off(rest, alike) if alike < len(rest.hashes) else None
            if not is_known:
                spans.update(dict.fromkeys(rest.hashes, rest))
                self._join(rest, cohort)
                self._account(rest, +1)
                if use:
                    self._clock += 0 if use.is_past else ticks(rest.blocks.owner.size, self._capacity())
                    self._raise(rest, rest.blocks.stop, use)
            if tail is None:
                return
            rest = tail

    def truncate(self, span: Span, keep: int, reason: str) -> Span | None:
        """Drop a span's blocks after its first `keep`, if it is still here, and return them."""
        if span not in span.cohort.spans or keep >= len(span.hashes):
            return None
        gone = self._split(span, span.blocks.start + keep) if keep else span
        spans = self._spans[key := (gone.namespace.id, gone.part)]
        for block_hash in gone.hashes:
            del spans[block_hash]
        if not spans:
            del self._spans[key]
        self._leave(gone)
        self._account(gone, -1)
        if reason:
            self._count(f"evicted_blocks.ram_{reason}", len(gone.hashes))
        return gone

    def drop(self, span: Span, start: int, stop: int, reason: str) -> None:
        """Drop a span's blocks [start, stop), and keep those after them."""
        self._split(span, stop)
        self.truncate(span, start - span.blocks.start, reason)

    def move(self, span: Span, pieces: Sequence[HostBlocks]) -> None:
        """Let these pieces, which hold copies of a span's bytes, be its memory from now on."""
        for piece in pieces:
            rest = self._split(span, piece.stop)
            self._note_segment(span, is_here=False)
            span.blocks = piece
            self._note_segment(span, is_here=True)
            span = rest

    def evict(
        self,
        nbytes: int,
        reason: str,
        tenant: str | None = None,
        spared_since: int | None = None,
        on_evicted: Callable[[Span], None] | None = None,
    ) -> bool:
        """Drop this many bytes, of one tenant or of any. False if only kept blocks were left before that.

        What was used since `spared_since` goes last, whatever its rank.
        """
        goal = self.used - nbytes
        while self.used > goal:
            if not (order := self._order_by_tenant.get(tenant) if tenant else self._order):
                return False
            span = self._deepest(cohort := self._next_to_go(order, spared_since))
            if (kept := self._kept(span)) == len(span.hashes):
                self._unqueue(cohort)  # the others are its parents
                self._pinned[cohort] = None
                continue
            keep = max(kept, len(span.hashes) + (goal - self.used) // span.blocks.block_bytes)
            if (gone := self.truncate(span, keep, reason)) and on_evicted:
                on_evicted(gone)
            if not tenant:  # or blocks of high ranks would keep all new ones out
                self._clock = max(self._clock, cohort.rank)
        return True

    def demote(self, namespace_id: str) -> None:
        """Make a namespace's blocks the next to go, in the order that they had among themselves."""
        cohorts = [it for it in self._order if next(iter(it.spans)).namespace.id == namespace_id]
        distance = cohorts[-1].rank - min(self._clock, self._order[0].rank) + 1 if cohorts else 0
        for cohort in cohorts:
            self._unqueue(cohort)
            cohort.rank -= distance
            self._queue(cohort)

    def requeue_kept(self) -> None:
        cohorts, self._pinned = self._pinned, {}
        for cohort in cohorts:
            self._queue(cohort)

    def cohorts(self) -> list[Cohort]:
        return [*self._pinned, *self._order]

    def _stamp(self, chain: Chain, blocks: int, use: Use) -> Use:
        for index, part in enumerate(chain.namespace.parts):
            start = use.blocks if part.window is None else max(0, blocks - part.window)
            for span, _, end in list(self.runs(chain.namespace.id, index, chain.hashes, start, blocks)):
                self._raise(span, end, use)
        use.blocks = max(use.blocks, blocks)
        use.tip = chain.hashes[use.blocks - 1]
        return use

    def _split(self, span: Span, block: int) -> Span:
        """Make the blocks from this one on a span of their own, and return it, if there are any."""
        if block >= span.blocks.stop:
            return span
        tail = _cut_off(span, block - span.blocks.start)
        self._spans[span.namespace.id, span.part].update(dict.fromkeys(tail.hashes, tail))
        tail.cohort, span.cohort.spans[tail] = span.cohort, None
        span.cohort.by_depth.clear()
        self._note_segment(tail, is_here=True)
        return tail

    def _raise(self, span: Span, stop: int, use: Use) -> None:
        """Give a use's time and ranks to a span's blocks before `stop`, unless theirs are later or higher."""
        for end, cohort in use.cohorts:
            if (end := min(end, stop)) <= span.blocks.start:
                continue
            moves = span.cohort.rank < cohort.rank or (span.cohort.is_fetched and use.verdict.refuses)
            if not moves and span.used_at >= use.used_at:
                return
            rest, span.used_at = self._split(span, end), max(span.used_at, use.used_at)
            if moves:
                self._leave(span)
                self._join(span, cohort)
            if rest is span:
                return
            span = rest

    def _next_to_go(self, order: Sequence[Cohort], spared_since: int | None) -> Cohort:
        if spared_since is None:
            return order[0]
        return next((it for it in order if self._deepest(it).used_at < spared_since), order[0])

    def _deepest(self, cohort: Cohort) -> Span:
        cohort.by_depth = cohort.by_depth or sorted(cohort.spans, key=_end)
        return cohort.by_depth[-1]

    def _join(self, span: Span, cohort: Cohort) -> None:
        span.cohort, cohort.spans[span] = cohort, None
        if cohort.by_depth:
            bisect.insort(cohort.by_depth, span, key=_end)
        if not cohort.is_queued:
            self._pinned.pop(cohort, None)
            self._queue(cohort)

    def _leave(self, span: Span) -> None:
        cohort = span.cohort
        del cohort.spans[span]
        # A list that kept the span would keep its memory.
        if cohort.by_depth and cohort.by_depth.pop() is not span:
            cohort.by_depth.clear()
        if not cohort.spans:
            self._pinned.pop(cohort, None)
            self._unqueue(cohort)

    def _queue(self, cohort: Cohort) -> None:
        cohort.is_queued = True
        self._order.add(cohort)
        if cohort.tenant:
            if cohort.tenant not in self._order_by_tenant:
                self._order_by_tenant[cohort.tenant] = SortedKeyList(key=_turn)
            self._order_by_tenant[cohort.tenant].add(cohort)

    def _unqueue(self, cohort: Cohort) -> None:
        if cohort.is_queued:
            cohort.is_queued = False
            for order in (self._order, *([self._order_by_tenant[cohort.tenant]] if cohort.tenant else ())):
                order.remove(cohort)
            if cohort.tenant and not self._order_by_tenant[cohort.tenant]:
                del self._order_by_tenant[cohort.tenant]

    def _account(self, span: Span, sign: int) -> None:
        source, namespace, size = span.source, span.namespace, sign * span.blocks.owner.size
        self.used, self.version = self.used + size, self.version + 1
        self.used_by[source.tenant] += size
        if not self.used_by[source.tenant]:
            del self.used_by[source.tenant]
        owner = (source.tenant, source.adapter, source.adapter_digest)
        if (row := self.usage.get(key := (namespace.id, span.part, *owner))) is None:
            is_checkpoint = namespace.parts[span.part].window is not None
            row = Usage(namespace.id, namespace.key_schema, span.part, is_checkpoint, namespace.block_tokens, *owner)
            self.usage[key], self.namespaces[namespace.id] = row, namespace
        row.blocks += sign * len(span.hashes)
        row.raw_bytes += sign * span.blocks.nbytes
        if not row.blocks:
            del self.usage[key]
        self._note_segment(span, is_here=sign > 0)

    def _note_segment(self, span: Span, *, is_here: bool) -> None:
        spans = self.by_segment.setdefault(number := span.blocks.owner.segment.number, {})
        if is_here:
            spans[span] = None
        else:
            del spans[span]
        if not spans:
            del self.by_segment[number]


def _cut_off(span: Span, keep: int) -> Span:
    """Shorten a span to `keep` blocks, and return the rest, with memory of its own."""
    whole, hashes = span.blocks, span.hashes
    head, tail = whole.between(whole.start, whole.start + keep), whole.between(whole.start + keep, whole.stop)
    head.owner, tail.owner = whole.owner.split(keep)
    span.blocks, span.hashes = head, hashes[:keep]
    return Span(
        span.namespace, span.part, hashes[keep:], tail, span.source, span.pending, span.used_at, hashes[keep - 1]
    )


def _turn(cohort: Cohort) -> tuple[int, int]:
    return cohort.rank, cohort.number


def _end(span: Span) -> int:
    return span.blocks.stop
