"""Fills the RAM tier with a namespace's pinned and hottest blocks. It takes only what live traffic leaves idle."""

import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from kvoffload.errors import DamageError
from kvoffload.keys import Namespace
from kvoffload.policy.heat import heat
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.ram.arena import Pool
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import Source

_PAUSE_SECONDS = 0.005
_ENTRIES_BETWEEN_PAUSES = 128  # the scan holds the GIL, which lookups need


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
        # Each rank of an engine asks for its own parts, and a block serves only if all have found room.
        own = sum(part.block_bytes for index, part in enumerate(namespace.parts) if index in parts)
        share = own / sum(part.block_bytes for part in namespace.parts)
        try:
            for key, blocks in self._choose(self._stretches(namespace.id, parts), share).items():
                self._give_way()
                self._load(namespace, key, blocks)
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

    def _choose(self, stretches: list[_Stretch], share: float) -> dict[bytes, int]:
        """How many leading blocks of each pack to load, in the order to load them."""
        chosen: dict[bytes, int] = {}
        room = int(share * (self._ram.capacity - self._ram.used))
        for stretch in sorted(stretches, reverse=True):
            room += chosen.get(stretch.key, 0) * stretch.block_bytes
            wanted = max(stretch.end, chosen.get(stretch.key, 0))
            if blocks := min(wanted, room // stretch.block_bytes):
                chosen[stretch.key] = blocks
            room -= blocks * stretch.block_bytes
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
        try:
            rows = self._disk.read(run)
        except (OSError, DamageError):
            return  # evicted meanwhile, or damage that a load will find and repair
        if len(rows):
            if (slots := self._ram.arena.take(Pool.of(namespace, header.part), len(rows))) is None:
                raise _Stopped
            (memory := self._ram.arena.blocks_in(slots, run.start)).fill_from(rows)
            source, used_at = Source.of_header(header), entry.stretches[0].used_at
            if not self._ram.offer(namespace, header.part, hashes[: len(rows)], memory, source, used_at, header.parent):
                raise _Stopped
            self._disk.counters.add("bytes.preloaded", memory.nbytes)

    def _give_way(self) -> None:
        while self._is_loading() and not self._closing.is_set():
            time.sleep(_PAUSE_SECONDS)
        if self._closing.is_set():
            raise _Stopped
