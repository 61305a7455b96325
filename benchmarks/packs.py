"""Stores of 1,000 and 100,000 small packs, in use and in recovery: `python -m benchmarks.packs`.

Targets: after a clean shutdown and a reboot the largest serves within 2 s, and a lookup or a save costs at most half as
much again as in the smallest, also with 3,000 pinned packs in the way or in the midst of two very long prompts.
"""

import argparse
import contextlib
import functools
import itertools
import logging
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report, drop_from_page_cache, interleaved, ratios, seconds
from kvoffload.format.pack import build_pack
from kvoffload.keys import tenant_digest
from kvoffload.maintenance.purge import apply_purge
from kvoffload.tiers.disk import crashes, index
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.opening import open_existing
from kvoffload.tiers.records import Pin

NAMESPACE = kv.Namespace(model="benchmark", weights="be", block_tokens=1, block_shape=(256,), dtype="uint8")
BLOCKS = np.ones((8, 256), np.uint8)  # of a pack
CALLS, ROUNDS, PINNED_PACKS, LONG_PACKS = 100, 5, 3000, 7800
new_numbers = itertools.count(10**8)


def prompt(number: int, packs: int = 2) -> kv.Chain:
    """One in a hundred is a tenant's."""
    return NAMESPACE.chain([number, *range(8 * packs - 1)], cache_salt=None if number % 100 else "leaving")


def open_store(path: Path, **settings: object) -> kv.Store:
    return kv.Store(path, **{"ram_size": 0, "compression": "off", "disk_size": "100GiB"} | settings)


