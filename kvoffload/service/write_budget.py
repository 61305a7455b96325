"""Applies the write budget to saves, and remembers what is only in RAM, for a clean shutdown to write."""

import logging
import threading
import time

from kvoffload.keys import Chain
from kvoffload.policy.budget import Wear, blocks_worth_writing
from kvoffload.policy.verdict import ALL_BLOCKS, Verdict
from kvoffload.tiers.disk.commit import BlockKey, Save, block_key
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.units import format_size

_LEAST_BEFORE_SWEEP = 1024
_log = logging.getLogger("kvoffload")


class WriteBudget:
    def __init__(self, disk: DiskTier, ram: RamTier) -> None:
        self._disk, self._ram = disk, ram
        self._unwritten: dict[BlockKey, Save] = {}  # by their last blocks, the oldest first
        self._sweep_at = _LEAST_BEFORE_SWEEP
        self._lock = threading.Lock()
        self._has_held_back = False

    def wear(self) -> Wear | None:
        """Return the store's recent writes, or None without a write budget."""
        if self._disk.settings.disk_writes_per_day is None:
            return None
        return self._disk.allocator.wear()

    def allowed(self, wear: Wear | None, chain: Chain, verdict: Verdict, more_bytes: int) -> tuple[int, str]:
        """How many leading blocks may be written, with this much on its way, and why the rest may not."""
        if wear is None or (budget := self._disk.settings.disk_writes_per_day) is None or chain.must_be_written:
            return ALL_BLOCKS, ""
        share = wear.share(budget, time.time_ns(), more_bytes)
        if (blocks := blocks_worth_writing(verdict, share)) < len(chain):
            blocks = max(blocks, self._disk.catalog.records.pins.summary().depth_of(chain))
        if blocks < len(chain) and not self._has_held_back:
            self._has_held_back = True
            _log.warning(
                "kvoffload now holds back writes that are unlikely to be reused, to stay within disk_writes_per_day "
                "(%s). Raise that if the drive is rated for more.",
                format_size(budget),
            )
        return blocks, "unlikely_reuse" if share else "budget_spent"

    def parent(self, save: Save) -> Save | None:
        """The save of the blocks just before, if that was not written."""
        is_chained = save.start and save.chain.namespace.parts[save.part].window is None
        return self._unwritten.get(block_key(save.chain, save.part, save.start - 1)) if is_chained else None

    def note_unwritten(self, save: Save) -> None:
        """Remember a save for as long as RAM has its blocks. The newest stays anyway, for its prompt's next save."""
        with self._lock:
            if len(self._unwritten) >= self._sweep_at:
                self._unwritten = {key: it for key, it in self._unwritten.items() if self._is_in_ram(it)}
                self._sweep_at = max(_LEAST_BEFORE_SWEEP, 2 * len(self._unwritten))
            self._unwritten[block_key(save.chain, save.part, save.stop - 1)] = save

    def take_hottest(self) -> list[Save]:
        """What is only in RAM, the most likely to be reused first."""
        with self._lock:
            saves, self._unwritten = list(reversed(self._unwritten.values())), {}
        return sorted(
            filter(self._is_in_ram, saves), key=lambda it: (not it.verdict.is_repeat, it.verdict.reuse_percentile)
        )

    def _is_in_ram(self, save: Save) -> bool:
        return self._ram.has(save.chain.namespace.id, save.part, save.chain.hashes[save.start])
