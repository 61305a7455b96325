"""A store with 5,000 pins, tenants and tombstones beside one with 10 of each: `python -m benchmarks.records`.

Both hold 6,000 prompts. Target: no cost grows by more than half. Two costs that a process pays once are known to: its
first eviction passes the packs that are pinned, and it looks at each tombstone's file if it starts after a purge and
before any writer has renewed the snapshots.
"""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

import kvoffload as kv
from benchmarks import stores
from benchmarks.measure import Report, interleaved, ratios
from kvoffload.keys import tenant_digest
from kvoffload.maintenance.purge import apply_purge
from kvoffload.tiers.opening import open_existing
from kvoffload.tiers.records import Pin, Tombstone

FEW, MANY, BLOCKS, CALLS = 10, 5000, 16, 20
SETTINGS = {"ram_size": "8MiB", "compression": "off", "tenant_share": "50%", "min_free": 0}
DATA = stores.payload(BLOCKS)


class Subject:
    """A full store that one `Store` uses, while its pins and tombstones are changed as by a command."""

    def __init__(self, path: Path, count: int) -> None:
        self._path, self._count, self._new, self._pinned = path, count, itertools.count(MANY + 1000), []
        with kv.Store(path, **SETTINGS | {"ram_size": 0}) as store:
            for number in range(MANY + 1000):  # the last thousand are never pinned, and make room for new ones
                store.save(self._prompt(number), DATA)
                if number % 500 == 0:
                    store.flush()
        for number in range(count):
            for folder, record in (("pins", Pin.of(self._prompt(number))), ("tombstones", _tombstone(number))):
                (path / folder / f"{record.id}.json").write_bytes(msgspec.json.encode(record))
        self._catalog = open_existing(path, writable=True)
        full = self._catalog.read(lambda tables: tables.totals.disk_bytes) + self._catalog.overhead_bytes()
        self._store = kv.Store(path, disk_size=full + 2**26, **SETTINGS)
        self._known, self._full, self._to_purge = self._prompt(0), full, itertools.count(1)

    def lookup(self) -> float:
        started = time.perf_counter()
        if self._store.lookup(self._known) != BLOCKS:
            raise RuntimeError("a pinned prompt is gone")
        return time.perf_counter() - started

    def save(self) -> float:
        chain, started = self._prompt(next(self._new)), time.perf_counter()
        self._store.save(chain, DATA)
        if not self._store.flush():
            raise RuntimeError(f"a save was dropped: {self._store.counters.snapshot()}")
        return time.perf_counter() - started

    def lookup_after_a_purge(self) -> float:
        self._catalog.records.tombstones.add(_tombstone(next(self._new)))
        return self.lookup()

    def save_after_a_pin(self) -> float:
        self._pinned.append(pin := Pin.of(self._prompt(next(self._new))))
        self._catalog.records.pins.add(pin)
        return self.save()

    def save_after_an_unpin(self) -> float:
        self._catalog.records.pins.remove(self._pinned.pop().id)
        return self.save()

    def open(self) -> float:
        started = time.perf_counter()
        with kv.Store(self._path, mode="read_only", **SETTINGS) as store:
            store.lookup(self._known)
            return time.perf_counter() - started

    def open_to_save(self, room: int = 2**26) -> float:
        chain, started = self._prompt(next(self._new)), time.perf_counter()
        with kv.Store(self._path, disk_size=self._full + room, **SETTINGS) as store:
            store.save(chain, DATA)
        return time.perf_counter() - started

    def open_after_a_purge(self) -> float:
        self._catalog.records.tombstones.add(_tombstone(next(self._new)))
        return self.open()

    def purge(self) -> float:
        """Purge one stored prompt, which is pinned."""
        root, started = self._prompt(next(self._to_purge)).hashes[0], time.perf_counter()
        with contextlib.closing(open_existing(self._path, writable=True)) as catalog:
            if not apply_purge(catalog, [{"root": root.hex()}]).pins:
                raise RuntimeError("the purge found no pin")
            return time.perf_counter() - started

    def begin_evicting(self) -> None:
        self._store.close()
        self._store = kv.Store(self._path, disk_size=self._full, **SETTINGS)

    def stop(self) -> None:
        time.sleep(0.1)  # no snapshot is taken within a tick of a change
        self._store.close()
        if not self._store.counters.snapshot()["evicted_blocks.size"]:
            raise RuntimeError("nothing was evicted")

    def _prompt(self, number: int) -> kv.Chain:
        tokens = [number, *range(BLOCKS * stores.BLOCK_TOKENS - 1)]
        return stores.NAMESPACE.chain(tokens, cache_salt=f"tenant {number % self._count}")


def _tombstone(number: int) -> Tombstone:
    return Tombstone({"tenant": tenant_digest(f"departed {number}")}, time.time_ns())


def main() -> None:
    report = Report()

    def compare(name: str, call: Callable[[Subject], float], calls: int = CALLS) -> None:
        def mean(subject: Subject) -> Callable[[], float]:
            return lambda: 1000 * sum(call(subject) for _ in range(calls)) / calls

        times = interleaved({"few": mean(few), "many": mean(many)}, rounds=5)
        report.figure(f"{name}, with {FEW} of each", times["few"], "ms")
        report.ratio(f"Growth of {name}", ratios(times["many"], times["few"]), at_most=1.5)

    with tempfile.TemporaryDirectory() as folder:
        few, many = (Subject(Path(folder, str(count)), count) for count in (FEW, MANY))
        compare("a lookup", Subject.lookup)
        compare("a save", Subject.save)
        few.begin_evicting()
        many.begin_evicting()
        compare("a save that evicts", Subject.save)
        compare("the first lookup after a purge", Subject.lookup_after_a_purge, 5)
        compare("the first eviction after a pin", Subject.save_after_a_pin, 5)
        compare("the first eviction after an unpin", Subject.save_after_an_unpin, 5)
        few.stop()
        many.stop()
        compare("opening and a first lookup", Subject.open, 5)
        compare("opening, a first eviction and closing", lambda it: it.open_to_save(0), 2)
        compare("opening, a first save and closing", Subject.open_to_save, 5)
        compare("the purge command", Subject.purge, 1)
        compare("opening right after a purge", Subject.open_after_a_purge, 1)
    report.finish()


if __name__ == "__main__":
    main()
