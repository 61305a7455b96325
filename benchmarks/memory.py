"""Host memory while prompts of 2,000 and 20,000 tokens are saved and loaded: `python -m benchmarks.memory`.

Target: the peak stays within `ram_size` + `staging_size`, plus 16 MiB for threads, or 384 MiB with compression.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report
from kvoffload.client.store import Store

RAM_MIB, STAGING_MIB = 256, 128
SCRATCH_MIB = {"off": 16, "zstd": 384}
NAMESPACE = kv.Namespace("memory", "3e3", 16, (2**20,), "int16")  # 2 MiB blocks, as Llama-3-8B has


def resident_mib(field: str) -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def peak_growth_mib(tokens: int, compression: str) -> float:
    chain = NAMESPACE.chain(range(tokens))
    # One block repeated, and a sink that keeps nothing, so that all growth is the store's.
    blocks = np.broadcast_to(np.random.default_rng(0).integers(0, 2**11, 2**20, np.int16), (len(chain), 2**20))
    before = resident_mib("VmRSS")
    settings = {"ram_size": RAM_MIB << 20, "staging_size": STAGING_MIB << 20, "load_timeout": 600}
    with tempfile.TemporaryDirectory() as folder, Store(folder, compression=compression, **settings) as store:
        store.save(chain, blocks)
        store.flush()
        if store.submit_load(chain, 0, 0, len(chain), lambda first, rows: None).wait() != len(chain):
            raise RuntimeError("the load fell short")
    return resident_mib("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    if child := parser.parse_args().child:
        print(peak_growth_mib(int(child[0]), child[1]))
        return
    report = Report()
    for compression, scratch in SCRATCH_MIB.items():
        for tokens in (2_000, 20_000):
            command = [sys.executable, "-m", "benchmarks.memory", "--child", str(tokens), compression]
            peak = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            name = f"Peak memory, {tokens:,} tokens, compression {compression}"
            report.ratio(name, [peak], at_most=RAM_MIB + STAGING_MIB + scratch, unit="MiB")
    report.finish()


if __name__ == "__main__":
    main()
