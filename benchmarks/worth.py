"""Whether the cache is ever slower than computing, and what it says that it saved: `python -m benchmarks.worth`.

It runs at a GPU's pace (`gpu_pace.py`), or with `--real` on a CPU engine with a real model. Every prompt is on a disk
whose speed is given as a multiple of prefill's. The first ten requests of each engine are for learning.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu_pace import PREFILL_BYTES_PER_SECOND, TOKEN_BYTES, paced_engine
from benchmarks.measure import Report
from benchmarks.slow_disk import set_disk_rate
from benchmarks.traffic import Conversation, conversations, serve
from kvoffload.tiers.measured import time_saved
from tests.rig import SMOLLM, Engine
from tests.vllm_connector.support import counters, in_its_service, settle

MEDIAN_TARGET, P99_TARGET, QUEUE_TARGET, ESTIMATE_ERROR = 1.05, 1.25, 1.4, 0.25
LEARNING = 10
SPEEDS = (10, 3, 1.2, 0.8, 1 / 3, 0.1)
CHANGING = (10, 0.1, 3, 1 / 3, 10)
SMOLLM_TOKEN_BYTES = 46080


class Bench(NamedTuple):
    start: Callable[..., Engine]
    plain: Engine
    store: Path
    prompts: list[list[int]]
    token_bytes: int
    prefill_rate: float  # bytes of KV a second


def first_token(engine: Engine, prompt: list[int]) -> float:
    engine.forget()
    return engine.time_to_first_token(prompt)[0]


@contextlib.contextmanager
def bench(folder: Path, count: int, *, is_real: bool) -> Iterator[Bench]:
    def start(store: Path | None = None, **settings: Any) -> Engine:
        settings |= {"compression": "off", "load": "auto"}
        if is_real:
            return Engine(SMOLLM, store, settings=settings, kv_cache_memory_bytes=128 << 20)
        return paced_engine(store, settings=settings)

    prompts = [random.Random(seed).choices(range(3, 256), k=520 if is_real else 4000) for seed in range(count)]
    with start() as plain:
        with start(folder / "store") as first:
            for prompt in prompts:
                first.ask(prompt, 1)
                first.call(settle)
        rate = PREFILL_BYTES_PER_SECOND
        if is_real:
            rate = len(prompts[0]) * SMOLLM_TOKEN_BYTES / min(first_token(plain, prompt) for prompt in prompts[:3])
        yield Bench(start, plain, folder / "store", prompts, SMOLLM_TOKEN_BYTES if is_real else TOKEN_BYTES, rate)


def one_at_a_time(report: Report, it: Bench, title: str, speeds: tuple[float, ...]) -> None:
    """After learning at the first speed, the disk has each for an equal share of the requests."""
    measured, times = len(it.prompts) - LEARNING, []
    schedule = [speeds[0]] * LEARNING + [speeds[at * len(speeds) // measured] for at in range(measured)]
    with it.start(it.store, ram_size=0) as ours:
        before: Counter[str] = Counter()
        for at, (prompt, speed) in enumerate(zip(it.prompts, schedule, strict=True)):
            if at == 0 or speed != schedule[at - 1]:
                ours.call(lambda llm, rate=speed * it.prefill_rate: in_its_service(set_disk_rate, rate))
            before = ours.call(counters) if at == LEARNING else before
            took = first_token(ours, prompt)
            times += [(took, first_token(it.plain, prompt))] if at >= LEARNING else []
        counts = ours.call(counters) - before
    with_cache, without = np.array(times).T
    for label, percent, target in (("median", 50, MEDIAN_TARGET), ("p99", 99, P99_TARGET)):
        ratio = np.percentile(with_cache, percent) / np.percentile(without, percent)
        report.ratio(f"{title}: {label} first token beside no connector", [ratio], at_most=target)
    report.figure(f"{title.lower()}: requests that hit", [100 * counts["requests.hit"] / measured], "%")
    if min(speeds) >= 3:
        if counts["requests.hit"] < measured / 2:
            sys.exit(f"most loads from a fast disk were declined: {dict(counts)}")
        error = abs(sum(time_saved(counts).values()) / (without.sum() - with_cache.sum()) - 1)
        report.ratio(f"{title}: error of the time saved", [100 * error], at_most=100 * ESTIMATE_ERROR, unit="%")


def with_a_queue(
    report: Report, it: Bench, folder: Path, talk: Callable[[int], list[Conversation]], ram_size: int, rounds: int
) -> None:
    """Conversations outgrow the engine's pool and the RAM tier. Reads and writes share the disk's rate."""
    ratios: dict[str, list[float]] = {"throughput": [], "median": [], "p99": []}
    with it.start(folder / "queue", ram_size=ram_size) as ours:
        ours.call(lambda llm, rate=0.7 * it.prefill_rate: in_its_service(set_disk_rate, rate))
        for seed in range(rounds):
            cached, plain = (engine.call(serve, talk(seed), 8, 1, False) for engine in (ours, it.plain))
            ratios["throughput"].append(plain.seconds / cached.seconds)
            ratios["median"].append(statistics.median(cached.first_tokens) / statistics.median(plain.first_tokens))
            ratios["p99"].append(np.percentile(cached.first_tokens, 99) / np.percentile(plain.first_tokens, 99))
            ours.call(settle)
        counts = ours.call(counters)
    title = "A queue and a disk at 0.7x"
    report.ratio(f"{title}: throughput beside no connector", ratios["throughput"], at_least=QUEUE_TARGET)
    report.ratio(f"{title}: median first token beside no connector", ratios["median"], at_most=MEDIAN_TARGET)
    report.ratio(f"{title}: p99 first token beside no connector", ratios["p99"], at_most=P99_TARGET)
    hit_bytes = sum(counts[f"hit_tokens.{tier}"] for tier in ("ram", "disk")) * it.token_bytes
    report.figure(
        f"{title.lower()}: bytes read from disk, of those loaded", [100 * counts["bytes.read"] / hit_bytes], "%"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--only", choices=("speeds", "changing", "queue"))
    arguments, report = parser.parse_args(), Report()
    real, only = arguments.real, arguments.only
    with tempfile.TemporaryDirectory() as scratch:
        folder, count = Path(scratch), 3 if only == "queue" else LEARNING + (15 if real else 100)
        with bench(folder, count, is_real=real) as it:
            for speed in (SPEEDS[::5] + SPEEDS[3:4] if real else SPEEDS) if only in (None, "speeds") else ():
                few = it._replace(prompts=it.prompts[: LEARNING + (8 if real else 30)])
                one_at_a_time(report, few, f"A disk at {speed:.2g}x", (speed,))
            if only in (None, "changing"):
                one_at_a_time(report, it, "A disk that changes", CHANGING[:3] if real else CHANGING)
            if only in (None, "queue"):
                turns, count = ([384] + [16] * 7, 12) if real else ([5000] + [100] * 9, 24)
                ram_size = 6 * sum(turns) * it.token_bytes
                with_a_queue(
                    report, it, folder, lambda seed: conversations(count, turns, seed), ram_size, 1 if real else 2
                )
    report.finish()


if __name__ == "__main__":
    main()
