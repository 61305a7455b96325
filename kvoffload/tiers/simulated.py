"""A RAM tier and a disk tier with no blocks behind them, run by the store's own policy, budget, index and eviction."""

import contextlib
import itertools
import tempfile
from collections.abc import Generator
from pathlib import Path

import lmdb

from kvoffload.format.header import PACK_BLOCKS, PAGE_BYTES, Header
from kvoffload.keys import KEY_SCHEMA, Chain, Namespace
from kvoffload.policy.budget import Wear, blocks_worth_writing
from kvoffload.policy.policy import Policy
from kvoffload.policy.verdict import LRU, Verdict, ticks
from kvoffload.settings import Settings
from kvoffload.tiers.disk.eviction import EvictionOrder, EvictionPlan
from kvoffload.tiers.disk.search import Run, Search
from kvoffload.tiers.disk.space import make_cuts
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.uses import new_entry, record_use, stamp_use
from kvoffload.tiers.records import PinnedBlocks

_REQUESTS_PER_TRANSACTION = 1000


class SimulatedTiers:
    """Sizes are in blocks. A block is one page and a header is nothing, so that they are exact."""

    def __init__(self, ram: int, disk: int, eviction: str, writes_per_day: float | None, block_tokens: int) -> None:
        budget = None if writes_per_day is None else max(1, int(writes_per_day * PAGE_BYTES))
        self._settings = settings = Settings(eviction=eviction, disk_writes_per_day=budget)
        self._namespace = Namespace("simulation", "00", block_tokens, (PAGE_BYTES,), "uint8")
        self._open, self._wear = contextlib.ExitStack(), Wear()
        self._ram = _Tier("ram", ram, settings, self._open) if ram else None
        self._disk = _Tier("disk", disk, settings, self._open)
        self.written_blocks = 0

    def serve(self, hashes: tuple[bytes, ...], now: int) -> int:
        """Return the blocks that hit, and save the rest. Only the write budget goes by `now`."""
        if not (chain := Chain(self._namespace, hashes)).hashes:
            return 0
        ram, disk, stop = self._ram, self._disk, len(chain)
        in_ram, on_disk = ram.held(chain) if ram else 0, disk.held(chain)
        hit = max(in_ram, on_disk)
        if ram:
            ram.policy.reuse.pass_time((hit - in_ram) * PAGE_BYTES)
            ram.store(chain, hit if hit > in_ram else 0, LRU)
            ram.store(chain, stop, ram.judge(chain, hit))
        verdict, budget = disk.judge(chain, hit), self._settings.disk_writes_per_day
        if budget is not None:
            share = self._wear.share(budget, now, (stop - on_disk) * PAGE_BYTES)
            stop = max(on_disk, min(stop, blocks_worth_writing(verdict, share)))
            self._wear.add((stop - on_disk) * PAGE_BYTES, budget, now)
        disk.store(chain, stop, verdict)
        self.written_blocks += stop - on_disk
        return hit

    def close(self) -> None:
        self._open.close()


class _Tier:
    def __init__(self, name: str, blocks: int, settings: Settings, stack: contextlib.ExitStack) -> None:
        self._capacity, self._numbers = blocks * PAGE_BYTES, itertools.count()
        self.policy = Policy(name, lambda: settings, lambda: self._capacity)
        self._transactions = stack.enter_context(contextlib.closing(_tables()))

    def held(self, chain: Chain) -> int:
        """Begin a request, and return how many of its leading blocks the tier holds."""
        self._tables = next(self._transactions)
        runs = self._runs(chain, len(chain))
        return runs[-1].stop if runs else 0

    def judge(self, chain: Chain, hit: int) -> Verdict:
        verdict = self.policy.hit(chain, 0, hit) if hit else LRU
        return self.policy.save(chain, 0, hit, len(chain)) if hit < len(chain) else verdict

    def store(self, chain: Chain, stop: int, verdict: Verdict) -> None:
        if not stop:
            return
        tables, runs = self._tables, self._runs(chain, stop)
        record_use(tables, runs, stamp := stamp_use(tables, chain, stop, verdict), hits=1)
        for depth in range(start := runs[-1].stop if runs else 0, stop, PACK_BLOCKS):
            tables.replace(None, new_entry(_header(chain, depth, stop, next(self._numbers)), 0, stamp))
        tables.ledger.clock += ticks((stop - start) * PAGE_BYTES, self._capacity)
        plan, spared_since = (
            EvictionPlan(EvictionOrder(PinnedBlocks(()))),
            stamp.used_at if stop * PAGE_BYTES <= self._capacity // 2 else None,
        )
        plan.free(tables.totals.disk_bytes - self._capacity, plan.order.stale_first(tables, spared_since), "size")
        make_cuts(plan.cuts, Change(tables))

    def _runs(self, chain: Chain, stop: int) -> list[Run]:
        return Search(self._tables, chain, lambda entry: entry.blocks).needed(stop)


def _tables() -> Generator[Tables, None, None]:
    """Yield the tables of a temporary index, once for each request."""
    with (
        tempfile.TemporaryDirectory(prefix="kvoffload-") as folder,
        lmdb.open(str(Path(folder, "index")), 2**36, subdir=False, lock=False, sync=False, metasync=False) as index,
    ):
        while True:
            with index.begin(write=True) as transaction:
                (tables := Tables(transaction)).begin_change()
                yield from itertools.repeat(tables, _REQUESTS_PER_TRANSACTION)
                tables.finish()


def _header(chain: Chain, depth: int, stop: int, number: int) -> Header:
    hashes = chain.hashes[depth : min(stop, depth + PACK_BLOCKS)]
    return Header(
        id=f"{number:032x}",
        key_schema=KEY_SCHEMA,
        namespace=chain.namespace.id,
        part=0,
        dtype="uint8",
        block_bytes=PAGE_BYTES,
        block_tokens=1,
        depth=depth,
        root=chain.hashes[0],
        parent=chain.hashes[depth - 1] if depth else None,
        hashes=b"".join(hashes),
        checksums=bytes(8 * len(hashes)),
        payload_checksum=b"",
        origin="simulation",
        computed_at=0,
        created_at=0,
    )
