"""Time to first token from disk after a restart, on a real SGLang: `python -m benchmarks.sglang_ttft`.

Target: at most 1.2x the in-memory hit of an engine with no linker. Each time from disk is taken in a new server that
has answered one unrelated short prompt, with no RAM tier and nothing in the page cache. With RIG_DEVICE=cuda, the model
has Llama-3-8B's shape and random weights. `--rehearse` takes that way on the CPU, and its figures mean nothing.
"""

import argparse
import functools
import json
import random
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.gpu_serving import LLAMA_8B
from benchmarks.measure import Report, drop_from_page_cache, interleaved, ratios, seconds
from tests.rig import ON_GPU, SMOLLM, wait_until
from tests.rig.models import SHAPE
from tests.sglang_connector.rig import BLOCK, Server, hicache_arguments
from tests.tiers.kit import entries

COMPUTED, MEMORY, OURS, HICACHE = "computed", "from SGLang's memory", "from kvoffload's disk", "from HiCache's files"
TARGET = 1.2
SETTINGS = {"ram_size": 0, "staging_size": "512MiB", "load": "auto"}

Start = Callable[..., Server]


class Bench:
    def __init__(self, tokens: int, *, has_random_weights: bool) -> None:
        self.prompt = random.Random(0).choices(range(3, 256), k=tokens)
        self.hit = (tokens - 1) // BLOCK * BLOCK
        self.short_prompt = random.Random(1).choices(range(3, 256), k=tokens - self.hit)
        self.has_random_weights = has_random_weights  # whose likeliest token is a matter of rounding
        self.right: list[int] | None = None

    def first_token(self, server: Server, cached: int) -> float:
        answers = []
        server.ask(self.short_prompt, 1)  # or it would start colder than the others
        took = seconds(lambda: answers.append(server.ask(self.prompt, 1)))
        self.right = self.right or answers[0].output.tokens
        is_right = self.has_random_weights or answers[0].output.tokens == self.right
        if not is_right or answers[0].cached // BLOCK * BLOCK != cached:
            sys.exit(f"expected {self.right} with {cached} tokens cached, got {answers[0]}:\n{server.log[-4000:]}")
        return took

    def restarts(self, start: Start, folder: Path, count_blocks: Callable[[], int]) -> Callable[[], float]:
        """Fill the folder, and return a contender that starts a new server on it."""
        with start() as server:
            self.first_token(server, cached=0)
            wait_until(lambda: count_blocks() * BLOCK >= self.hit)

        def after_restart() -> float:
            with start() as server:
                drop_from_page_cache(folder)
                return self.first_token(server, self.hit)

        return after_restart

    def times(self, start: Start, scratch: Path, page: int, rounds: int) -> dict[str, list[float]]:
        """HiCache keeps a file for each page, so it runs only with pages of a whole block."""
        start, store, files = functools.partial(start, page_size=page), scratch / "store", scratch / "hicache"
        settings = SETTINGS | ({"weights_id": "random"} if self.has_random_weights else {})
        with start() as plain:
            computed = self.first_token(plain, cached=0)
            ours = functools.partial(start, store, settings=settings)
            contenders = {
                MEMORY: lambda: self.first_token(plain, self.hit),
                OURS: self.restarts(ours, store, lambda: sum(entry.blocks for entry in entries(store))),
            }
            if page == BLOCK:
                theirs = functools.partial(start, **hicache_arguments(files))
                contenders[HICACHE] = self.restarts(theirs, files, lambda: len(list(files.glob("*.bin"))))
            times = interleaved(contenders, rounds)
        shutil.rmtree(store)
        return times | {COMPUTED: [computed]}


def random_llama(folder: Path) -> Start:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B if ON_GPU else LLAMA_8B | SHAPE))
    on_gpu = {"dtype": "bfloat16", "attention_backend": None, "mem_fraction_static": 0.8} if ON_GPU else {}
    return functools.partial(Server, folder, load_format="dummy", skip_tokenizer_init=True, **on_gpu)


def real_model(name: str) -> Start:
    """It is downloaded here, or each start would ask the hub again."""
    files = ["*.safetensors", "*.json", "*.txt"]
    return functools.partial(Server, name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--page-sizes", type=int, nargs="+", default=[BLOCK, 1], choices=(BLOCK, 1))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rehearse", action="store_true")
    arguments, report = parser.parse_args(), Report()
    bench = Bench(arguments.tokens, has_random_weights=ON_GPU or arguments.rehearse)
    print(f"{bench.hit} of {arguments.tokens} tokens are stored")
    with tempfile.TemporaryDirectory() as scratch:
        start = random_llama(Path(scratch) / "model") if bench.has_random_weights else real_model(arguments.model)
        start = functools.partial(start, context_length=arguments.tokens + 8, max_total_tokens=2 * arguments.tokens)
        for page in arguments.page_sizes:
            times, what = bench.times(start, Path(scratch), page, arguments.rounds), f"`--page-size {page}`"
            title = f"{what}: first token from disk after a restart"
            report.ratio(f"{title}, beside SGLang's own hit", ratios(times[OURS], times[MEMORY]), at_most=TARGET)
            report.ratio(f"{title}, speed-up over computing", [times[COMPUTED][0] / took for took in times[OURS]])
            if HICACHE in times:
                report.ratio(f"{title}, speed-up over HiCache", ratios(times[HICACHE], times[OURS]), at_least=1)
            for name, taken in times.items():
                report.figure(f"{what}: first token {name}", [took * 1e3 for took in taken], "ms")
    report.finish(counts_targets=not arguments.rehearse)


if __name__ == "__main__":
    main()
