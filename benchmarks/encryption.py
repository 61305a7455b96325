"""Loads from an encrypted store beside loads from a plain one, from a cold disk."""

import argparse
import functools
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report, drop_from_page_cache, interleaved, ratios, seconds
from benchmarks.slow_disk import set_disk_rate
from kvoffload.threads import usable_cores
from kvoffload.units import KIB, MIB

_RATE_PER_CORE = 1.5e9


def compare(report: Report, folder: Path, block_bytes: int, total_bytes: int, rounds: int) -> None:
    namespace = kv.Namespace("model", "ab", 16, (block_bytes,), "uint8")
    chain = namespace.chain(range(16 * total_bytes // block_bytes))
    blocks = np.random.default_rng(0).integers(256, size=(len(chain), block_bytes), dtype=np.uint8)
    out, size = np.zeros_like(blocks), f"{block_bytes // KIB} KiB blocks"
    settings = {"ram_size": 0, "compression": "off", "load_timeout": 600}
    with (
        kv.Store(folder / f"plain-{block_bytes}", **settings) as plain,
        kv.Store(folder / f"encrypted-{block_bytes}", encryption_key_file=folder / "keys", **settings) as encrypted,
    ):
        stores, cpu = {"plain": plain, "encrypted": encrypted}, {"plain": [], "encrypted": []}
        for store in stores.values():
            store.save(chain, blocks.data)
            assert store.flush()

        def load(name: str) -> float:
            drop_from_page_cache(stores[name].path)
            out[:, 0], loaded, began = ~blocks[:, 0], [], time.process_time()
            took = seconds(lambda: loaded.append(stores[name].load(chain, out.data)))
            cpu[name].append(time.process_time() - began)
            assert loaded == [len(chain)] and np.array_equal(out[:, ::4096], blocks[:, ::4096])
            return took

        def measure(where: str, rate: float | None = None) -> None:
            set_disk_rate(rate)
            times = interleaved({name: functools.partial(load, name) for name in stores}, rounds)
            for name in stores:
                speeds = [total_bytes / MIB / took for took in times[name]]
                report.figure(f"load, {name}, {size}, {where}", speeds, "MiB/s")
            found = ratios(times["plain"], times["encrypted"])
            report.ratio(f"Encrypted load against plain, {size}, {where}", found, at_least=0.8 if rate else None)

        measure("the disk's own speed")
        for name in stores:
            report.figure(f"CPU, {name}, {size}", [1e9 * it / total_bytes for it in cpu[name][1:]], "s per GB")
        measure("1.5 GB/s a core", _RATE_PER_CORE * usable_cores())
        set_disk_rate(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=7)
    arguments, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as name:
        (keys := Path(name, "keys")).touch(0o600)
        keys.write_text(os.urandom(32).hex())
        for block_bytes in (2 * MIB, 192 * KIB):  # of Llama 3 8B, and of Qwen2.5 0.5B
            compare(report, Path(name), block_bytes, arguments.mib * MIB // block_bytes * block_bytes, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
