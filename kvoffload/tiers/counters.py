"""Counts of hits, misses and their reasons: this process's in memory, and the store's lifetime ones in a file."""

import contextlib
import logging
import threading
import time
from collections import Counter

import msgspec

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.tiers.disk.transactions import IndexedPacks
from kvoffload.units import MIB

_SECONDS_BETWEEN_WARNINGS = 60
_log = logging.getLogger("kvoffload")


class Counters:
    """Names are `family.reason`, such as `miss.timeout`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self.version = 0  # changes with any count
        self._persisted: Counter[str] = Counter()
        self._warned_at: dict[str, float] = {}
        self._lock, self._persisting = threading.Lock(), threading.Lock()

    def add(self, name: str, amount: int = 1) -> None:
        if amount:
            with self._lock:
                self._counts[name] += amount
                self.version += 1

    def warn(self, name: str, message: str) -> None:
        """Counts a fault, and logs it unless the same kind was logged within the last minute."""
        self.add(name)
        now = time.monotonic()
        if name not in self._warned_at or now - self._warned_at[name] > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[name] = now
            _log.warning("%s (%s)", message, name)

    def warn_once(self, name: str, message: str) -> None:
        """Counts and logs a lasting condition, the first time that this process meets it."""
        if self._warned_at.setdefault(name, now := time.monotonic()) is now:
            self.add(name)
            _log.warning("%s (%s)", message, name)

    def snapshot(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()

    def persist(self, catalog: IndexedPacks, timeout: float) -> None:
        """Adds what was counted since the last call to the store's lifetime counts."""
        if self.snapshot() != self._persisted:
            with catalog.write_lock.held(timeout=timeout), self._persisting:
                counts = self.snapshot()
                total = lifetime_counts(catalog.layout) + (counts - self._persisted)
                catalog.layout.replace_file(catalog.layout.counters, msgspec.json.encode(dict(total)), durable=False)
                self._persisted = counts


def lifetime_counts(layout: Layout) -> Counter[str]:
    """Return the counts of all processes that have used the store. They restart from zero if their file is lost."""
    with contextlib.suppress(OSError, DamageError, ValueError, msgspec.MsgspecError):
        return Counter(msgspec.json.decode(read_small_file(layout.counters, MIB), type=dict[str, int]))
    return Counter()
