"""A real vLLM under traffic, with and without kvoffload: `python -m benchmarks.serving`.

With no reuse, the target is at least 0.97x of the throughput without a connector, and 0.9x for a toy model. The time
to finish the saves counts. Then conversations take turns, and together outgrow the engine's KV pool.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Report
from benchmarks.traffic import OURS, PLAIN, Traffic, compare_conversations, compare_without_reuse
from tests.rig import BLOCK, SMOLLM, Engine, tiny_model

NO_REUSE_TARGET, TOY_TARGET = 0.97, 0.9
CLIENTS = 2
ANSWER_TOKENS = 8
KV_BYTES = 256 << 20


@contextlib.contextmanager
def engines_of(model: str, store: Path, **sizes: int) -> Iterator[dict[str, Engine]]:
    sizes |= {"kv_cache_memory_bytes": KV_BYTES}
    with Engine(model, **sizes) as plain, Engine(model, store, settings={"load": "auto"}, **sizes) as ours:
        for engine in (plain, ours):
            engine.ask([3] * (BLOCK - 1), 1)
        yield {PLAIN: plain, OURS: ours}


def with_turns(report: Report, model: str, store: Path, traffic: Traffic) -> None:
    longest = sum(traffic.turns) + ANSWER_TOKENS * len(traffic.turns)
    pool_blocks = CLIENTS * -(-longest // BLOCK) + 1  # vLLM keeps one for itself
    with engines_of(model, store, max_model_len=longest, num_gpu_blocks_override=pool_blocks) as engines:
        compare_conversations(report, "Conversations", engines, traffic, rounds=3)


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
        # The toy's steps are nearly all Python, so what the connector adds to each step shows.
        for model, count, target, what in (
            (arguments.model, CLIENTS, NO_REUSE_TARGET, "Throughput with no reuse"),
            (str(tiny_model()), 16 * CLIENTS, TOY_TARGET, "Throughput of a 4-layer toy model with no reuse"),
        ):
            traffic = Traffic(count, [arguments.tokens], ANSWER_TOKENS, CLIENTS, awaits_saves=True)
            with engines_of(model, folder / str(count), max_model_len=arguments.tokens + ANSWER_TOKENS) as engines:
                compare_without_reuse(report, engines, traffic, arguments.rounds, {PLAIN: target}, what)
        turns = [arguments.tokens] + [arguments.tokens // 4] * (arguments.turns - 1)
        traffic = Traffic(arguments.conversations, turns, ANSWER_TOKENS, CLIENTS, awaits_saves=True)
        with_turns(report, arguments.model, folder / "turns", traffic)
    report.finish()


if __name__ == "__main__":
    main()
