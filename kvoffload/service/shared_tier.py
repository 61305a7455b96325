"""The shared tier of one process, and the thread that keeps it in touch with the fleet."""

import contextlib
import dataclasses
import functools
import logging
import shlex
import threading
import time

from kvoffload.errors import DamageError, KVOffloadError
from kvoffload.service.downloads import Downloads
from kvoffload.service.saves import STALL_SECONDS, Saves
from kvoffload.settings import MODES, Settings
from kvoffload.threads import ThreadPool
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.purging import blocks_of
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.shared import controls, hot, names, records, reports
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.lookups import Lookups
from kvoffload.tiers.shared.node import Control, NodeState, remembered
from kvoffload.tiers.shared.purges import FleetPurges
from kvoffload.tiers.shared.reading import Reader, head_bytes, read_entry
from kvoffload.tiers.shared.storage import DeniedError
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
        state, is_writer = remembered(disk.catalog.layout, url), disk.settings.mode == disk.settings.shared_mode == "on"
        self._has_met_tier = state is not None
        self.link = Link(url, disk.counters, create=is_writer, mount=state.mount if state else None)
        self.purges = FleetPurges(disk.catalog, self.link)
        self.reader = Reader(self.link, self.purges.cover, self.may_write, disk.keyring, lambda: disk.settings.ttl)
        self._writer = Writer(self.reader, lambda: disk.settings.compression)
        self.lookups = Lookups(disk, local, self.reader, self.is_up)
        self.uploads = Uploads(disk, ram, self._writer, self.is_up, self.may_write)
        self.downloads = Downloads(disk, local, saves, self.reader, self.is_up, self.uploads.confirm)
        self._in_touch_until = 0.0
        self._listing_answered = self._loss_swept_at = 0
        self._reported: tuple[int, set[str], float] | None = None  # after which listing, what it had applied, its ttl
        self._polled_at, self._late_uploads = 0.0, list[Entry]()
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
        return self._disk.settings.mode == self._disk.settings.shared_mode == self._fleet_mode() == "on"

    def restrict(self, own: Settings) -> tuple[Settings, Settings]:
        """Return a process's settings under the fleet's controls: those in force, and those for its disk."""
        has_met_tier = self._has_met_tier  # read first, since it is set after the controls
        settings = dataclasses.replace(own, mode=max(own.mode, self._fleet_mode(), key=MODES.index))
        url, counter = self.link.url, "errors.shared_encryption_key"
        if own.mode == "on" and self._lacks_key():
            self._counters.warn_once(
                counter,
                f"the shared tier {url} is encrypted and encryption_key_file is not set, so its KV misses and nothing "
                f"is saved. If it is meant to be plain: kvoffload config --shared {shlex.quote(url)} encrypted=false",
            )
        if settings.mode != "on" or not settings.disk_size or self._disk.keyring or has_met_tier:
            return settings, settings
        why = f"KV stays in RAM until the shared tier {url} says whether it must be encrypted"
        self._counters.warn_once("errors.shared_unreached", why)
        return settings, dataclasses.replace(settings, mode="read_only")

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

    def _lacks_key(self) -> bool:
        return controls.is_encrypted(self.purges.controls) and not self._disk.keyring

    def _fleet_mode(self) -> str:
        mode = controls.value_of(self.purges.controls, controls.MODE)
        return "read_only" if mode == "on" and self._lacks_key() else mode

    def _keep_in_touch(self) -> None:
        breaker, pause = self.link.breaker, _FIRST_PAUSE_SECONDS
        while not self._closing.is_set():
            try:
                self._check()
            except Exception as error:  # whatever it is: without this thread, no purge would arrive
                held = "" if self.purges.listings else "; older local blocks wait until its purges can be read"
                breaker.trip(f"{error}{held}")
            self._checked.set()
            if breaker.tripped.wait(POLL_SECONDS):
                self.purges.distrust_stamp()
                self._closing.wait(pause)
                pause = min(2 * pause, POLL_SECONDS)
            else:
                pause = _FIRST_PAUSE_SECONDS

    def _check(self) -> None:
        self.link.storage.ttl = self._disk.settings.ttl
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
            was_known, stamp, began = bool(self.purges.listings), self.purges.stamp, time.monotonic()
            new = self.purges.refresh(may_stamp=self.may_write())
            # A purge lists the tier after it has changed the stamp, so it finds all that was there at the last poll.
            self._late_uploads += self._writer.uploaded_since(self._polled_at) if new else ()
            self._polled_at, self._has_met_tier = began, True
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
            self._may_be_emptied = False

    def _do_chores(self, is_parting: bool = False) -> None:
        if self._closing.is_set() and not is_parting:
            return
        try:
            if is_parting:
                self._hear_of_purges()  # the last uploads may have come after a purge had deleted
            with self._doing_chores:
                listing = self.purges.listings
                self._take_back_uploads()
                state = self._apply_purges() if self._catalog.writable else self.purges.node.state()
                if listing != self._listing_answered:
                    with self._if_permitted():
                        self._put_back()
                    self._listing_answered = listing
                self._report(listing, state)
                if self.may_write():
                    self._restore_records()
                    self._publish_hottest(state, is_parting)
        except (OSError, KVOffloadError) as error:
            self._counters.warn("errors.shared_chores", f"cannot apply purges or report to the fleet: {error}")

    def _if_permitted(self) -> contextlib.AbstractContextManager[None]:
        """A node that uploads nothing may have credentials that only read."""
        return contextlib.suppress(*(() if self.may_write() else (DeniedError,)))

    def _put_back(self) -> None:
        """Write the tombstones and controls that the tier lacks, which a node that is down has yet to read."""
        if lost := self.purges.lost:
            records.add_tombstones(self.link, lost.values())
        wanted = self.purges.controls
        if self._disk.keyring and self.may_write():
            wanted = {controls.ENCRYPTED: Control("true"), **wanted}
        controls.put_back(self.link, wanted)

    def _take_back_uploads(self) -> None:
        """Delete what this process uploaded too late for a purge to find it. The rest is the purge's to delete."""
        while self._late_uploads:
            if self.purges.summary.cover((entry := self._late_uploads[0]).header):
                self.reader.remove(entry)
            del self._late_uploads[0]

    def _apply_purges(self) -> NodeState:
        known, state, loss = dict(self.purges.tombstones), self.purges.node.edit(), self.purges.loss_noticed_at
        if (pending := known.keys() - state.applied) or loss != self._loss_swept_at:
            self.purges.write_tombstones(list(known.values()), were_served=False)
            if not self._catalog.is_whole():
                return state
            since = min((known[name].purged_at for name in pending), default=loss) - LATE_UPLOAD_NS
            self._take_back(self.purges.sweep(functools.partial(self._take_back_late, since)))
            if not self._catalog.stuck_bytes:
                state, self._loss_swept_at = self.purges.node.edit(lambda state: state.applied.update(known)), loss
        return state

    def _take_back_late(self, since: int, purged: list[Entry]) -> None:
        """A process of this node may have uploaded these after the purge, and died before it heard of that."""

        def remove(name: str) -> None:
            with contextlib.suppress(DamageError):
                found = self.link.read(name, 0, head_bytes())
                if found and self.purges.summary.cover((entry := read_entry(self.link, name, found)).header):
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

    def _report(self, listing: int, state: NodeState) -> None:
        """Report after each listing, which has checked that the tier still had the report before."""
        applied, ttl = state.applied, self._disk.settings.ttl
        if self._reported == (listing, applied, ttl):
            return
        if not self._catalog.writable:  # it deletes nothing, so it is done only if it holds nothing purged
            known, cover = set(self.purges.tombstones), self.purges.summary.cover
            if known - applied and not any(cover(entry.header) for entry in self._catalog.entries()):
                applied = known
        with self._if_permitted():
            uploads = self._disk.settings.shared_mode == "on" and self._catalog.writable and not self._lacks_key()
            if not reports.send(self.link, self._catalog, self.purges.node, applied, uploads=uploads, ttl=ttl):
                return
        self._reported = (listing, state.applied, ttl)

    def _publish_hottest(self, state: NodeState, is_parting: bool) -> None:
        is_due = not 0 <= time.time() - state.published_at < PUBLISH_SECONDS
        # An empty store has nothing to tell yet, and is asked again at the next check.
        if (is_due or is_parting) and (runs := hot.hottest(self._catalog)):
            hot.publish(self.link, state.id, runs)
            self.purges.node.edit(lambda state: setattr(state, "published_at", time.time()))
