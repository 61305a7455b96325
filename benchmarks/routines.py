"""What the C threads gain for the disk, in a process with no engine in it: `python -m benchmarks.routines`."""

import contextlib
import itertools
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report, interleaved, ratios, seconds
from kvoffload.native.workers import Workers

PACK_BLOCKS, LONG_PACKS, PACKS, LOOKUPS, ROUNDS = 8, 250, 200, 20, 7
NAMESPACE = kv.Namespace(model="benchmark", weights="be", block_tokens=1, block_shape=(32768,), dtype="uint8")
PACK = np.ones((PACK_BLOCKS, 32768), np.uint8)
new_numbers = itertools.count(1)


def save_packs(store: kv.Store) -> None:
    for number in itertools.islice(new_numbers, PACKS):
        store.save(NAMESPACE.chain([number] * PACK_BLOCKS), PACK)
    if not store.flush():
        raise RuntimeError(f"a save was dropped: {store.counters.snapshot()}")


@contextlib.contextmanager
def saving_meanwhile(store: kv.Store) -> Iterator[None]:
    def keep_saving() -> None:
        while not done.is_set():
            save_packs(store)

    done, thread = threading.Event(), threading.Thread(target=keep_saving)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def main() -> None:
    report, long = Report(), NAMESPACE.chain([0] * PACK_BLOCKS * LONG_PACKS)
    out = np.zeros((len(long), PACK.shape[1]), np.uint8)

    def compare(name: str, work: Callable[[], float]) -> None:
        def on_python_threads() -> float:
            with mock.patch.object(Workers, "is_native", False):
                return work()

        times = interleaved({"C": work, "Python": on_python_threads}, ROUNDS)
        report.figure(name, [1000 * value for value in times["C"]], "ms")
        report.ratio(f"Time of {name} on Python threads", ratios(times["Python"], times["C"]))

    def whole(call: Callable[[], int]) -> None:
        if call() != len(long):
            raise RuntimeError("the long prompt is not whole")

    def lookup() -> float:
        return statistics.mean(seconds(lambda: whole(lambda: store.lookup(long))) for _ in range(LOOKUPS))

    def load() -> float:
        return seconds(lambda: whole(lambda: store.load(long, out)))

    with tempfile.TemporaryDirectory() as folder, kv.Store(Path(folder), ram_size=0, compression="off") as store:
        for start in range(0, len(long), PACK_BLOCKS):
            store.save(long.head(start + PACK_BLOCKS), PACK, start=start)
        store.flush()
        compare("a load", load)
        compare("saves", lambda: seconds(lambda: save_packs(store)))
        with saving_meanwhile(store):
            compare("a lookup amid saves", lookup)
            compare("a load amid saves", load)
    report.finish()


if __name__ == "__main__":
    main()
