import inspect
import logging

import accelerate.hooks
import pytest
import torch
import transformers as hf

from kvoffload import InputError
from kvoffload_transformers import arguments, inputs
from tests.transformers_connector.tiny import TEXT, from_config, hit, make_model, prompt

POSITIONS = torch.arange(70)[None]
CALLS = [
    ("padding", {"attention_mask": (POSITIONS > 4).long()}),
    ("padding", {"attention_mask": (POSITIONS != 30).long()}),
    ("padding", {"pad_token_id": prompt()[0, 5].item()}),  # from which generate() infers a mask
    ("positions", {"position_ids": POSITIONS * 2}),
    ("cache_kind", {"use_cache": False}),
    ("cache_kind", {"cache_implementation": "static"}),
    ("decoding", {"prompt_lookup_num_tokens": 3}),
    ("decoding", {"prefill_chunk_size": 32}),
    ("decoding", {"output_hidden_states": True}),
    ("arguments", {"is_causal": False}),
]


@pytest.mark.parametrize(("reason", "arguments"), CALLS, ids=[next(iter(call)) for _, call in CALLS])
def test_a_bypassed_call_neither_saves_nor_loads(model, wrap, reason, arguments):
    cached = wrap(model)
    assert [(hit(cached, bypass=reason, **arguments), hit(cached)) for _ in range(2)] == [(0, 0), (0, 64)]


def test_every_argument_of_the_installed_generate_is_listed():
    installed = {*inspect.signature(hf.GenerationMixin.generate).parameters, *vars(hf.GenerationConfig())}
    assert installed - arguments.CHECKED - arguments.HARMLESS == {"self", "kwargs"}


def test_an_option_that_a_new_release_adds_is_bypassed_where_it_is_used(model, wrap, monkeypatch):
    monkeypatch.setitem(inputs._UNLISTED_OPTIONS, "position_offset", None)
    cached = wrap(model)
    model.generation_config.position_offset, model.generation_config.chat_format = None, "chatml"
    assert [hit(cached), hit(cached, position_offset=3, bypass="arguments"), hit(cached)] == [0, 0, 64]
    model.generation_config.position_offset = 3
    assert hit(cached, bypass="arguments") == 0


def test_plain_masks_and_positions_hit(model, wrap):
    cached = wrap(model)
    hit(cached)
    assert hit(cached, attention_mask=torch.ones_like(POSITIONS), position_ids=POSITIONS) == 64


def test_a_reason_is_counted_each_time_and_logged_once(model, wrap, caplog):
    cached = wrap(model)
    with caplog.at_level(logging.WARNING, "kvoffload"):
        for _ in range(2):
            hit(cached, position_ids=POSITIONS + 1, bypass="positions")
    assert cached.store.counters.snapshot()["bypass.positions"] == 2
    assert sum("position_ids" in record.getMessage() for record in caplog.records) == 1


def test_a_cache_that_already_holds_kv(model, wrap):
    cached = wrap(model)
    cache = hf.DynamicCache(config=model.config)
    with torch.no_grad():
        model(prompt(20, seed=1), cache=cache)
    assert [hit(cached, cache=cache, bypass="cache_kind"), hit(cached)] == [0, 0]


@pytest.mark.parametrize(
    "config",
    [
        {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
        {
            "max_position_embeddings": 256,
            "rope_parameters": {
                "rope_type": "longrope",
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "short_factor": [1.0] * 8,
                "long_factor": [4.0] * 8,
            },
        },
    ],
    ids=["dynamic", "longrope"],
)
def test_length_dependent_rope_is_cached_only_below_its_limit(wrap, config):
    cached = wrap(make_model(**config))

    def long():
        return hit(cached, prompt(100), bypass="rope", max_new_tokens=1)

    assert [long(), hit(cached, prompt(40)), long(), hit(cached, prompt(40))] == [0, 0, 0, 32]


def test_rope_that_the_config_no_longer_calls_dynamic(wrap):
    model = make_model(max_position_embeddings=64, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    model.config.max_position_embeddings = 4096
    assert hit(wrap(model), prompt(100), bypass="rope", max_new_tokens=1) == 0


def test_with_length_dependent_rope_a_call_beside_another_saves_nothing(wrap):
    cached = wrap(make_model(max_position_embeddings=64, rope_parameters={"rope_type": "dynamic", "factor": 4.0}))

    class Neighbour:
        """Streamers get the prompt before it is computed."""

        def put(self, tokens):
            if tokens.numel() > 1:
                cached.generate(prompt(100), max_new_tokens=1)

        def end(self):
            pass

    cached.generate(prompt(40), max_new_tokens=1, streamer=Neighbour())
    assert cached.last.bypass == "rope"
    assert [hit(cached, prompt(40)) for _ in range(2)] == [0, 32]


def test_token_types_of_a_text_model(wrap):
    cached = wrap(make_model("gpt2"))
    hit(cached)
    assert hit(cached, token_type_ids=torch.zeros_like(POSITIONS), bypass="arguments") == 0


def test_a_hybrid_with_recurrent_layers(wrap):
    cached = wrap(make_model("lfm2", layer_types=["conv", "full_attention"]))
    assert [hit(cached, bypass="cache_kind") for _ in range(2)] == [0, 0]
    with pytest.raises(InputError, match="LinearAttention"):
        cached.chain(prompt()[0])


def test_attention_that_is_not_causal(wrap):
    cached = wrap(make_model(is_causal=False))
    assert [hit(cached, bypass="model") for _ in range(2)] == [0, 0]


def test_an_encoder_decoder(wrap):
    config = hf.T5Config(vocab_size=TEXT["vocab_size"], d_model=32, d_ff=32, num_layers=1, decoder_start_token_id=0)
    cached = wrap(from_config(hf.AutoModelForSeq2SeqLM, config))
    assert [hit(cached, bypass="model") for _ in range(2)] == [0, 0]


def test_training_hooks_and_patches_bypass_for_as_long_as_they_last(model, wrap):
    cached, mlp = wrap(model), model.model.layers[0].mlp
    hit(cached)
    model.train()
    assert hit(cached, bypass="training") == 0
    model.eval()
    with mlp.register_forward_hook(lambda module, args, output: output + 1):
        assert hit(cached, bypass="hooks") == 0
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, args: None):
        assert hit(cached, bypass="hooks") == 0
    mlp.forward = lambda states: states
    assert hit(cached, bypass="hooks") == 0
    del mlp.forward
    assert hit(cached) == 64


def test_device_placement_by_accelerate_is_no_patch(model, wrap):
    cached = wrap(model)
    hit(cached)
    accelerate.hooks.attach_align_device_hook(model, execution_device="cpu")
    assert "forward" in vars(model.model.norm)
    assert hit(cached) == 64


def test_a_patched_class_misses(model, wrap, monkeypatch):
    cached = wrap(model)
    hit(cached)
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, states: states)
    assert [hit(cached), hit(cached)] == [0, 64]
