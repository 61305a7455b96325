"""A cache is carried from one official vLLM release to another."""

import pytest

from tests.migration.test_with_vllm import BRANCH, LONG, SAMPLE, namespace_ids, one_by_one, tokens_of
from tests.rig import BLOCK, Engine, Prompt, tiny_adapter, tiny_model
from tests.tiers.kit import check_store, cli_json
from tests.vllm_connector.support import needs_rig_kernels

pytestmark = [pytest.mark.engine, needs_rig_kernels]


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "float32"), ("gemma3", "bfloat16")])
def test_the_kv_of_vllm_0_30_serves_the_installed_release(tmp_path, kind, dtype):
    store, prompts, arguments = tmp_path / "store", [LONG, Prompt(LONG, salt="acme")], {"dtype": dtype}
    if kind == "llama":
        prompts += [BRANCH, Prompt(LONG, lora=("sql", tiny_adapter(tmp_path / "sql")))]
        arguments["enable_lora"] = True
    with Engine(tiny_model(kind), store, companions=("vllm-0.30",), **arguments) as engine:
        one_by_one(engine, [SAMPLE, *prompts])
    (old,) = namespace_ids(store)
    with Engine(tiny_model(kind), store, **arguments) as engine:
        assert engine.ask(SAMPLE).cached == 0
    (offer,) = (row for row in cli_json("migrate", "--store", store)["migrations"] if row["migration"] == "rehome")
    assert offer["applies"] and offer["command"].split()[3] == old[:12], offer
    report = cli_json(*offer["command"].split()[1:], "--store", store)
    assert report["proof"]["blocks"] == 4 and not report["dropped"]
    with Engine(tiny_model(kind), store, **arguments) as engine:
        answers = one_by_one(engine, prompts)
    with Engine(tiny_model(kind), **arguments) as engine:
        assert tokens_of(answers) == tokens_of(one_by_one(engine, prompts))
    assert [answer.cached for answer in answers] == [8 * BLOCK, 8 * BLOCK, 6 * BLOCK, 8 * BLOCK][: len(prompts)]
    check_store(store)
