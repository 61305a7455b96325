"""Clients for a real vLLM, and comparisons of engines under their traffic."""

import itertools
import random
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import Report, interleaved, ratios
from tests.rig.engine import Engine, scheduler_of, to_vllm
from tests.vllm_connector.support import counters, settle

OURS, PLAIN = "kvoffload", "no connector"
GPU_NO_REUSE_TARGET = 0.99

Conversation = list[list[int]]  # what the user says in each turn


_seeds = itertools.count()


class Traffic(NamedTuple):
    count: int  # of conversations
    turns: list[int]  # the tokens that the user says in each
    answer_tokens: int
    clients: int
    awaits_saves: bool = False  # not at a GPU's pace, where a disk may be slower than the engine for good


class Served(NamedTuple):
    seconds: float
    first_tokens: list[float]  # seconds, for each request
    prompt_tokens: int
    cached_tokens: int


def serve(llm: Any, conversations: list[Conversation], clients: int, answer_tokens: int, await_saves: bool) -> Served:
    """Runs in the engine's process. Each client sends its next request when the last one is answered.

    A conversation goes to the back of the queue after each turn.
    """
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


def serve_arrivals(llm: Any, arrivals: list[tuple[float, list[int]]], answer_tokens: int) -> Served:
    """As `serve`, for prompts that arrive so many seconds from now, whatever the engine is doing."""
    engine, began = llm.llm_engine, time.perf_counter()
    due = deque((began + seconds, prompt) for seconds, prompt in arrivals)
    sent_at, first_tokens, cached_tokens = {}, [], 0
    while due or engine.has_unfinished_requests():
        while due and due[0][0] <= time.perf_counter():
            sent_at[name := str(time.monotonic_ns())], prompt = due.popleft()
            engine.add_request(name, *to_vllm(prompt, answer_tokens)[:2])
        if not (engine.has_unfinished_requests() or scheduler_of(llm).has_requests()):
            time.sleep(max(0.0, due[0][0] - time.perf_counter()))
            continue
        for output in engine.step():
            if output.request_id in sent_at:
                first_tokens.append(time.perf_counter() - sent_at.pop(output.request_id))
            cached_tokens += output.num_cached_tokens if output.finished else 0
    prompt_tokens = sum(len(prompt) for _, prompt in arrivals)
    return Served(time.perf_counter() - began, first_tokens, prompt_tokens, cached_tokens)


def first_token_while_decoding(llm: Any, prompt: list[int], others: int) -> tuple[float, int]:
    """The seconds until a prompt's first token and its cached tokens, while this many other requests decode."""
    engine, names = llm.llm_engine, [f"{time.monotonic_ns()}-{number}" for number in range(others)]
    for name in names:
        engine.add_request(name, *to_vllm([3], 1000)[:2])
    for _ in range(4):
        engine.step()
    began = time.perf_counter()
    engine.add_request(name := str(time.monotonic_ns()), *to_vllm(prompt, 1)[:2])
    while not (answers := [output for output in engine.step() if output.request_id == name]):
        pass
    took = time.perf_counter() - began
    engine.abort_request(names)
    return took, answers[0].num_cached_tokens


def forget(llm: Any) -> None:
    """Empty the engine's own cache. vLLM's offloading holds blocks until it has copied them, in later steps."""
    core = llm.llm_engine.engine_core.engine_core
    while scheduler_of(llm).has_requests() or core.batch_queue or not llm.reset_prefix_cache():
        llm.llm_engine.step()


def conversations(count: int, turns: list[int], seed: int) -> list[Conversation]:
    rng = random.Random(seed)
    return [[rng.choices(range(3, 256), k=tokens) for tokens in turns] for _ in range(count)]


def run(engines: Mapping[str, Engine], name: str, traffic: Traffic) -> Served:
    talk, is_ours = conversations(traffic.count, traffic.turns, next(_seeds)), name == OURS
    served = engines[name].call(serve, talk, traffic.clients, traffic.answer_tokens, is_ours and traffic.awaits_saves)
    if is_ours:
        engines[name].call(settle)
    return served


def compare_without_reuse(
    report: Report,
    engines: Mapping[str, Engine],
    traffic: Traffic,
    rounds: int,
    targets: Mapping[str, float | None],
    what: str = "Throughput with no reuse",
) -> None:
    """`targets` names the engines that kvoffload's is held against."""
    before = engines[OURS].call(counters)
    times = interleaved({name: lambda name=name: run(engines, name, traffic).seconds for name in engines}, rounds)
    counts = engines[OURS].call(counters) - before
    is_lost = any(counts[f"dropped_saves.{reason}"] for reason in ("reused", "stalled", "error"))  # and not put off
    if counts["requests.hit"] or not counts["bytes.written"] or is_lost:
        sys.exit(f"traffic with no reuse had a hit, or was not saved: {dict(counts)}")
    for name, target in targets.items():
        report.ratio(f"{what} beside {name}", ratios(times[name], times[OURS]), at_least=target)
    if shed := counts["dropped_saves.shed"]:
        report.figure("writes that the disk was too slow for", [shed], "packs")


def compare_conversations(
    report: Report,
    title: str,
    engines: Mapping[str, Engine],
    traffic: Traffic,
    rounds: int,
    targets: Mapping[str, float] | None = None,
    p99_targets: Mapping[str, float] | None = None,
) -> None:
    """The first engine has no connector. `targets` are for the throughput, and `p99_targets` for the first token."""
    results: dict[str, list[Served]] = {name: [] for name in engines}
    for _, name in itertools.product(range(rounds), engines):
        results[name].append(run(engines, name, traffic))

    def first_tokens(name: str, percent: int) -> list[float]:
        return [1e3 * np.percentile(served.first_tokens, percent) for served in results[name]]

    plain, ours = results[next(iter(engines))], results[OURS]
    if any(a.cached_tokens >= b.cached_tokens for a, b in zip(plain, ours, strict=True)):
        sys.exit("kvoffload added no hits")
    for name, served in results.items():
        if name != OURS:
            throughput = ratios([it.seconds for it in served], [it.seconds for it in ours])
            report.ratio(f"{title}: throughput beside {name}", throughput, at_least=(targets or {}).get(name))
            for label, percent in (("median", 50), ("p99", 99)):
                speedups = ratios(first_tokens(name, percent), first_tokens(OURS, percent))
                target = (p99_targets or {}).get(name) if percent == 99 else None
                report.ratio(f"{title}: speed-up of the {label} first token over {name}", speedups, at_least=target)
        prefix = f"{title.lower()}, {name}"
        report.figure(
            f"{prefix}: requests a minute", [60 * len(s.first_tokens) / s.seconds for s in served], "requests"
        )
        report.figure(f"{prefix}: prompt tokens cached", [100 * s.cached_tokens / s.prompt_tokens for s in served], "%")
        report.figure(f"{prefix}: median first token", first_tokens(name, 50), "ms")
