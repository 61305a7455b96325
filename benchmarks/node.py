"""Engines that share a node's service, on simulated GPUs: `python -m benchmarks.node`. `gpu_pace.py` has the method."""

import argparse
import contextlib
import itertools
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_pace import BLOCK, POOL_TOKENS, SERVICE_ENVIRONMENT, SETTINGS, TOKEN_BYTES, paced_engine, paced_peer
from benchmarks.measure import Report, ratios
from benchmarks.traffic import OURS, conversations, forget, serve
from tests.rig import Engine, wait_until
from tests.rig.service import NodeService
from tests.simulated_gpu.engine import PEER, device_counts

ENGINES, CONVERSATIONS, TURNS, CLIENTS = 4, 48, [6000, 400, 400, 400, 400, 400], 4  # CLIENTS for each engine
RAM_BYTES = 2 * POOL_TOKENS * TOKEN_BYTES  # for each engine. The conversations fill three quarters of all four.
RAM_ONLY = {"disk_size": 0}


def start_service(folder: str, ram_size: int) -> NodeService:
    return NodeService(
        folder, SERVICE_ENVIRONMENT, ram_size=ram_size, staging_size=SETTINGS["staging_size"], **RAM_ONLY
    )


def restart(report: Report, rounds: int) -> None:
    """The successor has served one short request, as a readiness probe's, and has pinned its memory."""
    prompt = random.Random(0).choices(range(3, 256), k=16000)

    def first_token(engine: Engine) -> float:
        engine.call(forget)
        took, answer = engine.time_to_first_token(prompt)
        if answer.cached < len(prompt) - 2 * BLOCK:
            sys.exit(f"expected a whole hit, got {answer.cached} tokens")
        return 1e3 * took

    before, after, pinning = [], [], []
    with tempfile.TemporaryDirectory() as folder, start_service(folder, RAM_BYTES) as service:
        engine = paced_engine(Path(folder), settings=RAM_ONLY)
        engine.ask(prompt, 2)
        for _ in range(rounds):
            before.append(sorted(first_token(engine) for _ in range(3))[1])
            engine.kill()
            engine, began = paced_engine(Path(folder), settings=RAM_ONLY), time.monotonic()
            engine.ask([3] * 100, 2)
            wait_until(lambda it=engine: it.call(device_counts)["pinned_bytes"] >= service.metric("mapped_bytes"))
            pinning.append(time.monotonic() - began)
            after.append(first_token(engine))
        engine.kill()
    report.ratio(
        "First token of 16,000 after a kill and restart, beside the same hit before", ratios(after, before), at_most=1.1
    )
    report.figure("first token of 16,000 after the restart", after, "ms")
    report.figure("from the engine's start until the tier is pinned", pinning, "s")


def round_robin(engines: list[Engine], seed: int) -> tuple[float, int]:
    """Each turn of a conversation goes to the next engine, and all conversations take their turns together."""
    talk, began, cached = conversations(CONVERSATIONS, TURNS, seed), time.perf_counter(), 0
    with ThreadPoolExecutor(len(engines)) as pool:
        for turn in range(len(TURNS)):
            prompts = [[[token for said in each[: turn + 1] for token in said]] for each in talk]
            shares = [prompts[(number - turn) % ENGINES :: ENGINES] for number in range(ENGINES)]
            served = pool.map(lambda engine, share: engine.call(serve, share, CLIENTS, 8, False), engines, shares)
            cached += sum(it.cached_tokens for it in served)
    return time.perf_counter() - began, cached


def four_engines(report: Report, rounds: int) -> None:
    """The peer pins its RAM as it starts, and kvoffload as it first fills, so that round is reported apart."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(start_service(folder, ENGINES * RAM_BYTES))
        starts = {PEER: lambda: paced_peer(RAM_BYTES), OURS: lambda: paced_engine(Path(folder), settings=RAM_ONLY)}
        nodes = {name: [stack.enter_context(start()) for _ in range(ENGINES)] for name, start in starts.items()}
        runs = [{name: round_robin(engines, seed) for name, engines in nodes.items()} for seed in range(rounds + 1)]
    (peer_seconds, peer_hits), (seconds, hits) = (zip(*(run[name] for run in runs), strict=True) for name in nodes)
    title = f"Four engines behind round-robin routing, beside four of {PEER}"
    report.ratio(f"{title}: their hit tokens as a share of ours", ratios(peer_hits, hits), at_most=0.5)
    first, *later = ratios(peer_seconds, seconds)
    report.ratio(f"{title}: throughput", later, at_least=1.5)
    report.ratio(f"{title}: throughput while RAM first fills and is pinned", [first])
    prompt_tokens = CONVERSATIONS * sum(itertools.accumulate(TURNS))
    report.figure("four engines, kvoffload: prompt tokens cached", [100 * it / prompt_tokens for it in hits], "%")


def main() -> None:
    rows = {"restart": restart, "four-engines": four_engines}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=rows)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, report = parser.parse_args(), Report()
    for name, row in rows.items():
        if arguments.only in (None, name):
            row(report, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