def write_packs(path: Path, packs: int) -> None:
    """The files alone, which is far quicker than saving them."""
    (layout := Layout(path)).create()
    for chain, start in ((chain, start) for chain in map(prompt, range(packs // 2)) for start in (0, 8)):
        pack = build_pack(chain, 0, start, BLOCKS, compress=False, keep_tokens=False)
        (layout.packs / f"{pack.header.id}.pack").write_bytes(pack.head + pack.payload.tobytes())
    os.sync()


def save(store: kv.Store, chain: kv.Chain, start: int = 0) -> None:
    store.save(chain, BLOCKS, start=start)
    if not store.flush():
        raise RuntimeError(f"a save was dropped: {store.counters.snapshot()}")


def each_ms(work: Callable[[kv.Chain], object], chains: list[kv.Chain]) -> float:
    return 1000 * seconds(lambda: list(map(work, chains))) / len(chains)


def new_saves_ms(store: kv.Store) -> float:
    return each_ms(functools.partial(save, store), [prompt(next(new_numbers), 1) for _ in range(CALLS)])


def recover(path: Path, newest: kv.Chain) -> dict[str, float]:
    """With a cold page cache, beside a save and a lookup every 0.1 s."""
    drop_from_page_cache(path, with_index=True)
    started, times, saves = time.perf_counter(), {}, []
    with open_store(path, load_timeout="100ms") as store:
        while "whole index" not in times:
            is_whole = store._runtime.catalog.read(lambda tables: tables.is_whole)
            if "first hit" not in times and store.lookup(newest) == len(newest):
                times["first hit"] = time.perf_counter() - started
            if is_whole:
                times["whole index"] = time.perf_counter() - started
            saves.append(seconds(lambda: save(store, prompt(next(new_numbers), 1))))
            time.sleep(0.1)
    return {"first hit": times["first hit"], "whole index": times["whole index"], "slowest save": max(saves)}


def reboot_ms(path: Path, chain: kv.Chain) -> float:
    drop_from_page_cache(path / "index", with_index=True)
    started = time.perf_counter()
    with mock.patch.object(index, "_BOOT_ID", "the next boot"), open_store(path) as store:
        if store.lookup(chain) != len(chain):
            raise RuntimeError("the store does not serve after a reboot")
        return 1000 * (time.perf_counter() - started)


def limit_to_present_size(path: Path) -> kv.Store:
    with contextlib.closing(open_existing(path, writable=False)) as catalog:
        return open_store(path, disk_size=catalog.read(lambda it: it.totals.disk_bytes) + catalog.overhead_bytes())


def compare(report: Report, name: str, work: dict[str, Callable[[], float]]) -> None:
    times = interleaved(work, ROUNDS)
    for size, values in times.items():
        report.figure(f"{name}, {size}", values, "ms")
    (least, low), *_, (most, high) = times.items()
    report.ratio(f"Cost of a {name}, {most} beside {least}", ratios(high, low), at_most=1.5)


def compare_calls(report: Report, paths: dict[int, Path]) -> None:
    def lookups_ms(store: kv.Store, packs: int) -> float:
        hits: list[int] = []
        chains = [prompt(number) for number in random.sample(range(packs // 4, packs // 2), CALLS)]
        cost = each_ms(lambda chain: hits.append(store.lookup(chain)), chains)
        if set(hits) != {16}:
            raise RuntimeError(f"lookups found {set(hits)} blocks")
        return cost

    with contextlib.ExitStack() as stack:
        stores = {packs: stack.enter_context(open_store(path)) for packs, path in paths.items()}
        compare(report, "lookup", {f"{n:,} packs": functools.partial(lookups_ms, it, n) for n, it in stores.items()})
        compare(report, "save", {f"{n:,} packs": functools.partial(new_saves_ms, it) for n, it in stores.items()})
    with contextlib.ExitStack() as stack:
        stores = {packs: stack.enter_context(limit_to_present_size(path)) for packs, path in paths.items()}
        work = {f"{n:,} packs": functools.partial(new_saves_ms, it) for n, it in stores.items()}
        compare(report, "save that evicts", work)
        if not all(store.counters.snapshot()["evicted_blocks.size"] for store in stores.values()):
            raise RuntimeError("nothing was evicted")


def compare_pins(report: Report, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        work = {}
        for pinned in (0, PINNED_PACKS):
            write_packs(path := folder / f"pinned-{pinned}", 2 * PINNED_PACKS)
            with contextlib.closing(open_existing(path, writable=True)) as catalog:
                catalog.rebuild()
                for number in range(pinned // 2):
                    catalog.records.pins.add(Pin.of(prompt(number)))
            store = stack.enter_context(limit_to_present_size(path))
            work[f"{pinned:,} pinned packs"] = functools.partial(new_saves_ms, store)
        compare(report, "save that evicts", work)


def compare_lengths(report: Report, folder: Path) -> None:
    """Two prompts take turns, a pack at a time."""
    chains, costs = [prompt(number, LONG_PACKS) for number in (1, 2)], []
    with open_store(folder / "long") as store:
        for start in range(0, 8 * LONG_PACKS, 8):
            heads = [chain.head(start + 8) for chain in chains]
            costs += [1000 * seconds(functools.partial(save, store, head, start)) for head in heads]
    fifth = len(costs) // 5
    means = [sum(costs[at * fifth :][:fifth]) / fifth for at in range(5)]
    report.figure(f"save in each fifth of two prompts of {LONG_PACKS:,} packs", means, "ms")
    report.ratio("Cost of a save in their last fifth beside the cheapest", [means[-1] / min(means)], at_most=1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packs", type=int, default=100_000)
    most, report = parser.parse_args().packs, Report()
    logging.getLogger("kvoffload").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        paths = {packs: Path(folder, str(packs)) for packs in (most // 100, most)}
        for packs, path in paths.items():
            write_packs(path, packs)
            newest = prompt(packs // 2 - 1)
            for cause in ("a lost index", "power loss"):
                for name, value in recover(path, newest).items():
                    show = report.ratio if packs == most and name != "slowest save" else report.figure
                    show(f"After {cause}, {packs:,} packs: {name}", [value], unit="s")
                if cause == "a lost index":
                    os.utime(path / "index/data.mdb")  # which breaks the seal, as power loss does
        opening = [reboot_ms(path, newest) for _ in range(ROUNDS)]
        report.ratio(f"Open and first hit after a clean reboot, {most:,} packs", opening, at_most=2000, unit="ms")
        compare_calls(report, paths)
        for packs, path in paths.items():
            with contextlib.closing(open_existing(path, writable=True)) as catalog:
                check = functools.partial(crashes.check_pages, catalog)
                report.figure(f"check of the index after a crash, {packs:,} packs", [seconds(check)], "s")
                purge = functools.partial(apply_purge, catalog, [{"tenant": tenant_digest("leaving")}])
                report.figure(f"purge of 1%, {packs:,} packs", [seconds(purge)], "s")
        compare_pins(report, Path(folder))
        compare_lengths(report, Path(folder))
    report.finish()


if __name__ == "__main__":
    main()
