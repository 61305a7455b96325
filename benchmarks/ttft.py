"""Time to first token from disk after a restart, on a real vLLM: `python -m benchmarks.ttft [--peers]`.

Targets: at most 1.2x the in-memory hit of an engine with no connector, at least 20x sooner than computing the prompt,
and sooner than LMCache on the same engine. Each time from disk is taken in a new process that has answered one
unrelated short prompt, with no RAM tier and nothing in the page cache.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="needs the environment that scripts/benchmark makes")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--block-size", type=int, default=32, help="32 is the CPU's nearest to a GPU's 16")
    parser.add_argument("--rounds", type=int, default=15)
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
        store, files = Path(scratch) / "store", Path(scratch) / "lmcache"
        ours = functools.partial(Engine, arguments.model, store, settings={"ram_size": 0}, **sizes)
        bench.fill(ours)
        contenders = {
            MEMORY: lambda: bench.from_memory(plain),
            OURS: lambda: bench.after_restart(ours, store),
        }
        if arguments.peers:
            from benchmarks.peers.lmcache_server import lmcache_engine

            theirs = functools.partial(lmcache_engine, arguments.model, files, **sizes)
            bench.fill(theirs, lambda: len(list(files.glob("*.data"))) * arguments.block_size >= bench.hit)
            contenders[LMCACHE] = lambda: bench.after_restart(theirs, files)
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
