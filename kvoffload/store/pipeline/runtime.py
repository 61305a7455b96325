"""The threads and memory behind a Store. They belong to one process: a forked child makes its own."""

import dataclasses
import os
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvoffload.errors import KVOffloadError
from kvoffload.keys import KEY_SCHEMA, Chain
from kvoffload.settings import Settings, combine, file_values
from kvoffload.store.counters import Counters
from kvoffload.store.disk.catalog import Catalog
from kvoffload.store.disk.search import Search
from kvoffload.store.disk.tier import DiskTier
from kvoffload.store.format.header import PACK_BYTES
from kvoffload.store.pipeline.loads import READERS, Loads
from kvoffload.store.pipeline.preload import Preload
from kvoffload.store.pipeline.probes import Probes
from kvoffload.store.pipeline.saves import Saves
from kvoffload.store.ram.arena import Arena
from kvoffload.store.ram.tier import RamTier
from kvoffload.transfer.pinning import pin

if TYPE_CHECKING:
    from kvoffload.store.shared.tier import SharedTier

_SECONDS_BETWEEN_REFRESHES = 1.0
_REFRESHES_BETWEEN_CHORES = 5


class Runtime:
    def __init__(self, catalog: Catalog, layers: Mapping[str, Mapping[str, Any]]) -> None:
        self.pid, self.catalog, self._layers = os.getpid(), catalog, layers
        settings = self._combine(layers["file"])
        self.counters = Counters()
        self.disk = DiskTier(catalog, settings, self.counters)
        arena = Arena(settings.ram_size + settings.staging_size)
        self._unpin = pin(arena.whole())
        self.ram = RamTier(arena, settings.ram_size)
        # Queued saves may borrow the RAM tier, which they are about to enter, but always leave room for loads.
        self.saves = Saves(self.disk, self.ram, arena.size - min(READERS * PACK_BYTES, settings.staging_size // 2))
        self.loads = Loads(self.disk, self.ram, self.saves)
        self.probes = Probes(self.lookup, self.counters)
        self.shared: SharedTier | None = None
        if settings.shared and (catalog.writable or settings.mode != "off"):
            from kvoffload.store.shared import tier

            self.shared = tier.SharedTier(settings.shared, self.disk, self.saves)
            self.saves.share, self.loads.extend = self.shared.uploads.offer, self.shared.downloads.extend
        self._closing = threading.Event()
        self.preload = Preload(self.disk, self.ram, self.loads.is_busy, self._closing)
        threading.Thread(target=self._keep_house, name="kvoffload-housekeeping", daemon=True).start()

    def refusal(self, chain: Chain) -> str | None:
        """Why nothing of this chain is served, whatever is stored."""
        if self.disk.settings.mode == "off":
            return "mode"
        return "key_schema" if chain.namespace.key_schema != KEY_SCHEMA else None

    def lookup(self, chain: Chain) -> int:
        if self.refusal(chain) or not chain.hashes:
            return 0
        try:
            return self.disk.search(chain, Search.hit)
        except (OSError, KVOffloadError) as error:
            self.counters.warn("miss.lookup_error", f"a lookup failed: {error}")
            return 0

    def close(self, timeout: float) -> bool:
        self._closing.set()
        self.loads.close()
        self.probes.close()
        if self.shared:
            deadline = time.monotonic() + timeout
            self.saves.flush(timeout)
            self.shared.close(deadline)
            timeout = max(0.0, deadline - time.monotonic())
        self.saves.submit_change(self._persist_counters)
        is_flushed = self.saves.flush(timeout)
        self.saves.close()
        self.preload.wait(min(timeout, 1.0))
        self.ram.clear()
        self._unpin()
        self.catalog.close()
        return is_flushed

    def _combine(self, from_file: Mapping[str, Any]) -> Settings:
        settings = combine({**self._layers, "file": from_file})[0]
        # A store has one size limit, the last one that anybody gave.
        settings = dataclasses.replace(settings, disk_size=from_file.get("disk_size", settings.disk_size))
        is_demoted = settings.mode == "on" and not self.catalog.writable
        return dataclasses.replace(settings, mode="read_only") if is_demoted else settings

    def _keep_house(self) -> None:
        refreshes = 0
        while not self._closing.wait(_SECONDS_BETWEEN_REFRESHES):
            before, refreshes = self.disk.settings, refreshes + 1
            try:
                self.disk.settings = self._combine(file_values(self.catalog.layout.root))
            except (OSError, KVOffloadError) as error:
                self.counters.warn("errors.settings", f"the settings stay as they were: {error}")
            if self.disk.settings != before or refreshes % _REFRESHES_BETWEEN_CHORES == 1:
                self.saves.submit_change(self._do_chores)

    def _do_chores(self) -> None:
        self.disk.enforce_limits()
        self._persist_counters()

    def _persist_counters(self) -> None:
        self.counters.persist(self.catalog, timeout=1.0)
