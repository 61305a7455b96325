"""Learns from one tier's traffic how long each use's blocks are worth keeping. It never reads a clock.

It remembers a sample of the blocks of recent chains, also after the tier has evicted them. A use's blocks are put in a
class by what is known of them, and counted as reused or not as they age.
"""

from __future__ import annotations

import bisect
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from kvoffload.keys import Chain
from kvoffload.policy import lifetimes
from kvoffload.policy.lifetimes import AGES, HOT_PRIOR_AGES, Outlook, Tally
from kvoffload.policy.rotation import Rotation, Visit
from kvoffload.policy.verdict import ALL_BLOCKS, FIRST_TO_GO, LRU, Level, Verdict

_TURNS, _LENGTHS = 5, 5  # a conversation's turn, and the length of what it adds
_SHORT_TOKENS = 1024  # each further class of length is four times as long
_SHARED = _TURNS * _LENGTHS  # the first class of prefixes that several prompts have left from
_SHARED_BRANCHES = (2, 4, 8, 32)
_HOT = _SHARED + 2
_CLASSES = _SHARED + len(_SHARED_BRANCHES)
_MOST_MARKS = 65536
_USES_PER_PLAN = 128
_HALF_LIFE_USES, _HALF_LIFE_AGE = 4096, 16.0  # counts fade by whichever is slower
_UNKNOWN = Verdict((Level(ALL_BLOCKS, AGES[0]),))  # which the lead part's use will raise


class Learned(msgspec.Struct):
    """What outlasts a restart."""

    capacity: int
    elapsed: float
    tallies: list[Tally]


@dataclass(eq=False, slots=True)
class _Batch:
    """The blocks of one use and class that have not been used since."""

    tally: Tally
    born: float
    size: float = 0.0
    marks: int = 0
    band: int = 0


@dataclass(eq=False, slots=True)
class _Request:
    turn: int = 0
    known: int = 0  # leading blocks that were seen before
    end: int = 0
    kind: int = 0  # the class of the blocks after the shared ones
    verdict: Verdict = LRU
    visit: Visit = field(init=False)


@dataclass(eq=False, slots=True)
class _Mark:
    """A block, which stands for those since the mark before it."""

    request: _Request
    batch: _Batch
    size: float
    branches: int = 0  # the uses that ended here or went their own way from here


