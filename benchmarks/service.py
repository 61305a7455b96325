"""What the node's service costs and keeps up with, with no engine: `python -m benchmarks.service`.

Blocks are small, so that the figures are of the service's bookkeeping and not of the memory bus or the disk.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report, interleaved, ratios, seconds
from kvoffload.client.engine import EngineId, SchedulerStore, WorkerStore
from kvoffload.service.saves import SaveRange
from kvoffload.transfer.host import FinishedCopy
from tests.rig.service import NodeService

CLIENTS, PACKS_A_SECOND, PACK_BLOCKS, PROMPT_PACKS = 8, 250, 8, 16  # as eight GPUs prefill prompts of 2,048 tokens
WARM_SECONDS, SECONDS, IDLE_SECONDS = 2, 6, 3  # the RAM tier is full once it is warm, and so is a small disk
PROMPTS = (WARM_SECONDS + SECONDS) * PACKS_A_SECOND // PROMPT_PACKS  # of each client
NAMESPACE = kv.Namespace("benchmark", "ab", block_tokens=16, block_shape=(4096,), dtype="uint8")


def prompt(rng: random.Random) -> kv.Chain:
    return NAMESPACE.chain(np.full(PROMPT_PACKS * PACK_BLOCKS * 16, rng.randrange(2**31)))


def prefill(store: Path, number: int, start_times, results) -> None:
    """Look up and save new prompts at a GPU's pace, and report the share of blocks that found room."""
    worker, rng = WorkerStore({"store": store}, EngineId(f"client{number}"), 0, 0), random.Random(number)
    worker.attach(NAMESPACE)
    results.put(None)
    saved, start_at = 0, start_times.get()
    for step in range(PROMPTS):
        time.sleep(max(0.0, start_at + (step + number / CLIENTS) * PROMPT_PACKS / PACKS_A_SECOND - time.time()))
        worker.expect(chain := prompt(rng))
        saved += worker.gather([SaveRange(chain, 0, 0, len(chain), PACK_BLOCKS)], lambda pieces: FinishedCopy())[0]
        worker.probe(chain)
    time.sleep(0.1)  # or its flush would hurry the last writes
    worker.flush()
    results.put(saved / (PROMPTS * PROMPT_PACKS * PACK_BLOCKS))
    worker.close()


def lookup_times(scheduler: SchedulerStore, until: float) -> list[float]:
    """In milliseconds. Each is a miss, so the disk's index is asked too."""
    rng, times = random.Random(until), []
    while time.time() < until:
        chain = prompt(rng)
        times.append(1e3 * seconds(lambda chain=chain: scheduler.expect(chain).wait()))
        scheduler.probe(chain)
        time.sleep(0.005)
    return times


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def await_idle(pid: int) -> None:
    """A service allocates its workers' empty slots in the background."""
    before = None
    while before != (before := cpu_seconds(pid)):
        time.sleep(0.2)


class Round(NamedTuple):
    written: float  # the share of the blocks that is on disk when the clients stop
    cores: float
    idle: list[float]  # the lookups' times
    busy: list[float]


def run_clients(**settings: str) -> Round:
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, NodeService(folder, ram_size="128MiB", **settings) as service:
        start_times, results, pid = context.Queue(), context.Queue(), service.process.pid
        clients = [context.Process(target=prefill, args=(folder, it, start_times, results)) for it in range(CLIENTS)]
        for client in clients:
            client.start()
            results.get()
        scheduler = SchedulerStore({"store": folder}, EngineId("observer"))
        await_idle(pid)
        idle, start_at = lookup_times(scheduler, time.time() + IDLE_SECONDS), time.time() + 0.1
        for _ in clients:
            start_times.put(start_at)
        time.sleep(start_at + WARM_SECONDS - time.time())
        before = cpu_seconds(pid)
        busy = lookup_times(scheduler, start_at + WARM_SECONDS + SECONDS)
        cores, on_disk = (cpu_seconds(pid) - before) / SECONDS, service.metric("saved_total", "blocks")
        assert statistics.mean(results.get() for _ in clients) > 0.99, "saves found no room"
        scheduler.close()
        for client in clients:
            client.join()
    return Round(on_disk / (CLIENTS * PROMPTS * PROMPT_PACKS * PACK_BLOCKS), cores, idle, busy)


def eight_clients(report: Report, rounds: int, disk: str = "a disk with room", **settings: str) -> None:
    results = [run_clients(**settings) for _ in range(rounds)]
    idle, busy = ([float(np.percentile(getattr(it, name), 99)) for it in results] for name in ("idle", "busy"))
    title = f"{CLIENTS} clients at {PACKS_A_SECOND} packs a second each, {disk}"
    report.ratio(f"{title}: share on disk when they stop", [it.written for it in results], at_least=0.95, unit="")
    report.ratio(f"{title}: the service's CPU", [it.cores for it in results], at_most=1, unit="cores")
    report.ratio(f"{title}: p99 of a lookup that misses, beside an idle service's", ratios(busy, idle), at_most=3)
    report.figure(f"p99 of a lookup, idle, {disk}", idle, "ms")
    report.figure(f"p99 of a lookup, with the clients, {disk}", busy, "ms")


def full_disk(report: Report, rounds: int) -> None:
    eight_clients(report, rounds, "a full disk", disk_size="128MiB")


def full_tier(report: Report, rounds: int) -> None:
    """Each slot holds a prompt of its own, and they are used in another order than they lie in."""
    namespace = kv.Namespace("benchmark", "ab", block_tokens=1, block_shape=(256,), dtype="uint8")
    one, pack, tokens = np.zeros((1, 256), np.uint8), np.zeros((PACK_BLOCKS, 256), np.uint8), itertools.count(10**7)
    stores = {slots: kv.Store(disk_size=0, ram_size=slots * 256, staging_size="1MiB") for slots in (5_000, 500_000)}
    gc.disable()  # which would take a third of the time to fill them
    for slots, store in stores.items():
        chains = [namespace.chain([token]) for token in range(slots)]
        for chain in chains:
            store.save(chain, one)
        for chain in random.Random(1).sample(chains, slots // 5):
            store.touch(chain)
    gc.enable()

    def median_save(store: kv.Store) -> float:
        chains = [namespace.chain([next(tokens)] * PACK_BLOCKS) for _ in range(100)]
        return 1e6 * statistics.median(seconds(lambda it=it: store.save(it, pack)) for it in chains)

    times = interleaved({slots: lambda it=store: median_save(it) for slots, store in stores.items()}, rounds)
    evicted = stores[500_000].counters.snapshot()["evicted_blocks.ram_size"] / (100 * (rounds + 1) * PACK_BLOCKS)
    report.ratio(
        "A save into a full tier of 500,000 slots beside one of 5,000", ratios(*reversed(times.values())), at_most=1.5
    )
    report.ratio("Blocks that it evicts for each that it saves", [evicted], at_most=1)
    report.figure("a save of 8 blocks into 500,000 slots", times[500_000], "µs")


def main() -> None:
    rows = {"clients": eight_clients, "full-disk": full_disk, "full-tier": full_tier}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=rows)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, report = parser.parse_args(), Report()
    for name, row in rows.items():
        if arguments.only in (None, name):
            row(report, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
