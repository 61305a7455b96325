"""Replays traffic through real stores at full speed, beside an exact block LRU: `python -m benchmarks.trace TRACE`.

TRACE is in Mooncake's format: a request a line, with `input_length` and the `hash_ids` of its 512-token blocks.
"""

import argparse
import contextlib
import functools
import json
import tempfile
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import kvoffload as kv
from benchmarks import workloads
from benchmarks.measure import Report, interleaved, ratios
from benchmarks.workloads import Requests
from kvoffload.inspection.simulation import recorded
from kvoffload.inspection.traffic import TracedRequest

BLOCK_TOKENS = 512
BLOCK_BYTES = 64 << 10  # small for a real model, so headers and the index weigh more here than in use
NAMESPACE = kv.Namespace("trace", "7ace", BLOCK_TOKENS, block_shape=(BLOCK_BYTES,), dtype="uint8")
TIERS, OTHER_REQUESTS, DAYS = ("disk", "ram"), 4500, 30
SESSIONS = {
    "Sessions in turn": {"count": 1200},
    "Sessions in turn whose waits vary by 30%": {"count": 1200, "jitter": 0.3},
    "16 sessions of four turns, from a cold start": {"count": 64, "at_once": 16, "turns": (4, 4), "together": True},
}


def lru_hits(requests: Requests, capacity: int) -> int:
    cached, hits = OrderedDict(), 0
    for blocks in requests:
        hits += next((depth for depth, block in enumerate(blocks) if block not in cached), len(blocks))
        for block in reversed(blocks):
            cached[block] = cached.pop(block, None)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return hits


def best_hits(requests: Requests, capacity: int) -> int:
    with recorded((TracedRequest(0, tuple(map(block_hash, it))) for it in requests), BLOCK_TOKENS) as recording:
        return recording.best_hits(capacity)


@functools.cache
def block_hash(block: int) -> bytes:
    return np.random.default_rng(block).bytes(32)


def chain_of(blocks: list[int]) -> kv.Chain:
    return kv.Chain(NAMESPACE, tuple(map(block_hash, blocks)))


@contextlib.contextmanager
def opened(tier: str, capacity: int, **more: object) -> Iterator[kv.Store]:
    sizes = {"disk_size": 0, "ram_size": 0, f"{tier}_size": capacity * BLOCK_BYTES}
    # On tmpfs, since hit rates do not depend on the disk, and its waits would hide the CPU's time.
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        kv.Store(folder, compression="off", min_free=0, **sizes | more) as store,
    ):
        yield store


def serve(store: kv.Store, requests: Requests, before_each: Callable[[], object] = bool) -> int:
    data, hits = np.zeros((max(map(len, requests)), BLOCK_BYTES), np.uint8), 0
    for chain in map(chain_of, requests):
        before_each()
        found = store.load(chain, data[: len(chain)])
        store.save(chain, data[found : len(chain)], start=found)
        store.flush()
        hits += found
    return hits


def store_hits(requests: Requests, tier: str, capacity: int) -> int:
    with opened(tier, capacity) as store:
        return serve(store, requests)


def share_of(requests: Requests, percent: float) -> int:
    return int(len({block for blocks in requests for block in blocks}) * percent / 100)


def worse_hits(report: Report, name: str, requests: Requests, capacity: int) -> int:
    """The hits of the tier that has fewer."""
    hits = [store_hits(requests, tier, capacity) for tier in TIERS]
    for tier, count in zip(TIERS, hits, strict=True):
        report.figure(f"hits, {name}, {tier}", [count], "blocks")
    return min(hits)


def beside_lru(report: Report, name: str, requests: Requests, percent: int) -> float:
    capacity = share_of(requests, percent)
    report.figure(f"hits, {name} at {percent}%, LRU", [lru := lru_hits(requests, capacity)], "blocks")
    return worse_hits(report, f"{name} at {percent}%", requests, capacity) / lru


