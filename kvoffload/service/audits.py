"""Holds a block that an engine has just computed against the stored one, on a thread of its own."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from kvoffload.errors import KVOffloadError
from kvoffload.format.comparison import BlockLayout, Finding, compare, worst
from kvoffload.format.header import Header
from kvoffload.keys import Chain
from kvoffload.service.loads import LoadRange, Loads
from kvoffload.service.saves import Saves
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import Source
from kvoffload.transfer.host import Copy, FinishedCopy, HostBlocks
from kvoffload.units import NS_PER_SECOND

_MOST_QUEUED = 256


class Computed(NamedTuple):
    """One part of a block, and the call that starts its copy into host memory."""

    part: int
    layout: BlockLayout
    fill: Callable[[HostBlocks], Copy]


class CopiedBlock(NamedTuple):
    part: int
    layout: BlockLayout
    block: HostBlocks
    copy: Copy


class _Kept(list[HostBlocks]):
    """A load's target that copies nothing."""

    def start_copy(self, pieces: Sequence[HostBlocks], may_wait: bool) -> Copy:
        self.extend(pieces)
        return FinishedCopy()


class Audits:
    def __init__(self, ram: RamTier, disk: DiskTier | None, saves: Saves, loads: Loads, counters: Counters) -> None:
        self._ram, self._disk, self._saves, self._loads, self._counters = ram, disk, saves, loads, counters
        self.pool = ThreadPool("audit", 2)

    def start(self, chain: Chain, parts: Sequence[Computed]) -> Future[Finding]:
        """Audit the chain's last block. It does not wait, and whatever is in the way skips the audit."""
        copies, last = [], len(chain) - 1
        for part, layout, fill in parts:
            if layout.is_readable and (memory := self._saves.allocate_for_load(chain, part, last, last + 1)):
                copies.append(CopiedBlock(part, layout, memory.pieces[0], fill(memory.pieces[0])))
        return self.compare(chain, copies)

    def compare(self, chain: Chain, copies: list[CopiedBlock]) -> Future[Finding]:
        """As `start`, for blocks that are on their way into staging or there already."""
        future: Future[Finding] = Future()
        check = functools.partial(self._check, chain, copies, future)
        if not (copies and self.pool.backlog() < _MOST_QUEUED and self.pool.submit(check)):
            for *_, copy in copies:  # or it could land in bytes that have gone to another block
                copy.wait()
            future.set_result(Finding())
        return future

    def _check(self, chain: Chain, copies: list[CopiedBlock], future: Future[Finding]) -> None:
        finding = Finding()
        try:
            for *_, copy in copies:
                copy.wait()
            gaps = {}
            for part, layout, block, _ in copies:
                stored = _Kept()
                if self._loads.submit(LoadRange(chain, part, block.start, block.stop, 0), stored, None).wait():
                    gaps[part] = compare(stored[0].between(block.start, block.stop).rows(), block.rows(), layout)
            if (gap := worst(list(gaps.values()))) and gap.is_mismatch:
                finding = Finding(gap)
                finding = Finding(gap, self._origin(chain, next(part for part in gaps if gaps[part] is gap)))
            elif len(gaps) == len(copies):
                finding = Finding(gap)
        except Exception as error:
            self._counters.warn("errors.audit", f"an audit could not be made: {error!r}")
        future.set_result(finding)

    def _origin(self, chain: Chain, part: int) -> str:
        block = len(chain) - 1
        with contextlib.suppress(OSError, KVOffloadError):
            if self._disk and (runs := self._disk.search(chain, lambda disk: disk.runs(part, block, block + 1))):
                return f"is in pack {runs[0].entry.header.id} and {_described(runs[0].entry.header)}"
        held = self._ram.find(chain, part, block, block + 1)
        return f"is in RAM and {_described(held[0].source)}" if held else ""


def _described(source: Header | Source) -> str:
    computed_at = datetime.datetime.fromtimestamp(source.computed_at // NS_PER_SECOND, datetime.UTC)
    return f"has the origin {source.origin!r}, from {computed_at:%Y-%m-%d %H:%M:%S} UTC"
