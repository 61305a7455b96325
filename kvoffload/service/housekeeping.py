"""A process's chores in its store's folder: the record of what it holds in RAM, its counts, and the size limit."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator

from kvoffload.errors import KVOffloadError
from kvoffload.policy.policy import Policy
from kvoffload.threads import Chore
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.learned import LearnedFile
from kvoffload.tiers.live import LiveFile, ServiceRecord
from kvoffload.tiers.measured import Speeds, write_speeds
from kvoffload.tiers.ram.tier import RamTier

_SECONDS_BETWEEN_SNAPSHOTS = 60.0
_log = logging.getLogger("kvoffload")


class Housekeeping:
    def __init__(self, folder: DiskTier, ram: RamTier, policies: Iterable[Policy]) -> None:
        self._learned = [LearnedFile(folder.catalog.layout, policy) for policy in policies]
        self._folder, self._ram, self._catalog = folder, ram, folder.catalog
        self._live = LiveFile(folder.catalog.layout)
        self._service: ServiceRecord | None = None
        self._published: tuple[int, ServiceRecord | None] = ram.version, None
        self._described: set[str] = set()
        self._is_closing = False
        self._snapshots_due_at = 0.0
        self.speeds: dict[str, Speeds] = {}  # by namespace, until they are written
        self.record, self.upkeep = Chore("record", self._publish), Chore("upkeep", self._keep_up)

    def is_record_due(self) -> bool:
        return self._catalog.writable and self._published != (self._ram.version, self._service)

    def announce(self, service: ServiceRecord) -> None:
        """Name the service in the record, so that commands find it."""
        if service != self._service:
            self._service = service
            self.record.request()

    def close(self, timeout: float) -> None:
        self._is_closing = True
        if self._catalog.writable:
            ends = self.record.request(), self.upkeep.request()
            all(ended.wait(timeout) for ended in ends)
        self.record.pool.close()
        self.upkeep.pool.close()

    def _publish(self) -> None:
        if self._is_closing:
            self._live.close()
        elif self.is_record_due():
            with self._counting_faults("errors.record", "cannot tell the store what is in RAM"):
                version, (record, namespaces) = self._ram.version, self._ram.describe()
                record.service = self._service
                self._live.publish(record)
                for namespace in namespaces:
                    if namespace.id not in self._described:
                        self._folder.describe(namespace)
                self._published, self._described = (version, record.service), {it.id for it in namespaces}

    def _keep_up(self) -> None:
        self._described = set()  # somebody may have deleted a namespace's file
        if self._folder.settings.mode == "on":
            with self._counting_faults("errors.records", "cannot note a purge that is dated in the future"):
                self._note_purges_ahead()
            with self._counting_faults("errors.records", "cannot write a snapshot of the pins and purges"):
                self._write_snapshots()
            with self._counting_faults("errors.index", "cannot update the index"):
                if self._folder.settings.disk_size and not self._is_closing:
                    self._folder.enforce_limits()
                    self._folder.keep_files_spare()
                self._folder.counters.persist(self._catalog, timeout=1.0)
                if speeds := {name: self.speeds.pop(name) for name in list(self.speeds)}:
                    write_speeds(self._catalog, speeds)
                for file in self._learned:
                    file.write(is_last=self._is_closing)
                self._catalog.records.pins.remove_expired()
        if self._is_closing:
            self._catalog.make_durable()

    def _write_snapshots(self) -> None:
        if self._is_closing or time.monotonic() >= self._snapshots_due_at:
            self._snapshots_due_at = time.monotonic() + _SECONDS_BETWEEN_SNAPSHOTS
            for folder in (self._catalog.records.pins, self._catalog.records.tombstones):
                folder.refresh(needs_records=not self._is_closing)  # now, and not in the lookup after the next purge
                folder.write_snapshots()

    def _note_purges_ahead(self) -> None:
        tombstones = self._catalog.records.tombstones
        if new := tombstones.note_ahead(dict.fromkeys(tombstones.ahead(), time.time_ns())):
            others = f", like {len(new) - 1} more" if len(new) > 1 else ""
            _log.warning("purge %s is dated in the future%s, so until then it counts from now", new[0][:12], others)

    @contextlib.contextmanager
    def _counting_faults(self, counter: str, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, KVOffloadError) as error:
            self._folder.counters.warn(counter, f"{what}: {error}")
