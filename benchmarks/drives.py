"""One prompt on four simulated drives beside one: `python -m benchmarks.drives`. Target: loads 3.5x as fast.

Each drive is a folder whose reads and writes are paced, slowly enough that the real disk keeps up with all four.
"""

import argparse
import contextlib
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.disk import LARGE_KIB, Ours, in_turn, random_blocks, timed_load
from benchmarks.measure import Report, ratios, seconds
from benchmarks.slow_disk import set_drive_rates
from kvoffload.units import MIB

ONE, FOUR, ONE_SLOW = "one drive", "four drives", "four drives of which one has a tenth of the speed"
SPEEDS = {ONE: [1], FOUR: [1, 1, 1, 1], ONE_SLOW: [1, 1, 1, 0.1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512)
    parser.add_argument("--mib-per-second", type=int, default=250, help="of each drive")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, report, times = parser.parse_args(), Report(), defaultdict(list)
    blocks = random_blocks(arguments.mib, LARGE_KIB)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stores, rates = {}, {}
        for number, (name, speeds) in enumerate(SPEEDS.items()):
            drives = {Path(folder, f"drive-{number}-{bay}").resolve(): it for bay, it in enumerate(speeds)}
            rates |= {drive: speed * arguments.mib_per_second * MIB for drive, speed in drives.items()}
            store = Ours(Path(folder, f"store-{number}"), blocks, drives=list(drives))
            stores[name] = stack.enter_context(contextlib.closing(store))
        set_drive_rates(rates)
        # The first prompt is saved before any drive's speed is known. It, and its load, are left out.
        for number in range(arguments.rounds + 2):
            for name in in_turn(list(stores), number):
                times[name, "save"].append(seconds((store := stores[name]).saving(number, blocks)))
                if number:
                    times[name, "load"].append(timed_load(store.loading(number - 1), store, blocks))
                    store.delete(number - 1)
    times = {key: values[-arguments.rounds :] for key, values in times.items()}
    for (name, work), values in times.items():
        report.figure(f"{work}, {name}", [arguments.mib / value for value in values], "MiB/s")
    for name, work, target in ((FOUR, "load", 3.5), (FOUR, "save", None), (ONE_SLOW, "load", None)):
        speedups = ratios(times[ONE, work], times[name, work])
        report.ratio(f"Speed of a {work} with {name}, beside one (simulated)", speedups, at_least=target)
    report.finish()


if __name__ == "__main__":
    main()
