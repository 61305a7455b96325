"""Time to first token from disk after a restart, on a real vLLM: `python -m benchmarks.ttft [--peers]`.

Targets: at most 1.2x the in-memory hit of an engine with no connector, at least 20x sooner than computing the prompt,
and sooner than LMCache on the same engine, at its best chunk size. Each time from disk is taken in a new process
that has answered one unrelated short prompt, with no RAM tier and nothing in the page cache.
"""

import argparse
import contextlib
import functools
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import Report, drop_from_page_cache, interleaved, ratios
from tests.rig import SMOLLM, Answer, Engine, wait_until

MEMORY, OURS, LMCACHE = "the engine's memory", "kvoffload's disk", "LMCache's disk"
MEMORY_TARGET, COLD_TARGET = 1.2, 20
LMCACHE_CHUNKS = (32, 256, 1024, 2048)  # tokens

Start = Callable[[], contextlib.AbstractContextManager[Engine]]


class Bench:
    def __init__(self, tokens: int, block_size: int) -> None:
        self.prompt = random.Random(0).choices(range(3, 256), k=tokens)
        self.hit = (tokens - 1) // block_size * block_size
        self.short_prompt = random.Random(1).choices(range(3, 256), k=min(tokens - self.hit, block_size - 1))
        self.right: list[int] | None = None

    def first_token(self, engine: Engine, cached: int) -> float:
        took, answer = engine.time_to_first_token(self.prompt)
        self.right = self.right or answer.tokens
        if answer != (expected := Answer(self.right, cached, "")):
            sys.exit(f"expected {expected}, got {answer}:\n{engine.log[-4000:]}")
        return took

    def fill(self, start: Start, is_written: Callable[[], bool] = lambda: True) -> None:
        with start() as engine:
            self.first_token(engine, cached=0)
            wait_until(is_written)

    def from_memory(self, engine: Engine) -> float:
        engine.ask(self.short_prompt, 1)  # it has been idle, and would otherwise start colder than the others
        return self.first_token(engine, self.hit)

    def after_restart(self, start: Start, folder: Path) -> float:
        with start() as engine:
            engine.ask(self.short_prompt, 1)
            drop_from_page_cache(folder)
            return self.first_token(engine, self.hit)


def fastest_lmcache(bench: Bench, report: Report, model: str, scratch: Path, sizes: dict) -> Callable[[], float]:
    """Try each chunk size that hits as many tokens as the other contenders, and return the fastest one's timing."""
    from benchmarks.peers.lmcache_server import lmcache_engine

    def filled(chunk: int) -> Callable[[], float]:
        files = scratch / f"lmcache-{chunk}"
        start = functools.partial(lmcache_engine, model, files, chunk, **sizes)
        bench.fill(start, lambda: len(list(files.glob("*.data"))) * chunk >= bench.hit)
        return functools.partial(bench.after_restart, start, files)

    timings = {chunk: filled(chunk) for chunk in LMCACHE_CHUNKS if bench.hit % chunk == 0}
    trials = {chunk: [timing() * 1e3 for _ in range(2)] for chunk, timing in timings.items()}
    for chunk, took in trials.items():
        report.figure(f"trial of LMCache with chunks of {chunk} tokens", took, "ms")
    return timings[min(trials, key=lambda chunk: min(trials[chunk]))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="needs the environment that scripts/benchmark makes")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tokens", type=int, default=2064, help="by default, every chunk size hits as much")
    parser.add_argument("--block-size", type=int, default=32, help="32 is the CPU's nearest to a GPU's 16")
    parser.add_argument("--rounds", type=int, default=11)
    arguments, report = parser.parse_args(), Report()
    bench = Bench(arguments.tokens, arguments.block_size)
    sizes = {
        "block_size": arguments.block_size,
        "max_model_len": arguments.tokens + 8,
        "kv_cache_memory_bytes": 512 << 20,
    }

    with tempfile.TemporaryDirectory() as scratch, Engine(arguments.model, **sizes) as plain:
        plain.ask(bench.short_prompt, 1)
        cold = bench.first_token(plain, cached=0)
        store = Path(scratch) / "store"
        ours = functools.partial(Engine, arguments.model, store, settings={"ram_size": 0}, **sizes)
        bench.fill(ours)
        contenders = {
            MEMORY: lambda: bench.from_memory(plain),
            OURS: lambda: bench.after_restart(ours, store),
        }
        if arguments.peers:
            contenders[LMCACHE] = fastest_lmcache(bench, report, arguments.model, Path(scratch), sizes)
        times = interleaved(contenders, arguments.rounds)

    print(f"{arguments.model}, {bench.hit} of {arguments.tokens} tokens cached")
    what = "Time to first token from disk after a restart"
    report.ratio(f"{what}, beside the engine's own hit", ratios(times[OURS], times[MEMORY]), at_most=MEMORY_TARGET)
    report.ratio(f"{what}, speed-up over computing", [cold / took for took in times[OURS]], at_least=COLD_TARGET)
    if arguments.peers:
        report.ratio(f"{what}, speed-up over LMCache", ratios(times[LMCACHE], times[OURS]), at_least=1)
    report.figure("first token, computed", [cold * 1e3], "ms")
    for name, seconds in times.items():
        report.figure(f"first token from {name}", [took * 1e3 for took in seconds], "ms")
    report.finish()


if __name__ == "__main__":
    main()
