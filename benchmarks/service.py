"""What the node's service costs and keeps up with, with no engine: `python -m benchmarks.service`.

Blocks are small, so that the figures are of the service's bookkeeping and not of the memory bus or the disk.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report, interleaved, ratios, seconds
from kvoffload.client.engine import EngineId, SchedulerStore, WorkerStore
from kvoffload.service.saves import SaveRange
from kvoffload.transfer.host import FinishedCopy
from tests.rig.service import NodeService

CLIENTS, PACKS_A_SECOND, PACK_BLOCKS, PROMPT_PACKS = 8, 250, 8, 16  # as eight GPUs prefill prompts of 2,048 tokens
SECONDS = 6
NAMESPACE = kv.Namespace("benchmark", "ab", block_tokens=16, block_shape=(4096,), dtype="uint8")


def prompt(rng: random.Random) -> kv.Chain:
    return NAMESPACE.chain(np.full(PROMPT_PACKS * PACK_BLOCKS * 16, rng.randrange(2**31)))


def prefill(store: Path, number: int, start_at: float, results) -> None:
    """Look up and save new prompts at a GPU's pace, and report the share of blocks that found room."""
    worker, rng = WorkerStore({"store": store}, EngineId(f"client{number}"), 0, 0), random.Random(start_at + number)
    worker.attach(NAMESPACE)
    saved, count = 0, SECONDS * PACKS_A_SECOND // PROMPT_PACKS
    for step in range(count):
        time.sleep(max(0.0, start_at + (step + number / CLIENTS) * PROMPT_PACKS / PACKS_A_SECOND - time.time()))
        worker.expect(chain := prompt(rng))
        saved += worker.gather([SaveRange(chain, 0, 0, len(chain), PACK_BLOCKS)], lambda pieces: FinishedCopy())[0]
        worker.probe(chain)
    worker.flush()
    results.put(saved / (count * PROMPT_PACKS * PACK_BLOCKS))
    worker.close()


def lookup_p99(scheduler: SchedulerStore, until: float) -> float:
    rng, times = random.Random(until), []
    while time.time() < until:
        chain = prompt(rng)
        times.append(seconds(lambda chain=chain: scheduler.expect(chain).wait()))
        scheduler.probe(chain)
        time.sleep(0.005)
    return 1e3 * float(np.percentile(times, 99))


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def eight_clients(report: Report, rounds: int) -> None:
    context, written, cores, idle, busy = multiprocessing.get_context("fork"), [], [], [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder, NodeService(folder, ram_size="128MiB") as service:
            results, start_at = context.Queue(), time.time() + 3
            clients = [context.Process(target=prefill, args=(folder, it, start_at, results)) for it in range(CLIENTS)]
            for client in clients:
                client.start()
            scheduler = SchedulerStore({"store": folder}, EngineId("observer"))
            time.sleep(start_at - 2 - time.time())
            idle.append(lookup_p99(scheduler, start_at))
            before = cpu_seconds(service.process.pid)
            busy.append(lookup_p99(scheduler, start_at + SECONDS))
            on_disk = service.metric("saved_total", "blocks")
            cores.append((cpu_seconds(service.process.pid) - before) / SECONDS)
            assert statistics.mean(results.get() for _ in clients) > 0.99, "saves found no room"
            written.append(
                on_disk / (CLIENTS * (SECONDS * PACKS_A_SECOND // PROMPT_PACKS) * PROMPT_PACKS * PACK_BLOCKS)
            )
            scheduler.close()
            for client in clients:
                client.join()
    title = f"{CLIENTS} clients at {PACKS_A_SECOND} packs a second each"
    report.ratio(f"{title}: share on disk when they stop", written, at_least=0.95, unit="")
    report.ratio(f"{title}: the service's CPU", cores, at_most=1, unit="cores")
    report.ratio(f"{title}: p99 of a lookup that misses, beside an idle service's", ratios(busy, idle), at_most=3)
    report.figure("p99 of a lookup, idle", idle, "ms")
    report.figure("p99 of a lookup, with the clients", busy, "ms")


def full_tier(report: Report, rounds: int) -> None:
    """Each slot holds a prompt of its own, and they are used in another order than they lie in."""
    namespace = kv.Namespace("benchmark", "ab", block_tokens=1, block_shape=(256,), dtype="uint8")
    one, pack, tokens = np.zeros((1, 256), np.uint8), np.zeros((PACK_BLOCKS, 256), np.uint8), itertools.count(10**7)
    stores = {slots: kv.Store(disk_size=0, ram_size=slots * 256, staging_size="1MiB") for slots in (5_000, 500_000)}
    for slots, store in stores.items():
        chains = [namespace.chain([token]) for token in range(slots)]
        for chain in chains:
            store.save(chain, one)
        for chain in random.Random(1).sample(chains, slots // 5):
            store.touch(chain)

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
    rows = {"clients": eight_clients, "full-tier": full_tier}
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
