"""Saving and loading a Llama-3-8B-shaped paged cache on a GPU: `python -m benchmarks.gpu`. It needs torch, not vLLM.

Targets: each direction reaches 0.9x of one pinned `copy_` of the same bytes, and a load beside a busy Python thread
takes at most 1.5x as long. It also shows how much each slows a loop of matmuls. It fails if the copies have fallen back
to a slower way. Without a GPU it measures nothing; `--device cpu` only checks that the benchmark runs.
"""

import argparse
import functools
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import kvoffload as kv
from benchmarks.disk import reading_raw
from benchmarks.measure import Report, interleaved, ratios, seconds, seconds_beside_a_busy_thread
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.host import HostBlocks, aligned_bytes
from kvoffload.transfer.paged import PagedKV
from kvoffload.transfer.pinning import pin

LAYERS, HEADS, BLOCK_TOKENS, HEAD_SIZE = 32, 8, 16, 128
BUSY_BLOCKS = 256  # 512 MiB
TARGET, BUSY_TARGET = 0.9, 1.5


class Bench:
    def __init__(self, device: torch.device, blocks: int, folder: str) -> None:
        self.device = device
        self.backend = torch.get_device_module(device)
        shape = (LAYERS, 2 * blocks, BLOCK_TOKENS, HEADS, 2 * HEAD_SIZE)
        self.cache = torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_()
        self.pages = PagedKV([layer.transpose(1, 2) for layer in self.cache], 2 * blocks)
        self.copier = Copier([self.pages])
        self.ids, self.spare_ids = np.split(np.random.default_rng(0).permutation(2 * blocks), 2)
        self.host = aligned_bytes(blocks * self.pages.block_bytes).reshape(blocks, -1)
        self._unpin = pin(self.host)
        self.plain_host = torch.zeros(self.host.size, dtype=torch.uint8, pin_memory=device.type != "cpu")
        self.plain_device = torch.zeros(self.host.size, dtype=torch.uint8, device=device)

        self.stores = {
            "ram": kv.Store(folder, ram_size=self.host.size, compression="off"),
            "disk": kv.Store(folder, ram_size=0),
        }
        namespace = kv.Namespace("benchmark", "00", BLOCK_TOKENS, (self.pages.block_bytes,), "uint8")
        self.chain, step = namespace.chain(range(blocks * BLOCK_TOKENS)), self.stores["ram"].run_blocks(namespace, 0)
        self.runs = [slice(first, first + step) for first in range(0, blocks, step)]
        self.save()
        self.stores["ram"].save(self.chain, self.host)
        self.stores["ram"].flush()

    def save(self) -> None:
        """One gather into packs in pinned memory, which is all of a save that involves the GPU."""
        self.copier.gather(self.pages, self.ids, [HostBlocks.of(run.start, self.host[run]) for run in self.runs]).wait()

    def load(self, tier: str = "ram", blocks: int | None = None, sink: Callable | None = None) -> None:
        blocks = min(blocks or len(self.ids), len(self.ids))
        sink = sink or self.copier.sink(self.pages, self.spare_ids)
        load = self.stores[tier].submit_load(self.chain, 0, 0, blocks, sink)
        if load.wait() != blocks or load.tiers != {tier: blocks}:
            sys.exit(f"the load did not come whole from {tier}: {load.tiers}, {load.shortfall}")

    def check_and_clear(self) -> None:
        if not all(torch.equal(layer[self.ids], layer[self.spare_ids]) for layer in self.cache):
            sys.exit("the blocks that were loaded differ from those that were saved")
        self.cache[:, self.spare_ids] = 0

    def seconds(self, work: Callable[[], object]) -> float:
        self.backend.synchronize()
        began = time.perf_counter()
        work()
        self.backend.synchronize()
        return time.perf_counter() - began

    def close(self) -> None:
        self.copier.drain()
        self._unpin()
        for store in self.stores.values():
            store.close()


