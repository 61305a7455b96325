"""What requests and settings say about which KV is kept: leases, generated tokens, and `warm` under a write budget."""

import json

import pytest

from tests.rig import BLOCK, Engine, Prompt, Server, random_tokens, tiny_model
from tests.rig.engine import to_vllm
from tests.tiers.kit import run_cli
from tests.vllm_connector.scheduler.test_scheduling import stop_after
from tests.vllm_connector.support import (
    FULL_HIT,
    PROMPT,
    from_store,
    needs_036,
    needs_rig_kernels,
    outcome,
    packs,
    settle,
    uncached,
    warnings_in,
    with_mode,
)

pytestmark = pytest.mark.engine

PROMPT_ONLY = {"extra_args": {"kv_transfer_params": {"kvoffload_save_generated": False}}}
OFF = {"extra_args": {"kv_transfer_params": {"kvoffload": "off"}}}


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_a_request_can_keep_what_it_generates_out_of_the_store(tmp_path, kind):
    other = random_tokens(len(PROMPT), seed=1)
    with Engine(tiny_model(kind), tmp_path) as engine:
        turns = [
            it.tokens + engine.ask(it, 3 * BLOCK).tokens for it in (Prompt(PROMPT, sampling=PROMPT_ONLY), Prompt(other))
        ]
        answers = [from_store(engine, turn) for turn in turns]
    assert list(map(outcome, answers)) == list(
        zip((FULL_HIT, 13 * BLOCK), uncached(tiny_model(kind), turns), strict=True)
    )


def test_without_save_generated_a_request_that_stops_early_leaves_its_prompt_alone(tmp_path):
    with Engine(tiny_model(), tmp_path, settings={"save_generated": False}) as engine:
        next_turn = PROMPT + engine.call(stop_after, PROMPT, 2 * BLOCK)
        engine.call(settle)
        assert sum(header.blocks for header, _ in packs(tmp_path)) == 10
        assert from_store(engine, next_turn).cached == FULL_HIT


def send(llm, *requests, **fields):
    """Each is a prompt and the hints that come with it, as (type, lease or payload)."""
    from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

    for number, (prompt, *hints) in enumerate(requests):
        payloads = [(kind, {"lease_id": it} if isinstance(it, str) else it) for kind, it in hints]
        actions = [KvHintAction(kind, f"cpu.{kind}", "1.0", payload) for kind, payload in payloads]
        envelope = KvHintsEnvelope("0.1", str(number), actions)
        llm.llm_engine.add_request(str(number), *to_vllm(prompt, 2)[:2], kv_hints=envelope, **fields)
    settle(llm)


@needs_rig_kernels
def test_a_lease_keeps_a_prompt_in_ram_until_its_owner_releases_it(right_tokens):
    def after_a_flood(*requests):
        engine.call(send, *requests)
        engine.generate([random_tokens(len(PROMPT), next(seeds)) for _ in range(12)], 1)
        answer = from_store(engine, PROMPT)
        assert answer.tokens == right_tokens
        return answer.cached

    seeds, retain, release = iter(range(1, 999)), ("retain", "chat"), ("release", "chat")
    with Engine(tiny_model(), settings={"disk_size": 0, "ram_size": "3MiB", "eviction": "lru"}) as engine:
        assert after_a_flood((PROMPT,)) == 0
        assert after_a_flood((Prompt(PROMPT, sampling=OFF), retain)) == 0
        assert after_a_flood((PROMPT, retain), ([1], release)) == 0  # which arrives while that request runs
        assert after_a_flood((PROMPT, retain)) == FULL_HIT
        assert after_a_flood((Prompt([1], salt="stranger"), release)) == FULL_HIT
        assert after_a_flood(([1], release)) == 0


@needs_036
def test_an_invalidation_takes_a_lease_out_of_ram_and_a_hint_that_cannot_be_read_is_ignored(right_tokens):
    def after(*requests, **fields):
        engine.call(send, *requests, **fields)
        answer = from_store(engine, with_mode(PROMPT, "read_only"))
        assert answer.tokens == right_tokens
        return answer.cached

    invalidate = ("invalidate", "chat")
    with Engine(tiny_model(), settings={"disk_size": 0}) as engine:
        assert after((PROMPT, ("invalidate", {"scope": "request"}))) == 0
        assert after((PROMPT, ("retain", {})), session_id="chat") == FULL_HIT
        assert after((PROMPT[: 4 * BLOCK], ("retain", "system prompt"))) == FULL_HIT
        assert after((Prompt([1], salt="stranger"), invalidate)) == FULL_HIT
        assert after(([1], ("retain", None))) == FULL_HIT
        assert after(([1], invalidate)) == 4 * BLOCK
        assert after(([1], ("release", "system prompt"))) == 4 * BLOCK
    assert [line for line in warnings_in(engine.log) if "kv_hints" in line] == warnings_in(engine.log) != []


def test_warm_is_written_whatever_the_budget(tmp_path, right_tokens):
    store, in_ram = tmp_path / "store", random_tokens(len(PROMPT), seed=1)
    (log := tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": it}) for it in (PROMPT, in_ram)))
    with Server(tiny_model(), store, settings={"disk_writes_per_day": "1MiB"}) as server:
        for seed in range(2, 8):
            server.ask(random_tokens(len(PROMPT), seed), 1)
        others_tokens = server.ask(in_ram).tokens
        assert sum(header.blocks for header, _ in packs(store)) <= 16
        done = run_cli("warm", log, "--server", server.url, "--store", store)
        assert done.returncode == 0, done.stdout + done.stderr
        server.kill()
    with Engine(tiny_model(), store) as engine:
        answers = engine.generate([PROMPT, in_ram])
    assert list(map(outcome, answers)) == [(FULL_HIT, right_tokens), (FULL_HIT, others_tokens)]
