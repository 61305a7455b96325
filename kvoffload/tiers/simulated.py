"""A RAM tier and a disk tier with no blocks behind them, run by the store's own policy, budget and eviction."""

from __future__ import annotations

import itertools
from types import SimpleNamespace

from kvoffload.keys import Chain, Namespace
from kvoffload.policy.budget import Wear, blocks_worth_writing
from kvoffload.policy.policy import Policy
from kvoffload.policy.verdict import FETCHED, LRU, Verdict
from kvoffload.settings import Settings
from kvoffload.tiers.ram.directory import Directory, Span
from kvoffload.tiers.records import Source
from kvoffload.transfer.host import HostBlocks

_BLOCK_BYTES = 4096


class SimulatedTiers:
    """Sizes are in blocks. Headers and the index take no room, so that they are exact."""

    def __init__(self, ram: int, disk: int, eviction: str, writes_per_day: float | None, block_tokens: int) -> None:
        budget = None if writes_per_day is None else max(1, int(writes_per_day * _BLOCK_BYTES))
        self._settings = settings = Settings(eviction=eviction, disk_writes_per_day=budget)
        self._namespace = Namespace("simulation", "00", block_tokens, (_BLOCK_BYTES,), "uint8")
        self._ram = _Tier("ram", ram, settings) if ram else None
        self._disk, self._wear = _Tier("disk", disk, settings), Wear()
        self.written_blocks = 0

    def serve(self, hashes: tuple[bytes, ...], now: int) -> int:
        """Return the blocks that hit, and save the rest. Only the write budget goes by `now`."""
        if not (chain := Chain(self._namespace, hashes)).hashes:
            return 0
        ram, disk, stop = self._ram, self._disk, len(chain)
        in_ram, on_disk = ram.reach(chain) if ram else 0, disk.reach(chain)
        hit = max(in_ram, on_disk)
        if ram:
            if hit > in_ram:
                ram.policy.reuse.fetch(chain, in_ram, hit, (hit - in_ram) * _BLOCK_BYTES)
                ram.store(chain, in_ram, hit, FETCHED)
            ram.store(chain, hit, stop, ram.judge(chain, hit))
        verdict, budget = disk.judge(chain, hit), self._settings.disk_writes_per_day
        if budget is not None:
            share = self._wear.share(budget, now, (stop - on_disk) * _BLOCK_BYTES)
            stop = max(on_disk, min(stop, blocks_worth_writing(verdict, share)))
            self._wear.add((stop - on_disk) * _BLOCK_BYTES, budget, now)
        disk.store(chain, on_disk, stop, verdict)
        self.written_blocks += stop - on_disk
        return hit


class _Tier:
    def __init__(self, name: str, blocks: int, settings: Settings) -> None:
        self._capacity = capacity = blocks * _BLOCK_BYTES
        self.policy = Policy(name, lambda: settings, lambda: capacity)
        self._directory = Directory(lambda: capacity, lambda span: (len(span.hashes), ""), lambda _: 0, lambda *_: None)
        self._times = itertools.count(0, 10**15)  # so far apart that no use goes on with another

    def reach(self, chain: Chain, start: int = 0) -> int:
        """Return the first block from `start` on that the tier lacks."""
        runs = self._directory.runs(chain.namespace.id, 0, chain.hashes, start, len(chain), unbroken=True)
        return max((stop for _, _, stop in runs), default=start)

    def judge(self, chain: Chain, hit: int) -> Verdict:
        verdict = self.policy.hit(chain, 0, hit) if hit else LRU
        return self.policy.save(chain, 0, hit, len(chain)) if hit < len(chain) else verdict

    def store(self, chain: Chain, start: int, stop: int, verdict: Verdict) -> None:
        """Use the chain's first `stop` blocks, and add those from `start` on."""
        if not stop:
            return
        directory, now = self._directory, next(self._times)
        use = directory.use(chain, stop, now, verdict)
        if start < stop:
            blocks = HostBlocks(start, stop, _BLOCK_BYTES, 0, _NoMemory(stop - start))
            directory.add(Span(chain.namespace, 0, chain.hashes[start:stop], blocks, _SOURCE, None, now, None), use)
            is_spared = verdict.spares(stop * _BLOCK_BYTES, self._capacity)
            directory.evict(directory.used - self._capacity, "", None, now if is_spared else None)


class _NoMemory:
    """Stands in for the arena's extent."""

    segment = SimpleNamespace(number=0)

    def __init__(self, blocks: int) -> None:
        self.size = blocks * _BLOCK_BYTES

    def split(self, blocks: int) -> tuple[_NoMemory, _NoMemory]:
        return _NoMemory(blocks), _NoMemory(self.size // _BLOCK_BYTES - blocks)


_SOURCE = Source("simulation", b"", None, None, None, "simulation", 0)
