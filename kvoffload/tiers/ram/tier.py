"""The RAM tier: the arena and its directory under one lock, within `ram_size`. No call waits for a disk or a device.

Staging is whatever of the arena is taken and not in the directory: the empty slots that workers hold, blocks on their
way in, and evicted ones that a write, a copy or a caller still holds.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvoffload.keys import KEY_SCHEMA, Chain, Namespace
from kvoffload.policy.leases import Leases
from kvoffload.policy.policy import Policy
from kvoffload.policy.verdict import FETCHED, Verdict
from kvoffload.settings import Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.live import RamRecord
from kvoffload.tiers.ram.arena import Arena, Pool
from kvoffload.tiers.ram.compaction import Compaction
from kvoffload.tiers.ram.directory import Directory, PendingCopy, Span
from kvoffload.tiers.ram.in_engines import InEngines
from kvoffload.tiers.ram.rules import Rules
from kvoffload.tiers.ram.slots import SlotRun
from kvoffload.tiers.records import Source
from kvoffload.tiers.tier import RamRuns
from kvoffload.transfer.host import HostBlocks, ScatteredBlocks
from kvoffload.units import NS_PER_SECOND, format_size

_STUCK_COPY_SECONDS = 10.0  # then its blocks give way, so that another engine can save them

_log = logging.getLogger("kvoffload")


class Held(NamedTuple):
    blocks: HostBlocks
    source: Source
    pending: PendingCopy | None  # if the bytes are not there yet


class SpanFacts(NamedTuple):
    """A span as it was at one moment, without its memory."""

    namespace: Namespace
    part: int
    start: int
    hashes: Sequence[bytes]
    parent: bytes | None
    source: Source
    used_at: int

    @property
    def block_bytes(self) -> int:
        return self.namespace.parts[self.part].block_bytes


class RamTier:
    def __init__(self, arena: Arena, rules: Rules, settings: Callable[[], Settings], counters: Counters) -> None:
        self.arena, self.rules, self._settings = arena, rules, settings
        self.capacity = settings().ram_size
        self.staging_size = arena.size - self.capacity
        self._directory = Directory(lambda: self.capacity, self._visible, self._kept, counters.add)
        self.policy = Policy("ram", settings, lambda: self.capacity, lambda: self._in_engines.droppable_bytes())
        self._in_engines: InEngines = InEngines(
            self._directory, lambda: self.capacity, self._kept, rules.is_purged, self.policy.is_tight
        )
        self._leases, self._pins, self._leases_version = Leases(), rules.watch.pins, 0
        self._lock = threading.Lock()
        self.overdraft = 0  # bytes by which staging may go into the tier's own room
        self.compaction = Compaction(arena, self._directory, self._lock)
        self._swept = rules.purges()
        self.may_warn = True
        self.on_new_owner: Callable[[], object] = lambda: None  # a namespace, tenant or adapter has its first blocks

    @property
    def used(self) -> int:
        return self._directory.used

    @property
    def version(self) -> int:
        """Changes whenever the contents do."""
        return self._directory.version

    @contextlib.contextmanager
    def in_engines(self) -> Iterator[InEngines]:
        """The books on what engines hold in their own caches, under the tier's lock."""
        with self._lock:
            yield self._in_engines

    def resize(self, capacity: int, staging_size: int) -> None:
        with self._lock:
            self.capacity, self.staging_size = capacity, staging_size
            self.arena.resize(capacity, staging_size)
            self._evict(self.used - capacity, "size")

    def staging_room(self, most_staging: int) -> int:
        """The bytes that staging may still grow by, under this limit."""
        return most_staging + self.overdraft - (self.arena.used() - self.used)

    def allocate(self, pool: Pool, start: int, stop: int, most_staging: int) -> ScatteredBlocks | None:
        """Memory for a chain's blocks [start, stop), as `take_slots` finds it."""
        runs = self.take_slots(pool, stop - start, most_staging)
        return self.arena.blocks_in(runs, start) if runs else None

    def take_slots(self, pool: Pool, count: int, most_staging: int) -> list[SlotRun] | None:
        """Take slots if staging stays within `most_staging` with them, or is not in use at all."""
        size = count * pool.block_bytes
        with self._lock:
            while self.staging_room(most_staging) >= size or self.arena.used() == self.used:
                if runs := self.arena.take(pool, count):
                    return runs
                elsewhere = sum(nbytes for other, nbytes in self.arena.free_bytes().items() if other != pool)
                # Blocks that others still hold count as staging once they are evicted, which ends the loop.
                lacking = max(size - (self.arena.size - self.arena.used()), -(-size // 8))
                if size > self.arena.size or elsewhere >= self.arena.segment_bytes or not self._evict(lacking, "size"):
                    self.compaction.request(pool)
                    return self.arena.take(pool, count)
            return None

    def runs_of(self, chain: Chain, engine: str | None) -> RamRuns:
        """What is here of each part of a chain, with what this engine is still copying in or holds in its place."""
        found = RamRuns([[] for _ in chain.namespace.parts])
        with self._lock:
            for part, runs in enumerate(found.by_part):
                for span, start, stop in self._directory.runs(chain.namespace.id, part, chain.hashes, 0, len(chain)):
                    if not (pending := _pending(span)) or pending.engine == engine:
                        runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, stop))
                if dropped := list(self._in_engines.dropped_runs(chain, part, engine)):
                    found.add(part, dropped)
        return found

    def reach(self, chain: Chain, part: int, start: int, stop: int) -> int:
        with self._lock:
            for span, _, end in self._directory.runs(
                chain.namespace.id, part, chain.hashes, start, stop, unbroken=True
            ):
                if _pending(span):
                    break
                start = end
        return start

    def find(self, chain: Chain, part: int, start: int, stop: int, *, unbroken: bool = False) -> list[Held]:
        """What is here of blocks [start, stop), in order. It stays valid for as long as it is referred to."""
        with self._lock:
            runs = self._directory.runs(chain.namespace.id, part, chain.hashes, start, stop, unbroken=unbroken)
            return [Held(span.blocks.between(first, end), span.source, _pending(span)) for span, first, end in runs]

    def holds(self, chain: Chain, part: int, blocks: ScatteredBlocks) -> bool:
        """Whether these very bytes are all in the tier, so that nothing is gained by letting go of them."""
        last = blocks.pieces[-1].between(blocks.stop - 1, blocks.stop)
        return [held.blocks.address for held in self.find(chain, part, last.start, last.stop)] == [last.address]

    def drop(self, chain: Chain, part: int, start: int, stop: int, address: int) -> None:
        """Evict these blocks, if they still are the ones that lie at this address, and are not pinned."""
        with self._lock:
            for span, first, _ in list(self._directory.runs(chain.namespace.id, part, chain.hashes, start, stop)):
                if span.blocks.address == address + (first - start) * span.blocks.block_bytes:
                    self._directory.truncate(span, self._kept(span), "unused")

    def has(self, namespace_id: str, part: int, block_hash: bytes) -> bool:
        return self._directory.has(namespace_id, part, block_hash)

    def has_blocks_in(self, segment: int) -> bool:
        return segment in self._directory.by_segment

    def keeps(self, chain: Chain, part: int) -> bool:
        """Whether such blocks are kept at all."""
        return chain.namespace.key_schema == KEY_SCHEMA and chain.namespace.parts[part].block_bytes <= self.capacity

    def warn_if_too_small(self, block_bytes: int) -> None:
        if 0 < self.capacity < block_bytes and self.may_warn:
            self.may_warn = False
            warn_of_small_ram(self.capacity, block_bytes)

    def add(
        self,
        chain: Chain,
        part: int,
        blocks: ScatteredBlocks,
        source: Source,
        pending: PendingCopy | None = None,
        *,
        is_new: bool = False,
    ) -> None:
        """Keep blocks from `allocate`, as a use of the chain. None may change after `pending`.

        Those that are not new come from another tier, and their load tells the policy of them. A late copy is no use,
        and is ranked as the chain's last use was.
        """
        if not (len(blocks) and self.keeps(chain, part)):
            self.warn_if_too_small(blocks.block_bytes)
            return
        self.rules.note(source)
        start, stop = blocks.start, blocks.stop
        directory = self._directory
        if chain.last_used_at:
            verdict = self.policy.recall(chain, part, stop)._replace(spared_share=0)
        elif is_new:
            verdict = self.policy.save(chain, part, start, stop)
        else:
            verdict = FETCHED
            self.policy.reuse.fetch(chain, start, stop, blocks.nbytes)
        is_spared = verdict.spares(stop * self.policy.block_bytes(chain, part), self.capacity)
        with self._lock:
            if chain.last_used_at:
                use = directory.past_use(chain, stop, min(chain.last_used_at, time.time_ns()), verdict)
            else:
                use = directory.use(chain, stop, time.time_ns(), verdict, start)
            if self.rules.is_purged(source):
                return
            known = list(directory.runs(chain.namespace.id, part, chain.hashes, blocks.start, blocks.stop))
            # They may have been purged a moment ago, and must not keep their successors out.
            for span, first, _ in known if known and not self.rules.watch.is_current() else ():
                directory.truncate(span, first - span.blocks.start, "")
            kinds = len(directory.usage)
            for piece in blocks.pieces:
                hashes = chain.hashes[piece.start : piece.stop]
                parent = chain.hashes[piece.start - 1] if piece.start else None
                directory.add(Span(chain.namespace, part, hashes, piece, source, pending, use.used_at, parent), use)
            share, spared_since = int(self._settings().tenant_share * self.capacity), use.used_at if is_spared else None
            is_within_share = not chain.tenant or self._evict(
                directory.used_by[chain.tenant] - share, "tenant_share", chain.tenant, spared_since
            )
            if not (self._evict(self.used - self.capacity, "size", None, spared_since) and is_within_share):
                # They are pinned like all the others, but the limits hold.
                older = {span for span, _, _ in known}
                for span, _, _ in list(directory.runs(chain.namespace.id, part, chain.hashes, start, stop)):
                    if span not in older:
                        directory.truncate(span, 0, "size")
        if len(directory.usage) > kinds:
            self.on_new_owner()

    def offer(
        self,
        namespace: Namespace,
        part: int,
        hashes: Sequence[bytes],
        blocks: ScatteredBlocks,
        source: Source,
        used_at: int,
        parent: bytes | None,
    ) -> bool:
        """As `add`, but the blocks displace nothing and are the next to go. False if the tier has no room."""
        self.rules.note(source)
        size, share = blocks.nbytes, self._settings().tenant_share * self.capacity
        with self._lock:
            if self.used + size > self.capacity:
                return False
            if not source.tenant or self._directory.used_by[source.tenant] + size <= share:
                for piece in blocks.pieces:
                    own = hashes[piece.start - blocks.start : piece.stop - blocks.start]
                    self._directory.add(Span(namespace, part, own, piece, source, None, used_at, parent))
                    parent = own[-1]
            return True

    def use(self, chain: Chain, blocks: int, part: int | None = None) -> None:
        """Hear of a hit of one part's first blocks, or of all parts'."""
        if blocks and self.capacity:
            self._stamp(chain, blocks, self.policy.hit(chain, part, blocks))

    def save_again(self, chain: Chain, part: int, start: int, stop: int) -> None:
        """Hear of a save of blocks that are here."""
        self._stamp(chain, stop, self.policy.save(chain, part, start, stop, is_held=True))

    def retain(self, lease_id: str, chain: Chain, seconds: float) -> int:
        """Keep the chain from eviction, stored yet or not. Return how far."""
        block_bytes = sum(it.block_bytes for it in chain.namespace.parts)
        ends_at, share = time.monotonic() + seconds, self._settings().tenant_share
        with self._lock:
            return self._leases.retain(lease_id, chain, block_bytes, ends_at, self.capacity, share)

    def release(self, tenant: str | None, lease_id: str, *, evicts: bool = False) -> None:
        with self._lock:
            self._leases.expire(time.monotonic())
            freed = self._leases.release(tenant, lease_id)
            for cohort in self._directory.cohorts() if evicts and freed else ():
                for span in list(cohort.spans):
                    kept = self._kept(span)
                    if kept < len(span.hashes) and (span.namespace.id, span.hashes[kept]) in freed:
                        self._directory.truncate(span, kept, "invalidated")

    def demote(self, namespace_id: str) -> None:
        with self._lock:
            self._directory.demote(namespace_id)

    def sweep(self) -> None:
        """Free what is purged or expired, which each lookup also checks for itself, and end the leases that are due."""
        with self._lock:
            self._leases.expire(time.monotonic())
        if self.arena.mapped > self.arena.size:
            self.compaction.request(None)
        purges, expired_at = self.rules.purges(), self._expired_at()
        was_purge, self._swept = purges != self._swept, purges
        if not was_purge and expired_at is None:
            return
        with self._lock:
            cohorts = self._directory.cohorts()
        for cohort in cohorts:
            with self._lock:
                for span in list(cohort.spans):
                    if was_purge or span.used_at <= (expired_at or 0):
                        self._directory.check(span)

    def describe(self) -> tuple[RamRecord, list[Namespace]]:
        with self._lock:
            usage = list(self._directory.usage.values())
            namespaces = {row.namespace: self._directory.namespaces[row.namespace] for row in usage}
            self._directory.namespaces = namespaces
        return RamRecord(self.capacity, usage), list(namespaces.values())

    def spans(self) -> Iterator[SpanFacts]:
        """Yield all that may be served, and free the rest. Lookups get their turn between segments."""
        directory = self._directory
        for segment in list(directory.by_segment):
            with self._lock:
                for span in list(directory.by_segment.get(segment, ())):
                    directory.check(span)
                found = [
                    SpanFacts(it.namespace, it.part, it.blocks.start, it.hashes, it.parent, it.source, it.used_at)
                    for it in directory.by_segment.get(segment, ())
                ]
            yield from found

    def clear(self) -> None:
        with self._lock:
            for cohort in self._directory.cohorts():
                for span in list(cohort.spans):
                    self._directory.truncate(span, 0, "")
        self.arena.release_empty(0)

    def _evict(self, nbytes: int, reason: str, tenant: str | None = None, spared_since: int | None = None) -> bool:
        if self._pins is not self.rules.watch.pins or self._leases_version != self._leases.version:
            self._pins, self._leases_version = self.rules.watch.pins, self._leases.version
            self._directory.requeue_kept()
        if nbytes > 0 and not tenant and self._in_engines.nbytes:
            return self._in_engines.evict(nbytes, reason, spared_since)
        return self._directory.evict(nbytes, reason, tenant, spared_since)

    def _kept(self, span: Span) -> int:
        return max(it.leading(span.namespace.id, span.hashes) for it in (self.rules.watch.pins, self._leases))

    def _stamp(self, chain: Chain, blocks: int, verdict: Verdict) -> None:
        if self.used:
            with self._lock:
                self._directory.use(chain, blocks, time.time_ns(), verdict)

    def _expired_at(self) -> int | None:
        return time.time_ns() - int(ttl * NS_PER_SECOND) if (ttl := self._settings().ttl) else None

    def _visible(self, span: Span) -> tuple[int, str]:
        if (copy := _pending(span)) and (copy.has_failed or time.monotonic() > copy.began_at + _STUCK_COPY_SECONDS):
            return 0, ""
        if self.rules.is_purged(span.source):
            return 0, "purged"
        if (expired_at := self._expired_at()) is not None and span.used_at <= expired_at:
            return self.rules.watch.pins.leading(span.namespace.id, span.hashes), "expired"
        return len(span.hashes), ""


def warn_of_small_ram(ram_size: int, block_bytes: int) -> None:
    _log.warning(
        "kvoffload keeps nothing in RAM: ram_size is %s, and one block takes at least %s.",
        format_size(ram_size),
        format_size(block_bytes),
    )


def _pending(span: Span) -> PendingCopy | None:
    """A copy that fails is marked so before it ends, and may do both after the span was checked."""
    pending = span.pending
    return pending if pending and (not pending.ended.is_set() or pending.has_failed) else None
