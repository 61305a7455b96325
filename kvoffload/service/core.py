"""The tiers, threads and memory behind a `Store` or a service. They belong to one process."""

import contextlib
import dataclasses
import functools
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvoffload.errors import KVOffloadError, StoreError
from kvoffload.format.keyring import Keyring
from kvoffload.keys import KEY_SCHEMA, Chain
from kvoffload.native.workers import release_ended
from kvoffload.service.audits import Audits
from kvoffload.service.drive_watch import DriveWatch
from kvoffload.service.fetch import Fetcher
from kvoffload.service.housekeeping import Housekeeping
from kvoffload.service.loads import Loads
from kvoffload.service.local import LocalTiers
from kvoffload.service.preload import Preload
from kvoffload.service.saves import Drops, Saves
from kvoffload.service.write_behind import WriteBehind
from kvoffload.settings import Settings, check_tiers, combine, file_values, layers
from kvoffload.threads import forks
from kvoffload.tiers import opening
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.queues import total_depth
from kvoffload.tiers.disk.rebuild import Limits
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.disk.watch import RecordWatch
from kvoffload.tiers.key_file import read_keyring
from kvoffload.tiers.probes import LocalProbes
from kvoffload.tiers.ram.arena import Arena, Segment
from kvoffload.tiers.ram.mapping import memory_thread
from kvoffload.tiers.ram.rules import Rules
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.tier import Found
from kvoffload.transfer.pinning import Pinner, pinner
from kvoffload.units import format_size

if TYPE_CHECKING:
    from kvoffload.service.shared_tier import SharedTier

_SECONDS_BETWEEN_REFRESHES = 1.0
_REFRESHES_BETWEEN_CHORES = 5


def open_core(arguments: Mapping[str, object], *, is_shared: bool = False) -> "Core":
    """Open the store that these settings name. Other processes can map the memory of a core that `is_shared`."""
    try:
        given = layers(arguments)
        check_tiers(settings := combine(given)[0])
        keyring, catalog = read_keyring(settings.encryption_key_file), None
        if settings.store:
            # The file's mode can change while we run, so only a given one keeps us from ever writing.
            catalog = opening.open_or_create(settings.store, combine({**given, "file": {}})[0].mode)
            catalog.encryption.keyring = keyring
        disk_size = (given["environment"] | given["argument"]).get("disk_size")
        if catalog and catalog.writable and (limit := opening.join(catalog, disk_size)):
            given["file"]["disk_size"] = given["argument"]["disk_size"] = limit
        if catalog and catalog.writable and settings.disk_size and settings.drives != given["file"].get("drives", ()):
            opening.remember_drives(catalog, settings.drives)
            given["file"]["drives"] = settings.drives
        return Core(catalog, given, keyring, is_shared=is_shared)
    except OSError as error:
        raise StoreError(f"cannot open the store: {error}") from None


def describe_tiers(settings: Settings, key_id: str | None) -> str:
    disks = f"the drives {' '.join(map(str, settings.drives))}" if settings.drives else "disk"
    tiers = (
        f"{format_size(settings.ram_size)} of RAM",
        f"{format_size(settings.disk_size)} on {disks}" if settings.disk_size else "no disk",
        f"the shared tier {settings.shared}" if settings.shared else "no shared tier",
        f"encrypted with key {key_id}" if key_id else "no encryption",
        *([f"mode {settings.mode}"] if settings.mode != "on" else []),
    )
    return ", ".join(tiers)


