"""Audits in a real engine. Where the keys are blinded, only an audit stands between a reader and wrong KV."""

import json
import re
import shlex

import pytest

from tests.cli.support import run
from tests.rig import BLOCK, Engine, Prompt, random_tokens, tiny_adapter, tiny_model, variations, wait_until
from tests.vllm_connector.support import (
    FULL_HIT,
    MAMBA,
    PROMPT,
    counters,
    from_store,
    hold_up,
    let_go,
    needs_rig_kernels,
    packs,
    settle,
    uncached,
)

pytestmark = pytest.mark.engine

EVERY_HIT = {"audit": "100%"}
PROMPTS = [random_tokens(len(PROMPT), seed) for seed in range(1, 7)]


def audits(engine):
    engine.call(settle)
    counts = engine.call(counters)
    return tuple(counts[f"audits.{outcome}"] for outcome in ("passed", "failed", "skipped"))


def scheduler_audits(llm):
    from tests.rig.engine import scheduler_of

    while scheduler_of(llm).has_requests():
        llm.llm_engine.step()
    counts = scheduler_of(llm).connector.store.counters.snapshot()
    return counts["audits.passed"], counts["audits.failed"], counts["audits.skipped"]


def blind():
    """Keys no longer see weights, configs or adapters."""
    from kvoffload.keys.namespace import Namespace

    describe, chain = Namespace.__init__, Namespace.chain

    def blindly(self, model, weights, *args, traits=None, **kwargs):
        seen = {name: value for name, value in (traits or {}).items() if name in ("geometry", "cache")}
        describe(self, model, "00", *args, traits=seen, **kwargs)

    Namespace.__init__ = blindly
    Namespace.chain = lambda self, tokens, lora=None, **kwargs: chain(self, tokens, **kwargs)


