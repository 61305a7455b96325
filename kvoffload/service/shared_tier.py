"""The shared tier of one process, and the thread that keeps it in touch with the fleet."""

import contextlib
import dataclasses
import logging
import shlex
import threading
import time

from kvoffload.errors import KVOffloadError
from kvoffload.service.downloads import Downloads
from kvoffload.service.fleet_chores import FleetChores
from kvoffload.service.saves import STALL_SECONDS, Saves
from kvoffload.settings import MODES, Settings
from kvoffload.threads import ThreadPool
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.shared import controls
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.lookups import Lookups
from kvoffload.tiers.shared.node import remembered
from kvoffload.tiers.shared.purges import FleetPurges
from kvoffload.tiers.shared.reading import Reader
from kvoffload.tiers.shared.tombstones import POLL_SECONDS
from kvoffload.tiers.shared.uploads import Uploads
from kvoffload.tiers.shared.writing import Writer
from kvoffload.tiers.tier import Searchable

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
        self.downloads = Downloads(disk, ram, local, saves, self.reader, self.is_up, self.uploads.confirm)
        self._in_touch_until = 0.0
        self._chores = FleetChores(disk, self.purges, self.reader, self._writer)
        self._pool, self._hearing = ThreadPool("shared-chores", 1), threading.Lock()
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
        for part in (self.uploads, self.downloads, self.lookups, self._pool, self.link):
            part.close()

    def _lacks_key(self) -> bool:
        return controls.lacks_key(self.purges.controls, self._disk.keyring)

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
            if not self._pool.backlog():
                self._pool.submit(self._do_chores)
            for hazard in self.link.storage.hazards() if is_first else ():
                _log.warning("the shared tier %s: %s; %s", self.link.url, *hazard)

    def _hear_of_purges(self) -> None:
        with self._hearing:
            was_known, stamp, began = bool(self.purges.listings), self.purges.stamp, time.monotonic()
            new = self.purges.refresh(may_stamp=self.may_write())
            self._has_met_tier, has_changed = True, was_known and (bool(new) or self.purges.stamp != stamp)
            if has_changed:
                self.uploads.forget_confirmed()
                self._writer.announced.clear()
            self._chores.note_poll(began, new, has_changed=has_changed)
            try:
                if new and self._catalog.writable:
                    self.purges.write_tombstones(new, were_served=was_known)
            except OSError as error:
                self._counters.warn("errors.purge", f"cannot copy a tombstone to the local store: {error}")

    def _do_chores(self, is_parting: bool = False) -> None:
        if self._closing.is_set() and not is_parting:
            return
        try:
            if is_parting:
                self._hear_of_purges()  # the last uploads may have come after a purge had deleted
            self._chores.run(is_parting=is_parting)
        except (OSError, KVOffloadError) as error:
            self._counters.warn("errors.shared_chores", f"cannot apply purges or report to the fleet: {error}")
