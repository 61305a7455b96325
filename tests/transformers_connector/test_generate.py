from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

from kvoffload import InputError, Store
from kvoffload_transformers import CachedModel, Usage
from tests.rig import tiny_model
from tests.transformers_connector.tiny import hit, make_model, on_each_call, prompt


def test_another_instance_hits_and_computes_only_the_rest(model, wrap):
    assert hit(wrap(model)) == 0
    cached = wrap(make_model())
    assert hit(cached) == 64
    assert cached.last == Usage(prompt_tokens=70, cached_tokens=64, bypass=None)

    embedded = []
    with on_each_call(torch.nn.Embedding.forward, lambda arguments: embedded.append(arguments["input"].numel())):
        cached.generate(prompt(), max_new_tokens=2)
    assert embedded == [6, 1]


@pytest.mark.parametrize(("length", "expected"), [(1, 0), (16, 0), (17, 16), (64, 48), (65, 64)])
def test_whole_blocks_hit_short_of_the_last_token(model, wrap, length, expected):
    cached = wrap(model)
    assert [hit(cached, prompt(length)) for _ in range(2)] == [0, expected]


def test_a_pipeline_hits(model, wrap):
    cached, text = wrap(model), "The ferry leaves at nine. " * 3
    options = {"tokenizer": hf.AutoTokenizer.from_pretrained(tiny_model()), "max_new_tokens": 4, "do_sample": False}
    expected = hf.pipeline("text-generation", model=model, **options)(text)
    generate = hf.pipeline("text-generation", model=cached, **options)
    for cached_tokens, salt in ((0, None), (64, None), (0, "acme")):
        assert generate(text, cache_salt=salt) == expected
        assert (cached.last.cached_tokens, cached.last.bypass) == (cached_tokens, None)
        cached.store.flush()
    assert cached.to("cpu").float().eval() is cached


def test_a_prefix_hits_and_grows(model, wrap):
    cached = wrap(model)
    branch = torch.cat([prompt(40), prompt(60, seed=1)], dim=1)
    assert [hit(cached, tokens) for tokens in (prompt(48), prompt(100), prompt(100), branch, branch)] == [
        0,
        48,
        96,
        32,
        96,
    ]


ARCHITECTURES = {
    "gpt2": {},
    "bloom": {},
    "qwen3": {"head_dim": 16},
    "mixtral": {"num_local_experts": 2},
    "mistral": {"sliding_window": 24},
    "gemma3_text": {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "moshi": {"head_dim": 16, "ffn_dim": 64, "sliding_window": 24},  # its cache slides and its mask does not
    "gemma4_text": {  # layers of two widths, and layers that read another's KV
        "head_dim": 16,
        "global_head_dim": 32,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 24,
        "hidden_size_per_layer_input": 0,
    },
    "deepseek_v2": {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": None, "kv_lora_rank": 32},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures(wrap, kind):
    cached = wrap(make_model(kind, **ARCHITECTURES[kind]))
    assert [hit(cached, prompt(length)) for length in (70, 70, 40, 20, 120, 120)] == [0, 64, 32, 16, 64, 112]


def test_salts_share_nothing_and_reach_no_file(model, wrap, tmp_path):
    cached = wrap(model, keep_tokens=True)
    salts = [None, "secret-one", "secret-two"]
    assert [hit(cached, cache_salt=salt) for salt in salts * 2] == [0, 0, 0, 64, 64, 64]
    assert not any(b"secret-" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(InputError, match="cache_salt must be text"):
        cached.generate(prompt(), cache_salt=7)


def test_embeddings_hit_up_to_the_first_difference(model, wrap):
    cached = wrap(model)
    embeds = model.get_input_embeddings()(prompt()).detach()
    other = embeds.clone()
    other[0, 40] += 1
    assert [hit(cached, inputs_embeds=given) for given in (embeds, embeds, other, other)] == [0, 64, 32, 64]
    assert hit(cached, torch.zeros(1, 70, dtype=torch.long)) == 0


def test_a_batch_hits_as_far_as_all_its_rows_do(model, wrap):
    cached = wrap(model)
    batch = torch.cat([prompt(), prompt(seed=1)])
    assert [hit(cached, tokens) for tokens in (prompt(), prompt(40, seed=1), batch, batch.flip(0))] == [0, 0, 32, 64]
    assert hit(cached, prompt(seed=1)) == 64


@pytest.mark.parametrize(
    "decoding",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"guidance_scale": 2.0},
        {"repetition_penalty": 9.0},
    ],
    ids=lambda decoding: next(iter(decoding)),
)
def test_decoding_methods(model, wrap, decoding):
    cached = wrap(model)
    assert [hit(cached, **decoding), hit(cached, **decoding), hit(cached)] == [0, 64, 64]


def test_an_empty_cache_of_the_caller_is_filled_and_can_go_on(model, wrap):
    cached = wrap(model)
    hit(cached)
    cache = hf.DynamicCache(config=model.config)
    start = cached.generate(prompt(), cache=cache, max_new_tokens=2)
    assert (cached.last.cached_tokens, cache.get_seq_length()) == (64, 71)
    assert model.generate(start, cache=cache, max_new_tokens=2).equal(model.generate(prompt(), max_new_tokens=4))


def test_threads_share_a_model(model, wrap):
    cached = wrap(model)
    seeds = [0, 1, 2, 3] * 3
    expected = [model.generate(prompt(seed=seed), max_new_tokens=3).tolist() for seed in seeds]

    def ask(seed):
        return (cached if seed else model).generate(prompt(seed=seed), max_new_tokens=3).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, seeds)) == expected
    cached.store.flush()
    assert [hit(cached, prompt(seed=seed)) for seed in range(4)] == [0, 64, 64, 64]


def test_inference_mode(wrap):
    with torch.inference_mode():
        cached = wrap(make_model())
        assert [hit(cached), hit(cached)] == [0, 64]


def test_the_models_own_error_passes_through_and_leaves_no_hook(model, wrap):
    cached = wrap(model)
    with pytest.raises(IndexError):
        cached.generate(prompt() + 1000, max_new_tokens=1)
    assert not model._forward_pre_hooks and not model._forward_hooks
    assert [hit(cached), hit(cached)] == [0, 64]


def test_prefill_saves_under_the_chain_that_generate_uses(model, tmp_path):
    tokens = prompt()[0].tolist()
    with Store(tmp_path / "store") as store:
        with CachedModel(model, store) as cached:
            assert cached.prefill(tokens, cache_salt="acme") == Usage(70, 0, None)
            store.flush()
            assert hit(cached, cache_salt="acme") == 64
            chains = cached.chain(tokens, cache_salt="acme"), cached.chain(tokens)
        assert [store.lookup(chain) for chain in chains] == [4, 0]
