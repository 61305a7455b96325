"""vLLM's process checkpoints. Its CPU worker has no part in them, so the calls are made as `gpu_worker` makes them."""

import psutil
import pytest

from tests.rig import Engine, random_tokens, tiny_model
from tests.rig.engine import generate, scheduler_of, to_vllm
from tests.vllm_connector.support import FULL_HIT, PROMPT, from_store, needs_036, outcome, warnings_in, worker_connector

pytestmark = [pytest.mark.engine, needs_036]


def prepare(llm):
    """Return the files that the process still has open or mapped."""
    connector = scheduler_of(llm).connector
    assert connector.supports_checkpoint(llm.llm_engine.vllm_config)
    assert llm.reset_prefix_cache()
    worker_connector().unregister_kv_caches()
    connector.checkpoint_prepare()
    worker_connector().checkpoint_prepare()
    process = psutil.Process()
    return [it.path for it in (*process.open_files(), *process.memory_maps())]


def restore(llm):
    worker_connector().checkpoint_restore()
    scheduler_of(llm).connector.checkpoint_restore()
    worker_connector().restore_kv_caches()


def change_the_weights(llm):
    def change(model):
        for weight in model.parameters():
            weight.data.mul_(1.1)

    llm.apply_model(change)
    generate(llm, [[1, 2, 3]], 1)


def finish_the_held_request(llm):
    while not (outputs := [output for output in llm.llm_engine.step() if output.finished]):
        pass
    return outputs[0].num_cached_tokens, list(outputs[0].outputs[0].token_ids)


def test_a_checkpoint_holds_nothing_of_the_store_and_the_restored_engine_hits(tmp_path, right_tokens):
    other = random_tokens(len(PROMPT), seed=1)
    with Engine(tiny_model(), tmp_path) as engine:
        engine.ask(PROMPT)
        engine.call(lambda llm: llm.llm_engine.add_request("held", *to_vllm(PROMPT, 8)[:2]))
        assert [path for path in engine.call(prepare) if str(tmp_path) in path or "memfd:kvoffload" in path] == []
        engine.call(restore)
        assert engine.call(finish_the_held_request) == (FULL_HIT, right_tokens)
        first = engine.ask(other)
        assert outcome(from_store(engine, other)) == (FULL_HIT, first.tokens)
        assert warnings_in(engine.log) == []

        engine.call(change_the_weights)
        engine.call(prepare)
        engine.call(restore)
        assert engine.ask(PROMPT).cached == 0
