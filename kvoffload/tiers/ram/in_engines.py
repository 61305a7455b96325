"""The blocks that live engines hold in their own caches. A RAM tier that is short of room drops those first.

An engine hears which of its blocks were dropped, and copies them out again before it reuses their pages. The RAM tier's
lock covers all calls.
"""

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvoffload.keys import Chain, Namespace
from kvoffload.tiers.ram.directory import Directory, PendingCopy, Span
from kvoffload.tiers.records import Source

LEAST_SHARE = 1 / 8  # of the tier's size that engines must hold. Less room is not worth a second copy of everything.
SURE_SHARE = 1 / 2  # from which the room is worth it whatever the traffic has been
MOST_MOVED = 1 / 8  # of the blocks that engines look for, that only other engines may hold
_FADING = 0.98  # for each lookup
_SAMPLES = 16  # of a lookup's blocks
_LEAST_BEFORE_SWEEP = 1024
_ASK_AGAIN_SECONDS = 30.0

_PartKey = tuple[str, int]  # a namespace's id, and one of its parts


class Holder(Protocol):
    """The worker of one rank of an engine."""

    @property
    def engine(self) -> str | None: ...

    @property
    def is_silent(self) -> bool: ...

    def watch_writes(self) -> Callable[[], bool]:
        """Return a test of whether the next tiers have taken all that is now queued for them."""

    def tell_dropped(self, key: _PartKey, hashes: Sequence[bytes], source: Source) -> None: ...

    def tell_wanted(self, chain: Chain, part: int, start: int) -> None: ...


@dataclass(eq=False, slots=True)
class _HeldPart:
    """What one worker holds of one part."""

    holder: Holder
    key: _PartKey
    block_bytes: int
    runs: "dict[bytes, _HeldRun]" = field(default_factory=dict)  # by the hash of each block
    dropped: dict[bytes, Source] = field(default_factory=dict)  # those of them that RAM has given up


@dataclass(eq=False, slots=True)
class _HeldRun:
    """Consecutive blocks that were announced together. Some may have been released since."""

    part: _HeldPart
    start: int
    hashes: Sequence[bytes]

    def holds(self, block: int) -> bool:
        return self.part.runs.get(self.hashes[block - self.start]) is self

    def is_held(self) -> bool:
        return self in map(self.part.runs.get, self.hashes)


@dataclass
class _Worker:
    """A run may be dropped once its save has landed and has been written, since until then its memory stays taken."""

    parts: dict[_PartKey, _HeldPart] = field(default_factory=dict)
    unlanded: deque[tuple[_HeldRun, PendingCopy | None]] = field(default_factory=deque)
    unwritten: deque[tuple[list[_HeldRun], Callable[[], bool]]] = field(default_factory=deque)


_Evicted = dict[tuple[_HeldPart, Source], list[bytes]]