class Core:
    def __init__(
        self, catalog: Catalog | None, given: dict[str, dict[str, Any]], keyring: Keyring, *, is_shared: bool = False
    ) -> None:
        """With no `catalog` there is no folder at all. `given` has the settings of each origin."""
        self.forks, self.catalog, self._layers, self.keyring = forks(), catalog, given, keyring
        self.file_settings = given["file"]
        self.settings = settings = self._combine(given["file"])
        self.counters = Counters()
        # A store's folder has its settings and purges also for a process that keeps no blocks there.
        self._folder = DiskTier(catalog, settings, self.counters) if catalog else None
        if catalog:
            catalog.awaits_rebuild = False
            catalog.encryption.start(self.counters, saves=settings.mode == "on" and settings.disk_size > 0)
            catalog.recovery.limits = lambda: Limits(self.settings.disk_size or sys.maxsize, self.settings.min_free)
        self.disk = disk = self._folder if settings.disk_size else None
        self.watch = RecordWatch(catalog)
        self._read_records()
        arena = Arena(settings.ram_size, settings.staging_size, is_shared=is_shared)
        if not is_shared:  # or the workers do it, near their GPUs
            arena.on_new_segment = functools.partial(_prepare, pinner(), faults_in=settings.ram_size > 0)
        rules = Rules(self.watch, has_other_tiers=bool(disk or settings.shared))
        self.ram = RamTier(arena, rules, lambda: self.settings, self.counters)
        self.local = LocalTiers(self.ram, self.watch, disk)
        self._drive_watch = DriveWatch(disk) if disk else None
        depth, drops = total_depth(disk.catalog.drives) if disk else 0, Drops(self.counters)
        self.behind = WriteBehind(disk, self.ram, drops.add) if disk else None
        self.saves = Saves(self.ram, self.behind, drops)
        self.loads = Loads(self.ram, disk, lambda: self.settings, self.counters, self.use)
        self.fetcher = Fetcher(self.ram, self.loads, depth, self.counters, self.refusal, self.local.hit_in_ram)
        self.audits = Audits(self.ram, disk, self.saves, self.loads, self.counters)
        self.depth, self.probes = depth, LocalProbes(self.counters)
        self.shared = self._open_shared()
        self._follow(settings)
        self._closing = threading.Event()
        self.preload = Preload(disk, self.ram, self.loads.is_busy, self._closing) if disk else None
        policies = [self.ram.policy, *([self.behind.policy] if self.behind else [])]
        self.housekeeping = Housekeeping(self._folder, self.ram, policies) if self._folder else None
        if self.housekeeping:
            self.ram.on_new_owner = self.housekeeping.record.request
        threading.Thread(target=self._keep_house, name="kvoffload-housekeeping", daemon=True).start()

    def after_fork(self) -> "Core":
        """Return a core of its own for a forked child, which has none of this one's threads or memory."""
        catalog = self.catalog and Catalog(self.catalog.layout, writable=self.catalog.writable)
        if catalog:
            catalog.encryption.keyring = self.keyring
        return Core(catalog, self._layers, self.keyring)

    def resize(self, ram_size: int, staging_size: int) -> None:
        if (ram_size, staging_size) != (self.ram.capacity, self.ram.staging_size):
            self._layers["argument"] |= {"ram_size": ram_size, "staging_size": staging_size}
            self.settings = dataclasses.replace(self.settings, ram_size=ram_size, staging_size=staging_size)
            self.ram.resize(ram_size, staging_size)

    def refusal(self, chain: Chain) -> str | None:
        """Why nothing of this chain is served, whatever is stored."""
        if self.settings.mode == "off":
            return "mode"
        return "key_schema" if chain.namespace.key_schema != KEY_SCHEMA else None

    def find(self, chain: Chain) -> Found:
        """Look a chain up in RAM and on disk."""
        if self.refusal(chain) or not chain.hashes:
            return Found(0, 0)
        with self.counting_lookup_errors():
            return self.local.find(chain)
        return Found(self.local.hit_in_ram(chain) or 0, 0)

    @contextlib.contextmanager
    def counting_lookup_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KVOffloadError) as error:
            self.counters.warn("miss.lookup_error", f"a lookup failed: {error}")

    def lookup(self, chain: Chain, *, local: bool = False) -> int:
        blocks = self.find(chain).blocks
        return blocks if local or not self.shared or self.refusal(chain) else self.shared.lookups.lookup(chain, blocks)

    def probe(self, chain: Chain, *, local: bool) -> int | None:
        if self.refusal(chain) or not chain.hashes:
            return 0
        blocks = in_ram = self.local.hit_in_ram(chain)
        if in_ram is None or (self.disk and in_ram < len(chain)):
            if (blocks := self.probes.ask(chain, lambda _: self.find(chain))) is None:
                return None
            blocks = max(blocks, in_ram or 0)
        if self.shared and not local and (blocks := self.shared.lookups.probe(chain, blocks or 0)) is None:
            return None
        self.probes.forget(chain)
        return blocks

    def use(self, chain: Chain, blocks: int, hits: int, part: int | None = None, uses_disk: bool = True) -> None:
        self.ram.use(chain, blocks, part)
        if self.behind and blocks and uses_disk:
            self.behind.use(chain, blocks, hits, part)

    def flush(self, timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        is_flushed = self.saves.flush(timeout)
        if self.housekeeping and self.housekeeping.is_record_due():
            self.housekeeping.record.request().wait(min(1.0, _seconds_until(deadline, 1.0)))
        if self.shared:
            self.shared.flush(deadline)
        return is_flushed

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self._closing.set()
        self.fetcher.close()
        self.loads.close()
        self.probes.pool.close()
        self.audits.pool.close()
        if self.behind:
            self.behind.queue.put_hottest_first()
        self.saves.flush(timeout)
        if self.behind and self.behind.write_hottest():
            self.saves.flush(_seconds_until(deadline, 0) / (2 if self.shared else 1))
        if self.shared:
            self.shared.close(deadline)
            self.saves.flush(_seconds_until(deadline, 0))
        self.saves.close()
        if self.behind:
            self.behind.close()
        if self._drive_watch:
            self._drive_watch.close(min(timeout, 1.0))
        if self.housekeeping:
            self.housekeeping.close(_seconds_until(deadline, 0))
        if self.preload:
            self.preload.wait(min(timeout, 1.0))
        self.ram.clear()
        self.ram.compaction.chore.pool.close()
        self.watch.close()
        if self.catalog:
            self.catalog.close()

    def _open_shared(self) -> "SharedTier | None":
        settings, folder = self.settings, self._folder
        if not (settings.shared and folder and (folder.catalog.writable or settings.mode != "off")):
            return None
        from kvoffload.service import shared_tier as tier

        shared = tier.SharedTier(settings.shared, folder, self.local, self.ram, self.saves)
        self.saves.share_with(shared.uploads.offer)
        self.loads.extend, self.ram.rules.fleet_purges = shared.downloads.extend, shared.purges.in_force
        return shared

    def _combine(self, from_file: Mapping[str, Any]) -> Settings:
        settings = combine(given := {**self._layers, "file": from_file})[0]
        if settings.disk_size and "disk_size" in from_file:  # a store has one size limit, for all its processes
            settings = combine({**given, "limit": {"disk_size": from_file["disk_size"]}})[0]
        settings, catalog = dataclasses.replace(settings, drives=from_file.get("drives", ())), self.catalog
        is_demoted = settings.mode == "on" and catalog and (not catalog.writable or catalog.encryption.is_locked())
        return dataclasses.replace(settings, mode="read_only") if is_demoted else settings

    def _follow(self, own: Settings) -> None:
        """Put this process's settings in force, as far as the fleet's controls allow."""
        if self._folder:
            self.settings, self._folder.settings = self.shared.restrict(own) if self.shared else (own, own)

    def _keep_house(self) -> None:
        refreshes = 0
        while not self._closing.wait(_SECONDS_BETWEEN_REFRESHES):
            before, refreshes = self.settings, refreshes + 1
            try:
                self.loads.is_busy()
                release_ended()
                self._read_settings()
                if self._drive_watch:
                    self._drive_watch.tick()
                self._read_records()
                self.ram.sweep()
            except Exception as error:  # whatever it is: without this thread, no off switch would arrive
                self.counters.warn("errors.housekeeping", f"housekeeping failed: {error!r}")
            if housekeeping := self.housekeeping:
                if housekeeping.is_record_due():
                    housekeeping.record.request()
                if self.settings != before or refreshes % _REFRESHES_BETWEEN_CHORES == 1:
                    housekeeping.upkeep.request()

    def _read_settings(self) -> None:
        try:
            if self._folder:
                self.file_settings = file_values(self._folder.catalog.layout.root)
                self._follow(self._combine(self.file_settings))
        except (OSError, KVOffloadError) as error:
            self.counters.warn("errors.settings", f"the settings stay as they were: {error}")

    def _read_records(self) -> None:
        try:
            self.watch.check_folders()
            self.watch.refresh()
        except (OSError, KVOffloadError) as error:
            self.counters.warn("errors.records", f"nothing is served until the store's purges can be read: {error}")


def _prepare(pin: Pinner | None, segment: Segment, *, faults_in: bool) -> None:
    if pin or faults_in:
        memory_thread().submit(functools.partial(segment.memory.pin, pin) if pin else segment.memory.fault_in)


def _seconds_until(deadline: float | None, otherwise: float) -> float:
    return otherwise if deadline is None else max(0.0, deadline - time.monotonic())
