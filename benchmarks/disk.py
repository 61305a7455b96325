"""Saves and loads between the disk and the RAM tier, beside vLLM's and beside raw reads: `python -m benchmarks.disk`.

All sides use the same slots of the service's memory, since how its pages lie can change a disk's speed by half. Ours
alone makes and checks checksums.
Targets, with blocks of 2 and 3 MiB: saves 1.0x of vLLM's tier on 16 threads, and loads 0.95x of raw direct reads.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report, ratios, seconds
from benchmarks.peers.disks import VllmFiles
from kvoffload.service.core import open_core
from kvoffload.service.loads import LoadRange, NoTarget
from kvoffload.service.saves import blocks_per_save
from kvoffload.tiers.purging import delete_entries
from kvoffload.tiers.ram.arena import Pool

OURS, VLLM, VLLM_ALONE = "kvoffload", "vLLM's tier on 16 threads", "vLLM's tier for one request"
RAW_THREADS = (4, 16)
LARGE_KIB = 2048


class Ours:
    """The service's core. Its RAM tier holds one prompt, so each save or load pushes the last one out."""

    def __init__(self, folder: Path, blocks: np.ndarray, **settings: object) -> None:
        settings = {"store": folder, "ram_size": blocks.nbytes, "compression": "off", "eviction": "lru"} | settings
        self._core = open_core(settings | {"disk_writes_per_day": "unlimited"}, is_shared=True)
        self._core.ram.arena.on_new_segment = lambda segment: segment.memory.fault_in()  # as a worker's pinning does
        self._namespace, self._count = kv.Namespace("benchmark", "be", 1, blocks.shape[1:], "uint8"), len(blocks)
        self._last_prompt, self._filled = 0, []

    def saving(self, prompt: int, blocks: np.ndarray) -> Callable[[], None]:
        """Fill slots, as a worker does, and return the work that takes them to the disk."""
        core, chain, pieces = self._core, self._chain(prompt), self._filled
        step = blocks_per_save(self._namespace.parts[0], core.settings.disk_size, core.settings.staging_size)
        for start in range(0, len(blocks), step):
            pieces.append(core.saves.allocate(Pool.of(self._namespace, 0), start, min(start + step, len(blocks))))
            pieces[-1].fill_from(blocks[start : start + step])

        def save() -> None:
            self._last_prompt = prompt
            while pieces:
                core.saves.keep(chain, 0, pieces.pop(0), is_new=True)
            if not core.saves.flush(None):
                raise RuntimeError(f"a save was dropped: {core.counters.snapshot()}")

        return save

    def loading(self, prompt: int) -> Callable[[], None]:
        """Return the work that brings a prompt into slots, which a worker would then copy to its GPU."""
        request = LoadRange(self._chain(prompt), 0, 0, self._count, self._count)

        def load() -> None:
            self._last_prompt = prompt
            (handle := self._core.loads.submit(request, NoTarget(), None)).wait()
            if handle.tiers != {"disk": self._count}:
                raise RuntimeError(f"the load came from {handle.tiers}")

        return load

    def slots(self) -> list[np.ndarray]:
        """The memory of each block that waits for its save, or else of each in the RAM tier."""
        held = [it.blocks for it in self._core.ram.find(self._chain(self._last_prompt), 0, 0, self._count)]
        pieces = [piece for it in self._filled for piece in it.pieces] or held
        return [row for piece in pieces for row in piece.rows(writable=True)]

    def packs(self, prompt: int) -> list[Path]:
        return [self._core.catalog.files.path(entry.header.id) for entry in self._entries(prompt)]

    def delete(self, prompt: int) -> None:
        self._core.saves.flush(None)
        delete_entries(self._core.catalog, self._entries(prompt))

    def close(self) -> None:
        self._core.close(10)

    def _chain(self, prompt: int) -> kv.Chain:
        return self._namespace.chain([prompt] * self._count)

    def _entries(self, prompt: int) -> list:
        root = self._chain(prompt).hashes[0]
        return sorted(
            (it for it in self._core.catalog.entries() if it.header.root == root), key=lambda it: it.header.depth
        )


