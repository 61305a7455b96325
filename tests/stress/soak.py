"""Four engines and a gc loop on one store, under kill -9 and damage: `python -m tests.stress.soak`.

Each engine saves and loads prompts that branch off a few heads, checks every loaded byte, and logs each save that it
has flushed. Damage to a pack is logged before it is done. In the first half the store is small, so it evicts all the
time; in the second it never has to, so that every flushed block must be there at the end unless damage explains it.
"""

import argparse
import contextlib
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
from kvoffload.maintenance.gc import apply_gc, plan_gc
from kvoffload.maintenance.verify import repair, verify
from kvoffload.settings import Settings
from kvoffload.store.disk.files import PackFiles
from kvoffload.store.disk.layout import Layout
from kvoffload.store.store import Store  # noqa: F401  (imported once, before the forks)
from tests.store import kit

ENGINES = 4
HANG_SECONDS = 60
SMALL_LIMIT = 16 << 20
NS = kit.namespace(block_bytes=4096)


def prompt_of(number):
    """Four prompts in a row share their head."""
    rng = random.Random(number)
    return kit.chain((number // 4, rng.randint(1, 6)), (number, rng.randint(1, 6)), ns=NS)


def engine(path, log, seed):
    rng = random.Random(seed)
    with kit.open_store(path, ram_size=rng.choice([0, "1MiB"]), compression=rng.choice(["off", "zstd"])) as store:
        for number in range(seed * 1000, (seed + 1) * 1000):
            signal.alarm(HANG_SECONDS)
            os.write(log, b"flushed %d\n" % number if kit.save(store, prompt_of(number)) else b"dropped 1\n")
            earlier = max(0, seed - rng.randrange(8)) * 1000 + rng.randrange(20)
            os.write(log, b"loaded %d\n" % kit.load(store, prompt_of(rng.choice([number, earlier]))))


def collector(path, log, seed):
    while True:
        signal.alarm(HANG_SECONDS)
        with kit.catalog_of(path, writable=True) as catalog, contextlib.suppress(kv.StoreError):
            apply_gc(catalog, plan_gc(catalog, Settings()))
            os.write(log, b"gc_runs 1\n")
        time.sleep(0.2)


class Soak:
    def __init__(self, folder, seed, disk_size):
        self.path, self.rng, self.counts = folder / "store", random.Random(seed), Counter()
        self.log_path, self.files = folder / "log", PackFiles(Layout(self.path))
        folder.mkdir()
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
            time.sleep(0.02)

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

    def run(self, kills, files, limit):
        while self.counts["kills"] < kills:
            time.sleep(self.rng.uniform(0, 0.1))
            self.damage(files * (self.counts["kills"] + 1) // kills)
            place = self.rng.randrange(ENGINES + 1)
            self.kill(place)
            self.processes[place] = self.start(place)
            if self.counts["kills"] % 25 == 0:
                # Replaced or deleted: cutting a file that another process is reading that instant would kill it.
                with contextlib.suppress(FileNotFoundError):
                    (self.path / "index" / "data.mdb").unlink()
                    self.counts["lost_indexes"] += 1
            if limit:
                self.counts["over_the_limit"] += kit.allocated(self.path) > 1.1 * limit + ENGINES * limit / 16

    def finish(self, check_losses):
        with kit.catalog_of(self.path, writable=True) as catalog:
            repair(catalog, verify(catalog))
            self.counts["damage_after_repair"] += len(verify(catalog).damage)
        with kit.open_store(self.path) as store:
            for event, number in map(str.split, self.log_path.read_text().splitlines()):
                self.counts[event] += 1 if event == "flushed" else int(number)
                if event == "flushed" and check_losses:
                    prompt = prompt_of(int(number))
                    # Damage to a head also cuts off what hangs on it, which gc may collect before the head heals.
                    if self.damaged_hashes.isdisjoint(prompt.hashes):
                        self.counts["checked_for_loss"] += 1
                        self.counts["lost_blocks"] += len(prompt) - kit.load(store, prompt)


FAILURES = ("wrong_bytes_or_crashes", "hangs", "lost_blocks", "over_the_limit", "damage_after_repair")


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
    with tempfile.TemporaryDirectory() as scratch:
        result = soak(Path(scratch), arguments.kills, arguments.files, arguments.seed)
    print(json.dumps(result, indent=1))
    sys.exit(any(result[name] for name in FAILURES))
