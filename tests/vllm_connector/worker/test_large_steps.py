"""A step that makes more KV than staging holds is copied over the next ones, from blocks that nobody holds."""

import json

import pytest

from tests.rig import BLOCK, Engine, Server, random_tokens, tiny_model, variations, wait_until
from tests.rig.engine import generate, scheduler_of
from tests.tiers.kit import cli_json, run_cli
from tests.vllm_connector.support import (
    counters,
    held_blocks,
    hold_up,
    let_go,
    needs_rig_kernels,
    outcome,
    packs,
    settle,
    uncached,
    with_mode,
    worker_connector,
)

pytestmark = pytest.mark.engine

LONG = random_tokens(1800)
WHOLE = 1792
SMALL = {"ram_size": 0, "staging_size": "1MiB"}


def hit_after_a_restart(store, kind="llama", prompt=LONG):
    with Engine(tiny_model(kind), store) as engine:
        answer = engine.ask(prompt)
    assert answer.tokens == uncached(tiny_model(kind), [prompt])[0]
    return answer.cached


@pytest.mark.parametrize(
    ("kind", "ram_size", "arguments"),
    [
        ("llama", 0, {}),
        ("llama", "1MiB", {}),
        ("gemma3", 0, {}),
        ("gemma3", "512KiB", {}),
        ("mistral", 0, {}),
        ("gemma3", 0, {"enable_prefix_caching": False}),
        pytest.param("llama", 0, {"before": variations.async_scheduling}, marks=needs_rig_kernels),
    ],
)
def test_an_engine_that_closes_after_one_token_has_stored_the_whole_prompt(tmp_path, kind, ram_size, arguments):
    with Engine(tiny_model(kind), tmp_path, settings=SMALL | {"ram_size": ram_size}, **arguments) as engine:
        engine.call(hold_up, "os.pwritev", seconds=0.02)
        engine.ask(LONG, 1)
        assert kind == "mistral" or engine.call(counters)["dropped_saves.queue_full"]
        assert engine.call(held_blocks) == 0
    assert hit_after_a_restart(tmp_path, kind) == WHOLE


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_idle_server_steps_on_until_warm_sees_the_whole_prompt(tmp_path, ranks):
    (prompts := tmp_path / "prompts.jsonl").write_text(f'{{"prompt": {LONG}}}')
    with Server(tiny_model("gemma3"), tmp_path / "store", settings=SMALL, tensor_parallel_size=ranks) as server:
        done = run_cli("warm", prompts, "--server", server.url, "--store", tmp_path / "store", "--json")
    summary = json.loads(done.stdout.splitlines()[-1])
    assert (summary["warmed"], summary["failed"]) == (1, 0)
    counts = cli_json("stats", "--store", tmp_path / "store")["counters"]
    assert counts["requests.warmup"] == 2, "one asks for the namespace"
    assert not {"requests.miss", "prompt_tokens.looked_up"} & counts.keys()


def overwrite_the_kv(llm):
    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        layer.kv_cache.fill_(1)


def reset(llm):
    assert llm.reset_prefix_cache()
    overwrite_the_kv(llm)
    assert not scheduler_of(llm).connector.has_pending_push_work()
    generate(llm, [[1]], 1)


def sleep(llm):
    llm.sleep(level=1)
    overwrite_the_kv(llm)  # the CPU worker ignores sleep
    llm.wake_up()


def reuse(llm):
    generate(llm, [with_mode(random_tokens(1000, seed=1), "off")], 1)


@pytest.mark.parametrize("harm", [reset, sleep, reuse])
def test_blocks_that_lose_their_kv_with_copies_pending_are_not_saved(tmp_path, harm):
    with Engine(tiny_model(), tmp_path, settings=SMALL, num_gpu_blocks_override=66) as engine:
        engine.call(hold_up, "os.pwritev")
        engine.ask(LONG, 1)
        engine.call(harm)
        engine.call(let_go)
    hit = hit_after_a_restart(tmp_path)
    assert 0 < hit < WHOLE and (harm is not reuse or hit == (65 - 32) * BLOCK)


def test_freed_blocks_that_the_engine_does_not_cache_are_handed_out_last(tmp_path):
    with Engine(tiny_model(), tmp_path, settings=SMALL, enable_prefix_caching=False) as engine:
        engine.call(hold_up, "os.pwritev")
        engine.ask(LONG, 1)
        engine.call(reuse)
        engine.call(let_go)
        engine.call(settle)
    assert hit_after_a_restart(tmp_path) == WHOLE


def test_behind_a_hung_disk_the_engine_comes_to_rest(tmp_path):
    def step_until_idle(llm):
        from kvoffload_vllm.worker import saving

        saving.STALL_SECONDS = 0.2
        assert scheduler_of(llm).connector.has_pending_push_work()
        wait_until(lambda: llm.llm_engine.step() or not scheduler_of(llm).has_requests())
        return counters(llm)["dropped_saves.stalled"], worker_connector().worker._saving._backlog

    with Engine(tiny_model(), tmp_path, settings=SMALL) as engine:
        engine.call(hold_up, "os.pwritev")
        engine.ask(LONG, 1)
        assert engine.call(step_until_idle) == (1, [])
        engine.call(let_go)


def test_sliding_windows_are_saved_at_the_end_now_and_then_and_where_prompts_have_parted(tmp_path):
    def branching_at(blocks, seed):
        return LONG[: blocks * BLOCK] + random_tokens(15 * BLOCK, seed)

    prompts = [branching_at(*it) for it in ((2, 1), (20, 2), (20, 3), (40, 4))] + [[*LONG[:1600], 1]]
    right = uncached(tiny_model("gemma3"), prompts)
    with Engine(tiny_model("gemma3"), tmp_path, settings={"ram_size": 0}) as engine:
        engine.ask(LONG, 1)
        engine.call(settle)
        assert sum(header.blocks for header, _ in packs(tmp_path) if header.checkpoint) == 3 + 4 + 12
        answers = []
        for prompt in prompts:
            engine.forget()
            answers.append(outcome(engine.ask(prompt)))
            engine.call(settle)
    assert answers == list(zip([n * BLOCK for n in (2, 3, 20, 32, 50)], right, strict=True))
