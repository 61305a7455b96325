"""Four engines and a gc loop on one store, under kill -9, damage and bad neighbours: `python -m tests.stress.soak`.

Each engine saves and loads prompts that branch off a few heads, checks every loaded byte, and logs each save that it
has flushed. Damage to a pack is logged before it is done. In the first half the store is small, so it evicts all the
time; in the second it never has to, so that every flushed block must be there at the end unless damage explains it.

Between kills, a process is stopped for a while, the index is lost or unsealed, the settings file is spoilt and mended,
and a tenant is purged from a clock that is off. One engine in eight has a clock that is ahead, and engines fork.
Prompts that share a head can displace each other if the index is lost between their saves, so those are counted apart.
"""

import argparse
import contextlib
import faulthandler
import json
import logging
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import kvoffload as kv
from kvoffload.client.store import Store  # noqa: F401  (imported once, before the forks)
from kvoffload.maintenance.gc import apply_gc, plan_gc
from kvoffload.maintenance.verify import repair, verify
from kvoffload.settings import Settings
from kvoffload.tiers.disk.files import PackFiles
from kvoffload.tiers.disk.layout import Layout
from tests.tiers import kit

ENGINES = 4
BATCH = 8  # saves for each flush
HANG_SECONDS = 60
HANG_SECONDS_PER_PACK = 0.001  # more, for commands that may rebuild the index and then read all of it
DAY_NS = 86400 * 10**9
SMALL_LIMIT = 16 << 20
NS = kit.namespace(block_bytes=4096)
LOST = {"flushed": "lost_blocks", "flushed_amid_loss": "displaced_blocks"}


