"""A node's work after each poll of the shared tier: it applies purges, puts lost records back, and reports."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Sequence

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.purging import blocks_of
from kvoffload.tiers.records import Tombstone
from kvoffload.tiers.shared import controls, hot, names, records, reports
from kvoffload.tiers.shared.node import Control, NodeState
from kvoffload.tiers.shared.purges import FleetPurges
from kvoffload.tiers.shared.reading import Reader, head_bytes, read_entry
from kvoffload.tiers.shared.storage import DeniedError
from kvoffload.tiers.shared.tombstones import LATE_UPLOAD_NS
from kvoffload.tiers.shared.writing import Writer

PUBLISH_SECONDS = 600.0


class FleetChores:
    def __init__(self, disk: DiskTier, purges: FleetPurges, reader: Reader, writer: Writer) -> None:
        self._disk, self._catalog, self._purges = disk, disk.catalog, purges
        self._link, self._reader, self._writer, self._may_write = reader.link, reader, writer, reader.may_write
        self._listing_answered = self._loss_swept_at = 0
        self._reported: tuple[int, set[str], float] | None = None  # after which listing, what it had applied, its ttl
        self._polled_at, self._late_uploads = 0.0, list[Entry]()
        self._known_at_start: set[str] = set()  # tombstones
        self._may_be_emptied, self._running = False, threading.Lock()

    def note_poll(self, began: float, new: Sequence[Tombstone], *, has_changed: bool) -> None:
        """Hear of a poll: when it began, the tombstones that it brought, and whether the tier's stamp had changed."""
        if not self._polled_at:
            self._known_at_start = set(self._purges.tombstones)
        # A purge lists the tier after it has changed the stamp, so it finds all that was there at the last poll.
        self._late_uploads += self._writer.uploaded_since(self._polled_at) if new else ()
        self._polled_at = began
        self._may_be_emptied |= has_changed

    def run(self, *, is_parting: bool) -> None:
        with self._running:
            listing = self._purges.listings
            self._take_back_uploads()
            state = self._apply_purges() if self._catalog.writable else self._purges.node.state()
            if listing != self._listing_answered:
                with self._if_permitted():
                    self._put_back()
                self._listing_answered = listing
            self._report(listing, state)
            if self._may_write():
                self._restore_records()
                self._publish_hottest(state, is_parting)

    def _restore_records(self) -> None:
        """Write this node's records again after the tier was emptied, so that a purge finds it and its models."""
        if self._may_be_emptied:
            for namespace in self._writer.namespaces.values():
                self._writer.announce(namespace)
            self._may_be_emptied = False

    def _if_permitted(self) -> contextlib.AbstractContextManager[None]:
        """A node that uploads nothing may have credentials that only read."""
        return contextlib.suppress(*(() if self._may_write() else (DeniedError,)))

    def _put_back(self) -> None:
        """Write the tombstones and controls that the tier lacks, which a node that is down has yet to read."""
        if lost := self._purges.lost:
            records.add_tombstones(self._link, lost.values())
        wanted = self._purges.controls
        if self._disk.keyring and self._may_write():
            wanted = {controls.ENCRYPTED: Control("true"), **wanted}
        controls.put_back(self._link, wanted)

    def _take_back_uploads(self) -> None:
        """Delete what this process uploaded too late for a purge to find it. The rest is the purge's to delete."""
        while self._late_uploads:
            if self._purges.summary.cover((entry := self._late_uploads[0]).header):
                self._reader.remove(entry)
            del self._late_uploads[0]

    def _apply_purges(self) -> NodeState:
        known, state, loss = dict(self._purges.tombstones), self._purges.node.edit(), self._purges.loss_noticed_at
        if (pending := known.keys() - state.applied) or loss != self._loss_swept_at:
            self._purges.write_tombstones(list(known.values()), were_served=False)
            if not self._catalog.is_whole():
                return state
            # For a purge that came while it ran, a process knows what it has uploaded.
            missed = [known[name].purged_at for name in pending & self._known_at_start]
            since = min(missed, default=math.inf) - LATE_UPLOAD_NS
            self._take_back(self._purges.sweep(functools.partial(self._take_back_late, since)))
            if not self._catalog.stuck_bytes:
                state, self._loss_swept_at = self._purges.node.edit(lambda state: state.applied.update(known)), loss
        return state

    def _take_back_late(self, since: float, purged: list[Entry]) -> None:
        """A process of this node may have uploaded these after the purge, and died before it heard of that."""

        def remove(name: str) -> None:
            with contextlib.suppress(DamageError):
                found = self._link.read(name, 0, head_bytes())
                if found and self._purges.summary.cover((entry := read_entry(self._link, name, found)).header):
                    self._reader.remove(entry)

        headers = [it.header for it in purged if it.header.created_at >= since]
        if self._may_write():
            for name in (name for header in headers for name in names.packs_within(header)):
                remove(name)

    def _take_back(self, descendants: list[Entry]) -> None:
        """Delete what this node uploaded on top of a purged origin, which no tombstone covers."""
        tainted = blocks_of(descendants)
        for entry in self._reader.seen.values() if tainted and self._may_write() else ():
            if (entry.header.namespace, entry.header.hash_at(0)) in tainted:
                self._reader.remove(entry)

    def _report(self, listing: int, state: NodeState) -> None:
        """Report after each listing, which has checked that the tier still had the report before."""
        applied, ttl = state.applied, self._disk.settings.ttl
        if self._reported == (listing, applied, ttl):
            return
        if not self._catalog.writable:  # it deletes nothing, so it is done only if it holds nothing purged
            known, cover = set(self._purges.tombstones), self._purges.summary.cover
            if known - applied and not any(cover(entry.header) for entry in self._catalog.entries()):
                applied = known
        with self._if_permitted():
            uploads = self._disk.settings.shared_mode == "on" and self._catalog.writable
            uploads = uploads and not controls.lacks_key(self._purges.controls, self._disk.keyring)
            if not reports.send(self._link, self._catalog, self._purges.node, applied, uploads=uploads, ttl=ttl):
                return
        self._reported = (listing, state.applied, ttl)

    def _publish_hottest(self, state: NodeState, is_parting: bool) -> None:
        is_due = not 0 <= time.time() - state.published_at < PUBLISH_SECONDS
        # An empty store has nothing to tell yet, and is asked again at the next check.
        if (is_due or is_parting) and (runs := hot.hottest(self._catalog)):
            hot.publish(self._link, state.id, runs)
            self._purges.node.edit(lambda state: setattr(state, "published_at", time.time()))
