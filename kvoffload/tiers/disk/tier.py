"""The disk tier: finds, reads and adds runs of blocks. Its calls block, and the pipeline gives them threads."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, MutableSet, Sequence
from typing import TypeVar

from kvoffload.errors import StoreError
from kvoffload.format.buffers import Bytes, aligned_bytes
from kvoffload.format.header import PAGE_BYTES, Header
from kvoffload.format.keyring import Keyring
from kvoffload.format.pack import Pack, build_pack, valid_blocks
from kvoffload.keys import Chain, Namespace
from kvoffload.policy.verdict import LRU, Verdict, ticks
from kvoffload.right_of_way import giving_way
from kvoffload.settings import Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.allocator import Allocator
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.commit import BlockKey, Commit, Result, Save, SaveDroppedError, Use
from kvoffload.tiers.disk.drive import Drive
from kvoffload.tiers.disk.eviction import EvictionOrder, EvictionPlan, Truncation
from kvoffload.tiers.disk.placement import NewPack
from kvoffload.tiers.disk.search import Run, Search
from kvoffload.tiers.disk.tables import Tables, Usage
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.visibility import Visibility
from kvoffload.tiers.disk.watchdog import DriveAwayError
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
        self.allocator = Allocator(catalog, lambda: self.settings, self.make_room)
        self._all_pinned: dict[str, tuple[int, PinnedBlocks]] = {}  # by tag: a full drive's bytes when none could go
        self._codec_trials = CodecTrials()
        self._damaged: dict[str, int] = {}
        self._order, self._order_for, self._planning = EvictionOrder(PinnedBlocks(())), 0, threading.Lock()
        self.capacity = settings.disk_size  # as of the last commit
        self.bars: Callable[[Header], bool] | None = None  # the shared tier's purges

    def visibility(self) -> Visibility:
        return Visibility(self.catalog.records, self.settings.ttl, self._damaged, self._is_barred)

    def _is_barred(self, header: Header) -> bool:
        if self.catalog.drives.is_away(header.id):
            return True
        return self.catalog.encryption.refuses(header, self.counters) or bool(self.bars and self.bars(header))

    def search(self, chain: Chain, query: Callable[[Search], _Result]) -> _Result:
        visible, drives = self.visibility(), self.catalog.drives

        def search(tables: Tables) -> tuple[_Result, bool]:
            return query(Search(tables, chain, visible)), tables.drive_tags() <= drives.enrolled.keys()

        result, knows_all_drives = self.catalog.read(search, self.settings.load_timeout)
        if not knows_all_drives and drives.notice_new():  # which another process has just enrolled
            result, _ = self.catalog.read(search, self.settings.load_timeout)
        return result

    def guess_missing(self, saves: Sequence[Save]) -> list[int | None]:
        """The first block that each save must write, or None if it is purged, all from one snapshot.

        Earlier saves of a chain may not be indexed yet, so a gap before a save's start counts only at the commit.
        """
        visible = self.visibility()

        def guess(tables: Tables) -> list[int | None]:
            guesses: list[int | None] = []
            search, gap = None, None  # the last save's, and where it ended if it has blocks to write
            for chain, part, start, stop, *_ in giving_way(saves):
                if search and gap == (id(chain), part, start) and search.run_end(part, start) == start:
                    first: int | None = start
                elif visible.purges.cover(Source.of_chain(chain)):
                    first = None
                else:
                    first = (search := Search(tables, chain, visible)).guess_missing(part, start, stop)
                is_chained = chain.namespace.parts[part].window is None
                gap = (id(chain), part, stop) if is_chained and first is not None and first < stop else None
                guesses.append(first)
            return guesses

        return self.catalog.read(guess)

    def read(self, run: Run, allocate: Callable[[int], Bytes] = aligned_bytes) -> Bytes:
        """The run's leading valid blocks, as [count, block_bytes]. The memory comes from `allocate`."""
        header, (first, stop), (page, skipped, length) = run.entry.header, run.positions, run.file_range
        out = None if header.is_verbatim else allocate((stop - first) * header.block_bytes)
        pages = (allocate if out is None else aligned_bytes)(run.page_bytes)
        began = time.monotonic()
        read = self.catalog.files.read(header.id, page, pages.data)
        self.note_read(header.id, read, began, time.monotonic())
        return valid_blocks(header, first, pages[skipped : min(read, skipped + length)], out, self.keyring)

    def note_read(self, pack_id: str, nbytes: int, began: float, ended: float) -> None:
        self.counters.add("bytes.read", nbytes)
        self.read_rate.add(nbytes, began, ended)
        if tag := self.catalog.drives.of(pack_id).tag:
            self.allocator.placement.read_rates[tag].add(nbytes, began, ended)

    def note_write(self, drive: Drive, nbytes: int, began: float, ended: float) -> None:
        self.write_rate.add(nbytes, began, ended)
        if drive.tag:
            self.allocator.placement.write_rates[drive.tag].add(nbytes, began, ended)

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
        first, stop, tries = start, start + len(blocks), len(self.catalog.drives.listed)
        while first < stop:
            try:
                result = self._put(chain, part, first, blocks[first - start :], before_commit, verdict)
            except DriveAwayError:
                if (tries := tries - 1) <= 0:
                    raise
                continue
            first = result.missing.get(part, stop)  # another writer may have got there first, or eviction
            if first < start:
                raise SaveDroppedError("no_parent")

    def _put(
        self, chain: Chain, part: int, start: int, blocks: Bytes, before_commit: Callable[[], None], verdict: Verdict
    ) -> Result:
        files, stop = self.catalog.files, start + len(blocks)
        if self.catalog.records.tombstones.summary().cover(Source.of_chain(chain)):
            raise SaveDroppedError("purged")
        if (drive := self.find_room([NewPack(chain, part, start, stop, blocks.size + PAGE_BYTES)])[0]) is None:
            raise SaveDroppedError("disk_full")
        compress = self.should_compress(blocks, chain.namespace.parts[part].dtype)
        pack, began = self.build(chain, part, start, blocks, drive, compress), time.monotonic()
        try:
            descriptor, result = files.write_aside(pack), Result({})
        except OSError as error:
            raise drive.refusal(error) from None
        try:
            self.note_write(drive, pack.size, began, time.monotonic())
            before_commit()
            (result,) = self.commit([Save(chain, part, start, stop, pack, verdict)])
        finally:
            files.close_aside(pack.header.id, descriptor, is_published=result.is_added)
        if result.error:
            raise result.error
        return result

    def build(self, chain: Chain, part: int, start: int, blocks: Bytes, drive: Drive, compress: bool) -> Pack:
        keep_tokens, tag = self.settings.keep_tokens, drive.tag
        return build_pack(
            chain, part, start, blocks, compress=compress, keep_tokens=keep_tokens, keyring=self.keyring, id_prefix=tag
        )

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
                self.allocator.add_wear(change)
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

    def find_room(self, packs: Sequence[NewPack]) -> list[Drive | None]:
        """Return a drive for each pack, or None where it fits on none. It evicts to keep the floors of free space."""
        self.keep_files_spare(len(packs))
        return self.allocator.find_room(packs)

    def make_room(self, size: int) -> None:
        """Evict to leave `size` bytes above the floor of free space, unless they would not fit even then."""
        if -space.free_space_shortfall(self.catalog, self.settings) < size:
            most = self.catalog.read(lambda tables: space.rooms_if_emptied(self.catalog, tables, self.settings))
            if size <= sum(most.values()):
                self.enforce_limits(incoming_bytes=size)

    def keep_floors(self) -> None:
        """Evict from each of several drives that others have filled beyond its floor, and from that one alone."""
        catalog, pins = self.catalog, self.catalog.records.pins.summary()

        def plan(drive: Drive, shortfall: int, tables: Tables) -> list[Truncation]:
            if self._all_pinned.get(drive.tag) == (tried := (tables.bytes_on(drive.tag), pins)):
                return []  # finding that out again would take a walk over the whole index
            with self._new_plan() as plan:
                space.plan_floor(plan, catalog, tables, drive, shortfall)
            if not plan.cuts:
                self._all_pinned[drive.tag] = tried
            return plan.cuts

        for drive in catalog.drives.present() if catalog.drives.are_used else ():
            while not drive.is_read_only and (shortfall := -self._spare_bytes(drive)) > 0:
                if not (made := space.apply_cuts(catalog, catalog.read(functools.partial(plan, drive, shortfall)))):
                    break
                self._count(made)

    def keep_files_spare(self, incoming: int = 0) -> None:
        """Evict whole packs if the filesystem is short of inodes for this many more."""
        while (spare := space.files_to_spare(self.catalog)) is not None and spare < incoming:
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

    def _spare_bytes(self, drive: Drive) -> int:
        return sum(it.spare_bytes(self.settings.min_free) for it in space.measure([drive]).values())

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