def prompt_of(number):
    """Four prompts in a row share their head."""
    rng = random.Random(number)
    return kit.chain((number // 4, rng.randint(1, 6)), (number, rng.randint(1, 6)), ns=NS)


def engine(path, log, seed):
    rng = random.Random(seed)
    if seed % 8 == 0:
        set_clock_off(DAY_NS)
    with open_when_mended(path, ram_size=rng.choice([0, "1MiB"]), compression=rng.choice(["off", "zstd"])) as store:
        for number in range(seed * 1000, (seed + 1) * 1000):
            signal.alarm(HANG_SECONDS)
            if number % BATCH == 0:
                losses = tally(path, "losses")
            store.save(prompt_of(number), kit.kv_for(prompt_of(number)))
            if number % BATCH < BATCH - 1:
                continue
            is_flushed = store.flush()
            event = b"flushed_amid_loss" if losses % 2 or losses != tally(path, "losses") else b"flushed"
            flushed = b"".join(b"%s %d\n" % (event, it) for it in range(number - BATCH + 1, number + 1))
            os.write(log, flushed if is_flushed else b"dropped 1\n")
            earlier = max(0, seed - rng.randrange(8)) * 1000 + rng.randrange(20)
            os.write(log, b"loaded %d\n" % kit.load(store, prompt_of(rng.choice([number, earlier]))))
            if number % 16 == BATCH - 1:
                check_purges(store, log)
            if number % 64 == BATCH - 1:
                store.save(prompt_of(number), kit.kv_for(prompt_of(number)))  # so that a thread is in the index
                assert kit.join(kit.fork(signal.alarm, HANG_SECONDS)) == 0
                os.write(log, b"forks 1\n")


def tally(path, name):
    """A count that the parent keeps as a file's size. That of losses is odd while the index is being lost."""
    return (path.parent / name).stat().st_size


def set_command_alarm(path):
    signal.alarm(int(HANG_SECONDS + HANG_SECONDS_PER_PACK * len(PackFiles(Layout(path)).ids())))


def set_clock_off(error_ns):
    time.time_ns = lambda real=time.time_ns: real() + error_ns


def open_when_mended(path, **settings):
    while True:
        with contextlib.suppress(kv.InputError):
            return kit.open_store(path, **settings)
        time.sleep(0.05)


def secret_of(tenant):
    return kit.chain((0, 3), ns=NS, cache_salt=f"tenant {tenant}")


def check_purges(store, log):
    """Each tenant's prompt is stored once, before its purge."""
    if purged := tally(store.path, "purged"):
        os.write(log, b"purged_but_served %d\n" % kit.load(store, secret_of(purged - 1)))


def purger(path, tenant, error_ns):
    set_command_alarm(path)
    with kit.open_store(path) as store:
        kit.wait_for(lambda: kit.save(store, secret_of(tenant)))
    set_clock_off(error_ns)
    kit.purge_tenant(path, f"tenant {tenant}")


def collector(path, log, seed):
    while True:
        set_command_alarm(path)
        started = time.monotonic()
        with kit.catalog_of(path, writable=True) as catalog, contextlib.suppress(kv.StoreError):
            apply_gc(catalog, plan_gc(catalog, Settings()))
            os.write(log, b"gc_runs 1\n")
        signal.alarm(0)
        time.sleep(max(0.2, 4 * (time.monotonic() - started)))


class Soak:
    def __init__(self, folder, seed, disk_size):
        self.path, self.rng, self.counts = folder / "store", random.Random(seed), Counter()
        self.log_path, self.files = folder / "log", PackFiles(Layout(self.path))
        folder.mkdir()
        (folder / "purged").touch()
        (folder / "losses").touch()
        self.log = os.open(self.log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.damaged_hashes, self.damaged_packs, self.started = set(), set(), 0
        kit.open_store(self.path, disk_size=disk_size).close()
        self.processes = [self.start(place) for place in range(ENGINES + 1)]

    def start(self, place):
        self.started += 1
        return kit.fork(engine if place < ENGINES else collector, self.path, self.log, self.started)

    def kill(self, place):
        os.kill(self.processes[place], signal.SIGKILL)
        outcomes = {-signal.SIGKILL: "kills", -signal.SIGALRM: "hangs", 0: "finished"}
        self.counts[outcomes.get(kit.join(self.processes[place]), "wrong_bytes_or_crashes")] += 1

    def damage(self, goal):
        """Damages packs until `goal` have been, and spares half of all so that there is something to lose."""
        deadline = time.monotonic() + HANG_SECONDS
        while self.counts["damaged_files"] < goal:
            assert time.monotonic() < deadline, "the engines have stopped writing"
            fresh = [name for name in self.files.ids() if name < "8" and name not in self.damaged_packs]
            for name in fresh[: goal - self.counts["damaged_files"]]:
                self.damaged_packs.add(name)
                with contextlib.suppress(FileNotFoundError, ValueError, IndexError):  # evicted meanwhile
                    self.damage_pack(name, fresh[-1])
                    self.counts["damaged_files"] += 1
            time.sleep(0.02 + len(self.damaged_packs) / 200_000)  # listing a large store takes a while

    def damage_pack(self, name, other):
        header, _, _, size = self.files.read_head(name)
        self.damaged_hashes.update(map(header.hash_at, range(header.blocks)))
        path, kind = self.files.path(name), self.rng.randrange(4)
        if kind == 0:
            path.unlink()
        elif kind == 1:
            os.truncate(path, self.rng.randrange(size))
        elif kind == 2 and other != name:
            with open(path, "r+b") as file:
                file.write(self.files.path(other).read_bytes())
        else:
            kit.flip(path, self.rng.randrange(size))

    def lose_index(self):
        # Never cut: a process that is reading the file that instant would die.
        self.raise_tally("losses")
        with contextlib.suppress(FileNotFoundError):
            self.rng.choice([os.unlink, os.utime])(self.path / "index" / "data.mdb")
            self.counts["lost_indexes"] += 1
        self.raise_tally("losses")

    def raise_tally(self, name):
        os.truncate(self.path.parent / name, tally(self.path, name) + 1)

    def stop_a_process(self):
        """One stop in eight outlasts a writer's patience with a reader."""
        process = self.rng.choice(self.processes)
        os.kill(process, signal.SIGSTOP)
        time.sleep(6 if self.counts["stops"] % 8 == 7 else 0.3)
        os.kill(process, signal.SIGCONT)
        self.counts["stops"] += 1

    def spoil_settings(self):
        text = (file := self.path / "kvoffload.toml").read_bytes()
        Layout(self.path).replace_file(file, b"disk_size = [" * 200, durable=False)
        time.sleep(0.3)
        Layout(self.path).replace_file(file, text, durable=False)
        self.counts["spoilt_settings"] += 1

    def purge(self):
        error_ns = self.rng.choice([0, DAY_NS, -DAY_NS])
        self.counts["failed_purges"] += kit.join(kit.fork(purger, self.path, self.counts["purges"], error_ns)) != 0
        self.counts["purges"] += 1
        self.raise_tally("purged")

    def run(self, kills, files, limit):
        while self.counts["kills"] < kills:
            time.sleep(self.rng.uniform(0, 0.1))
            self.damage(files * (self.counts["kills"] + 1) // kills)
            place = self.rng.randrange(ENGINES + 1)
            self.kill(place)
            self.processes[place] = self.start(place)
            faults = {0: self.lose_index, 3: self.purge, 5: self.stop_a_process, 8: self.spoil_settings}
            if fault := faults.get(self.counts["kills"] % 25):
                fault()
            if self.counts["kills"] % 100 == 0:
                print(time.strftime("%X"), dict(self.counts), file=sys.stderr, flush=True)
            if limit:
                self.counts["over_the_limit"] += kit.allocated(self.path) > 1.1 * limit + ENGINES * limit / 16

    def finish(self, check_losses):
        with kit.catalog_of(self.path, writable=True) as catalog:
            repair(catalog, verify(catalog))
            self.counts["damage_after_repair"] += len(verify(catalog).damage)
        with kit.open_store(self.path) as store:
            for event, number in map(str.split, self.log_path.read_text().splitlines()):
                self.counts[event] += 1 if event in LOST else int(number)
                if event in LOST and check_losses:
                    prompt = prompt_of(int(number))
                    # Damage to a head also cuts off what hangs on it, which gc may collect before the head heals.
                    if self.damaged_hashes.isdisjoint(prompt.hashes):
                        self.counts["checked_for_loss"] += event == "flushed"
                        self.counts[LOST[event]] += len(prompt) - kit.load(store, prompt)


FAILURES = (
    "wrong_bytes_or_crashes",
    "hangs",
    "lost_blocks",
    "over_the_limit",
    "damage_after_repair",
    "failed_purges",
    "purged_but_served",
)


def soak(folder, kills, files, seed):
    counts = Counter(dict.fromkeys(FAILURES, 0))
    for limit in (SMALL_LIMIT, None):
        half = Soak(folder / str(limit), seed, limit or "100GiB")
        try:
            half.run(kills // 2, files // 2, limit)
        finally:
            for place in range(ENGINES + 1):
                half.kill(place)
        half.finish(check_losses=limit is None)
        counts.update(half.counts)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("kvoffload").setLevel(logging.ERROR)
    faulthandler.register(signal.SIGALRM, chain=True)  # so that a hang shows where it is
    with tempfile.TemporaryDirectory() as scratch:
        result = soak(Path(scratch), arguments.kills, arguments.files, arguments.seed)
    print(json.dumps(result, indent=1))
    sys.exit(any(result[name] for name in FAILURES))
