"""RAM as large as the engine's own pool, on a simulated GPU: `python -m benchmarks.tight_ram [ROW...]`.

`gpu_pace.py` says what is simulated. No engine has a disk. Prompts that fill 80% of pool and RAM together must hit nine
times in ten, agents must get 1.5x the throughput of `OffloadingConnector`, and with no reuse the copies that RAM's
lack of room adds must cost at most 1% of the throughput.
"""

import argparse
import contextlib
import functools
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.gpu_pace import BLOCK, POOL_TOKENS, TOKEN_BYTES, paced_engine, paced_peer
from benchmarks.measure import Report, interleaved, ratios
from benchmarks.paced import AGENTS, NO_REUSE, Engines, tokens
from benchmarks.traffic import GPU_NO_REUSE_TARGET, OURS, PLAIN, run, serve
from tests.simulated_gpu.engine import PEER, device_counts
from tests.vllm_connector.support import counters

PROMPT_TOKENS, FILL, CLIENTS = 2048, 0.8, 4


def repeats(report: Report, engines: Engines, rounds: int) -> None:
    """Each round repeats as many prompts as there are, and all engines get the same."""
    rng = random.Random(0)
    prompts = [tokens(rng, PROMPT_TOKENS) for _ in range(int(FILL * 2 * POOL_TOKENS / PROMPT_TOKENS))]
    picks = [rng.choices(prompts, k=len(prompts)) for _ in range(rounds)]
    for name, engine in engines.items():
        _, *served = (engine.call(serve, [[it] for it in batch], CLIENTS, 2, False) for batch in (prompts, *picks))
        hits = [100 * it.cached_tokens / (len(prompts) * (PROMPT_TOKENS - BLOCK)) for it in served]
        title = f"Prompts that fill {FILL:.0%} of pool and RAM, repeated at random: hits with {name}"
        report.ratio(title, hits, at_least=90 if name == OURS else None, unit="%")


def agents(report: Report, engines: Engines, rounds: int) -> None:
    served = {name: [run(engines, name, AGENTS) for _ in range(rounds)] for name in engines}
    seconds = {name: [it.seconds for it in results] for name, results in served.items()}
    for name in (it for it in engines if it != OURS):
        speedups = ratios(seconds[name], seconds[OURS])
        report.ratio(f"Agents: throughput beside {name}", speedups, at_least=1.5 if name == PEER else None)
    for name, results in served.items():
        shares = [100 * it.cached_tokens / it.prompt_tokens for it in results]
        report.figure(f"agents, {name}: prompt tokens cached", shares, "%")
        report.figure(f"agents, {name}: seconds", seconds[name], "s")


def no_reuse(report: Report, engines: Engines, rounds: int) -> None:
    """The round that warms up fills both the pool and RAM."""
    counts = []

    def seconds(name: str) -> float:
        took = run(engines, name, NO_REUSE).seconds
        if name == OURS:
            counts.append(engines[OURS].call(counters) + engines[OURS].call(device_counts))
        return took

    times = interleaved({name: functools.partial(seconds, name) for name in (PLAIN, OURS)}, rounds)
    grown = counts[-1] - counts[0]
    if grown["requests.hit"] or not grown["late_copies.made"]:
        sys.exit(f"traffic with no reuse had a hit, or RAM had room: {dict(grown)}")
    computed = rounds * NO_REUSE.count * (sum(NO_REUSE.turns) + NO_REUSE.answer_tokens - BLOCK) * TOKEN_BYTES
    title = "With no reuse and RAM full"
    report.ratio(f"{title}: throughput beside {PLAIN}", ratios(times[PLAIN], times[OURS]), at_least=GPU_NO_REUSE_TARGET)
    report.ratio(f"{title}: bytes to the host, beside ample RAM", [1 + grown["bytes.copied_late"] / computed])
    report.ratio(
        f"{title}: time that compute waited for the bus", [1e3 * grown["compute_waited"]], at_most=0, unit="ms"
    )


ROWS: dict[str, Callable[[Report, Engines, int], None]] = {"repeats": repeats, "agents": agents, "no-reuse": no_reuse}


@contextlib.contextmanager
def engines_on(store: Path) -> Iterator[Engines]:
    ram_size = POOL_TOKENS * TOKEN_BYTES
    starts = {
        PLAIN: paced_engine,
        PEER: functools.partial(paced_peer, ram_size),
        OURS: functools.partial(paced_engine, store, settings={"ram_size": ram_size, "disk_size": 0}),
    }
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(start()) for name, start in starts.items()}
        yield engines
        counts = engines[OURS].call(counters)
        print(f"Blocks copied late: {counts['late_copies.made']}, and lost before that: {counts['late_copies.lost']}")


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