def reading_raw(packs: list[Path], slots: list[np.ndarray], threads: int) -> Callable[[], object]:
    """Return the work that reads the payloads of our own files straight into the slots, with no check."""
    free, reads = iter(slots), []
    for pack in packs:
        count, head_bytes = divmod(pack.stat().st_size, slots[0].nbytes)
        reads.append((pack, [next(free) for _ in range(count)], head_bytes))

    def read(pack: Path, rows: list[np.ndarray], offset: int) -> None:
        descriptor = os.open(pack, os.O_RDONLY | os.O_DIRECT)
        os.preadv(descriptor, rows, offset)
        os.close(descriptor)

    pool = ThreadPoolExecutor(threads)
    return lambda: list(pool.map(read, *zip(*reads, strict=True)))


def timed_load(work: Callable[[], object], ours: Ours, blocks: np.ndarray) -> float:
    """Time a load, and check that it has put the blocks into the slots that the RAM tier then has."""
    for slot in ours.slots():
        slot[:8] = 0
    took = seconds(work)
    if not all(np.array_equal(a.view(np.int64), b.view(np.int64)) for a, b in zip(ours.slots(), blocks, strict=True)):
        raise RuntimeError("a load did not bring what was saved")
    return took


def random_blocks(mib: int, block_kib: int) -> np.ndarray:
    words = np.random.default_rng(0).integers(2**63, size=mib << 17, dtype=np.int64)
    return words.view(np.uint8).reshape(-1, block_kib << 10)


def in_turn(names: list[str], number: int) -> list[str]:
    return names[number % len(names) :] + names[: number % len(names)]


def measure(ours: Ours, peers: dict[str, VllmFiles], blocks: np.ndarray, rounds: int) -> dict:
    """Each round saves a new prompt, and loads and deletes the one before."""
    times = defaultdict(list)
    raw = {f"raw reads on {threads} threads": threads for threads in RAW_THREADS if blocks[0].nbytes >= LARGE_KIB << 10}

    def loading(name: str, prompt: int) -> Callable[[], object]:
        if name in raw:
            return reading_raw(ours.packs(prompt), ours.slots(), raw[name])
        return ours.loading(prompt) if name == OURS else peers[name].loading(prompt, ours.slots())

    for number in range(rounds + 2):
        saves = {OURS: ours.saving(number, blocks), VLLM: peers[VLLM].saving(number, ours.slots())}
        for name in in_turn(list(saves), number):
            os.sync()  # so that nobody pays for another's journal or deletions
            times[name, "save"].append(seconds(saves[name]))
        os.sync()
        for name in [OURS, *in_turn([*peers, *raw], number)] if number else ():  # ours chooses the slots
            times[name, "load"].append(timed_load(loading(name, number - 1), ours, blocks))
        for tier in (ours, peers[VLLM]) if number else ():
            tier.delete(number - 1)
    return {key: values[-rounds:] for key, values in times.items()}


def compare(report: Report, times: dict, block_kib: int, mib: int) -> None:
    def row(work: str, peer: str, label: str, target: float | None = None) -> None:
        name = f"Speed of a {work}, blocks of {f'{block_kib >> 10} MiB' if is_large else f'{block_kib} KiB'}"
        report.ratio(f"{name}, beside {label}", ratios(times[peer, work], times[OURS, work]), at_least=target)

    is_large = block_kib >= LARGE_KIB
    for (name, work), values in times.items():
        report.figure(f"{block_kib} KiB {work}, {name}", [mib / value for value in values], "MiB/s")
    row("save", VLLM, VLLM, 1.0 if is_large else None)
    row("load", VLLM, VLLM)
    if (VLLM_ALONE, "load") in times:
        row("load", VLLM_ALONE, VLLM_ALONE)
    if raw := [name for name, _ in times if name.startswith("raw")]:
        row("load", min(raw, key=lambda name: statistics.median(times[name, "load"])), "raw direct reads", 0.95)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=480)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--block-kib", type=int, nargs="+", default=[64, 2048, 3072])
    arguments, report = parser.parse_args(), Report()
    for block_kib in arguments.block_kib:
        blocks = random_blocks(arguments.mib, block_kib)
        threads = {VLLM: 16} | ({VLLM_ALONE: 1} if block_kib == LARGE_KIB else {})
        with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
            ours = stack.enter_context(contextlib.closing(Ours(Path(name) / "store", blocks)))
            peers = {
                peer: stack.enter_context(contextlib.closing(VllmFiles(Path(name) / "vllm", len(blocks), count)))
                for peer, count in threads.items()
            }
            compare(report, measure(ours, peers, blocks, arguments.rounds), block_kib, arguments.mib)
    report.finish()


if __name__ == "__main__":
    main()
