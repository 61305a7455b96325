"""A store of a million blocks beside one of 100,000: `python -m benchmarks.scale`.

Targets: opening takes under 0.2 s; private memory and the cost of a lookup, a save and an eviction grow by at most
half; keys plus lookup for 32,000 tokens take at most 1.25x the time of vLLM's own block hashing.
"""

import argparse
import functools
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kvoffload as kv
from benchmarks import stores
from benchmarks.measure import Report, interleaved, ratios, seconds
from kvoffload.client.store import Store

LONG_PROMPT_TOKENS = 32_000
CALLS = 200


def open_store(path: Path, **settings: object) -> Store:
    return Store(path, ram_size=0, compression="off", **settings)


def private_mib() -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def one_process(path: Path, blocks: int, first_new: int) -> dict[str, float]:
    """What a new process pays on this store, in milliseconds a call and MiB."""
    prompts, data = blocks // stores.BLOCKS_PER_PROMPT, stores.payload(stores.BLOCKS_PER_PROMPT)
    # The newer half, which the evictions of earlier rounds have left alone.
    known = [stores.prompt(number) for number in random.sample(range(prompts // 2, prompts), CALLS)]
    new = [stores.prompt(number) for number in range(first_new, first_new + 2 * CALLS)]

    def save_all(store: Store, chains: list[kv.Chain]) -> None:
        for chain in chains:
            store.save(chain, data)
            store.flush()

    started = time.perf_counter()
    with open_store(path) as store:
        hits = [store.lookup(known[0])]
        costs = {"open": time.perf_counter() - started}
        costs["lookup"] = seconds(lambda: hits.extend(map(store.lookup, known))) / CALLS
    with open_store(path, disk_size="100GiB") as store:
        costs["save"] = seconds(lambda: save_all(store, new[:CALLS])) / CALLS
        catalog = store._runtime.catalog
        full = catalog.read(lambda tables: tables.totals.disk_bytes) + catalog.overhead_bytes()
    with open_store(path, disk_size=full) as store:
        costs["save with eviction"] = seconds(lambda: save_all(store, new[CALLS:])) / CALLS
        evicted, memory = store.counters.snapshot()["evicted_blocks.size"], private_mib()
    if set(hits) != {stores.BLOCKS_PER_PROMPT} or evicted < 0.9 * CALLS * stores.BLOCKS_PER_PROMPT:
        raise RuntimeError(f"lookups found {set(hits)} blocks, and {evicted} were evicted")
    return {name: 1000 * cost for name, cost in costs.items()} | {"private memory": memory}


def compare_sizes(report: Report, paths: dict[int, Path], rounds: int) -> None:
    results = {blocks: [] for blocks in paths}
    for number, (blocks, path) in itertools.product(range(rounds), paths.items()):
        command = [sys.executable, "-m", "benchmarks.scale", "--child", path, str(blocks), str(10**7 + number * 10**4)]
        results[blocks].append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    small, large = results.values()
    for name in small[0]:
        for blocks, runs in results.items():
            report.figure(
                f"{name}, {blocks:,} blocks", [run[name] for run in runs], "MiB" if "memory" in name else "ms"
            )
        if name != "open":
            growth = ratios([run[name] for run in large], [run[name] for run in small])
            report.ratio(f"Growth of {name} with ten times the blocks", growth, at_most=1.5)
    report.ratio("Open and first lookup, the larger store", [run["open"] for run in large], at_most=200, unit="ms")


def compare_with_vllm(report: Report, path: Path) -> None:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR"}
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    tokens, blocks = random.Random(0).choices(range(128_000), k=LONG_PROMPT_TOKENS), LONG_PROMPT_TOKENS // 16
    init_none_hash(sha256)
    request, hasher = Request("r", tokens, SamplingParams(), None), get_request_block_hasher(16, sha256)
    with open_store(path, disk_size="100GiB") as store:
        # Eight blocks a pack, as with 2 MiB blocks: the most index reads that a usual model needs.
        chain = stores.NAMESPACE.chain(tokens)
        for start in range(0, blocks, 8):
            store.save(chain.head(start + 8), stores.payload(8), start=start)
        store.flush()
        work = {"ours": lambda: store.lookup(stores.NAMESPACE.chain(tokens)), "vllm": lambda: len(hasher(request))}
        if {call() for call in work.values()} != {blocks}:
            raise RuntimeError("not every block was hashed and found")
        times = interleaved({name: functools.partial(seconds, call) for name, call in work.items()}, rounds=21)
    report.figure("keys plus lookup", [1000 * value for value in times["ours"]], "ms")
    report.ratio("Time of keys plus lookup beside vLLM's hashing", ratios(times["ours"], times["vllm"]), at_most=1.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments, report = parser.parse_args(), Report()
    if arguments.child:
        print(json.dumps(one_process(Path(arguments.child[0]), *map(int, arguments.child[1:]))))
        return
    with tempfile.TemporaryDirectory() as folder:
        paths = {blocks: Path(folder) / str(blocks) for blocks in (arguments.blocks // 10, arguments.blocks)}
        for blocks, path in paths.items():
            stores.fill(path, blocks)
        compare_sizes(report, paths, rounds=3)
        compare_with_vllm(report, paths[arguments.blocks])
    report.finish()


if __name__ == "__main__":
    main()
