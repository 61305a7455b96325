"""A node's engines, RAM and disk with no blocks behind them, run by the store's own policy, budget and eviction."""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple

from kvoffload.keys import Chain, Namespace
from kvoffload.policy.budget import Wear, blocks_worth_writing
from kvoffload.policy.policy import Policy
from kvoffload.policy.verdict import FETCHED, LRU, Verdict
from kvoffload.settings import Settings
from kvoffload.tiers.ram.directory import Directory, Span, Use
from kvoffload.tiers.ram.in_engines import InEngines
from kvoffload.tiers.records import Source
from kvoffload.tiers.simulated_engines import Router, Routing, SimulatedEngine
from kvoffload.transfer.host import HostBlocks

_BLOCK_BYTES = 4096
_NS_BETWEEN_USES = 10**15  # so that no use goes on with another
_SOURCE = Source("simulation", b"", None, None, None, "simulation", 0)


class NodeSizes(NamedTuple):
    """In blocks. Headers and the index take no room, so that they are exact."""

    disk: int
    ram: int = 0
    pool: int = 0  # of each engine
    engines: int = 1
    routing: Routing = "prefix"

    @property
    def total(self) -> int:
        return self.disk + self.ram + self.pool * self.engines


class SimulatedNode:
    def __init__(self, sizes: NodeSizes, eviction: str, writes_per_day: float | None, block_tokens: int) -> None:
        budget = None if writes_per_day is None else max(1, int(writes_per_day * _BLOCK_BYTES))
        self._settings = settings = Settings(eviction=eviction, disk_writes_per_day=budget)
        self._namespace = Namespace("simulation", "00", block_tokens, (_BLOCK_BYTES,), "uint8")
        self._ram, self._disk = _Tier("ram", sizes.ram, settings), _Tier("disk", sizes.disk, settings)
        engines = [SimulatedEngine(str(number), sizes.pool) for number in range(sizes.engines)]
        self._router, self._wear = Router(engines, sizes.routing) if sizes.pool else None, Wear()
        self.engine_hits = self.ram_hits = self.written_blocks = 0  # the hits are of blocks that no faster place had

    def serve(self, hashes: tuple[bytes, ...], now: int) -> int:
        """Return the blocks that hit, and save the rest. Only the write budget goes by `now`."""
        if not (chain := Chain(self._namespace, hashes, last_used_at=self._ram.now)).hashes:
            return 0
        engine = self._router.choose(chain) if self._router else None
        in_engine = engine.reach(chain) if engine else 0
        in_ram, on_disk = self._ram.reach(chain, in_engine), self._disk.reach(chain)
        self.engine_hits, self.ram_hits = self.engine_hits + in_engine, self.ram_hits + in_ram - in_engine
        evicted = engine.run(chain) if engine else []
        stored = self._use_ram(chain, on_disk, engine, evicted) if self._ram.capacity else on_disk
        if self._disk.capacity:
            self._use_disk(chain, on_disk, stored, now)
        return max(in_ram, on_disk)

    def _use_ram(
        self, chain: Chain, on_disk: int, engine: SimulatedEngine | None, evicted: list[tuple[Chain, int, int]]
    ) -> int:
        """Return the leading blocks that the node has stored, with those that RAM has left to this engine."""
        ram, held = self._ram, self._ram.reach(chain)
        while engine and held < len(chain) and chain.hashes[held] in engine.dropped:
            held = ram.reach(chain, held + 1)
        stored = max(held, on_disk)
        if engine:
            ram.in_engines.note_lookup(chain, engine.engine)
        if stored > held:
            ram.policy.reuse.fetch(chain, held, stored, (stored - held) * _BLOCK_BYTES)
            ram.store(chain, held, stored, FETCHED)
        ram.store(chain, stored, len(chain), ram.judge(chain, stored))
        if engine:
            ram.in_engines.hold(engine, chain.namespace, 0, 0, chain.hashes)
            for its, start, stop in evicted:
                ram.in_engines.release(engine, (its.namespace.id, 0), its.hashes[start:stop])
                for first, end in engine.take_dropped(its, start, stop):
                    ram.take_back(its, first, end)
        ram.evict()
        return stored

    def _use_disk(self, chain: Chain, on_disk: int, stored: int, now: int) -> None:
        verdict, stop = self._disk.judge(chain, stored), len(chain)
        if (budget := self._settings.disk_writes_per_day) is not None:
            share = self._wear.share(budget, now, (stop - on_disk) * _BLOCK_BYTES)
            stop = max(on_disk, min(stop, blocks_worth_writing(verdict, share)))
            self._wear.add((stop - on_disk) * _BLOCK_BYTES, budget, now)
        if stop:
            self._disk.store(chain, on_disk, stop, verdict)
            self._disk.evict()
        self.written_blocks += stop - on_disk


class _Tier:
    def __init__(self, name: str, blocks: int, settings: Settings) -> None:
        self.capacity = capacity = blocks * _BLOCK_BYTES
        self._directory = Directory(lambda: capacity, lambda span: (len(span.hashes), ""), lambda _: 0, lambda *_: None)
        self.policy = Policy(name, lambda: settings, lambda: capacity, lambda: self.in_engines.droppable_bytes())
        self.in_engines: InEngines = InEngines(
            self._directory, lambda: capacity, lambda _: 0, lambda _: False, self.policy.is_tight
        )
        self.now = 0
        self._spared_since: int | None = None

    def reach(self, chain: Chain, start: int = 0) -> int:
        """Return the first block from `start` on that the tier lacks."""
        runs = self._directory.runs(chain.namespace.id, 0, chain.hashes, start, len(chain), unbroken=True)
        return max((stop for _, _, stop in runs), default=start)

    def judge(self, chain: Chain, hit: int) -> Verdict:
        verdict = self.policy.hit(chain, 0, hit) if hit else LRU
        return self.policy.save(chain, 0, hit, len(chain)) if hit < len(chain) else verdict

    def store(self, chain: Chain, start: int, stop: int, verdict: Verdict) -> None:
        """Use the chain's first `stop` blocks, and add those from `start` on. `evict` makes room for them."""
        self.now += _NS_BETWEEN_USES
        self._add(chain, start, stop, self._directory.use(chain, stop, self.now, verdict))
        self._spared_since = self.now if verdict.spares(stop * _BLOCK_BYTES, self.capacity) else None

    def take_back(self, chain: Chain, start: int, stop: int) -> None:
        """Add blocks that an engine copies out late."""
        verdict = self.policy.recall(chain, 0, stop)
        self._add(chain, start, stop, self._directory.past_use(chain, stop, chain.last_used_at, verdict))

    def evict(self) -> None:
        self.in_engines.evict(self._directory.used - self.capacity, "", self._spared_since)

    def _add(self, chain: Chain, start: int, stop: int, use: Use) -> None:
        if hashes := chain.hashes[start:stop]:
            blocks = HostBlocks(start, stop, _BLOCK_BYTES, 0, _NoMemory(len(hashes)))
            self._directory.add(Span(chain.namespace, 0, hashes, blocks, _SOURCE, None, use.used_at, None), use)


class _NoMemory:
    """Stands in for the arena's extent."""

    segment = SimpleNamespace(number=0)

    def __init__(self, blocks: int) -> None:
        self.size = blocks * _BLOCK_BYTES

    def split(self, blocks: int) -> tuple[_NoMemory, _NoMemory]:
        return _NoMemory(blocks), _NoMemory(self.size // _BLOCK_BYTES - blocks)
