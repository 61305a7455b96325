"""Engines as they run in production: 16 bits, FlashAttention, CUDA graphs and the growable KV cache."""

import pytest
import torch

from tests.rig import ON_GPU, Engine, random_tokens, tiny_model
from tests.vllm_connector.fast_path import fallback_of
from tests.vllm_connector.support import FULL_HIT, PROMPT, counters, from_store, hold_up, let_go, outcome

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.skipif(not ON_GPU, reason="needs RIG_DEVICE=cuda")]

GRAPHS = {"mode": 0, "cudagraph_mode": "FULL"}
PRODUCTION = {"dtype": "bfloat16", "block_size": 16, "enforce_eager": False, "compilation_config": GRAPHS}
# The growable cache is sized from all memory in use on the device, other tests' too.
GROWABLE = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.2, "enable_extensible_kv_cache": True}

needs_its_own_torch = pytest.mark.skipif(
    torch.__version__ < (2, 14), reason=f"torch.compile: vLLM needs torch 2.14 for it, not {torch.__version__}"
)


def test_pages_of_64_kib_are_loaded_directly_and_give_the_engines_own_tokens(tmp_path):
    arguments, prompt = PRODUCTION | {"block_size": 256}, random_tokens(7 * 256 + 5)
    with Engine(tiny_model(), tmp_path, **arguments) as engine:
        engine.ask(prompt)
        own = engine.ask(prompt)
    with Engine(tiny_model(), tmp_path, **arguments) as engine:
        for _tier in ("disk", "RAM"):  # the second is reported before its copies end
            assert outcome(from_store(engine, prompt)) == (7 * 256, own.tokens)
        assert fallback_of(engine) is None


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        pytest.param("llama", {}, id="full graphs"),
        pytest.param("llama", {"compilation_config": {}}, id="compiled", marks=needs_its_own_torch),
        pytest.param("llama", GROWABLE, id="growable"),
        pytest.param("llama", {"kv_cache_dtype": "fp8", "attention_backend": "TRITON_ATTN"}, id="fp8"),
        pytest.param("gemma3", {}, id="sliding and full"),
    ],
)
def test_a_hit_after_a_restart_equals_the_engines_own_hit(tmp_path, kind, arguments):
    """In 16 bits a hit may differ from a whole prefill, but two hits of the same KV may not."""
    with Engine(tiny_model(kind), tmp_path, **PRODUCTION | arguments) as engine:
        assert engine.ask(PROMPT).cached == 0
        own = engine.ask(PROMPT)
    with Engine(tiny_model(kind), tmp_path, **PRODUCTION | arguments) as engine:
        engine.ask(random_tokens(100, seed=5))  # so that other blocks are handed out
        assert outcome(engine.ask(PROMPT)) == outcome(own) == (FULL_HIT, own.tokens)


def test_kv_that_graphs_generated_hits_in_the_next_turn(tmp_path):
    with Engine(tiny_model(), tmp_path, **PRODUCTION) as engine:
        chat = PROMPT + engine.ask(PROMPT, 300).tokens + random_tokens(2)
        own = engine.ask(chat)
        assert outcome(from_store(engine, chat)) == outcome(own) == (624, own.tokens)


@pytest.mark.parametrize("arguments", [{}, GROWABLE], ids=["fixed", "growable"])
def test_queued_saves_survive_a_sleep_that_unmaps_the_cache(tmp_path, arguments):
    def sleep_and_wake(llm):
        llm.sleep(level=1)
        let_go(llm)
        llm.wake_up()

    with Engine(tiny_model(), tmp_path, enable_sleep_mode=True, **PRODUCTION | arguments) as engine:
        engine.call(hold_up, "kvoffload.tiers.disk.tier.DiskTier.guess_missing")
        engine.ask(PROMPT)
        own = engine.ask(PROMPT)
        engine.call(sleep_and_wake)
        assert outcome(from_store(engine, PROMPT)) == (FULL_HIT, own.tokens)
        assert engine.call(counters)["requests.hit"] == 1
