"""The disk tier: finds, reads and adds runs of blocks. Its calls block; `loads.py` and `saves.py` give them threads."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kvoffload.errors import StoreError
from kvoffload.keys import Chain, Namespace
from kvoffload.settings import Settings
from kvoffload.store.counters import Counters
from kvoffload.store.disk import space
from kvoffload.store.disk.catalog import Catalog, Change
from kvoffload.store.disk.search import Run, Search
from kvoffload.store.disk.tables import Tables
from kvoffload.store.disk.throttle import Throttle
from kvoffload.store.entry import Entry, Stretch
from kvoffload.store.format.buffers import Bytes, aligned_bytes
from kvoffload.store.format.header import PAGE_BYTES, Header, round_up
from kvoffload.store.format.pack import Pack, build_pack, valid_blocks
from kvoffload.store.pipeline.cost_model import CodecTrials, Rate
from kvoffload.store.policy.eviction import Plan, Truncation, continues_last_use, record_use, time_of_use
from kvoffload.store.policy.visibility import Visibility

_MAX_REMEMBERED_DAMAGE = 65536
_Result = TypeVar("_Result")


class SaveDroppedError(Exception):
    """A save that is not made, for an expected reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class DiskTier:
    def __init__(self, catalog: Catalog, settings: Settings, counters: Counters) -> None:
        self.catalog, self.counters = catalog, counters
        self.settings = settings  # replaced whenever the store's file changes
        self.read_rate, self.write_rate = Rate(), Rate()
        self._read_gate, self.core_gate = Throttle.for_reads(), Throttle.for_cores()
        self._codec_trials = CodecTrials()
        self._damaged: dict[str, int] = {}
        self._last_described: str | None = None
        self.bars: Callable[[Header], bool] | None = None  # the shared tier's purges

    def search(self, chain: Chain, query: Callable[[Search], _Result]) -> _Result:
        visible = self._visible()
        return self.catalog.read(lambda tables: query(Search(tables, chain, visible)), self.settings.load_timeout)

    def read(self, run: Run, allocate: Callable[[int], Bytes] = aligned_bytes) -> Bytes:
        """The run's leading valid blocks, as [count, block_bytes]. The memory comes from `allocate`."""
        entry, (first, stop) = run.entry, run.positions
        header = entry.header
        begin, end = (entry.payload_offset + header.payload_bytes(blocks) for blocks in (first, stop))
        page = begin - begin % PAGE_BYTES
        out = None if header.codec == "raw" else allocate((stop - first) * header.block_bytes)
        pages = (allocate if out is None else aligned_bytes)(round_up(end - page))
        length = self.catalog.files.read(header.id, page, pages.data, self._pacing(pages.size))
        self.counters.add("bytes.read", length)
        with self.core_gate.passing(length):
            return valid_blocks(header, first, pages[begin - page : min(length, end - page)], out)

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

    def touch(self, chain: Chain, blocks: int, hits: int = 0) -> None:
        """Records a use of as many of the first `blocks` blocks as are there."""

        def stamp(change: Change) -> None:
            runs = Search(change.tables, chain, self._visible()).needed(blocks)
            record_use(change.tables, runs, time_of_use(change.tables, chain, blocks), hits)

        self.catalog.change(stamp)

    def keep(self, chain: Chain, part: int, start: int, stop: int) -> int:
        """Records a save of blocks that are here already. Returns where the part runs out, up to `stop`."""

        def stamp(change: Change) -> int:
            search, continues = self._search_for_save(change.tables, chain, start)
            missing = search.first_missing(part, start, stop)
            record_use(change.tables, search.needed(stop), time_of_use(change.tables, chain, stop, continues))
            return missing

        return self.catalog.change(stamp)

    def pack(self, chain: Chain, part: int, start: int, blocks: Bytes) -> Pack:
        settings, dtype = self.settings, chain.namespace.parts[part].dtype
        rate = self.read_rate.bytes_per_second() or self.write_rate.bytes_per_second()
        compress = settings.compression == "zstd" or (
            settings.compression == "auto" and self._codec_trials.pays(rate, blocks, dtype)
        )
        pack = build_pack(chain, part, start, blocks, compress=compress, keep_tokens=settings.keep_tokens)
        self._refuse_if_purged(pack)
        return pack

    def add(self, chain: Chain, pack: Pack, before_commit: Callable[[], None] = lambda: None) -> int:
        """Writes a pack, and indexes it if it begins where the part runs out. Returns where the part ran out."""
        self._make_room(pack.size)
        with self.catalog.files.written_aside(pack, self.write_rate.timing(pack.size)):
            before_commit()
            missing, cuts = self.catalog.change(lambda change: self._commit(change, chain, pack))
        self._count(cuts)
        if missing == pack.header.depth:
            self.counters.add("saved.blocks", pack.header.blocks)
            self.counters.add("bytes.written", pack.size)
        if len(cuts) >= space.CUTS_PER_CHANGE or self.catalog.stuck_bytes:
            self.enforce_limits(tenants=[chain.tenant] if chain.tenant else [])
        return missing

    def enforce_limits(self, *, tenants: Sequence[str] = (), incoming_bytes: int = 0) -> None:
        """Evicts until the store is within its limits, or nothing more can go."""

        def plan(tables: Tables) -> list[Truncation]:
            return self._plan(tables, tenants, incoming_bytes)

        while (cuts := self.catalog.read(plan)) and (made := space.apply_cuts(self.catalog, cuts)):
            self._count(made)
            if self.catalog.overhead_bytes() > self.settings.disk_size // 10:
                self.catalog.compact()

    @contextlib.contextmanager
    def _pacing(self, size: int) -> Iterator[None]:
        with self._read_gate.passing(size), self.read_rate.timing(size):
            yield

    def _make_room(self, size: int) -> None:
        lacking = space.free_space_shortfall(self.catalog, self.settings) + size
        # Nothing is evicted for a pack that would not fit even then.
        if 0 < lacking <= self.catalog.read(lambda tables: tables.totals.disk_bytes):
            self.enforce_limits(incoming_bytes=size)
            lacking = space.free_space_shortfall(self.catalog, self.settings) + size
        if lacking > 0:
            raise SaveDroppedError("disk_full")

    def _visible(self) -> Callable[[Entry], int]:
        visible, bars = Visibility(self.catalog.records, self.settings.ttl, self._damaged), self.bars
        return visible if bars is None else lambda entry: 0 if bars(entry.header) else visible(entry)

    def _search_for_save(self, tables: Tables, chain: Chain, start: int) -> tuple[Search, bool]:
        """With whether it continues the last use, whose packs need no second look."""
        search = Search(tables, chain, self._visible())
        if continues := continues_last_use(tables, chain):
            search.skip_used(tables.totals.clock, start)
        return search, continues

    def _commit(self, change: Change, chain: Chain, pack: Pack) -> tuple[int, list[Truncation]]:
        header, tables = pack.header, change.tables
        stop = header.depth + header.blocks
        # Again under the lock, which a purge takes after it has written its tombstone.
        self._refuse_if_purged(pack)
        search, continues = self._search_for_save(tables, chain, header.depth)
        missing = search.first_missing(header.part, header.depth, stop)
        if missing != header.depth:
            return missing, []
        if not header.depth or header.checkpoint or header.namespace != self._last_described:
            self._describe(chain.namespace, tables)
        used_at = time_of_use(tables, chain, stop, continues)
        record_use(tables, search.needed(stop), used_at)
        change.add(Entry(header, len(pack.head), (Stretch(header.blocks, used_at, 0),)))
        return missing, space.make_cuts(self._plan(tables, [header.tenant] if header.tenant else [], 0), change)

    def _describe(self, namespace: Namespace, tables: Tables) -> None:
        if self.catalog.records.add_namespace(namespace):
            # Weights that change with every training step would otherwise leave a file behind each time.
            self.catalog.records.remove_namespaces(lambda: {row.namespace for row in tables.usage()})
        self._last_described = namespace.id

    def _plan(self, tables: Tables, tenants: Sequence[str], incoming_bytes: int) -> list[Truncation]:
        plan = Plan(self.catalog.records.pins.summary(), space.CUTS_PER_CHANGE)
        space.plan_limits(plan, self.catalog, tables, self.settings, tenants=tenants, incoming_bytes=incoming_bytes)
        return plan.cuts

    def _refuse_if_purged(self, pack: Pack) -> None:
        if self.catalog.records.tombstones.summary().cover(pack.header):
            raise SaveDroppedError("purged")

    def _count(self, cuts: Sequence[Truncation]) -> None:
        for cut in cuts:
            self.counters.add(f"evicted_blocks.{cut.reason}", cut.blocks)