def compare_on_trace(report: Report, requests: Requests) -> None:
    gains = {percent: beside_lru(report, "the trace", requests, percent) for percent in (2, 5, 10, 25)}
    report.ratio("Hits beside LRU, the trace at 2%", [gains.pop(2)], at_least=1.5)
    report.ratio("Hits beside LRU, the trace at the worst of 5%, 10% and 25%", [min(gains.values())], at_least=0.99)


def compare_on_others(report: Report) -> None:
    kinds = {name: make(OTHER_REQUESTS) for name, make in workloads.KINDS.items()}
    cycle = kinds.pop("cycle")  # of which LRU hits nothing
    gains = [beside_lru(report, name, requests, percent) for name, requests in kinds.items() for percent in (5, 25)]
    report.ratio("Hits beside LRU, the worst of four mixes at 5% and 25%", [min(gains)], at_least=0.98)
    capacity = share_of(cycle, 25)
    share = worse_hits(report, "cycle at 25%", cycle, capacity) / best_hits(cycle, capacity)
    report.ratio("A plain cycle of four times the capacity: hits beside the optimum", [share])


def compare_on_sessions(report: Report) -> None:
    for name, shape in SESSIONS.items():
        (requests, held), shares = workloads.sessions(**shape), []
        for times in (1.5, 2, 3):
            capacity = int(held / times)
            report.figure(f"hits, {name} at {times}x, optimum", [best := best_hits(requests, capacity)], "blocks")
            shares.append(worse_hits(report, f"{name} at {times}x", requests, capacity) / best)
        report.ratio(f"{name}: hits beside the optimum", [min(shares)], at_least=0.7)


def compare_budget(report: Report, requests: Requests) -> None:
    """A clock that spreads the trace over a month leaves little to the first day's burst."""
    now, capacity = [time.time_ns()], share_of(requests, 10)

    def pass_time() -> None:
        now[0] += DAYS * 86400 * 10**9 // len(requests)

    def run(**settings: object) -> tuple[int, int]:
        with mock.patch.object(time, "time_ns", lambda: now[0]), opened("disk", capacity, **settings) as store:
            return serve(store, requests, pass_time), store.counters.snapshot()["bytes.written"]

    hits, written = run()
    few_hits, few_written = run(disk_writes_per_day=written // 3 // DAYS)
    report.ratio("Hits kept under a budget of a third of the writes", [few_hits / hits], at_least=0.7)
    report.figure("writes made under that budget", [100 * few_written / written], "%")


def compare_cpu(report: Report, requests: Requests) -> None:
    """The process's time, over all its threads, in stores that are full."""
    rounds, chunk = 9, 300

    def cpu_ms(store: kv.Store, chunks: Iterator[Requests]) -> float:
        some, started = next(chunks), time.process_time()
        data = np.zeros((max(map(len, some)), BLOCK_BYTES), np.uint8)
        for chain in map(chain_of, some):
            store.save(chain, data[: len(chain)])
            store.flush()
        return 1000 * (time.process_time() - started) / chunk

    for tier in TIERS:
        with contextlib.ExitStack() as stack:
            stores = {
                it: stack.enter_context(opened(tier, share_of(requests, 2), eviction=it)) for it in ("auto", "lru")
            }
            for store in stores.values():
                serve(store, requests[:1000])
            chunks = [requests[at : at + chunk] for at in range(1000, len(requests), chunk)]
            contenders = {it: functools.partial(cpu_ms, store, iter(chunks)) for it, store in stores.items()}
            times = interleaved(contenders, rounds)
            report.ratio(f"CPU of a save beside `lru`, {tier}", ratios(times["auto"], times["lru"]), at_most=1.1)
            report.figure(f"CPU of a save with `lru`, {tier}", times["lru"], "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    report, lines = Report(), [json.loads(line) for line in parser.parse_args().trace.read_text().splitlines()]
    requests = [line["hash_ids"][: line["input_length"] // BLOCK_TOKENS] for line in lines]
    compare_cpu(report, requests)
    compare_on_trace(report, requests)
    compare_on_others(report)
    compare_on_sessions(report)
    compare_budget(report, requests)
    report.finish()


if __name__ == "__main__":
    main()