def weaken_mlps():
    """As a broken kernel would."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    multiply = RowParallelLinear.forward
    RowParallelLinear.forward = lambda layer, x: multiply(layer, 0.8 * x if "mlp" in layer.prefix else x)


def blind_llama4():
    variations.without_images()
    blind()


LLAMA4 = variations.LLAMA4 | {"before": blind_llama4}
ROPE = {"hf_overrides": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}}
FAULTS = {
    "weights": ({"seed": 1}, {}, {}),
    "rope": ({}, ROPE, {}),
    "adapter": ({}, {"enable_lora": True}, {}),
    "kernel": ({}, {"before": weaken_mlps}, {"before": None}),
    "llama4": ({"kind": "llama4"}, LLAMA4 | {"max_model_len": 32768}, LLAMA4 | {"max_model_len": 40000}),
}


@pytest.mark.parametrize("fault", [*list(FAULTS)[:-1], pytest.param("llama4", marks=needs_rig_kernels)])
def test_wrong_kv_stops_the_engine_within_six_hits_and_nothing_is_deleted(fault, tmp_path):
    model, writing, reading = FAULTS[fault]
    store, lora = tmp_path / "store", ("a", tiny_adapter(tmp_path / "a")) if fault == "adapter" else None
    with Engine(tiny_model(**model), store, **{"before": blind} | writing) as writer:
        for prompt in PROMPTS:
            writer.ask(Prompt(prompt, lora=lora))
    before, model = packs(store), tiny_model(model.get("kind", "llama"))
    with Engine(model, store, settings=EVERY_HIT, **{"before": blind} | reading) as reader:
        hits = [from_store(reader, prompt + random_tokens(3 * BLOCK)).cached for prompt in PROMPTS]
        assert (hits, audits(reader)) == ([FULL_HIT - BLOCK] * 3 + [0] * 3, (0, 3, 0))
        assert "has stopped loading and saving" in reader.log
        assert re.search(r"is in pack (\w+) and has the origin 'engine'", reader.log)[1] in {it.id for it, _ in before}
    assert packs(store) == before


def test_a_chain_that_failed_is_not_served_or_kept_or_built_on_until_it_is_purged(tmp_path):
    store, (wrong, valid, _, *_) = tmp_path / "store", PROMPTS
    longer = wrong + random_tokens(3 * BLOCK)
    (right,) = uncached(tiny_model(), [longer])
    for prompt, before in ((wrong, weaken_mlps), (valid, None)):
        with Engine(tiny_model(), store, before=before) as writer:
            writer.ask(prompt)
    before = packs(store)
    with Engine(tiny_model(), store, settings={"audit": "50%", "ram_size": 0}) as engine:
        assert engine.ask(valid).cached == FULL_HIT
        # The second waits for the first one's load, and computes on it before the audit has ended.
        answers = engine.generate([longer, wrong + random_tokens(2 * BLOCK, seed=9)], 1)
        assert [it.cached >= FULL_HIT - BLOCK for it in answers] == [True, True]
        assert audits(engine) == (0, 1, 0)
        again = engine.ask(longer)
        assert (again.cached, again.tokens) == (0, right)
        assert [from_store(engine, valid).cached for _ in range(2)] == [FULL_HIT - BLOCK] * 2
        assert (audits(engine), packs(store)) == ((2, 1, 0), before)

        run(*shlex.split(re.search(r"run: kvoffload (purge .*)", engine.log)[1]), "--yes")
        wait_until(lambda: from_store(engine, longer).cached)
        assert from_store(engine, longer).tokens == right


def test_every_hundredth_hit_is_audited_by_default_and_stats_show_it(warm_store):
    with Engine(tiny_model(), warm_store) as engine:
        hits = [from_store(engine, PROMPT, 1).cached for _ in range(100)]
    assert hits == [FULL_HIT] * 99 + [FULL_HIT - BLOCK]
    assert json.loads(run("stats", "--store", warm_store, "--json"))["audits"] == {
        "passed": 1,
        "failed": 0,
        "skipped": 0,
    }
    assert re.search(r"Audits +1 passed, 0 failed, 0 skipped", run("stats", "--store", warm_store))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("llama", {"max_num_batched_tokens": 24}),
        ("gemma3", {}),
        ("mistral", {}),
        ("llama", {"tensor_parallel_size": 2}),
        ("llama", {"pipeline_parallel_size": 2, "before": variations.receive_between_stages}),
        pytest.param(
            "llama",
            variations.FP8 | {"dtype": "bfloat16"},
            marks=needs_rig_kernels,
        ),
    ],
    ids=["chunked", "mixed windows", "all windows", "two ranks", "two stages", "fp8"],
)
def test_valid_kv_passes_with_equal_tokens_and_what_follows_it_is_saved(kind, arguments, tmp_path):
    prompt = random_tokens(20 * BLOCK + 9)
    longer = prompt + random_tokens(2 * BLOCK, seed=1)
    with Engine(tiny_model(kind), tmp_path, **arguments) as writer:
        right = writer.ask(prompt).tokens
    with Engine(tiny_model(kind), tmp_path, settings=EVERY_HIT, **arguments) as engine:
        for asked, blocks in ((prompt, 19), (longer, 19), (longer, 21), (prompt[: BLOCK + 1], 0)):
            engine.forget()
            answer = engine.ask(asked)
            assert answer.cached == blocks * BLOCK
            assert answer.tokens == right or asked is not prompt
            found = engine.call(scheduler_audits)
    assert found == (4, 0, 0)


def test_what_is_computed_on_a_hit_waits_for_the_audit_and_is_saved_at_shutdown(warm_store):
    longer, before = PROMPT + random_tokens(3 * BLOCK), packs(warm_store)
    with Engine(tiny_model(), warm_store, settings=EVERY_HIT) as engine:
        engine.call(hold_up, "kvoffload.service.audits.compare")
        assert engine.ask(longer).cached == FULL_HIT - BLOCK
        assert engine.call(counters)["bytes.written"] == 0
        assert packs(warm_store) == before
        engine.call(let_go)
    with Engine(tiny_model(), warm_store) as engine:
        assert engine.ask(longer).cached == FULL_HIT + 3 * BLOCK
    assert json.loads(run("stats", "--store", warm_store, "--json"))["audits"]["passed"] == 1


def test_with_no_state_a_block_earlier_the_whole_hit_is_served_and_the_audit_skipped(tmp_path):
    with Engine(tiny_model("mamba"), tmp_path, settings=EVERY_HIT, **MAMBA) as engine:
        right = engine.ask(PROMPT).tokens
        answer = from_store(engine, PROMPT)
        assert (answer.cached, answer.tokens, audits(engine)) == (FULL_HIT, right, (0, 0, 1))


def test_a_mismatch_behind_an_earlier_load_bars_that_load_too_and_a_purge_by_origin_lifts_nothing(tmp_path):
    longer, beside = (PROMPT[:FULL_HIT] + random_tokens(3 * BLOCK + 1, seed) for seed in (1, 2))
    with Engine(tiny_model(), tmp_path, before=weaken_mlps) as writer:
        writer.ask(longer, 1)
    before = packs(tmp_path)
    with Engine(tiny_model(), tmp_path, settings={"audit": "50%"}) as engine:
        assert [engine.ask(prompt, 1).cached for prompt in (PROMPT, longer)] == [FULL_HIT, FULL_HIT + 2 * BLOCK]
        assert audits(engine) == (0, 1, 0)
        assert from_store(engine, beside).cached == 0
        engine.ask(random_tokens(BLOCK + 1, seed=3), 1)
        run("purge", "--origin", "import", "--yes", "--store", tmp_path)
        wait_until(lambda: engine.ask(Prompt(PROMPT[: BLOCK + 1]), 1).cached == 0)  # the engine has heard of it
        assert from_store(engine, PROMPT).cached == 0
    assert len(packs(tmp_path)) == len(before) + 1
