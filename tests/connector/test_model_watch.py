import copy
import functools
import random
import sys
import types

import pytest
import torch
from torch import nn

from kvoffload.connector.model_code import foreign_code
from kvoffload.connector.model_watch import ModelWatch
from kvoffload.connector.tensor_digests import digest_tensors


def rotate(x):
    return x


def times(factor):
    return lambda x: x * factor


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(300, 300)
        self.register_buffer("table", torch.rand(7), persistent=False)
        self.derived, self.kv_cache = torch.rand(5), torch.rand(5)
        self.keys = self.kv_cache[:2]
        self.scaling, self.window, self.steps = 0.5, 128, 0
        self.kernel = types.SimpleNamespace(scale=0.25)
        self.activation, self.multiply = torch.relu, times(2)

    def forward(self, x):
        return rotate(self.linear(x))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(Layer(), Layer()).eval()


def after(change, model, watch=None):
    watch = watch or ModelWatch(lambda: [model])
    watch.suspect("a call")
    change(model)
    watch.check()
    return watch


def digest(tensor):
    return digest_tensors({"": tensor})[""]


@pytest.mark.parametrize("size", [1, 9, 8 * 4093, 8 * 4093 * 3 + 5])
def test_any_flipped_bit_moves_a_tensors_digest(size):
    chance, raw = random.Random(size), torch.randint(256, (size + 1,), dtype=torch.uint8)[1:]
    before = digest(raw)
    assert digest(raw.clone()) == before
    for at in (0, size - 1, *chance.choices(range(size), k=40)):
        changed = raw.clone()
        changed[at] ^= 1 << chance.randrange(8)
        assert digest(changed) != before


def test_changes_that_keep_sums_move_a_tensors_digest():
    words = torch.randint(1 << 40, (4, 4093))
    rectangle = words.clone()
    rectangle[:2, :2] += torch.tensor([[1, -1], [-1, 1]])
    forms = [words, rectangle, words.flip(0), words.flip(1), words.t(), words.view(2, -1), words.view(torch.float64)]
    assert len({digest(it) for it in forms}) == len(forms)
    assert digest(torch.empty(3, device="meta")) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it[1].linear.weight.data[150, 7:8].mul_(1 + 1e-6),
        lambda it: it[0].table.add_(1),
        lambda it: it[0].derived.add_(1),
        lambda it: setattr(it[0], "scaling", 0.6),
        lambda it: setattr(it[0], "window", 64),
        lambda it: setattr(it[0].kernel, "scale", 1.0),
    ],
)
def test_changed_values_give_a_version_that_replicas_share(model, change):
    replica = copy.deepcopy(model)
    watch = after(change, model)
    assert watch.version is not None
    assert watch.code_change is None
    assert after(change, replica).version == watch.version


def test_weights_that_are_put_back_are_the_first_version_again(model):
    saved = copy.deepcopy(model.state_dict())
    watch = after(lambda it: it[0].linear.bias.data.zero_(), model)
    assert watch.version
    assert after(lambda it: it.load_state_dict(saved), model, watch).version is None


def test_running_state_and_a_trainers_notes_are_no_change(model):
    def note(model):
        model[0].kv_cache.zero_()
        model[0].multiply = times(2)
        model.updates_seen = 1
        model.load_weights = lambda: None

    watch = ModelWatch(lambda: [model])
    model[0].steps += 1
    model[0].kernel = model[1].kernel = None  # as a step's metadata is dropped
    after(note, model, watch)
    assert (watch.version, watch.code_change) == (None, None)


def test_a_sleeping_model_is_read_only_once_it_wakes(model):
    watch = ModelWatch(lambda: [model])
    watch.fall_asleep()
    after(lambda it: it[0].linear.weight.data.zero_(), model, watch)
    assert watch.is_in_doubt and watch.version is None
    watch.wake()
    watch.check()
    assert watch.version and not watch.is_in_doubt


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda it, _: it[0].register_forward_hook(print), "forward_hooks of model.0"),
        (lambda it, _: it[1].linear.register_forward_pre_hook(print), "forward_pre_hooks of model.1.linear"),
        (lambda it, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, print), "global"),
        (lambda it, _: setattr(it[0], "forward", rotate), "model.0.forward"),
        (lambda it, _: setattr(it[0], "activation", torch.tanh), "model.0.activation"),
        (lambda it, _: it.__setitem__(1, nn.Identity()), "the module model.1"),
        (lambda it, _: setattr(it[0], "multiply", times(3)), "model.0.multiply"),
        (lambda it, _: it.train(), "the module model"),
        (lambda it, patch: patch.setattr(Layer, "forward", rotate), "Layer.forward"),
        (lambda it, patch: patch.setattr(Layer, "__call__", rotate), "Layer.__call__"),
        (lambda it, patch: patch.setattr(rotate, "__code__", (lambda x: -x).__code__), "rotate"),
        (lambda it, patch: patch.setattr(sys.modules[__name__], "rotate", abs), "rotate"),
        (lambda it, patch: patch.setattr(nn.functional, "linear", rotate), "functional.linear"),
    ],
)
def test_changed_code_is_named(model, monkeypatch, change, named):
    assert named in after(lambda it: change(it, monkeypatch), model).code_change


def test_foreign_code_is_known_by_where_it_is_defined(model):
    assert foreign_code([model], ()) is None
    model[0].linear.forward = functools.wraps(nn.Linear.forward)(lambda x: x)
    assert foreign_code([model], ()) == "the replaced forward method of model.0.linear"
    assert foreign_code([model], ["tests"]) is None