def copies(report: Report, bench: Bench, repeats: int) -> None:
    def compare(name: str, ours: Callable, beside: str, plain: Callable, target: float | None) -> None:
        times = interleaved({"ours": lambda: bench.seconds(ours), "plain": lambda: bench.seconds(plain)}, repeats)
        report.ratio(f"Paged {name}, beside {beside}", ratios(times["plain"], times["ours"]), at_least=target)
        report.figure(name, [bench.host.size / took / 1e9 for took in times["ours"]], "GB/s")

    host, device, pinned = bench.plain_host, bench.plain_device, "one pinned copy_"
    compare("save", bench.save, pinned, lambda: host.copy_(device), TARGET)
    compare("load from the RAM tier", bench.load, pinned, lambda: device.copy_(host), TARGET)
    bench.check_and_clear()
    packs = list((bench.stores["disk"].path / "packs").iterdir())
    raw = reading_raw(packs, list(aligned_bytes(host.nbytes).reshape(bench.host.shape)), 6)
    compare("load from disk", lambda: bench.load("disk"), "raw direct reads into host memory", raw, None)
    bench.check_and_clear()


def beside_a_busy_thread(report: Report, bench: Bench, tier: str, repeats: int) -> None:
    load = functools.partial(bench.load, tier, BUSY_BLOCKS)
    times = interleaved({"alone": lambda: seconds(load), "busy": lambda: seconds_beside_a_busy_thread(load)}, repeats)
    name = f"Time of a 512 MiB load from {'the RAM tier' if tier == 'ram' else tier} beside a busy Python thread"
    report.ratio(name, ratios(times["busy"], times["alone"]), at_most=BUSY_TARGET)


def matmul_slowdown(report: Report, bench: Bench, size: int, steps: int, repeats: int) -> None:
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=bench.device)

    def matmuls(save: bool = False) -> float:
        """Until the matmuls end. One pack is saved after each eight, as an engine saves after each step."""
        bench.copier.drain()
        began = time.perf_counter()
        for step in range(steps):
            for _ in range(8):
                torch.mm(matrix, matrix)
            if save:
                run = bench.runs[step % len(bench.runs)]
                bench.copier.save(bench.pages, bench.ids[run], bench.host[run])
        matrix[0, 0].item()  # waits for this stream alone
        return time.perf_counter() - began

    def beside_loads() -> float:
        sink, stop = bench.copier.sink(bench.pages, bench.spare_ids), threading.Event()

        def keep_loading() -> None:
            while not stop.is_set():
                bench.load(sink=sink)

        with ThreadPoolExecutor(1) as loader:
            loading = loader.submit(keep_loading)
            try:
                return matmuls()
            finally:
                stop.set()
                loading.result()

    contenders = {"alone": matmuls, "saves": lambda: matmuls(save=True), "unceasing loads": beside_loads}
    times = interleaved(contenders, repeats)
    alone = times.pop("alone")
    for name, beside in times.items():
        report.ratio(f"Time of {size}x{size} matmuls beside {name}", ratios(beside, alone))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--matrix", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    device = torch.device(arguments.device)
    if not torch.get_device_module(device).is_available():
        print(f"Not measured: this machine has no {device.type} device.")
        return
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} (no GPU figure)"
    report, repeats = Report(), arguments.repeats
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(device, max(1, arguments.tokens // BLOCK_TOKENS), folder)
        print(f"{name}, torch {torch.__version__}, {bench.host.size >> 20} MiB in scattered 2 MiB blocks")
        copies(report, bench, repeats)
        for tier in bench.stores:
            beside_a_busy_thread(report, bench, tier, repeats)
        matmul_slowdown(report, bench, arguments.matrix, steps=32, repeats=repeats)
        has_fallen_back = device.type == "cuda" and not (
            bench.copier.path.is_direct(bench.pages) and torch.from_numpy(bench.host).is_pinned()
        )
        bench.close()
    if has_fallen_back:
        sys.exit("The copies were not batched, or not from pinned memory. The log above says why.")
    report.finish(counts_targets=device.type != "cpu")


if __name__ == "__main__":
    main()
