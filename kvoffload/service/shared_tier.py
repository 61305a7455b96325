"""The shared tier of one process, and the thread that keeps it in touch with the fleet."""

import contextlib
import functools
import logging
import socket
import threading
import time

import msgspec

from kvoffload.errors import DamageError, KVOffloadError
from kvoffload.service.downloads import Downloads
from kvoffload.service.saves import STALL_SECONDS, Saves
from kvoffload.threads import ThreadPool
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.purging import blocks_of
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.shared import hot, names, records
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.lookups import Lookups
from kvoffload.tiers.shared.node import NodeState, edit_state, remembered_mount
from kvoffload.tiers.shared.purges import FleetPurges
from kvoffload.tiers.shared.reading import Reader, head_bytes, read_entry
from kvoffload.tiers.shared.tombstones import LATE_UPLOAD_NS, POLL_SECONDS
from kvoffload.tiers.shared.uploads import Uploads
from kvoffload.tiers.shared.writing import Writer
from kvoffload.tiers.tier import Searchable

PUBLISH_SECONDS = 600.0
OPENING_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 1.0
_OUT_OF_TOUCH_SECONDS = 60.0
_PARTING_SECONDS = 5.0
_log = logging.getLogger("kvoffload")


class SharedTier:
    def __init__(self, url: str, disk: DiskTier, local: Searchable, ram: RamTier, saves: Saves) -> None:
        """`disk` is the store's folder, whether or not this process keeps blocks there."""
        self._disk, self._catalog, self._counters = disk, disk.catalog, disk.counters
        self.link = Link(url, disk.counters, create=self.may_write(), mount=remembered_mount(disk.catalog.layout, url))
        self.purges = FleetPurges(disk.catalog, self.link)
        self.reader = Reader(self.link, self.purges.cover, self.may_write, disk.keyring)
        self._writer = Writer(self.reader, lambda: disk.settings.compression)
        self.lookups = Lookups(disk, local, self.reader, self.is_up)
        self.uploads = Uploads(disk, ram, self._writer, self.is_up, self.may_write)
        self.downloads = Downloads(disk, local, saves, self.reader, self.is_up, self.uploads.confirm)
        self._in_touch_until = 0.0
        self._reported: set[str] | None = None
        self._report_again_at = 0.0
        self._chores, self._doing_chores = ThreadPool("shared-chores", 1), threading.Lock()
        self._hearing, self._may_be_emptied = threading.Lock(), False
        self._checked, self._closing = threading.Event(), threading.Event()
        disk.bars = self.purges.bars
        threading.Thread(target=self._keep_in_touch, name="kvoffload-shared", daemon=True).start()
        if not self._checked.wait(min(OPENING_SECONDS, max(1.0, disk.settings.load_timeout))):
            self.link.breaker.trip("it does not answer in time")

    def is_up(self) -> bool:
        return not self.link.breaker.tripped.is_set() and time.monotonic() < self._in_touch_until

    def may_write(self) -> bool:
        return self._disk.settings.mode == self._disk.settings.shared_mode == "on"

    def flush(self, deadline: float | None) -> None:
        self.uploads.flush(deadline, min(STALL_SECONDS, max(_PARTING_SECONDS, self._disk.settings.load_timeout)))

    def close(self, deadline: float) -> None:
        self.uploads.flush(deadline, STALL_SECONDS)
        self._closing.set()
        if self.is_up():
            with contextlib.suppress(TimeoutError):
                self.link.each(self._do_chores, [True], min(deadline, time.monotonic() + _PARTING_SECONDS))
        self._in_touch_until = 0.0
        self.link.breaker.tripped.set()  # which wakes the thread
        for part in (self.uploads, self.downloads, self.lookups, self._chores, self.link):
            part.close()

    def _keep_in_touch(self) -> None:
        breaker, pause = self.link.breaker, _FIRST_PAUSE_SECONDS
        while not self._closing.is_set():
            try:
                self._check()
            except Exception as error:  # whatever it is: without this thread, no purge would arrive
                held = "" if self.purges.is_known else "; older local blocks wait until its purges can be read"
                breaker.trip(f"{error}{held}")
            self._checked.set()
            if breaker.tripped.wait(POLL_SECONDS):
                self._closing.wait(pause)
                pause = min(2 * pause, POLL_SECONDS)
            else:
                pause = _FIRST_PAUSE_SECONDS

    def _check(self) -> None:
        self._hear_of_purges()
        if not self._closing.is_set():
            is_first = not self._in_touch_until
            self._in_touch_until = time.monotonic() + _OUT_OF_TOUCH_SECONDS
            self.link.breaker.reset()
            self.uploads.resume()
            if not self._chores.backlog():
                self._chores.submit(self._do_chores)
            for hazard in self.link.storage.hazards() if is_first else ():
                _log.warning("the shared tier %s: %s; %s", self.link.url, *hazard)

    def _hear_of_purges(self) -> None:
        with self._hearing:
            was_known, stamp = self.purges.is_known, self.purges.stamp
            new = self.purges.refresh(may_stamp=self.may_write())
            if new or (was_known and self.purges.stamp != stamp):
                self.uploads.forget_confirmed()
                self._writer.announced.clear()
                self._may_be_emptied = was_known
            try:
                if new and self._catalog.writable:
                    self.purges.write_tombstones(new, were_served=was_known)
            except OSError as error:
                self._counters.warn("errors.purge", f"cannot copy a tombstone to the local store: {error}")

    def _restore_records(self) -> None:
        """Write this node's records again after the tier was emptied, so that a purge finds it and its models."""
        if self._may_be_emptied:
            for namespace in self._writer.namespaces.values():
                self._writer.announce(namespace)
            self._may_be_emptied, self._report_again_at = False, 0.0

    def _do_chores(self, is_parting: bool = False) -> None:
        if not self._catalog.writable or (self._closing.is_set() and not is_parting):
            return
        try:
            if is_parting:
                self._hear_of_purges()  # the last uploads may have come after a purge had deleted
            with self._doing_chores:
                state = self._apply_purges()
                if self.may_write():
                    self._restore_records()
                    self._report(state, is_parting)
        except (OSError, KVOffloadError) as error:
            self._counters.warn("errors.shared_chores", f"cannot apply purges or report to the fleet: {error}")

    def _apply_purges(self) -> NodeState:
        known, state = dict(self.purges.tombstones), edit_state(self._catalog, self.link)
        if self.may_write():
            # A node that had not heard of a purge may have uploaded after it had deleted.
            for entry in self.reader.seen.values() if known.keys() != self._reported else ():
                if self.purges.bars(entry.header):
                    self.reader.remove(entry)
            # A bucket's expiry rule may take tombstones too, which a node that is down has yet to read.
            held = self._catalog.records.tombstones.all()
            if lost := [held[name] for name in state.applied if name in held and name not in self.purges.listed]:
                records.add_tombstones(self.link, lost)
        if known.keys() - state.applied:
            self.purges.write_tombstones(list(known.values()), were_served=False)
            if not self._catalog.is_whole():
                return state
            since = min(known[name].purged_at for name in known.keys() - state.applied) - LATE_UPLOAD_NS
            self._take_back(self.purges.sweep(functools.partial(self._take_back_late, since)))
            if not self._catalog.stuck_bytes:
                state = edit_state(self._catalog, self.link, lambda state: state.applied.update(known))
        return state

    def _take_back_late(self, since: int, purged: list[Entry]) -> None:
        """A process of this node may have uploaded these after the purge, and died before it heard of that."""

        def remove(name: str) -> None:
            with contextlib.suppress(DamageError):
                found = self.link.read(name, 0, head_bytes())
                if found and self.purges.bars((entry := read_entry(self.link, name, found)).header):
                    self.reader.remove(entry)

        headers = [it.header for it in purged if it.header.created_at >= since]
        # A process that was running all along knows what it has uploaded.
        if self.may_write() and self._reported is None:
            for name in (name for header in headers for name in names.packs_within(header)):
                remove(name)

    def _take_back(self, descendants: list[Entry]) -> None:
        """Delete what this node uploaded on top of a purged origin, which no tombstone covers."""
        tainted = blocks_of(descendants)
        for entry in self.reader.seen.values() if tainted and self.may_write() else ():
            if (entry.header.namespace, entry.header.hash_at(0)) in tainted:
                self.reader.remove(entry)

    def _report(self, state: NodeState, is_parting: bool) -> None:
        if time.monotonic() >= self._report_again_at or state.applied != self._reported:
            report = records.NodeReport(socket.gethostname(), str(self._catalog.layout.root), sorted(state.applied))
            self.link.replace(names.record(names.NODES, state.id), msgspec.json.encode(report))
            self._reported, self._report_again_at = state.applied, time.monotonic() + PUBLISH_SECONDS
        is_due = not 0 <= time.time() - state.published_at < PUBLISH_SECONDS
        # An empty store has nothing to tell yet, and is asked again at the next check.
        if (is_due or is_parting) and (runs := hot.hottest(self._catalog)):
            hot.publish(self.link, state.id, runs)
            edit_state(self._catalog, self.link, lambda state: setattr(state, "published_at", time.time()))
