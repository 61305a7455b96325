"""A real vLLM on a GPU, with and without kvoffload: `RIG_DEVICE=cuda python -m benchmarks.gpu_serving`.

The model has Llama-3-8B's shape and random weights. It measures the time to first token from each tier, throughput with
no reuse (target 0.97x), and conversations that outgrow the KV pool. It needs 50 GiB of GPU memory, RAM and disk.
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import Report, interleaved, ratios
from benchmarks.traffic import NO_REUSE_TARGET, Served, compare_conversations, conversations, serve
from tests.rig import ON_GPU, Engine, run_forked
from tests.vllm_connector.support import counters, settle, worker_connector

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
}
BLOCK, CLIENTS, ANSWER_TOKENS = 16, 16, 128
ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "block_size": BLOCK,
    "max_model_len": 16384,
    "max_num_seqs": CLIENTS,
    "kv_cache_memory_bytes": 4 << 30,  # 32,768 tokens
    "enforce_eager": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}
SETTINGS = {"weights_id": "random", "ram_size": "16GiB", "disk_size": "32GiB"}

_seeds = itertools.count()


def first_tokens(report: Report, plain: Engine, ours: Engine, tokens: int, rounds: int) -> None:
    prompt, hit = random.Random(tokens).choices(range(3, 256), k=tokens), (tokens - 1) // BLOCK * BLOCK

    def timed(engine: Engine, cached: int) -> float:
        took, answer = engine.time_to_first_token(prompt)
        if answer.cached != cached:
            sys.exit(f"expected a hit of {cached} tokens, got {answer.cached}: {dict(ours.call(counters))}")
        return took

    def computed() -> float:
        plain.forget()
        return timed(plain, 0)

    def from_tier(tier: str) -> float:
        ours.call(settle)
        ours.forget()
        if tier == "disk":
            ours.call(lambda llm: worker_connector().store._runtime.ram.clear())
        before, took = ours.call(counters), timed(ours, hit)
        if (ours.call(counters) - before)[f"hit_tokens.{tier}"] != hit:
            sys.exit(f"the hit did not come from {tier}")
        return took

    timed(ours, 0)
    contenders = {
        "computed": computed,
        "from the engine's memory": lambda: timed(plain, hit),
        "from the RAM tier": lambda: from_tier("ram"),
        "from disk": lambda: from_tier("disk"),
    }
    times = interleaved(contenders, rounds)
    for name in ("from the RAM tier", "from disk"):
        speedups = ratios(times["computed"], times[name])
        report.ratio(f"First token of {tokens:,} {name}, speed-up over computing", speedups)
    for name, seconds in times.items():
        report.figure(f"first token of {tokens:,} {name}", [took * 1e3 for took in seconds], "ms")


def run(engine: Engine, count: int, turns: list[int], has_connector: bool) -> Served:
    """Saves that are still queued at the end are not timed, since a disk may be slower than a GPU for good."""
    served = engine.call(serve, conversations(count, turns, next(_seeds)), CLIENTS, ANSWER_TOKENS, False)
    if has_connector:
        engine.call(settle)
    return served


def without_reuse(report: Report, plain: Engine, ours: Engine, rounds: int) -> None:
    requests, tokens, before = 2 * CLIENTS, 1024, ours.call(counters)
    contenders = {
        "plain": lambda: run(plain, requests, [tokens], False).seconds,
        "ours": lambda: run(ours, requests, [tokens], True).seconds,
    }
    times, counts = interleaved(contenders, rounds), ours.call(counters) - before
    if counts["requests.hit"] or counts["saved.blocks"] * BLOCK < (rounds + 1) * requests * tokens:
        sys.exit(f"traffic with no reuse had a hit, or was not saved: {dict(counts)}")
    kept = ratios(times["plain"], times["ours"])
    report.ratio("Throughput with no reuse beside no connector", kept, at_least=NO_REUSE_TARGET)


def with_turns(report: Report, plain: Engine, ours: Engine, rounds: int) -> None:
    results: dict[Engine, list[Served]] = {plain: [], ours: []}
    for _, engine in itertools.product(range(rounds), results):
        results[engine].append(run(engine, 3 * CLIENTS, [1536, 32, 32], engine is ours))
    compare_conversations(report, results[plain], results[ours])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--conversation-rounds", type=int, default=3)
    arguments, report = parser.parse_args(), Report()
    if not ON_GPU:
        print("Not measured: it needs a GPU, and RIG_DEVICE=cuda.")
        return
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as beside:
        model = Path(scratch, "model")
        model.mkdir()
        (model / "config.json").write_text(json.dumps(LLAMA_8B))
        run_forked(int)  # starts the server that both engines are forked from
        starting = beside.submit(Engine, model, **ENGINE)
        with Engine(model, Path(scratch, "store"), settings=SETTINGS, **ENGINE) as ours, starting.result() as plain:
            for tokens in (2000, 16000):
                first_tokens(report, plain, ours, tokens, arguments.rounds)
            without_reuse(report, plain, ours, arguments.rounds)
            if arguments.conversation_rounds:
                with_turns(report, plain, ours, arguments.conversation_rounds)
    report.finish()


if __name__ == "__main__":
    main()