class Reuse:
    """One tier's counts of reuse, and the verdicts that follow from them. Any thread may call it."""

    def __init__(
        self, capacity: Callable[[], int], block_bytes: Callable[[Chain, int], int], in_engines: Callable[[], int]
    ) -> None:
        """`block_bytes` gives what a block takes in the tier, for a process that saves this part of it."""
        self._capacity, self._block_bytes = capacity, block_bytes
        self._lock = threading.Lock()
        self._now, self._elapsed, self._planned_at, self._uses = 0.0, 0.0, 0.0, 0
        self._tallies = [Tally() for _ in range(_CLASSES)]
        self._marks: OrderedDict[int, _Mark] = OrderedDict()  # the least recently used first
        self._bands: list[OrderedDict[_Batch, None]] = [OrderedDict() for _ in AGES]
        self._next_ageing = 0.0
        self._outlooks = [Outlook(it, it, 0.0, 0.0) for it in (*[1.0] * _HOT, *HOT_PRIOR_AGES)]
        self._places = [(0.0, 0.25) if kind >= _LENGTHS else (0.25, 0.75) for kind in range(_SHARED)]
        self._rotation = Rotation(lambda: in_engines() / max(1, capacity()))
        self._leads: dict[str, int] = {}
        self._last_hit: tuple[bytes, ...] = ()
        self.plans = self.observations = 0

    def hit(self, chain: Chain, part: int | None, blocks: int) -> Verdict:
        """Hear that the chain's first blocks were served. None stands for all parts."""
        with self._lock:
            if part is not None and not self._is_lead(chain, part):
                return self._recall(chain, blocks)
            self._last_hit = chain.hashes
            return self._observe(chain, self._block_size(chain, part or 0), 0, blocks, _Request(turn=1, known=blocks))

    def save(self, chain: Chain, part: int, start: int, stop: int, served: int) -> Verdict:
        """Hear of computed blocks. The rest of the chain counts as computed with them, and the tier had `served`."""
        with self._lock:
            if not self._is_lead(chain, part):
                return self._recall(chain, stop)
            self._now += (stop - start) * (block_size := self._block_size(chain, part))
            follows_hit, self._last_hit = self._last_hit is chain.hashes, ()
            if (start or follows_hit) and (last := self._mark(chain, len(chain))) and last.request.end == len(chain):
                return last.request.verdict
            before = self._mark(chain, start) if start else None
            if before and before.request.end == start:
                return self._observe(chain, block_size, start, served, before.request)
            return self._observe(chain, block_size, start if before else 0, served, _Request())

    def recall(self, chain: Chain, blocks: int) -> Verdict:
        """Return the verdict on the last use of a chain's first blocks, and count nothing."""
        with self._lock:
            mark = self._mark(chain, len(chain)) or self._last_mark(chain, max(0, blocks * 15 // 16 - 128), blocks)
            return mark.request.verdict if mark else LRU

    def fetch(self, chain: Chain, start: int, stop: int, nbytes: int) -> None:
        """Hear of blocks that came from another tier, and so missed in this one."""
        with self._lock:
            self._now += nbytes / max(1, self._capacity())
            if mark := self._last_mark(chain, start, stop):
                mark.request.visit.missing_from = min(mark.request.visit.missing_from, start)

    def is_tight(self) -> bool:
        return self._rotation.is_tight()

    def learned(self) -> bytes:
        with self._lock:
            return msgspec.json.encode(
                Learned(self._capacity(), self._elapsed + self._now - self._planned_at, self._tallies)
            )

    def resume(self, learned: Learned) -> None:
        """Go on from an earlier process's counts, if its tier was about as large."""
        if (
            len(learned.tallies) == _CLASSES
            and learned.elapsed > 0
            and 0.5 < learned.capacity / max(1, self._capacity()) < 2
        ):
            with self._lock:
                self._tallies, self._elapsed = learned.tallies, learned.elapsed
                self._plan()

    def _is_lead(self, chain: Chain, part: int) -> bool:
        """Return whether this is the one part whose saves and loads count. The others repeat them."""
        namespace = chain.namespace
        if (lead := self._leads.get(namespace.id)) is None:
            rank = namespace.parts[part].rank
            full = (at for at, it in enumerate(namespace.parts) if it.rank == rank and it.window is None)
            if len(self._leads) >= 1024:
                self._leads.clear()
            lead = self._leads[namespace.id] = next(full, part)
        return lead == part

    def _block_size(self, chain: Chain, part: int) -> float:
        return self._block_bytes(chain, part) / max(1, self._capacity())

    def _mark(self, chain: Chain, blocks: int) -> _Mark | None:
        mark = self._marks.get(hash(chain.hashes[blocks - 1]) ^ hash(chain.namespace.id))
        return mark if mark and mark.batch.band < len(AGES) else None

    def _last_mark(self, chain: Chain, start: int, stop: int) -> _Mark | None:
        return next(filter(None, (self._mark(chain, end) for end in range(stop, start, -1))), None)

    def _recall(self, chain: Chain, blocks: int) -> Verdict:
        mark = self._mark(chain, len(chain)) or self._mark(chain, blocks)
        return mark.request.verdict if mark else _UNKNOWN

    def _observe(self, chain: Chain, block_size: float, start: int, served: int, request: _Request) -> Verdict:
        """Count the chain from `start` on as used by this request, which may have begun before."""
        self._age()
        self.observations += 1
        salt, marks, stop, horizon = hash(chain.namespace.id), self._marks, len(chain), len(AGES)
        keys = [hash(it) ^ salt for it in chain.hashes[start:]]
        known = {
            end: mark for end, mark in enumerate(map(marks.get, keys), start + 1) if mark and mark.batch.band < horizon
        }
        is_decoding = request.end > request.known and not known
        if known:
            deepest = known[last := next(reversed(known))]
            request.turn = 0 if deepest.branches else min(deepest.request.turn + 1, _TURNS - 1)
            request.known, deepest.branches = max(request.known, last), deepest.branches + 1
        if not is_decoding:
            added = (stop - request.known) * chain.namespace.block_tokens
            request.kind = request.turn * _LENGTHS + min((added // _SHORT_TOKENS).bit_length() + 1 >> 1, _LENGTHS - 1)
        if not request.end:
            request.visit = self._rotation.begin(start, block_size)
        kept = self._rotation.use(request.visit, _last_users(known) if known else (), served, stop)
        spans = self._move_marks(request, keys, known, start, block_size)
        request.end = stop
        if not is_decoding:
            request.verdict = self._judge(chain, request, spans)
            self._uses += 1
        if self._rotation.is_on:
            request.verdict = self._keeping(request.verdict, request.visit, kept)
        if self._uses >= _USES_PER_PLAN and self._now - self._planned_at >= AGES[0] / 4:
            self._fade()
            self._plan()
        return request.verdict

    def _move_marks(
        self, request: _Request, keys: list[int], known: dict[int, _Mark], start: int, block_size: float
    ) -> list[tuple[int, int]]:
        """Give these blocks' marks to a request. Return the ends and classes of its batches, the deepest first."""
        marks, stop, kind = self._marks, start + len(keys), request.kind
        sampled = _sampled(start, stop, 1 << int(AGES[-3] / block_size / _MOST_MARKS).bit_length() >> 1 or 1)
        ends = sorted({*known, *sampled}, reverse=True) if known else sampled
        batch, spans = None, [(stop, kind)]
        for end, before in zip(ends, (*ends[1:], start), strict=True):
            key, size, mark = keys[end - 1 - start], (end - before) * block_size, known.get(end)
            if mark and mark.branches >= _SHARED_BRANCHES[0] and (shared := _shared_class(mark.branches)) > kind:
                batch, kind = None, shared
                spans.append((end, kind))
            batch = batch or self._new_batch(kind)
            batch.size, batch.marks = batch.size + size, batch.marks + 1
            batch.tally.size += size
            if mark:
                mark.batch.tally.reused[mark.batch.band] += mark.size
                self._leave_batch(mark)
                mark.request, mark.batch, mark.size = request, batch, size
                marks.move_to_end(key)
            else:
                marks.pop(key, None)  # which is too old to be in a batch that counts
                marks[key] = _Mark(request, batch, size)
        while len(marks) > _MOST_MARKS:
            self._leave_batch(marks.popitem(last=False)[1])
        return spans

    def _judge(self, chain: Chain, request: _Request, spans: list[tuple[int, int]]) -> Verdict:
        """Return a request's verdict. `spans` are the ends and classes of the chain's blocks, the deepest first."""
        levels: list[Level] = []
        shared = spans[1][0] if spans[1:] else 0
        for end, kind in spans[shared == request.end :]:
            outlook = self._outlooks[kind]
            is_longer = outlook.longer_share and _lot(chain, end) < outlook.longer_share
            lifetime = outlook.longer if is_longer else outlook.lifetime
            if not levels or lifetime > levels[0].lifetime:
                levels.insert(0, Level(end if levels else ALL_BLOCKS, lifetime))
        first, share = self._places[request.kind]
        percentile = first + share * _lot(chain, request.end)
        return Verdict(tuple(levels), percentile, shared, request.turn > 0 or request.known == request.end)

    def _keeping(self, verdict: Verdict, visit: Visit, kept: int) -> Verdict:
        """Return a verdict by which the `kept` blocks go in their order of use, and the others before them."""
        levels: list[Level] = []
        common = visit.common_end
        for end, lifetime in verdict.levels:
            if lifetime > 1 and common > (levels[-1].end if levels else 0):
                levels.append(Level(min(end, common), lifetime))
        if kept > (levels[-1].end if levels else 0):
            levels.append(Level(kept, 1.0))
        if kept == ALL_BLOCKS:
            return verdict._replace(levels=tuple(levels))
        share = LRU.spared_share
        if visit.turn:  # the room that it passes through is lost to kept sessions
            share = 1 / 4 if self._rotation.returns.has_quick_ones else 1 / 32
        return verdict._replace(levels=(*levels, Level(ALL_BLOCKS, FIRST_TO_GO)), spared_share=share)

    def _new_batch(self, kind: int) -> _Batch:
        self._bands[0][batch := _Batch(self._tallies[kind], self._now)] = None
        batch.tally.uses += 1
        return batch

    def _leave_batch(self, mark: _Mark) -> None:
        batch = mark.batch
        batch.size, batch.marks = batch.size - mark.size, batch.marks - 1
        if not batch.marks and batch.band < len(AGES):
            del self._bands[batch.band][batch]

    def _age(self) -> None:
        if self._now < self._next_ageing:
            return
        self._next_ageing = self._now + AGES[0] / 8
        for band, (batches, age) in enumerate(zip(self._bands, AGES, strict=True)):
            while batches and (batch := next(iter(batches))).born + age <= self._now:
                del batches[batch]
                batch.tally.unused[band] += max(0.0, batch.size)
                batch.band += 1
                if batch.band < len(AGES):
                    self._bands[batch.band][batch] = None

    def _fade(self) -> None:
        passed, self._planned_at = self._now - self._planned_at, self._now
        kept = 0.5 ** min(self._uses / _HALF_LIFE_USES, passed / _HALF_LIFE_AGE)
        self._elapsed, self._uses = (self._elapsed + passed) * kept, 0
        for tally in self._tallies:
            tally.fade(kept)

    def _plan(self) -> None:
        self._outlooks, self.plans = lifetimes.plan(self._tallies, _HOT, self._elapsed), self.plans + 1
        total, first = sum(it.size for it in self._tallies[:_SHARED]) or 1.0, 0.0
        for kind in sorted(range(_SHARED), key=lambda kind: -self._outlooks[kind].chance):
            self._places[kind] = (first, share := self._tallies[kind].size / total)
            first += share


def _last_users(known: dict[int, _Mark]) -> list[tuple[Visit, int, bool]]:
    """Return the requests that last used these marks, each with its deepest, and whether prompts share that."""
    ends = {mark.request: end for end, mark in known.items()}
    return [(request.visit, end, known[end].branches >= _SHARED_BRANCHES[0]) for request, end in ends.items()]


def _shared_class(branches: int) -> int:
    return _SHARED - 1 + bisect.bisect(_SHARED_BRANCHES, branches)


@functools.lru_cache(1024)
def _sampled(start: int, stop: int, least_step: int) -> tuple[int, ...]:
    """The ends of the blocks to mark, the deepest first: sixteen to each doubling of the depth, or fewer."""
    ends, end = [], start
    while (end := end + (step := max(least_step, 1 << max(0, end.bit_length() - 5))) - end % step) < stop:
        ends.append(end)
    return (stop, *reversed(ends))


def _lot(chain: Chain, end: int) -> float:
    """A number in [0, 1) on which all ranks agree."""
    return int.from_bytes(chain.hashes[end - 1][:4]) / 2**32
