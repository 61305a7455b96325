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

BLOCK_TOKENS = 512
BLOCK_BYTES = 64 << 10  # small for a real model, so headers and the index weigh more here than in use
NAMESPACE = kv.Namespace("trace", "7ace", BLOCK_TOKENS, block_shape=(BLOCK_BYTES,), dtype="uint8")
TIERS, OTHER_REQUESTS, DAYS = ("disk", "ram"), 4500, 30


def lru_hits(requests: Requests, capacity: int) -> int:
    cached, hits = OrderedDict(), 0
    for blocks in requests:
        hits += next((depth for depth, block in enumerate(blocks) if block not in cached), len(blocks))
        for block in reversed(blocks):
            cached[block] = cached.pop(block, None)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return hits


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


def compare_on_trace(report: Report, requests: Requests, tokens: int) -> None:
    for percent in (2, 5, 10, 25):
        lru = lru_hits(requests, capacity := share_of(requests, percent))
        report.figure(f"block LRU at {percent}%", [100 * BLOCK_TOKENS * lru / tokens], "% of tokens")
        for tier in TIERS:
            ratio, target = store_hits(requests, tier, capacity) / lru, 1.5 if percent == 2 else 0.99
            report.ratio(f"Hits beside LRU, the trace at {percent}%, {tier}", [ratio], at_least=target)


def compare_on_others(report: Report) -> None:
    for name, make in workloads.KINDS.items():
        requests = make(OTHER_REQUESTS)
        for tier in TIERS:
            pairs = [
                (store_hits(requests, tier, capacity), lru_hits(requests, capacity))
                for capacity in (share_of(requests, percent) for percent in (5, 25))
            ]
            if all(lru for _, lru in pairs):
                worse = min(ours / lru for ours, lru in pairs)
                report.ratio(f"Hits beside LRU, {name}, the worse of 5% and 25%, {tier}", [worse], at_least=0.98)
            else:
                share = 100 * pairs[-1][0] / sum(map(len, requests))
                report.figure(f"{name} at 25%, where LRU hits {pairs[-1][1]} blocks, {tier}", [share], "% of blocks")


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

    def cpu_ms(store: kv.Store, chunks: Iterator[Requests], work: Callable[[kv.Store, Requests], object]) -> float:
        some, started = next(chunks), time.process_time()
        work(store, some)
        return 1000 * (time.process_time() - started) / chunk

    def save(store: kv.Store, some: Requests) -> None:
        data = np.zeros((max(map(len, some)), BLOCK_BYTES), np.uint8)
        for chain in map(chain_of, some):
            store.save(chain, data[: len(chain)])
            store.flush()

    def look_up(store: kv.Store, some: Requests) -> None:
        for chain in map(chain_of, some):
            store.lookup(chain)

    for tier in TIERS:
        with contextlib.ExitStack() as stack:
            stores = {
                it: stack.enter_context(opened(tier, share_of(requests, 2), eviction=it)) for it in ("auto", "lru")
            }
            for store in stores.values():
                serve(store, requests[:1000])
            for name, work in (("save", save), ("lookup", look_up)):
                chunks = [requests[at : at + chunk] for at in range(1000, len(requests), chunk)]
                contenders = {it: functools.partial(cpu_ms, store, iter(chunks), work) for it, store in stores.items()}
                times = interleaved(contenders, rounds)
                report.ratio(f"CPU of a {name} beside `lru`, {tier}", ratios(times["auto"], times["lru"]), at_most=1.1)
                report.figure(f"CPU of a {name} with `lru`, {tier}", times["lru"], "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    report, lines = Report(), [json.loads(line) for line in parser.parse_args().trace.read_text().splitlines()]
    requests = [line["hash_ids"][: line["input_length"] // BLOCK_TOKENS] for line in lines]
    compare_cpu(report, requests)
    compare_on_trace(report, requests, sum(line["input_length"] for line in lines))
    compare_on_others(report)
    compare_budget(report, requests)
    report.finish()


if __name__ == "__main__":
    main()
