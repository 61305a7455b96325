"""Clients for a real vLLM. Each sends its next request when the last one is answered."""

import random
import sys
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import Report, ratios
from tests.rig.engine import to_vllm
from tests.vllm_connector.support import settle

NO_REUSE_TARGET = 0.97

Conversation = list[list[int]]  # what the user says in each turn


class Served(NamedTuple):
    seconds: float
    first_tokens: list[float]  # seconds, for each request
    prompt_tokens: int
    cached_tokens: int


def serve(llm: Any, conversations: list[Conversation], clients: int, answer_tokens: int, await_saves: bool) -> Served:
    """Runs in the engine's process. A conversation goes to the back of the queue after each turn."""
    engine, waiting = llm.llm_engine, deque(([], turns) for turns in conversations)
    running: dict[str, tuple[list[int], Conversation]] = {}
    sent_at, first_tokens, prompt_tokens, cached_tokens = {}, [], 0, 0
    began = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < clients:
            history, (said, *later) = waiting.popleft()
            name = str(time.monotonic_ns())
            running[name], sent_at[name] = (history + said, later), time.perf_counter()
            engine.add_request(name, *to_vllm(history + said, answer_tokens)[:2])
        for output in engine.step():
            if output.request_id in sent_at:
                first_tokens.append(time.perf_counter() - sent_at.pop(output.request_id))
            if output.finished:
                prompt, later = running.pop(output.request_id)
                prompt_tokens, cached_tokens = prompt_tokens + len(prompt), cached_tokens + output.num_cached_tokens
                if later:
                    waiting.append((prompt + list(output.outputs[0].token_ids), later))
    if await_saves:
        settle(llm)
    return Served(time.perf_counter() - began, first_tokens, prompt_tokens, cached_tokens)


def conversations(count: int, turns: list[int], seed: int) -> list[Conversation]:
    rng = random.Random(seed)
    return [[rng.choices(range(3, 256), k=tokens) for tokens in turns] for _ in range(count)]


def compare_conversations(report: Report, plain: list[Served], ours: list[Served]) -> None:
    """Each list has one result for each round."""

    def first_tokens(rounds: list[Served], percent: int) -> list[float]:
        return [1e3 * np.percentile(served.first_tokens, percent) for served in rounds]

    if any(a.cached_tokens >= b.cached_tokens for a, b in zip(plain, ours, strict=True)):
        sys.exit("kvoffload added no hits")
    throughput = ratios([served.seconds for served in plain], [served.seconds for served in ours])
    report.ratio("Conversations: throughput beside no connector", throughput)
    for label, percent in (("median", 50), ("p99", 99)):
        speedups = ratios(first_tokens(plain, percent), first_tokens(ours, percent))
        report.ratio(f"Conversations: speed-up of the {label} time to first token", speedups)
    for name, rounds in (("without kvoffload", plain), ("with kvoffload", ours)):
        report.figure(f"requests a minute {name}", [60 * len(s.first_tokens) / s.seconds for s in rounds], "requests")
        report.figure(f"prompt tokens cached {name}", [100 * s.cached_tokens / s.prompt_tokens for s in rounds], "%")
        for label, percent in (("median", 50), ("p99", 99)):
            report.figure(f"{label} first token {name}", first_tokens(rounds, percent), "ms")
