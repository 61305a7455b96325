"""kvoffload beside vLLM's own offloading on a simulated GPU: `python -m benchmarks.paced [ROW...]`.

`gpu_pace.py` says what is simulated. With no reuse, the targets are 0.99x of the throughput without a connector, and
that compute never waits for the bus. In the other rows, kvoffload must be no worse than `OffloadingConnector`.
"""

import argparse
import contextlib
import functools
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.gpu_pace import BLOCK, RAM_BYTES, paced_engine, paced_peer
from benchmarks.measure import Report, interleaved, ratios
from benchmarks.traffic import (
    GPU_NO_REUSE_TARGET,
    OURS,
    PLAIN,
    Served,
    Traffic,
    compare_conversations,
    compare_without_reuse,
    first_token_while_decoding,
    forget,
    run,
    serve_arrivals,
)
from tests.rig import Engine
from tests.simulated_gpu.engine import PEER, device_counts
from tests.vllm_connector.fast_path import fallback_of
from tests.vllm_connector.support import settle

NO_REUSE = Traffic(count=48, turns=[2048], answer_tokens=32, clients=16)  # whose prompts fill steps of 8,192 tokens
AGENTS = Traffic(count=16, turns=[6000, 400, 400, 400], answer_tokens=8, clients=8)  # which fill 1.8 pools
ARRIVALS, ARRIVALS_A_SECOND, NEW_TOKENS, STORED_TOKENS = 24, 5, 8000, (1024, 2048, 6016)
DECODING = 8  # requests, in an engine that is busy

Engines = dict[str, Engine]


def tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(3, 256), k=count)


def no_reuse(report: Report, engines: Engines, rounds: int) -> None:
    """RAM may be pinned as it fills, so that is timed apart. It is full by the end of the round that warms up."""
    before, plain = engines[OURS].call(device_counts), run(engines, PLAIN, NO_REUSE).seconds
    filling = [plain / run(engines, OURS, NO_REUSE).seconds for _ in range(2)]
    report.ratio(f"Throughput with no reuse beside {PLAIN}, while RAM first fills", filling)
    compare_without_reuse(report, engines, NO_REUSE, rounds, {PLAIN: GPU_NO_REUSE_TARGET, PEER: None})
    waited = (engines[OURS].call(device_counts) - before)["compute_waited"]
    report.ratio("Time that compute waited for the bus", [1e3 * waited], at_most=0, unit="ms")


def first_token(
    report: Report,
    engines: Engines,
    rounds: int,
    lengths: Sequence[int] = (2000, 16000),
    states: Sequence[str] = ("idle", "busy"),
) -> None:
    def idle(engine: Engine, prompt: list[int]) -> float:
        engine.call(forget)
        took, answer = engine.time_to_first_token(prompt)
        return checked(took, answer.cached, prompt)

    def busy(engine: Engine, prompt: list[int]) -> float:
        engine.call(forget)
        return checked(*engine.call(first_token_while_decoding, prompt, DECODING), prompt)

    def checked(took: float, cached: int, prompt: list[int]) -> float:
        if cached < len(prompt) - 2 * BLOCK:  # an audit computes one block more
            sys.exit(f"expected a whole hit of {len(prompt)} tokens, got {cached}")
        return 1e3 * took

    rivals = {name: engines[name] for name in (PEER, OURS)}
    for count in lengths:
        prompt = tokens(random.Random(-count - 1), count)
        for engine in rivals.values():
            engine.ask(prompt, 2)
        for state in states:
            timed = idle if state == "idle" else busy
            times = interleaved({name: functools.partial(timed, it, prompt) for name, it in rivals.items()}, 3 * rounds)
            title = f"First token of {count:,} from RAM, {state}"
            report.ratio(f"{title}: speed-up over {PEER}", ratios(times[PEER], times[OURS]), at_least=1)
            for name, values in times.items():
                report.figure(f"first token of {count:,}, {state}, {name}", values, "ms")


def arrivals(report: Report, engines: Engines, rounds: int, shrink: int = 1) -> None:
    """Both engines get the same prompts at the same times. Those that return have left the engine's own cache."""
    results: dict[str, list[Served]] = {PEER: [], OURS: []}
    stored_tokens = []
    for seed in range(rounds):
        rng = random.Random(seed)
        stored = [tokens(rng, rng.choice(STORED_TOKENS) // shrink) for _ in range(ARRIVALS // 2)]
        prompts = [it + tokens(rng, 100) for it in stored] + [tokens(rng, NEW_TOKENS // shrink) for _ in stored]
        rng.shuffle(prompts)
        times = np.cumsum([rng.expovariate(ARRIVALS_A_SECOND * shrink) for _ in prompts]).tolist()
        stored_tokens.append(sum(map(len, stored)))
        for name, served in results.items():
            engines[name].generate(stored, 2)
            engines[name].call(forget)
            served.append(engines[name].call(serve_arrivals, list(zip(times, prompts, strict=True)), 4))
        engines[OURS].call(settle)
    hits = {name: [it.cached_tokens for it in served] for name, served in results.items()}
    seconds = {name: [it.seconds for it in served] for name, served in results.items()}
    report.ratio(f"Random arrivals: hit tokens beside {PEER}", ratios(hits[OURS], hits[PEER]), at_least=1)
    # The arrivals set the length of a round, so engines that keep up differ only by noise in the third digit.
    throughput = [round(it, 2) for it in ratios(seconds[PEER], seconds[OURS])]
    report.ratio(f"Random arrivals: throughput beside {PEER}", throughput, at_least=1)
    for name, served in results.items():
        report.figure(
            f"arrivals, {name}: stored tokens that hit", [100 * it for it in ratios(hits[name], stored_tokens)], "%"
        )
        report.figure(f"arrivals, {name}: mean first token", [1e3 * np.mean(it.first_tokens) for it in served], "ms")


def agents(report: Report, engines: Engines, rounds: int) -> None:
    compare_conversations(report, "Agents", engines, AGENTS, rounds, {PEER: 1}, p99_targets={PEER: 1})


ROWS: dict[str, Callable[[Report, Engines, int], None]] = {
    "no-reuse": no_reuse,
    "first-token": first_token,
    "arrivals": arrivals,
    "agents": agents,
}


@contextlib.contextmanager
def engines_on(store: Path) -> Iterator[Engines]:
    """RAM holds four pools, and so every row's prompts. Only kvoffload writes them to disk too."""
    ram_size = 2 * RAM_BYTES
    starts = {
        PLAIN: paced_engine,
        PEER: functools.partial(paced_peer, ram_size),
        OURS: functools.partial(paced_engine, store, settings={"ram_size": ram_size}),
    }
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(start()) for name, start in starts.items()}
        yield engines
        counts = {name: engines[name].call(device_counts) for name in (PEER, OURS)}
        print(f"Bytes copied from or to memory that was not pinned: {counts[OURS]['pageable_bytes']:.0f}")
        if (
            fallback_of(engines[OURS])
            or counts[PEER]["pageable_bytes"]
            or any(it["refusals"] for it in counts.values())
        ):
            sys.exit(f"a connector was not on its fast path: {counts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, report = parser.parse_args(), Report()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder, engines_on(Path(folder)) as engines:
        for row in arguments.rows or ROWS:
            ROWS[row](report, engines, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
