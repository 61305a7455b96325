"""The RAM tier of a real engine: alone, over several ranks, and shared by ranks that hold the same KV."""

import builtins
import io
import os
import threading
import time

import pytest

from kvoffload.warmup import warm
from tests.rig import BLOCK, Engine, Prompt, Server, random_tokens, tiny_adapter, tiny_model, variations, wait_until
from tests.rig.engine import generate, scheduler_of
from tests.rig.service import this_service
from tests.tiers.kit import cli_json
from tests.vllm_connector.support import (
    FULL_HIT,
    PROMPT,
    flip_block,
    from_store,
    in_its_service,
    needs_rig_kernels,
    outcome,
    packs,
    uncached,
    worker_connector,
)

pytestmark = pytest.mark.engine

RAM_ONLY = {"disk_size": 0, "ram_size": "32MiB", "staging_size": "8MiB"}
RPC = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}


def of_each_rank(engine):
    def describe(worker):
        store = worker_connector().store
        store.flush()
        in_ram = in_its_service(lambda: this_service().core.ram.used)
        return {"ram_size": store.ram_size, "in_ram": in_ram, **store.counters.snapshot()}

    return engine.call(lambda llm: llm.collective_rpc(describe))


@pytest.mark.parametrize(("kind", "ranks"), [("llama", 1), ("llama", 2), ("gemma3", 1)])
def test_with_no_store_it_hits_after_the_engines_own_cache_is_reset(kind, ranks):
    with Engine(tiny_model(kind), settings=RAM_ONLY, tensor_parallel_size=ranks, env=RPC) as engine:
        first = engine.ask(PROMPT)
        engine.forget()
        assert (first.cached, outcome(engine.ask(PROMPT))) == (0, (FULL_HIT, first.tokens))
        assert of_each_rank(engine)[0]["hit_tokens.ram"] == FULL_HIT
    assert [first.tokens] == uncached(tiny_model(kind), [PROMPT])


def test_the_scheduler_hears_of_evictions_and_offers_no_load_that_fails():
    prompts = [random_tokens(len(PROMPT), seed) for seed in range(5)]
    with Engine(tiny_model(), settings=RAM_ONLY | {"ram_size": 25 * BLOCK * 2048}) as engine:
        first = [engine.ask(prompt).tokens for prompt in prompts]
        again = [outcome(from_store(engine, prompts[number])) for number in (4, 3, 2, 0)]
        assert again == [(FULL_HIT, first[4]), (FULL_HIT, first[3]), (5 * BLOCK, first[2]), (0, first[0])]
        assert "miss.absent" not in of_each_rank(engine)[0]


def test_stats_and_every_selector_of_purge_reach_blocks_that_are_only_in_ram(tmp_path):
    store, lora = tmp_path / "store", ("sql", tiny_adapter(tmp_path / "sql"))
    prompt, bystander = Prompt(PROMPT, lora=lora, salt="acme"), random_tokens(len(PROMPT), seed=1)
    with Engine(tiny_model(), store, settings=RAM_ONLY, enable_lora=True) as engine:
        right = engine.generate([prompt])[0].tokens
        engine.ask(bystander)
        engine.call(lambda llm: worker_connector().store.flush())
        stats = cli_json("stats", "--store", store)
        (namespace,), (adapter,), (tenant,) = stats["namespaces"], stats["adapters"], stats["tenants"]
        assert (stats["blocks"], stats["ram_blocks"], adapter["ram_blocks"], tenant["ram_blocks"]) == (0, 20, 10, 10)
        for selector, takes_all in (
            (["--salt", "acme"], False),
            (["--tenant", tenant["id"][:8]], False),
            (["--adapter", "sql"], False),
            (["--tokens", ",".join(map(str, PROMPT)), "--salt", "acme"], False),
            (["--namespace", namespace["id"][:8]], True),
            (["--model", tiny_model().name], True),
            (["--origin", "engine"], True),
        ):
            assert outcome(from_store(engine, prompt)) == (FULL_HIT, right)
            cli_json("purge", "--store", store, "--yes", *selector)
            assert outcome(from_store(engine, prompt)) == (0, right)
            assert from_store(engine, bystander).cached == (0 if takes_all else FULL_HIT)
        cli_json("config", "--store", store, "mode=off")
        wait_until(lambda: from_store(engine, bystander).cached == 0)
    assert cli_json("stats", "--store", store)["ram_blocks"] == 0 and not list((store / "packs").iterdir())


