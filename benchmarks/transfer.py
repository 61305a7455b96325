"""Loading from the RAM tier into paged tensors, on the CPU: `python -m benchmarks.transfer [--mib N]`.

Targets: at least 0.7x of one memcpy of the same bytes, and beside a busy Python thread at most 1.5x the time alone.
Blocks land at random places in 32 layers. The gather that a save begins with is shown too.
"""

import argparse
import sys
import tempfile

import numpy as np
import torch

import kvoffload as kv
from benchmarks.measure import Report, interleaved, ratios, seconds, seconds_beside_a_busy_thread
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV

LAYERS, BLOCK_TOKENS = 32, 16
BLOCK_KIB = (64, 256, 2048)
MEMCPY_TARGET, BUSY_TARGET = 0.7, 1.5


def measure(report: Report, block_bytes: int, nbytes: int, repeats: int) -> None:
    blocks = nbytes // block_bytes
    rng = np.random.default_rng(0)
    source = rng.integers(0, 256, (blocks, block_bytes), dtype=np.uint8)
    plain_target = source.copy()
    layers = [torch.ones(blocks, block_bytes // LAYERS, dtype=torch.uint8) for _ in range(LAYERS)]
    pages, ids = PagedKV(layers, blocks), rng.permutation(blocks)
    copier = Copier([pages])
    namespace = kv.Namespace("bench", "00", BLOCK_TOKENS, (block_bytes,), "uint8")
    chain = namespace.chain(list(range(blocks * BLOCK_TOKENS)))

    with tempfile.TemporaryDirectory() as folder, kv.Store(folder, ram_size=2 * nbytes, compression="off") as store:
        store.save(chain, source)
        store.flush()

        def load() -> None:
            running = store.submit_load(chain, 0, 0, blocks, copier.sink(pages, ids))
            if running.wait() != blocks or running.tiers != {"ram": blocks}:
                sys.exit(f"the load did not come whole from RAM: {running.tiers}, {running.shortfall}")

        def gather() -> None:
            step = store.run_blocks(namespace, 0)
            for first in range(0, blocks, step):
                copier.save(pages, ids[first : first + step], plain_target[first : first + step])()

        load()
        plain_target[:] = 0
        gather()
        if not np.array_equal(plain_target, source):
            sys.exit("the pages do not hold the bytes that were saved")

        contenders = {
            "memcpy": lambda: seconds(lambda: np.copyto(plain_target, source)),
            "gather": lambda: seconds(gather),
            "load": lambda: seconds(load),
            "busy": lambda: seconds_beside_a_busy_thread(load),
        }
        times = interleaved(contenders, repeats)

    size = f"{block_bytes >> 10} KiB blocks"
    speed, slowdown = ratios(times["memcpy"], times["load"]), ratios(times["busy"], times["load"])
    report.ratio(f"RAM-tier load into paged tensors against one memcpy, {size}", speed, at_least=MEMCPY_TARGET)
    report.figure(f"memcpy, {size}", [nbytes / took / 1e9 for took in times["memcpy"]], "GB/s")
    report.figure(f"gather against memcpy, {size}", ratios(times["memcpy"], times["gather"]), "x")
    report.ratio(f"Time of that load beside a busy Python thread, {size}", slowdown, at_most=BUSY_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as in an engine's worker
    report = Report()
    for kib in BLOCK_KIB:
        measure(report, kib << 10, arguments.mib << 20, arguments.repeats)
    report.finish()


if __name__ == "__main__":
    main()
