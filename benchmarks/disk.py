"""Verified saves and loads beside raw reads and other caches: `python -m benchmarks.disk [--peers] [--mib N]`.

Targets, with blocks of 2 to 3 MiB: loads 1.2x and saves 1.0x of vLLM's tier on 16 threads, and loads 0.9x of raw direct
reads. With any blocks, a load beside a busy Python thread takes at most 1.5x the time.
"""

import argparse
import contextlib
import functools
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import kvoffload as kv
from benchmarks.measure import Report, ratios, seconds, seconds_beside_a_busy_thread
from kvoffload.transfer.host import aligned_bytes

OURS, VLLM, VLLM_SPREAD, LMCACHE = "kvoffload", "vLLM", "vLLM on 16 threads", "LMCache"
LARGE_KIB, LARGE_TARGETS = 2048, {"load": 1.2, "save": 1.0}


class Ours:
    """One store for all rounds, as an engine has, with new keys each round."""

    def __init__(self, store: kv.Store, folder: Path, blocks: torch.Tensor) -> None:
        namespace = kv.Namespace("benchmark", os.urandom(8).hex(), 16, blocks.shape[1:], blocks.dtype)
        self._store, self._chain = store, namespace.chain(range(16 * len(blocks)))

    def save(self, blocks: torch.Tensor) -> None:
        self._store.save(self._chain, blocks)
        if not self._store.flush():
            raise RuntimeError("a save was dropped")

    def load(self, out: torch.Tensor) -> None:
        self._store.load(self._chain, out)

    def close(self) -> None:
        self._store.flush()
        for pack in (self._store.path / "packs").iterdir():
            pack.unlink()


def read_raw(packs: list[Path], out: torch.Tensor, threads: int) -> None:
    """The payloads of our own files, straight into the caller's memory, with no check."""
    view, ends = out.view(torch.uint8).view(-1).numpy().data, [0]
    sizes = [pack.stat().st_size // out[0].nbytes * out[0].nbytes for pack in packs]
    for size in sizes:
        ends.append(ends[-1] + size)

    def read(number: int) -> None:
        descriptor = os.open(packs[number], os.O_RDONLY | os.O_DIRECT)
        os.preadv(descriptor, [view[ends[number] : ends[number + 1]]], packs[number].stat().st_size - sizes[number])
        os.close(descriptor)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(len(packs))))


def aligned_blocks(mib: int, block_kib: int) -> torch.Tensor:
    return torch.from_numpy(aligned_bytes(mib << 20)).view(torch.bfloat16).view(-1, 2, 1, 16, block_kib * 16)


def measure(root: Path, tiers: dict, blocks: torch.Tensor, out: torch.Tensor, rounds: int) -> dict:
    times, names = defaultdict(list), list(tiers)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            (root / "peer").mkdir()
            with contextlib.closing(tiers[name](root / "peer", blocks)) as tier:
                times[name, "save"].append(seconds(functools.partial(tier.save, blocks)))
                load = functools.partial(tier.load, out.zero_())
                times[name, "load"].append(seconds(load))
                if not torch.equal(out.view(torch.int64), blocks.view(torch.int64)):
                    raise RuntimeError(f"{name} did not load what it saved")
                if name == OURS:
                    packs = list((root / "store" / "packs").iterdir())
                    for threads in (1, 6, 16):
                        times[f"raw, {threads} threads", "load"].append(
                            seconds(functools.partial(read_raw, packs, out, threads))
                        )
                    times["again", "load"].append(seconds(load))
                    times["busy", "load"].append(seconds_beside_a_busy_thread(load))
            shutil.rmtree(root / "peer")
    return {key: values[1:] for key, values in times.items()}


def compare(report: Report, times: dict, block_kib: int, mib: int) -> None:
    def fastest(names: list[str], work: str) -> str:
        return min(names, key=lambda name: statistics.median(times[name, work]))

    for (name, work), values in times.items():
        report.figure(f"{block_kib} KiB {work}, {name}", [mib / value for value in values], "MiB/s")
    for work, target in LARGE_TARGETS.items():
        if (VLLM, work) in times:
            for peer, goal in (
                (fastest([VLLM, LMCACHE], work), None),
                (VLLM_SPREAD, target if block_kib >= LARGE_KIB else None),
            ):
                speedups = ratios(times[peer, work], times[OURS, work])
                report.ratio(f"Disk {work}, {block_kib} KiB blocks, beside {peer}", speedups, at_least=goal)
    if block_kib >= LARGE_KIB:
        raw = fastest([name for name, _ in times if name.startswith("raw")], "load")
        speedups = ratios(times[raw, "load"], times["again", "load"])
        report.ratio(f"Disk load, {block_kib} KiB blocks, beside raw direct reads", speedups, at_least=0.9)
    slowdowns = ratios(times["busy", "load"], times["again", "load"])
    report.ratio(f"Time of a load beside a busy thread, {block_kib} KiB blocks", slowdowns, at_most=1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="needs the environment that scripts/benchmark makes")
    parser.add_argument("--mib", type=int, default=528)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--block-kib", type=int, nargs="+", default=[64, 256, 2048, 3072])
    arguments, report = parser.parse_args(), Report()
    with (
        tempfile.TemporaryDirectory() as folder,
        kv.Store(Path(folder) / "store", ram_size=0, compression="off") as store,
    ):
        tiers = {OURS: functools.partial(Ours, store)}
        if arguments.peers:
            from benchmarks.peers.disks import LmcacheDisk, VllmFiles

            tiers |= {VLLM: VllmFiles, VLLM_SPREAD: functools.partial(VllmFiles, jobs=16), LMCACHE: LmcacheDisk}
        for block_kib in arguments.block_kib:
            blocks, out = aligned_blocks(arguments.mib, block_kib), aligned_blocks(arguments.mib, block_kib)
            blocks.view(torch.int64).random_()
            compare(report, measure(Path(folder), tiers, blocks, out, arguments.rounds), block_kib, arguments.mib)
    report.finish()


if __name__ == "__main__":
    main()