class InEngines:
    def __init__(
        self,
        directory: Directory,
        capacity: Callable[[], int],
        kept: Callable[[Span], int],
        is_purged: Callable[[Source], bool],
        is_tight: Callable[[], bool],
    ) -> None:
        """`kept` gives a span's leading blocks that a pin or a lease keeps in RAM."""
        self._directory, self._capacity, self._kept, self._is_purged = directory, capacity, kept, is_purged
        self._is_tight = is_tight
        self.nbytes = 0  # that engines hold
        self._workers: dict[Holder, _Worker] = {}
        self._droppable: list[_HeldRun] = []  # the newest, which its engine keeps the longest, is last and goes first
        self._sweep_at = _LEAST_BEFORE_SWEEP
        self._sought = self._moved = 0.0  # blocks that engines have lately looked for, and those that others held
        self._asked_for: set[tuple[int, bytes]] = set()  # the first blocks, with their parts
        self._asks_again_at = 0.0

    def hold(self, holder: Holder, namespace: Namespace, part: int, start: int, hashes: Sequence[bytes]) -> None:
        """Hear that an engine has these blocks, from depth `start` on, and copies out again what is dropped."""
        worker, key = self._workers.setdefault(holder, _Worker()), (namespace.id, part)
        held = worker.parts.setdefault(key, _HeldPart(holder, key, namespace.parts[part].block_bytes))
        run, before = _HeldRun(held, start, hashes), len(held.runs)
        held.runs.update(dict.fromkeys(hashes, run))
        self.nbytes += (len(held.runs) - before) * held.block_bytes
        last = self._spans_of(run, start + len(hashes) - 1)  # a worker's copies land in order
        worker.unlanded.append((run, last[0][0].pending if last else None))
        self.follow_saves()

    def release(self, holder: Holder, key: _PartKey, hashes: Sequence[bytes]) -> None:
        """Hear that an engine no longer answers for these blocks."""
        if (worker := self._workers.get(holder)) and (held := worker.parts.get(key)):
            for block_hash in held.runs.keys() & hashes:
                del held.runs[block_hash]
                held.dropped.pop(block_hash, None)
                self.nbytes -= held.block_bytes
            if not held.runs:
                del worker.parts[key]

    def leave(self, holder: Holder) -> None:
        """Forget a worker that has gone."""
        for held in self._workers.pop(holder, _Worker()).parts.values():
            self.nbytes -= len(held.runs) * held.block_bytes
            held.runs.clear()

    def follow_saves(self) -> None:
        """Make the runs droppable whose saves have ended."""
        for holder, worker in self._workers.items():
            landed = []
            while worker.unlanded and ((copy := worker.unlanded[0][1]) is None or copy.ended.is_set()):
                landed.append(worker.unlanded.popleft()[0])
            if landed:
                worker.unwritten.append((landed, holder.watch_writes()))
            # A disk that hangs must not make the list grow.
            while worker.unwritten and (
                worker.unwritten[0][1]() or not any(map(_HeldRun.is_held, worker.unwritten[0][0]))
            ):
                self._droppable += worker.unwritten.popleft()[0]
        if len(self._droppable) >= self._sweep_at:
            self._droppable = list(filter(_HeldRun.is_held, self._droppable))
            self._sweep_at = max(_LEAST_BEFORE_SWEEP, 2 * len(self._droppable))

    def droppable_bytes(self) -> int:
        """Return the bytes that engines hold, or 0 while it does not pay to drop them. It needs no lock."""
        least = LEAST_SHARE if self._is_tight() else SURE_SHARE
        pays = self.nbytes >= least * self._capacity() and self._moved <= MOST_MOVED * self._sought
        return self.nbytes if pays else 0

    def evict(self, nbytes: int, reason: str, spared_since: int | None) -> bool:
        """As `Directory.evict`, but whole runs that engines hold go first, if that pays."""
        directory, goal = self._directory, self._directory.used - nbytes
        if self.nbytes < LEAST_SHARE * self._capacity():
            return directory.evict(nbytes, reason, None, spared_since)
        self.follow_saves()
        while self._droppable and directory.used > goal and self.droppable_bytes():
            if not (run := self._droppable.pop()).part.holder.is_silent:
                self._drop(run)
        # The usual order may take held blocks too, and their engines can give those back all the same.
        evicted: _Evicted = {}
        has_room = directory.evict(
            directory.used - goal, reason, None, spared_since, functools.partial(self._note_evicted, evicted)
        )
        _tell_holders(evicted)
        return has_room

    def dropped_runs(self, chain: Chain, part: int, engine: str | None) -> Iterator[tuple[int, int]]:
        """Yield the ranges of a chain's blocks that RAM has left to this engine, and that may still be served."""
        is_purged = functools.cache(self._is_purged)
        for held in self._parts((chain.namespace.id, part)):
            if held.holder.engine == engine and held.dropped:
                stop = 0
                for source, alike in itertools.groupby(map(held.dropped.get, chain.hashes)):
                    start, stop = stop, stop + len(list(alike))
                    if source and not is_purged(source):
                        yield start, stop

    def has_dropped(self, chain: Chain, part: int, block: int) -> bool:
        """Whether RAM has left this block to any engine."""
        return any(chain.hashes[block] in held.dropped for held in self._parts((chain.namespace.id, part)))

    def ask_for(self, chain: Chain, part: int, start: int) -> None:
        """Have an engine save for the disk what RAM has left to it of a chain's blocks from `start` on."""
        if (now := time.monotonic()) >= self._asks_again_at:  # a disk that sheds the write must not cost a copy a turn
            self._asked_for, self._asks_again_at = set(), now + _ASK_AGAIN_SECONDS
        first = (part, chain.hashes[start])
        for held in self._parts((chain.namespace.id, part)):
            is_new = chain.must_be_written or first not in self._asked_for
            if is_new and not held.dropped.keys().isdisjoint(chain.hashes[start:]):
                self._asked_for.add(first)
                held.holder.tell_wanted(chain, part, start)

    def note_lookup(self, chain: Chain, engine: str | None) -> None:
        """Watch for prompts that move between engines. They hit only while RAM keeps what the other engine holds."""
        own: list[Container[bytes]] = []
        others: list[Container[bytes]] = []
        for held in self._parts((chain.namespace.id, 0)):
            (own if held.holder.engine == engine else others).append(held.runs)
        self._sought, self._moved = _FADING * self._sought, _FADING * self._moved
        for block_hash in chain.hashes[:: (step := -(-len(chain) // _SAMPLES))]:
            if not any(block_hash in it for it in own):
                self._sought += step
                self._moved += step * any(block_hash in it for it in others)

    def _parts(self, key: _PartKey) -> list[_HeldPart]:
        return [worker.parts[key] for worker in self._workers.values() if key in worker.parts]

    def _spans_of(self, run: _HeldRun, start: int) -> list[tuple[Span, int, int]]:
        by_depth = [b""] * run.start + list(run.hashes)
        return list(self._directory.runs(*run.part.key, by_depth, start, len(by_depth)))

    def _drop(self, run: _HeldRun) -> None:
        dropped: _Evicted = {}
        is_whole = set(map(run.part.runs.get, run.hashes)) == {run}
        for span, start, stop in self._spans_of(run, run.start):
            if span.pending and not span.pending.ended.is_set():
                continue
            blocks = range(max(start, span.blocks.start + self._kept(span)), stop)
            # From the end, since what lies before a dropped range is still this span.
            for first, end in [(blocks.start, stop)] if is_whole else reversed(list(_ranges(blocks, run.holds))):
                if first < end:
                    self._directory.drop(span, first, end, "in_engine")
                    hashes = run.hashes[first - run.start : end - run.start]
                    dropped.setdefault((run.part, span.source), []).extend(hashes)
        _tell_holders(dropped)

    def _note_evicted(self, evicted: _Evicted, span: Span) -> None:
        for held in self._parts((span.namespace.id, span.part)):
            # One that is dropped already is a late copy, which ranks too low to stay.
            if hashes := (held.runs.keys() & span.hashes).difference(held.dropped):
                evicted.setdefault((held, span.source), []).extend(hashes)


def _tell_holders(evicted: _Evicted) -> None:
    for (held, source), hashes in evicted.items():
        held.dropped.update(dict.fromkeys(hashes, source))
        held.holder.tell_dropped(held.key, hashes, source)


def _ranges(blocks: range, is_wanted: Callable[[int], bool]) -> Iterator[tuple[int, int]]:
    for wanted, alike in itertools.groupby(blocks, is_wanted):
        if wanted:
            members = list(alike)
            yield members[0], members[-1] + 1
