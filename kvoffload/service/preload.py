"""Fills the RAM tier with a namespace's pinned and hottest blocks. It takes only what live traffic leaves idle."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from kvoffload.errors import DamageError
from kvoffload.format.header import PACK_BYTES, round_up
from kvoffload.keys import Namespace
from kvoffload.policy.heat import heat
from kvoffload.tiers.disk.io import staging_bytes
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import Source
from kvoffload.transfer.host import HostBlocks

_PAUSE_SECONDS = 0.005
_ENTRIES_BETWEEN_PAUSES = 128  # the scan holds the GIL, which the engine's loop needs


class _Stretch(NamedTuple):
    heat: bytes
    key: bytes
    end: int
    block_bytes: int


class _Stopped(Exception):
    """The store is closing, or the tier has no room to spare."""


class Preload:
    def __init__(self, disk: DiskTier, ram: RamTier, is_loading: Callable[[], bool], closing: threading.Event) -> None:
        self._disk, self._ram, self._is_loading, self._closing = disk, ram, is_loading, closing
        self._threads: list[threading.Thread] = []

    def start(self, namespace: Namespace, parts: Collection[int]) -> None:
        if self._disk.settings.mode != "off":
            thread = threading.Thread(target=self._run, args=(namespace, parts), name="kvoffload-preload", daemon=True)
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def wait(self, timeout: float) -> None:
        ends_at = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0.0, ends_at - time.monotonic()))

    def _run(self, namespace: Namespace, parts: Collection[int]) -> None:
        try:
            stretches = self._stretches(namespace.id, parts)
            with contextlib.suppress(_Stopped):
                for key, blocks in self._choose(stretches).items():
                    self._give_way()
                    self._load(namespace, key, blocks)
            self._give_way()
            self._touch_staging(sum(stretch.end * stretch.block_bytes for stretch in stretches))
        except _Stopped:
            pass
        except Exception as error:
            if not self._closing.is_set():
                self._disk.counters.warn("errors.preload", f"preloading stopped: {error}")

    def _stretches(self, namespace_id: str, parts: Collection[int]) -> list[_Stretch]:
        catalog, found = self._disk.catalog, []
        pins, visible = catalog.records.pins.summary(), self._disk.visibility()
        for number, whole in enumerate(catalog.entries(), 1):
            if number % _ENTRIES_BETWEEN_PAUSES == 0:
                time.sleep(_PAUSE_SECONDS)
                self._give_way()
            header = whole.header
            if header.namespace != namespace_id or header.part not in parts or not (entry := whole.cut(visible(whole))):
                continue
            pinned = entry.cut(pins.within(entry))
            for is_pinned, stretches in ((True, pinned.stretches if pinned else ()), (False, entry.stretches)):
                found += [
                    _Stretch(
                        heat(hits=it.hits, used_at=it.used_at, depth=header.depth, is_pinned=is_pinned),
                        entry.key,
                        it.end,
                        header.block_bytes,
                    )
                    for it in stretches
                ]
        return found

    def _choose(self, stretches: list[_Stretch]) -> dict[bytes, int]:
        """How many leading blocks of each pack to load, in the order to load them."""
        chosen: dict[bytes, int] = {}
        room = self._ram.capacity - self._ram.used
        for stretch in sorted(stretches, reverse=True):
            room += round_up(chosen.get(stretch.key, 0) * stretch.block_bytes)
            wanted = max(stretch.end, chosen.get(stretch.key, 0))
            if blocks := min(wanted, room // stretch.block_bytes):
                chosen[stretch.key] = blocks
            room -= round_up(blocks * stretch.block_bytes)
            if blocks < wanted or room <= 0:
                break
        return chosen

    def _load(self, namespace: Namespace, key: bytes, blocks: int) -> None:
        entry: Entry | None = self._disk.catalog.read(lambda tables: tables.entry(key))
        if entry is None:
            return
        header = entry.header
        run = Run(entry, header.depth, header.depth + min(blocks, entry.blocks))
        hashes = [header.hash_at(position) for position in range(run.stop - run.start)]
        if self._ram.has(namespace.id, header.part, hashes[-1]):
            return
        if (memory := self._ram.arena.take(staging_bytes(run))) is None:
            raise _Stopped
        try:
            loaded = len(self._disk.read(run, memory.array))
        except (OSError, DamageError):
            return  # evicted meanwhile, or damage that a load will find and repair
        if loaded:
            blocks_read = HostBlocks(run.start, run.start + loaded, header.block_bytes, memory.address, memory)
            source, used_at = Source.of_header(header), entry.stretches[0].used_at
            if not self._ram.offer(namespace, header.part, hashes[:loaded], blocks_read, source, used_at):
                raise _Stopped
            self._disk.counters.add("bytes.preloaded", blocks_read.nbytes)

    def _touch_staging(self, stored_bytes: int) -> None:
        """The first loads get these pages."""
        if touch := self._ram.arena.claim_untouched(min(stored_bytes, 8 * PACK_BYTES, self._ram.staging_size // 4)):
            touch()

    def _give_way(self) -> None:
        while self._is_loading() and not self._closing.is_set():
            time.sleep(_PAUSE_SECONDS)
        if self._closing.is_set():
            raise _Stopped
