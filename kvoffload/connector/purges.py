"""Carries a purge of the store on into the engine's own prefix cache."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from kvoffload.errors import KVOffloadError
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.records import Purges, Records, Tombstone

POLL_SECONDS = 0.25
_log = logging.getLogger("kvoffload")

_ANY_UNKNOWN_PURGE = Tombstone({"origin": "unknown"}, 0)  # which may cover all, and surely covers nothing
EVERYTHING = Purges([Tombstone({}, 0)])


class PurgeWatch:
    """Reads the store's tombstones on a thread of its own, since the disk may hang."""

    def __init__(self, store: Path, barred_until: Callable[[], int]) -> None:
        """`barred_until` grows when the node may have missed one of the fleet's purges."""
        self._barred_until, self._seen_bar = barred_until, barred_until()
        self._tombstones = Records(Layout(store)).tombstones
        self._new: deque[Tombstone] = deque()
        self._closing = threading.Event()
        self._poll()
        self._new.clear()
        threading.Thread(target=self._run, name="kvoffload-purges", daemon=True).start()

    def take_new(self) -> Purges | None:
        if (bar := self._barred_until()) > self._seen_bar:
            self._seen_bar = bar
            self._new.append(_ANY_UNKNOWN_PURGE)
        return Purges(self._new.popleft() for _ in range(len(self._new))) if self._new else None

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        has_failed = False
        while not self._closing.wait(POLL_SECONDS):
            try:
                self._poll()
            except Exception:  # without this thread, no purge would reach the engine's own cache
                if not has_failed:
                    _log.exception("kvoffload could not read the store's purges. Later failures are not logged.")
                has_failed = True

    def _poll(self) -> None:
        with contextlib.suppress(OSError, KVOffloadError):  # the store reports its own faults
            self._new.extend(self._tombstones.take_new())
