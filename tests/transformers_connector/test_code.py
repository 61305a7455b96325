"""Code that changes KV and no weight: patches of the libraries, and classes from elsewhere."""

import copy
import functools
import importlib
import sys
from unittest import mock

import pytest
import torch
import transformers as hf
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

from tests.transformers_connector.tiny import hit, make_model

OWN_MLP = """
import torch
from own_helpers import bend

GAIN = 1.0


class OwnMLP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.zeros(64)

    def forward(self, states):
        return bend(states) * GAIN + self.shift
"""


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] * 2, *result[1:]) if isinstance(result, tuple) else result * 2

    return wrapper


@pytest.mark.parametrize(
    ("owner", "name", "replace"),
    [
        (modeling_llama, "apply_rotary_pos_emb", doubled),
        (modeling_llama, "apply_rotary_pos_emb", lambda _: modeling_cohere.apply_rotary_pos_emb),
        (modeling_llama, "rotate_half", lambda real: mock.Mock(side_effect=doubled(real))),
        (modeling_llama, "create_causal_mask", lambda _: lambda *args, **kwargs: None),
        (modeling_llama.LlamaMLP, "forward", doubled),
        (torch.nn.functional, "silu", lambda _: torch.nn.functional.relu),
        (torch.nn.functional, "scaled_dot_product_attention", doubled),
        (torch, "rsqrt", doubled),
        (torch.Tensor, "pow", lambda real: lambda self, power: real(self, power) * 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_patched_library_function_bypasses_whenever_it_was_patched(model, wrap, owner, name, replace):
    earlier = wrap(model)
    hit(earlier)
    with mock.patch.object(owner, name, replace(getattr(owner, name))):
        assert [hit(earlier, bypass="hooks"), hit(wrap(make_model()), bypass="hooks")] == [0, 0]
    assert hit(earlier) == 64


def test_a_patch_of_what_no_forward_pass_calls_does_no_harm(model, wrap, monkeypatch):
    hit(wrap(model))
    monkeypatch.setattr(torch, "save", doubled(torch.save))
    assert hit(wrap(model)) == 64


def test_a_registered_attention_function_counts_by_its_code(model, wrap, monkeypatch):
    cached, sdpa = wrap(model), ALL_ATTENTION_FUNCTIONS["sdpa"]
    hit(cached)
    for gain in (2.0, 3.0):

        def attend(*args, **kwargs):
            return sdpa(*args, **kwargs)[0] * gain, None  # noqa: B023

        monkeypatch.setitem(hf.AttentionInterface._global_mapping, "sdpa", attend)
        assert [hit(cached), hit(cached)] == [0, 64]


def test_a_torch_mode_bypasses_unless_it_is_torchs_own(model, wrap):
    class Louder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * 2 if function is torch.rsqrt else result

    cached = wrap(model)
    hit(cached)
    with Louder():
        assert hit(cached, bypass="hooks") == 0
    with torch.device("cpu"):
        assert hit(cached) == 64


def test_a_hook_that_is_named_like_the_librarys_own_bypasses(model, wrap):
    def hook(module, args, output):
        return output + 1

    hook.__module__ = "transformers.modeling_utils"
    model.model.layers[0].mlp.register_forward_hook(hook)
    assert hit(wrap(model), bypass="hooks") == 0


def test_a_method_or_function_that_one_module_holds(wrap):
    model = make_model("gpt_neox")
    cached, activation = wrap(model), model.gpt_neox.layers[0].mlp.act
    hit(cached)
    activation.act = torch.relu
    assert [hit(cached), hit(cached)] == [0, 64]
    model = make_model("gemma")
    cached, norm = wrap(model), model.model.layers[0].input_layernorm
    hit(cached)
    norm._norm = doubled(norm._norm)
    assert hit(cached, bypass="hooks") == 0


def test_a_class_from_elsewhere_counts_with_its_helpers_constants_and_tensors(model, wrap, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_mlp.py").write_text(OWN_MLP)

    def with_helper(body):
        (tmp_path / "own_helpers.py").write_text(f"def bend(states):\n    return {body}\n")
        for name in ("own_helpers", "own_mlp"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        changed = copy.deepcopy(model)
        changed.model.layers[0].mlp = importlib.import_module("own_mlp").OwnMLP().eval()
        return wrap(changed)

    assert [hit(with_helper(body)) for body in ("states.tanh()", "states.sin()", "states.tanh()")] == [0, 0, 64]
    cached = with_helper("states.tanh()")
    sys.modules["own_mlp"].GAIN = 2.0
    assert [hit(cached), hit(cached)] == [0, 64]
    cached.model.model.layers[0].mlp.shift += 1
    assert [hit(cached), hit(cached)] == [0, 64]
