"""Time to first token from disk after a restart, on a real SGLang: `python -m benchmarks.sglang_ttft`.

Target: at most 1.2x the in-memory hit of an engine with no linker. Each time from disk is taken in a new server that
has answered one unrelated short prompt, with no RAM tier and nothing in the page cache.
"""

import argparse
import functools
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.measure import Report, drop_from_page_cache, interleaved, ratios, seconds
from tests.rig import SMOLLM, wait_until
from tests.sglang_connector.rig import BLOCK, Server, hicache_arguments
from tests.store.kit import entries

MEMORY, OURS, HICACHE = "SGLang's memory", "kvoffload's disk", "HiCache's files"
TARGET = 1.2
FILES = ["*.safetensors", "*.json", "*.txt"]


class Bench:
    def __init__(self, tokens: int) -> None:
        self.prompt = random.Random(0).choices(range(3, 256), k=tokens)
        self.hit = (tokens - 1) // BLOCK * BLOCK
        self.short_prompt = random.Random(1).choices(range(3, 256), k=tokens - self.hit)
        self.right: list[int] | None = None

    def first_token(self, server: Server, cached: int) -> float:
        answers = []
        server.ask(self.short_prompt, 1)  # or it would start colder than the others
        took = seconds(lambda: answers.append(server.ask(self.prompt, 1)))
        self.right = self.right or answers[0].output.tokens
        if answers[0].output.tokens != self.right or answers[0].cached // BLOCK * BLOCK != cached:
            sys.exit(f"expected {self.right} with {cached} tokens cached, got {answers[0]}:\n{server.log[-4000:]}")
        return took

    def fill(self, start: Callable[[], Server], count_blocks: Callable[[], int]) -> None:
        with start() as server:
            self.first_token(server, cached=0)
            wait_until(lambda: count_blocks() * BLOCK >= self.hit)

    def after_restart(self, start: Callable[[], Server], folder: Path) -> float:
        with start() as server:
            drop_from_page_cache(folder)
            return self.first_token(server, self.hit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--page-size", type=int, default=BLOCK, choices=(1, BLOCK), help="HiCache runs only with 16")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, report = parser.parse_args(), Report()
    bench = Bench(arguments.tokens)
    sizes = {"page_size": arguments.page_size, "max_total_tokens": 2 * arguments.tokens}
    # Or each start would ask the hub again.
    folder = (
        arguments.model if Path(arguments.model).is_dir() else snapshot_download(arguments.model, allow_patterns=FILES)
    )
    start = functools.partial(Server, folder, context_length=arguments.tokens + 8, **sizes)

    with tempfile.TemporaryDirectory() as scratch, start() as plain:
        cold = bench.first_token(plain, cached=0)
        store, files = Path(scratch) / "store", Path(scratch) / "hicache"
        ours = functools.partial(start, store, settings={"ram_size": 0, "staging_size": "512MiB", "load": "auto"})
        bench.fill(ours, lambda: sum(entry.blocks for entry in entries(store)))
        contenders = {
            MEMORY: lambda: bench.first_token(plain, bench.hit),
            OURS: lambda: bench.after_restart(ours, store),
        }
        if arguments.page_size == BLOCK:
            theirs = functools.partial(start, **hicache_arguments(files))
            bench.fill(theirs, lambda: len(list(files.glob("*.bin"))))
            contenders[HICACHE] = lambda: bench.after_restart(theirs, files)
        times = interleaved(contenders, arguments.rounds)

    print(f"{arguments.model}, {bench.hit} of {arguments.tokens} tokens cached")
    what = "Time to first token from disk after a restart"
    report.ratio(f"{what}, beside SGLang's own hit", ratios(times[OURS], times[MEMORY]), at_most=TARGET)
    report.ratio(f"{what}, speed-up over computing", [cold / took for took in times[OURS]])
    if HICACHE in times:
        report.ratio(f"{what}, speed-up over HiCache", ratios(times[HICACHE], times[OURS]), at_least=1)
    report.figure("first token, computed", [cold * 1e3], "ms")
    for name, taken in times.items():
        report.figure(f"first token from {name}", [took * 1e3 for took in taken], "ms")
    report.finish()


if __name__ == "__main__":
    main()
