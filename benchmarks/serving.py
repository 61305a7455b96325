"""A real vLLM under traffic, with and without kvoffload: `python -m benchmarks.serving`.

With no reuse, the target is at least 0.97x of the throughput without a connector; the time to finish the saves counts.
Then conversations take turns, and together hold several times what the engine's KV pool does.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Report, interleaved, ratios
from benchmarks.traffic import NO_REUSE_TARGET, Served, compare_conversations, conversations, serve
from tests.rig import BLOCK, SMOLLM, Engine, tiny_model
from tests.vllm_connector.support import counters

CLIENTS = 2
ANSWER_TOKENS = 8
KV_BYTES = 256 << 20


def without_reuse(model: str, store: Path, requests: int, tokens: int, rounds: int) -> list[float]:
    """The throughput with kvoffload over that without, for each round."""
    seeds = itertools.count()

    def run(engine: Engine, has_connector: bool) -> float:
        prompts = conversations(requests, [tokens], next(seeds))
        served = engine.call(serve, prompts, CLIENTS, ANSWER_TOKENS, has_connector)
        if served.cached_tokens:
            sys.exit("traffic with no reuse had a hit")
        return served.seconds

    sizes = {"max_model_len": tokens + ANSWER_TOKENS, "kv_cache_memory_bytes": KV_BYTES}
    with Engine(model, **sizes) as plain, Engine(model, store, **sizes) as ours:
        times = interleaved({"plain": lambda: run(plain, False), "ours": lambda: run(ours, True)}, rounds)
        counts = ours.call(counters)
    if not counts["bytes.written"] or any(name.startswith("dropped_saves") for name in counts):
        sys.exit(f"kvoffload did not save everything: {dict(counts)}")
    return ratios(times["plain"], times["ours"])


def with_turns(report: Report, model: str, store: Path, count: int, turns: list[int], rounds: int) -> None:
    longest = sum(turns) + ANSWER_TOKENS * len(turns)
    pool_blocks = CLIENTS * -(-longest // BLOCK) + 1  # vLLM keeps one for itself
    print(f"{count} conversations of {len(turns)} turns, {count * longest} tokens; the pool has {pool_blocks * BLOCK}")
    sizes = {"max_model_len": longest, "kv_cache_memory_bytes": KV_BYTES, "num_gpu_blocks_override": pool_blocks}
    with Engine(model, **sizes) as plain, Engine(model, store, **sizes) as ours:
        results: dict[Engine, list[Served]] = {plain: [], ours: []}
        for engine in results:
            engine.ask([3] * (BLOCK - 1), 1)
        for seed, engine in itertools.product(range(rounds), results):
            talk = conversations(count, turns, seed)
            results[engine].append(engine.call(serve, talk, CLIENTS, ANSWER_TOKENS, engine is ours))
    compare_conversations(report, results[plain], results[ours])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=60, help="with no reuse, where the cost is less than the noise")
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=192, help="of a first turn; later ones add a quarter of that")
    arguments, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        kept = without_reuse(arguments.model, folder / "once", CLIENTS, arguments.tokens, arguments.rounds)
        report.ratio("Throughput with no reuse beside no connector", kept, at_least=NO_REUSE_TARGET)
        # Its steps are about as short as a GPU's, so what the connector adds to each step shows.
        kept = without_reuse(str(tiny_model()), folder / "tiny", 16 * CLIENTS, arguments.tokens, arguments.rounds)
        report.figure("throughput with no reuse beside no connector, 4-layer toy model", kept, "x")
        turns = [arguments.tokens] + [arguments.tokens // 4] * (arguments.turns - 1)
        with_turns(report, arguments.model, folder / "turns", arguments.conversations, turns, rounds=3)
    report.finish()


if __name__ == "__main__":
    main()
