"""Kinds of cache, layouts and ranks, each on a real engine."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.records import Records
from tests.rig import BLOCK, Engine, Prompt, Server, random_tokens, tiny_model, variations
from tests.vllm_connector.support import (
    FULL_HIT,
    MAMBA,
    PROMPT,
    counters,
    flip_block,
    from_store,
    needs_real_kernels,
    needs_rig_kernels,
    outcome,
    packs,
    settle,
    uncached,
    with_mode,
)

pytestmark = pytest.mark.engine

MIXED_PRECISION = variations.FP8 | {"dtype": "bfloat16", "kv_cache_dtype_skip_layers": ["sliding_window"]}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def layout(name, kernel_block=None):
    return {"before": functools.partial(variations.any_layout, kernel_block), "env": {"VLLM_KV_CACHE_LAYOUT": name}}


def case(name, kind, arguments=None, marks=()):
    return pytest.param(kind, arguments or {}, id=name, marks=marks)


def namespace_in(store):
    (namespace,) = Records(Layout(store)).namespaces().values()
    return namespace


def restart(model, store, prompt, **arguments):
    """The answers of a first engine, which computes all of the prompt, and of a second with another capacity."""
    with Engine(model, store, **arguments) as engine:
        first = engine.ask(prompt)
    assert first.cached == 0
    with Engine(model, store, kv_cache_memory_bytes=48 << 20, **arguments) as engine:
        engine.ask(random_tokens(100, seed=5))  # so that other blocks are handed out
        return first, engine.ask(prompt)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        case("sliding and full", "gemma3"),
        case("all sliding", "mistral"),
        case("no hybrid allocator", "gemma3", {"disable_hybrid_kv_cache_manager": True}),
        case("mamba", "mamba", MAMBA),
        case("no prefix caching", "llama", {"enable_prefix_caching": False}),
        case("TP=2", "llama", {"tensor_parallel_size": 2}),
        case("PP=2", "gemma3", {"pipeline_parallel_size": 2, "before": variations.receive_between_stages}),
        case("fp8", "llama", variations.FP8, needs_rig_kernels),
        case("groups with different block sizes", "gemma3", MIXED_PRECISION, needs_rig_kernels),
        case("small kernel blocks", "llama", layout("LBNHC", kernel_block=16), needs_rig_kernels),
        *(case(name, "llama", layout(name), needs_rig_kernels) for name in ("LHBNC", "BLHNC", "BHLNC")),
        case("BLNHC", "gemma3", layout("BLNHC"), needs_rig_kernels),
        case("ngram drafts", "llama", {"speculative_config": NGRAM}, needs_real_kernels),
    ],
)
def test_a_restart_hits_and_gives_the_same_tokens(tmp_path, kind, arguments):
    first, second = restart(tiny_model(kind), tmp_path, PROMPT, **arguments)
    assert outcome(second) == (FULL_HIT, first.tokens)


def test_the_hybrid_allocator_stays_on_and_a_hit_reads_only_the_window(tmp_path):
    restart(tiny_model("gemma3"), tmp_path, PROMPT)
    full, sliding = namespace_in(tmp_path).parts
    assert (full.window, sliding.window) == (None, 3)
    with Engine(tiny_model("gemma3"), tmp_path, settings={"compression": "off", "ram_size": 0}) as engine:
        assert engine.ask(PROMPT).cached == FULL_HIT
        assert engine.call(counters)["bytes.read"] <= 10 * full.block_bytes + 3 * sliding.block_bytes


@needs_rig_kernels
def test_a_window_that_begins_inside_a_stored_block_leaves_the_null_block_alone(tmp_path):
    def null_block_is_zero(llm):
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        return not any(layer.kv_cache[0].any() for layer in layers)

    with Engine(tiny_model("gemma3"), tmp_path, **MIXED_PRECISION) as engine:
        first = engine.ask(PROMPT)
        assert outcome(from_store(engine, PROMPT)) == (FULL_HIT, first.tokens)
        assert engine.call(null_block_is_zero)
    namespace = namespace_in(tmp_path)
    assert (namespace.block_tokens, namespace.parts[1].block_shape[0]) == (2 * BLOCK, 2)


@pytest.mark.parametrize(
    ("kind", "arguments"), [case("full", "llama"), case("sliding", "gemma3"), case("mamba", "mamba", MAMBA)]
)
def test_the_engine_has_the_head_and_the_store_the_tail(tmp_path, kind, arguments):
    with Engine(tiny_model(kind), tmp_path, **arguments) as engine:
        whole = engine.ask(PROMPT)
    with Engine(tiny_model(kind), tmp_path, **arguments) as engine:
        for head in (2 * BLOCK, 8 * BLOCK):  # the second is within a window of the end
            engine.forget()
            engine.ask(with_mode(PROMPT[: head + 1], "off"))
            before = engine.call(counters)["hit_tokens.disk"] + engine.call(counters)["hit_tokens.ram"]
            assert outcome(engine.ask(PROMPT)) == (FULL_HIT, whole.tokens)
            after = engine.call(counters)["hit_tokens.disk"] + engine.call(counters)["hit_tokens.ram"]
            assert after - before == FULL_HIT - head


def test_a_hit_ends_at_the_last_recurrent_state(tmp_path):
    long = random_tokens(1024 + 5)
    fork = long[:1024] + random_tokens(80, seed=1)
    right = uncached(tiny_model("mamba"), [fork], **MAMBA)[0]
    with Engine(tiny_model("mamba"), tmp_path, settings={"compression": "off", "ram_size": 0}, **MAMBA) as engine:
        engine.ask(long[: 512 + 5])
        engine.ask(long + random_tokens(70, seed=2))
        engine.call(settle)
        states = [header.depth + 1 for header, _ in packs(tmp_path) if header.checkpoint]
        assert states == [512 // 64, 1088 // 64]
        assert outcome(from_store(engine, fork)) == (512, right)


def test_damage_to_a_window_falls_back_to_an_earlier_one(tmp_path):
    with Engine(tiny_model("gemma3"), tmp_path, settings={"compression": "off", "ram_size": 0}) as engine:
        first = engine.ask(PROMPT)
        engine.call(settle)
        flip_block(tmp_path, 8, part=1)
        assert outcome(from_store(engine, PROMPT)) == (8 * BLOCK, first.tokens)
        assert outcome(from_store(engine, PROMPT)) == (FULL_HIT, first.tokens)


@needs_rig_kernels
def test_mla_is_stored_once_for_all_ranks(tmp_path):
    prompt = PROMPT[: FULL_HIT + 1]
    arguments = {"before": variations.prefix_caching_for_mla, "tensor_parallel_size": 2}
    first, second = restart(tiny_model("mla"), tmp_path, prompt, **arguments)
    assert outcome(second) == (FULL_HIT, first.tokens)
    assert [part.rank for part in namespace_in(tmp_path).parts] == [0]


def test_ranks_with_different_lengths_both_use_the_shorter(tmp_path, right_tokens):
    arguments = {"tensor_parallel_size": 2, "settings": {"compression": "off"}}
    with Engine(tiny_model(), tmp_path, **arguments) as engine:
        engine.ask(PROMPT)
    flip_block(tmp_path, 8, part=0)
    flip_block(tmp_path, 5, part=1)
    for hit in (5 * BLOCK, FULL_HIT):
        with Engine(tiny_model(), tmp_path, **arguments) as engine:
            assert outcome(engine.ask(PROMPT)) == (hit, right_tokens)


def test_the_geometry_can_be_read_from_the_namespace(warm_store):
    namespace = namespace_in(warm_store)
    pages = namespace.traits["geometry"]["stage0_group0"]
    assert namespace.model == str(tiny_model())
    assert (len(pages["layers"]), pages["kv_heads"], pages["head_size"], pages["dtype"]) == (4, 2, 32, "float32")
    assert namespace.block_shape == (1, 4, 2, BLOCK, 64)


def test_engines_that_all_call_themselves_rank_0_share_a_store(tmp_path):
    prompts = [PROMPT + random_tokens(2 * BLOCK, seed) for seed in range(6)]
    with Engine(tiny_model(), tmp_path) as left, Engine(tiny_model(), tmp_path) as right:
        with ThreadPoolExecutor() as pool:
            halves = pool.map(Engine.generate, (left, right), (prompts[:3], prompts[3:]))
        tokens = [answer.tokens for half in halves for answer in half]
        left.call(settle)
        right.call(settle)
        assert [outcome(from_store(left, prompt)) for prompt in prompts[3:]] == [(12 * BLOCK, t) for t in tokens[3:]]
        assert [outcome(from_store(right, prompt)) for prompt in prompts[:3]] == [(12 * BLOCK, t) for t in tokens[:3]]
    assert sum(header.blocks for header, _ in packs(tmp_path)) == 10 + 2 * len(prompts)


def test_data_parallel_engines_share_hits(warm_store, right_tokens):
    # vLLM wants a NUMA node for each engine unless this is set, and any value but 0 also makes it bind threads.
    shared_cores = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with Server(tiny_model(), warm_store, data_parallel_size=2, api_server_count=1, env=shared_cores) as server:
        for rank in "01":
            server.client.headers["X-data-parallel-rank"] = rank
            assert outcome(server.ask(PROMPT)) == (FULL_HIT, right_tokens)
        hits = [
            line
            for line in server.client.get("/metrics").text.splitlines()
            if "external_prefix_cache_hits_total{" in line
        ]
    assert [float(line.split()[-1]) for line in hits] == [FULL_HIT, FULL_HIT]


@needs_real_kernels
def test_prompt_embeddings_hit_and_others_of_the_same_length_do_not(tmp_path):
    import torch

    first, second = (
        Prompt(extra={"prompt_embeds": torch.randn(len(PROMPT), 128, generator=torch.Generator().manual_seed(seed))})
        for seed in (0, 1)
    )
    right = uncached(tiny_model(), [first, second], enable_prompt_embeds=True)
    with Engine(tiny_model(), tmp_path, enable_prompt_embeds=True) as engine:
        engine.ask(first)
    with Engine(tiny_model(), tmp_path, enable_prompt_embeds=True) as engine:
        assert [outcome(engine.ask(prompt)) for prompt in (second, first)] == [(0, right[1]), (FULL_HIT, right[0])]


@needs_real_kernels
def test_a_draft_models_kv_is_restored_with_the_targets(tmp_path, right_tokens):
    drafts = {"method": "draft_model", "model": str(tiny_model(seed=1)), "num_speculative_tokens": 2}
    _, second = restart(tiny_model(), tmp_path, PROMPT, speculative_config=drafts)
    assert outcome(second) == (FULL_HIT, right_tokens)
    assert len(namespace_in(tmp_path).traits["geometry"]["stage0_group0"]["layers"]) == 8
