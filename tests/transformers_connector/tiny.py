"""Tiny random models in memory, and the one check that these tests share."""

import contextlib
import copy
import sys

import torch
import transformers as hf

from tests.rig.models import IMAGE_TOKEN, SHAPE, random_tokens

TEXT = SHAPE | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "eos_token_id": None}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
}
GREEDY = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def make_model(kind="llama", seed=0, **config):
    return from_config(hf.AutoModelForCausalLM, hf.AutoConfig.for_model(kind, **copy.deepcopy(TEXT | config)), seed)


def from_config(auto_class, config, seed=0):
    torch.manual_seed(seed)
    return auto_class.from_config(config).eval()


def make_llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION), text_config=hf.LlamaConfig(**TEXT), image_token_index=IMAGE_TOKEN
    )
    return from_config(hf.AutoModelForImageTextToText, config)


def prompt(length=70, seed=0):
    return torch.tensor([random_tokens(length, seed)])


def hit(cached, tokens=None, *, bypass=None, cache_salt=None, atol=2e-4, **arguments):
    """The tokens that came from the cache, once the answer is seen to equal the uncached one, logits included."""
    arguments = GREEDY | arguments
    if "inputs_embeds" not in arguments:
        arguments["input_ids"] = prompt() if tokens is None else tokens

    def answer(generate, **extra):
        torch.manual_seed(0)
        return generate(**{name: _fresh(value) for name, value in arguments.items()}, **extra)

    got, expected = answer(cached.generate, cache_salt=cache_salt), answer(cached.model.generate)
    assert got.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(got.logits, expected.logits, atol=atol, rtol=0)
    assert cached.last.bypass == bypass
    if cached.store:
        cached.store.flush()
    return cached.last.cached_tokens


@contextlib.contextmanager
def on_each_call(function, note):
    """Call `note` with a function's arguments, by name. A patch or a hook in its place would bypass the cache."""
    sys.setprofile(
        lambda frame, event, _: event == "call" and frame.f_code is function.__code__ and note(frame.f_locals)
    )
    try:
        yield
    finally:
        sys.setprofile(None)


def _fresh(value):
    return copy.deepcopy(value) if isinstance(value, hf.Cache) else value
