"""The disk tier: finds, reads and adds runs of blocks. Its calls block, and the pipeline gives them threads."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, MutableSet, Sequence
from typing import TypeVar

from kvoffload.errors import StoreError
from kvoffload.format.buffers import Bytes, aligned_bytes
from kvoffload.format.header import Header
from kvoffload.format.keyring import Keyring
from kvoffload.format.pack import Pack, build_pack, valid_blocks
from kvoffload.keys import Chain, Namespace
from kvoffload.policy.verdict import LRU, Verdict, ticks
from kvoffload.settings import Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.commit import BlockKey, Commit, Result, Save, SaveDroppedError, Use
from kvoffload.tiers.disk.eviction import EvictionOrder, EvictionPlan, Truncation
from kvoffload.tiers.disk.free_space import spare_files
from kvoffload.tiers.disk.search import Run, Search
from kvoffload.tiers.disk.tables import Tables, Usage
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.visibility import Visibility
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.live import ram_usage
from kvoffload.tiers.rates import CodecTrials, Rate
from kvoffload.tiers.records import PinnedBlocks, Source

_MAX_REMEMBERED_DAMAGE = 65536
_PACKS_PER_REFUSAL, _SHARE_PER_REFUSAL = 4, 1 / 64
_Result = TypeVar("_Result")


class DiskTier:
    def __init__(
        self, catalog: Catalog, settings: Settings, counters: Counters, keyring: Keyring | None = None
    ) -> None:
        """`keyring` takes the place of the catalog's, for maintenance that also reads what is not served."""
        self.catalog, self.counters = catalog, counters
        self.keyring = catalog.encryption.keyring if keyring is None else keyring
        self.settings = settings  # replaced whenever the store's file changes
        self.read_rate, self.write_rate = Rate(), Rate()
        self._codec_trials = CodecTrials()
        self._damaged: dict[str, int] = {}
        self._order, self._order_for, self._planning = EvictionOrder(PinnedBlocks(())), 0, threading.Lock()
        self.capacity = settings.disk_size  # as of the last commit
        self.bars: Callable[[Header], bool] | None = None  # the shared tier's purges

    def visibility(self) -> Visibility:
        return Visibility(self.catalog.records, self.settings.ttl, self._damaged, self._is_barred)

    def _is_barred(self, header: Header) -> bool:
        return self.catalog.encryption.refuses(header, self.counters) or bool(self.bars and self.bars(header))

    def search(self, chain: Chain, query: Callable[[Search], _Result]) -> _Result:
        visible = self.visibility()
        timeout = self.settings.load_timeout
        return self.catalog.read(lambda tables: query(Search(tables, chain, visible)), timeout)

    def guess_missing(self, saves: Sequence[Save]) -> list[int | None]:
        """The first block that each save must write, or None if it is purged, all from one snapshot.

        Earlier saves of a chain may not be indexed yet, so a gap before a save's start counts only at the commit.
        """
        visible = self.visibility()

        def guess(tables: Tables) -> list[int | None]:
            return [
                None
                if visible.purges.cover(Source.of_chain(save.chain))
                else Search(tables, save.chain, visible).guess_missing(save.part, save.start, save.stop)
                for save in saves
            ]

        return self.catalog.read(guess)

    def read(self, run: Run, allocate: Callable[[int], Bytes] = aligned_bytes) -> Bytes:
        """The run's leading valid blocks, as [count, block_bytes]. The memory comes from `allocate`."""
        header, (first, stop), (page, skipped, length) = run.entry.header, run.positions, run.file_range
        out = None if header.is_verbatim else allocate((stop - first) * header.block_bytes)
        pages = (allocate if out is None else aligned_bytes)(run.page_bytes)
        with self.read_rate.timing(pages.size):
            read = self.catalog.files.read(header.id, page, pages.data)
        self.counters.add("bytes.read", read)
        return valid_blocks(header, first, pages[skipped : min(read, skipped + length)], out, self.keyring)

    def forget(self, entry: Entry, position: int) -> bool:
        """Drops a pack's blocks from a bad one on, so that the next save writes them again.

        Returns False if they were evicted while we read them, which is no damage.
        """

        def cut(change: Change) -> None:
            if current := change.tables.holding(entry, position):
                change.cut(current, position)

        if self.catalog.read(lambda tables: tables.holding(entry, position)) is None:
            return False
        # Remembered here too, since the index may be out of this process's reach.
        if len(self._damaged) >= _MAX_REMEMBERED_DAMAGE:
            self._damaged.clear()
        self._damaged[entry.header.id] = min(position, self._damaged.get(entry.header.id, position))
        if self.settings.mode == "on":
            with contextlib.suppress(OSError, StoreError):
                self.catalog.change(cut, timeout=1.0)
        return True

    def touch(self, chain: Chain, blocks: int) -> None:
        """Record a use of as many of the first `blocks` blocks as are there."""
        self.commit([Use(chain, blocks, 0)])

    def should_compress(self, blocks: Bytes, dtype: str) -> bool:
        rate = self.read_rate.bytes_per_second() or self.write_rate.bytes_per_second()
        return self._codec_trials.should_compress(self.settings.compression, rate, blocks, dtype)

    def put(
        self,
        chain: Chain,
        part: int,
        start: int,
        blocks: Bytes,
        before_commit: Callable[[], None] = lambda: None,
        verdict: Verdict = LRU,
    ) -> None:
        """Write and commit blocks as one pack, less those that are there by then. Raises if they cannot be."""
        first, stop, files = start, start + len(blocks), self.catalog.files
        while first < stop:
            rest = blocks[first - start :]
            compress = self.should_compress(rest, chain.namespace.parts[part].dtype)
            pack = build_pack(
                chain, part, first, rest, compress=compress, keep_tokens=self.settings.keep_tokens, keyring=self.keyring
            )
            if self.catalog.records.tombstones.summary().cover(pack.header):
                raise SaveDroppedError("purged")
            self.keep_files_spare(1)
            if self.make_room(pack.size) < pack.size:
                raise SaveDroppedError("disk_full")
            with self.write_rate.timing(pack.size):
                descriptor, result = files.write_aside(pack), Result({})
            try:
                before_commit()
                (result,) = self.commit([Save(chain, part, first, stop, pack, verdict)])
            finally:
                files.close_aside(pack.header.id, descriptor, is_published=result.is_added)
            if result.error:
                raise result.error
            first = result.missing.get(part, stop)  # another writer may have got there first, or eviction
            if first < start:
                raise SaveDroppedError("no_parent")

    def commit(self, items: Sequence[Save | Use], beyond_failures: MutableSet[BlockKey] | None = None) -> list[Result]:
        """Apply leading items in one transaction, as `Commit` does, and evict. A result is returned for each."""

        def apply(change: Change) -> tuple[Change, list[Result], list[str], list[Truncation]]:
            if any(isinstance(item, Save) and item.pack for item in items):
                self.catalog.encryption.admit()
            visible = self.visibility()
            failures = set() if beyond_failures is None else beyond_failures
            commit = Commit(change, visible, visible.purges, failures)
            results = commit.apply(items)
            spared_since = commit.saving_since() if self._may_spare(items) else None
            chains = [item.chain for item, result in zip(items, results, strict=False) if result.is_added]
            for namespace in {chain.namespace for chain in chains}:
                self.describe(namespace, change.tables)
            tenants = sorted({chain.tenant for chain in chains if chain.tenant})
            if written := sum(entry.disk_bytes() for entry in change.added):
                ledger = change.tables.ledger
                ledger.clock += ticks(written, self.capacity)
                ledger.wear.add(written, self.settings.disk_writes_per_day, time.time_ns())
            cuts = space.make_cuts(self._plan(change.tables, tenants, 0, spared_since), change) if chains else []
            return change, results, tenants, cuts

        change, results, tenants, cuts = self.catalog.change(apply)
        self._count(cuts)
        for place, (item, result) in enumerate(zip(items, results, strict=False)):
            if result.is_added and isinstance(item, Save) and item.pack:
                results[place] = self._published(item.pack, change, result)
        if len(cuts) >= space.CUTS_PER_CHANGE or (change.added and self.catalog.stuck_bytes):
            # The packs are in, whatever becomes of this.
            with contextlib.suppress(OSError, StoreError):
                self.enforce_limits(tenants=tenants)
        return results

    def describe(self, namespace: Namespace, tables: Tables | None = None) -> None:
        """Make sure that the store has the namespace's file. `tables` is the transaction, if there is one."""
        records = self.catalog.records

        def in_use() -> set[str] | None:
            usage = _whole_usage(tables) if tables else self.catalog.read(_whole_usage)
            return None if usage is None else {row.namespace for row in (*usage, *ram_usage(self.catalog.layout))}

        if records.add_namespace(namespace):
            # Weights that change with every training step would otherwise leave a file behind each time.
            records.remove_namespaces(in_use)

    def make_room(self, size: int) -> int:
        """Evict to leave `size` bytes above the filesystem's floor of free space. Return how many there are."""
        room = -space.free_space_shortfall(self.catalog, self.settings)
        # Nothing is evicted for what would not fit even then.
        if room < size and size - room <= self.catalog.read(lambda tables: tables.totals.disk_bytes):
            self.enforce_limits(incoming_bytes=size)
            room = -space.free_space_shortfall(self.catalog, self.settings)
        return room

    def keep_files_spare(self, incoming: int = 0) -> None:
        """Evict whole packs if the filesystem is short of inodes for this many more."""
        while (spare := spare_files(self.catalog.layout.root)) is not None and spare < incoming:
            has_enough = self.catalog.read(functools.partial(Tables.has_packs, count=incoming - spare))
            # As with bytes, nothing is evicted in vain.
            if not (has_enough and self._free(0, incoming - spare)):
                return

    def yield_room(self, size: int) -> bool:
        """Evict after the filesystem has refused `size` bytes, as under a quota. Return whether anything went."""
        held = self.catalog.read(lambda tables: tables.totals.disk_bytes)
        return size <= held and self._free(max(size, int(held * _SHARE_PER_REFUSAL)), _PACKS_PER_REFUSAL)

    def enforce_limits(self, *, tenants: Sequence[str] = (), incoming_bytes: int = 0) -> None:
        """Evicts until the store is within its limits, or nothing more can go."""

        def plan(tables: Tables) -> list[Truncation]:
            return self._plan(tables, tenants, incoming_bytes)

        while (cuts := self.catalog.read(plan)) and (made := space.apply_cuts(self.catalog, cuts)):
            self._count(made)
            if self.catalog.overhead_bytes() > self.settings.disk_size // 10:
                self.catalog.compact()

    def _published(self, pack: Pack, change: Change, result: Result) -> Result:
        if error := change.unpublished.get(pack.header.id):
            return Result({}, error=error)
        self.counters.add("saved.blocks", pack.header.blocks)
        self.counters.add("bytes.written", pack.size)
        return result

    def _plan(
        self, tables: Tables, tenants: Sequence[str], incoming_bytes: int, spared_since: int | None = None
    ) -> list[Truncation]:
        with self._new_plan() as plan:
            self.capacity = space.plan_limits(
                plan,
                self.catalog,
                tables,
                self.settings,
                tenants=tenants,
                incoming_bytes=incoming_bytes,
                spared_since=spared_since,
            )
        return plan.cuts

    def _may_spare(self, items: Sequence[Save | Use]) -> bool:
        """A prompt is not evicted while it is being saved, unless it would take too much of the store."""
        return all(
            it.verdict.spares(it.stop * sum(part.block_bytes for part in it.chain.namespace.parts), self.capacity)
            for it in items
            if isinstance(it, Save)
        )

    @contextlib.contextmanager
    def _new_plan(self) -> Iterator[EvictionPlan]:
        """Yield an empty plan, within a transaction. Another file of the index may have blocks among the pinned."""
        with self._planning:
            pins = self.catalog.records.pins.summary()
            if self._order_for != self.catalog.index.files_opened:
                self._order, self._order_for = EvictionOrder(pins), self.catalog.index.files_opened
            self._order.follow(pins)
            yield EvictionPlan(self._order, space.CUTS_PER_CHANGE)

    def _free(self, disk_bytes: int, files: int) -> bool:
        def choose(tables: Tables) -> list[Truncation]:
            with self._new_plan() as plan:
                plan.free(disk_bytes, plan.order.stale_first(tables), "size")
                plan.free_files(files, plan.order.stale_first(tables), "size")
            return plan.cuts

        self._count(made := space.apply_cuts(self.catalog, self.catalog.read(choose)))
        return bool(made)

    def _count(self, cuts: Sequence[Truncation]) -> None:
        for cut in cuts:
            self.counters.add(f"evicted_blocks.{cut.reason}", cut.blocks)


def _whole_usage(tables: Tables) -> list[Usage] | None:
    return tables.usage() if tables.is_whole else None
