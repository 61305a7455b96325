"""What a slow disk is worth beside computing, and what the cache says that it saved: `python -m benchmarks.worth`.

It runs at a GPU's pace (`gpu_pace.py`), or with `--real` on a CPU engine with a real model. Every prompt is on a disk
whose speed is given as a multiple of prefill's, and is in neither the engine's own cache nor RAM.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.gpu_pace import PREFILL_BYTES_PER_SECOND, TOKEN_BYTES, paced_engine
from benchmarks.measure import Report, ratios
from benchmarks.slow_disk import set_disk_rate
from benchmarks.traffic import conversations, forget, serve
from kvoffload.tiers.measured import time_saved
from tests.rig import SMOLLM, Engine
from tests.rig.service import this_service
from tests.vllm_connector.support import counters, in_its_service, settle

TARGETS = {3: 0.4, 1.2: 0.6, 0.7: 0.75, 1 / 3: 0.9, 0.1: 1.0}  # by the disk's speed
SHORT_TARGET, CHANGING_TARGET, QUEUE_TARGET, ESTIMATE_ERROR = 1.02, 1.05, 1.5, 0.25
CHANGING = (10, 0.1, 3, 1 / 3, 10)
SMOLLM_TOKEN_BYTES = 46080


class Sizes(NamedTuple):
    long_tokens: int
    short_tokens: Sequence[int]
    speeds: Sequence[float]
    learning: int  # requests at each new speed that are not counted
    measured: int
    turns: list[int]
    conversations: int


SIMULATED = Sizes(16000, (100, 500, 2000), tuple(TARGETS), 3, 5, [5000] + [100] * 9, 24)
REAL = Sizes(800, (), (3, 0.7, 1 / 3), 2, 2, [384] + [16] * 7, 12)


class Bench(NamedTuple):
    start: Callable[..., Engine]
    plain: Engine
    folder: Path
    sizes: Sizes
    token_bytes: int
    prefill_rate: float  # bytes of KV a second

    def set_speed(self, engine: Engine, speed: float) -> None:
        engine.call(lambda llm, rate=speed * self.prefill_rate: in_its_service(set_disk_rate, rate))


def prompt_of(tokens: int) -> list[int]:
    return random.Random(tokens).choices(range(3, 256), k=tokens)


def empty_ram() -> None:
    """In the service. The memory stays mapped and pinned, as that of a tier in use is."""
    ram = this_service().core.ram
    with mock.patch.object(ram.arena, "release_empty"):
        ram.clear()


def first_token(engine: Engine, prompt: list[int]) -> float:
    engine.call(forget)
    return engine.time_to_first_token(prompt)[0]


def from_disk(engine: Engine, prompt: list[int]) -> float:
    engine.call(lambda llm: (settle(llm), in_its_service(empty_ram)))
    return first_token(engine, prompt)


def side_by_side(it: Bench, ours: Engine, tokens: int, count: int) -> tuple[list[float], list[float]]:
    prompt = prompt_of(tokens)
    times = [(from_disk(ours, prompt), first_token(it.plain, prompt)) for _ in range(count)]
    return [cached for cached, _ in times], [plain for _, plain in times]


def learn(it: Bench, ours: Engine, speed: float) -> None:
    it.set_speed(ours, speed)
    for _ in range(it.sizes.learning):
        from_disk(ours, prompt_of(it.sizes.long_tokens))


@contextlib.contextmanager
def bench(folder: Path, *, is_real: bool) -> Iterator[Bench]:
    def start(store: Path | None = None, **settings: Any) -> Engine:
        settings |= {"compression": "off", "load": "auto"}
        if is_real:
            return Engine(SMOLLM, store, settings=settings, kv_cache_memory_bytes=128 << 20)
        return paced_engine(store, settings=settings)

    sizes, rate = REAL if is_real else SIMULATED, PREFILL_BYTES_PER_SECOND
    with start() as plain:
        seconds = min(first_token(plain, prompt_of(sizes.long_tokens)) for _ in range(2))
        rate = sizes.long_tokens * SMOLLM_TOKEN_BYTES / seconds if is_real else rate
        yield Bench(start, plain, folder, sizes, SMOLLM_TOKEN_BYTES if is_real else TOKEN_BYTES, rate)


@contextlib.contextmanager
def with_prompts_stored(it: Bench) -> Iterator[Engine]:
    """An engine that has computed each prompt once, and has measured itself and a fast disk."""
    longest = it.sizes.long_tokens
    with it.start(it.folder / "store") as ours:
        for tokens in (longest // 16, longest // 4, longest // 2, longest, *it.sizes.short_tokens):
            ours.ask(prompt_of(tokens), 3)
        learn(it, ours, 10)
        yield ours


def at_each_speed(report: Report, it: Bench, ours: Engine) -> None:
    tokens, told, saved = it.sizes.long_tokens, 0.0, 0.0
    for speed in it.sizes.speeds:
        learn(it, ours, speed)
        before: Counter[str] = ours.call(counters)
        cached, plain = side_by_side(it, ours, tokens, it.sizes.measured)
        counts = ours.call(counters) - before
        if speed >= 1 / 3 and counts["requests.hit"] < it.sizes.measured / 2:
            sys.exit(f"most requests loaded nothing: {dict(counts)}")
        title = f"First token of {tokens:,} from a disk at {speed:.2g}x"
        report.ratio(f"{title}, beside no connector", ratios(cached, plain), at_most=TARGETS[speed])
        loaded = (counts["hit_tokens.ram"] + counts["hit_tokens.disk"]) / (tokens * it.sizes.measured)
        report.figure(f"{title.lower()}: tokens that were loaded", [100 * loaded], "%")
        report.figure(f"{title.lower()}: hand-overs", [counts["overlapped_loads.disk"]], "requests")
        told, saved = told + sum(time_saved(counts).values()), saved + sum(plain) - sum(cached)
    report.ratio("Error of the time saved", [100 * abs(told / saved - 1)], at_most=100 * ESTIMATE_ERROR, unit="%")


def short_prompts(report: Report, it: Bench, ours: Engine) -> None:
    """Each length gets the ratio of its worst speed."""
    by_tokens: dict[int, list[list[float]]] = {tokens: [] for tokens in it.sizes.short_tokens}
    for speed in (3, 0.7, 0.1) if by_tokens else ():
        learn(it, ours, speed)
        for tokens, by_speed in by_tokens.items():
            by_speed.append(ratios(*side_by_side(it, ours, tokens, 3 * it.sizes.measured)))
            report.figure(f"first token of {tokens:,} at {speed:.2g}x, beside no connector", by_speed[-1], "x")
    for tokens, by_speed in by_tokens.items():
        title = f"First token of {tokens:,} at the worst of three speeds, beside no connector"
        report.ratio(title, max(by_speed, key=statistics.median), at_most=SHORT_TARGET)


def changing_speed(report: Report, it: Bench, ours: Engine) -> None:
    """Every request counts, also the first after each change."""
    learn(it, ours, CHANGING[0])
    cached, plain = [], []
    for speed in CHANGING:
        it.set_speed(ours, speed)
        for times, more in zip(
            (cached, plain), side_by_side(it, ours, it.sizes.long_tokens, it.sizes.measured), strict=True
        ):
            times += more
        report.figure(f"a disk that changes to {speed:.2g}x", ratios(cached, plain)[-it.sizes.measured :], "x")
    ratio = np.percentile(cached, 99) / np.percentile(plain, 99)
    report.ratio("A disk that changes speed: p99 first token beside no connector", [ratio], at_most=CHANGING_TARGET)


def with_a_queue(report: Report, it: Bench) -> None:
    """Conversations outgrow the engine's pool and the RAM tier. Reads and writes share the disk's rate."""
    talk = conversations(it.sizes.conversations, it.sizes.turns, 0)
    with it.start(it.folder / "queue", ram_size=len(talk) // 4 * sum(it.sizes.turns) * it.token_bytes) as ours:
        it.set_speed(ours, 0.7)
        cached = ours.call(serve, talk, 8, 1, False)
        counts = ours.call(counters)
    plain = it.plain.call(serve, talk, 8, 1, False)
    title = "A queue and a disk at 0.7x"
    report.ratio(f"{title}: throughput beside no connector", [plain.seconds / cached.seconds], at_least=QUEUE_TARGET)
    p99 = np.percentile(cached.first_tokens, 99) / np.percentile(plain.first_tokens, 99)
    report.ratio(f"{title}: p99 first token beside no connector", [p99])
    shares = {
        "prompt tokens that were loaded": cached.cached_tokens / cached.prompt_tokens,
        "requests that were handed over": counts["overlapped_loads.disk"] / len(cached.first_tokens),
        "bytes read from disk, of those loaded": counts["bytes.read"] / (cached.cached_tokens * it.token_bytes),
    }
    for name, share in shares.items():
        report.figure(f"{title.lower()}: {name}", [100 * share], "%")


ONE_AT_A_TIME = {"speeds": at_each_speed, "short": short_prompts, "changing": changing_speed}


def main() -> None:
    rows = [*ONE_AT_A_TIME, "queue"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows)}; by default all")
    parser.add_argument("--real", action="store_true")
    arguments, report = parser.parse_args(), Report()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()!r}")
    rows = arguments.rows or (["speeds", "queue"] if arguments.real else rows)
    with tempfile.TemporaryDirectory() as scratch, bench(Path(scratch), is_real=arguments.real) as it:
        if single := [ONE_AT_A_TIME[row] for row in rows if row in ONE_AT_A_TIME]:
            with with_prompts_stored(it) as ours:
                for row in single:
                    row(report, it, ours)
        if "queue" in rows:
            with_a_queue(report, it)
    report.finish()


if __name__ == "__main__":
    main()