def test_warm_confirms_blocks_in_ram():
    fits, too_long = ({"prompt": random_tokens(blocks * BLOCK, blocks)} for blocks in (4, 30))
    with Server(tiny_model(), settings=RAM_ONLY | {"ram_size": 20 * BLOCK * 2048}) as server:
        first, second = (warm([fits], server=server.url) for _ in range(2))
        assert (first.ok, first.confirmed, first.warmed, second.cached) == (True, True, 1, 1)
        assert "20 of its 30 blocks stay in RAM" in warm([too_long], server=server.url).problems[0].cause


@needs_rig_kernels
def test_mla_latents_are_held_once_and_damage_stops_all_ranks_alike(tmp_path):
    arguments = {"before": variations.prefix_caching_for_mla, "tensor_parallel_size": 2, "env": RPC}
    with Engine(tiny_model("mla"), tmp_path, settings={"ram_size": "32MiB"}, **arguments) as engine:
        right = engine.ask(PROMPT).tokens
        engine.forget()
        assert outcome(engine.ask(PROMPT)) == (FULL_HIT, right)
        leader, follower = of_each_rank(engine)
        latents = sum(header.blocks * header.block_bytes for header, _ in packs(tmp_path))
        assert (leader["ram_size"], leader["hit_tokens.ram"], leader["in_ram"]) == (32 << 20, FULL_HIT, latents)
        assert "bytes.read" not in leader | follower and "hit_tokens.ram" not in follower
    flip_block(tmp_path, 6)
    with Engine(tiny_model("mla"), tmp_path, settings={"ram_size": 0}, **arguments) as engine:
        assert outcome(engine.ask(PROMPT)) == (6 * packs(tmp_path)[0][0].block_tokens, right)
        assert sum(rank.get("miss.damaged", 0) for rank in of_each_rank(engine)) >= 1


def test_an_engine_has_few_threads_of_ours_and_its_steps_touch_no_file(tmp_path):
    def calls_of_ours(llm, prompts):
        import sys

        engine_thread, found = threading.current_thread(), []
        # vLLM's own read, a thread's start, and the two waits of a few milliseconds that spare a request a step.
        allowed = ("_load", "in_background", "collect", "await_start")

        def watch(owner, name):
            real = getattr(owner, name)

            def watched(*args, **kwargs):
                frame, callers = sys._getframe(1), []
                while frame and threading.current_thread() is engine_thread:
                    callers.append(frame.f_globals["__name__"])
                    if frame.f_code.co_name in allowed:
                        break
                    frame = frame.f_back
                else:
                    if args != (0,) and any(caller.startswith("kvoffload") for caller in callers[:4]):
                        found.append((name, callers[:4]))
                return real(*args, **kwargs)

            setattr(owner, name, watched)

        for name in ("open", "stat", "lstat", "scandir", "listdir", "read", "pread"):
            watch(os, name)
        for owner, name in ((builtins, "open"), (io, "open"), (time, "sleep"), (threading.Condition, "wait")):
            watch(owner, name)
        interval, answers = sys.getswitchinterval(), generate(llm, prompts)
        scheduler_of(llm).kv_cache_manager.block_pool.reset_prefix_cache()  # the patches here would count as new code
        answers += generate(llm, prompts)
        assert len([it for it in threading.enumerate() if it.name.startswith("kvoffload")]) <= 10, threading.enumerate()
        return found, interval, [answer.cached for answer in answers]

    prompts = [PROMPT, Prompt(PROMPT, lora=("sql", tiny_adapter(tmp_path / "sql")))]
    with Engine(tiny_model(), tmp_path / "store", enable_lora=True) as engine:
        engine.generate(prompts)
    with Engine(tiny_model(), tmp_path / "store", enable_lora=True) as engine:
        found = engine.call(calls_of_ours, [*prompts, random_tokens(len(PROMPT), seed=1)])
    assert found == ([], 0.005, [FULL_HIT, FULL_HIT, 0, *[FULL_HIT] * 3])
