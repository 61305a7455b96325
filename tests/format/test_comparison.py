import numpy as np
import pytest
import torch

from kvoffload.format.comparison import BlockLayout, Layers, compare

LAYERS, TOKENS, WIDTH = 6, 16, 512
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


def values(seed=0):
    found = torch.randn(LAYERS, TOKENS, WIDTH, generator=torch.Generator().manual_seed(seed))
    found[..., :4] *= 50  # as some channels of real keys are
    return found


def gap(stored, computed, dtype):
    old, new = (it.to(dtype).view(torch.uint8).numpy() for it in (stored, computed))
    layers = Layers(str(dtype).removeprefix("torch."), LAYERS, old[0].size)
    return compare(old, new, BlockLayout(old.size, (layers,)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_and_tokens_that_went_to_other_experts_pass(dtype):
    computed = values() * (1 + 0.01 * values(1).clamp(-2, 2))
    computed[2:, [3, 7, 8]] = values(2)[2:, [3, 7, 8]]
    assert not gap(values(), computed, dtype).is_mismatch


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wrong", [lambda it: it * 0.7, torch.zeros_like, lambda it: it.flip(0)])
def test_one_wrong_layer_fails_and_is_named_though_its_huge_channels_are_right(dtype, wrong):
    stored = values()
    stored[4, :, 4:] = wrong(stored[4, :, 4:])
    found = gap(stored, values(), dtype)
    assert (found.is_mismatch, found.layer) == (True, 4)


def test_values_that_are_no_numbers_fail_unless_both_have_them():
    broken = values()
    broken[1] = torch.nan
    assert gap(broken, values(), torch.bfloat16).is_mismatch
    assert gap(values(), broken, torch.bfloat16).is_mismatch
    assert not gap(broken * 1.01, broken, torch.bfloat16).is_mismatch


def test_padding_hides_no_difference():
    stored, computed = values(), values(1)
    stored[..., 100:] = computed[..., 100:] = 0
    assert gap(stored, computed, torch.bfloat16).is_mismatch
    assert not gap(stored * 1.01, stored, torch.bfloat16).is_mismatch


def test_only_layers_of_numbers_are_compared_in_every_row():
    layout = BlockLayout(192, (Layers("uint8", 1, 64), Layers("float32", 2, 64, 64)))
    stored = np.ones((3, 48), np.float32)
    computed = stored.copy()
    computed[:, :16] = 9
    assert compare(stored.view(np.uint8), computed.view(np.uint8), layout).error == 0
    computed[1:, 32:] = 2
    assert compare(stored.view(np.uint8), computed.view(np.uint8), layout)[::2] == (0.5, 2)
    assert compare(stored.view(np.uint8), computed.view(np.uint8), BlockLayout(192, layout.layers[:1])) is None
