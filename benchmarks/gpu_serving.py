"""vLLM on a GPU, beside no connector and its own offloading: `RIG_DEVICE=cuda python -m benchmarks.gpu_serving`.

The model has Llama-3-8B's shape and random weights. Targets: no worse than `OffloadingConnector` with the same RAM, in
the first token from RAM and in throughput, and with no reuse 0.99x of no connector. It needs 70 GiB of GPU memory and
50 GiB of RAM. `--rehearse` runs the same steps on the simulated GPU with a toy model, and its figures mean nothing.
"""

import argparse
import contextlib
import functools
import json
import random
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measure import Report, interleaved, ratios
from benchmarks.paced import arrivals, first_token
from benchmarks.traffic import (
    GPU_NO_REUSE_TARGET,
    OURS,
    PLAIN,
    Traffic,
    compare_conversations,
    compare_without_reuse,
    forget,
)
from tests.rig import ON_GPU, Engine, tiny_model
from tests.rig.engine import scheduler_of
from tests.simulated_gpu.engine import PEER, peer_config, simulated_engine
from tests.vllm_connector.fast_path import fallback_of
from tests.vllm_connector.support import clear_ram, counters, settle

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
BLOCK, CLIENTS = 16, 16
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
RAM_BYTES = 16 << 30
SETTINGS = {"weights_id": "random", "disk_size": "32GiB"}
NO_REUSE = Traffic(2 * CLIENTS, [1024], answer_tokens=128, clients=CLIENTS)
CHATS = Traffic(3 * CLIENTS, [1536, 32, 32], answer_tokens=128, clients=CLIENTS)
AGENTS = Traffic(12, [8000, 400, 400, 400], answer_tokens=16, clients=3)  # prefill dominates


def first_tokens(report: Report, engines: dict[str, Engine], tokens: int, rounds: int) -> None:
    prompt, hit = random.Random(tokens).choices(range(3, 256), k=tokens), (tokens - 1) // BLOCK * BLOCK
    ours = engines[OURS]

    def timed(name: str, cached: int, *, forgets: bool = True) -> float:
        if forgets:
            engines[name].call(forget)
        took, answer = engines[name].time_to_first_token(prompt)
        if answer.cached != cached:
            sys.exit(f"expected a hit of {cached} tokens with {name}, got {answer.cached}")
        return took

    def from_tier(tier: str) -> float:
        ours.call(settle)
        if tier == "disk":
            ours.call(clear_ram)
        before, took = ours.call(counters), timed(OURS, hit)
        if (ours.call(counters) - before)[f"hit_tokens.{tier}"] != hit:
            sys.exit(f"the hit did not come from {tier}")
        return took

    for name in engines:
        timed(name, 0)
    contenders = {
        "computed": lambda: timed(PLAIN, 0),
        "from the engine's memory": lambda: timed(PLAIN, hit, forgets=False),
        f"from {PEER}": lambda: timed(PEER, hit),
        "from the RAM tier": lambda: from_tier("ram"),
        "from disk": lambda: from_tier("disk"),
    }
    times = interleaved(contenders, rounds)
    speedups = ratios(times[f"from {PEER}"], times["from the RAM tier"])
    report.ratio(f"First token of {tokens:,} from the RAM tier, speed-up over {PEER}", speedups, at_least=1)
    for name in ("from the RAM tier", "from disk"):
        speedups = ratios(times["computed"], times[name])
        report.ratio(f"First token of {tokens:,} {name}, speed-up over computing", speedups)
    for name, seconds in times.items():
        report.figure(f"first token of {tokens:,} {name}", [took * 1e3 for took in seconds], "ms")


def set_load(llm: Any, choice: str) -> None:
    """Each tier's first token is timed with `load=always`, and traffic with the default."""
    membership = scheduler_of(llm).connector.store._membership
    membership._layers["argument"]["load"] = choice
    membership._follow(membership.state)


def starts(folder: Path, is_rehearsal: bool) -> dict[str, Callable[[], Engine]]:
    if is_rehearsal:
        sizes = {"max_model_len": 2048, "kv_cache_memory_bytes": 5 << 20, "block_size": 64}  # pages of 32 KiB
        start, ram_bytes = functools.partial(simulated_engine, tiny_model(), computes=False, **sizes), 256 << 20
    else:
        (model := folder / "model").mkdir()
        (model / "config.json").write_text(json.dumps(LLAMA_8B))
        start, ram_bytes = functools.partial(Engine, model, **ENGINE), RAM_BYTES
    return {
        PLAIN: start,
        PEER: functools.partial(start, kv_transfer_config=peer_config(ram_bytes)),
        OURS: functools.partial(start, folder / "store", settings=SETTINGS | {"ram_size": ram_bytes}),
    }


def shrunk(traffic: Traffic) -> Traffic:
    return traffic._replace(turns=[tokens // 16 for tokens in traffic.turns], answer_tokens=2, count=3 * CLIENTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--conversation-rounds", type=int, default=2)
    parser.add_argument("--rehearse", action="store_true")
    arguments, report = parser.parse_args(), Report()
    if not (ON_GPU or arguments.rehearse):
        print("Not measured: it needs a GPU, and RIG_DEVICE=cuda.")
        return
    sized = shrunk if arguments.rehearse else lambda traffic: traffic
    with contextlib.ExitStack() as stack:
        wanted = starts(Path(stack.enter_context(tempfile.TemporaryDirectory())), arguments.rehearse)
        with ThreadPoolExecutor() as pool:
            starting = {name: pool.submit(start) for name, start in wanted.items()}
        for started in starting.values():  # so that those which did start are stopped if another did not
            if not started.exception():
                stack.enter_context(started.result())
        engines = {name: started.result() for name, started in starting.items()}
        if fallback := fallback_of(engines[OURS]):
            sys.exit(f"{engines[OURS].log[-3000:]}\nThe fast path fell back: {fallback}.")
        lengths = (129, 1025) if arguments.rehearse else (2000, 16000)
        for tokens in lengths:
            first_tokens(report, engines, tokens, arguments.rounds)
        first_token(report, engines, 1, lengths, states=["busy"])
        engines[OURS].call(set_load, "auto")
        arrivals(report, engines, 1, shrink=16 if arguments.rehearse else 1)
        targets = {PLAIN: GPU_NO_REUSE_TARGET, PEER: 1}
        compare_without_reuse(report, engines, sized(NO_REUSE), min(3, arguments.rounds), targets)
        if arguments.rehearse:  # whose hits are too short to be worth a step
            engines[OURS].call(set_load, "always")
        for title, traffic in (("Agents", AGENTS), ("Chats", CHATS)):
            compare_conversations(report, title, engines, sized(traffic), arguments.conversation_rounds, {PEER: 1})
    report.finish(counts_targets=not arguments.rehearse)


if __name__ == "__main__":
    main()
