import pytest
import torch

from tests.transformers_connector.test_generate import ARCHITECTURES
from tests.transformers_connector.tiny import hit, make_model, prompt

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures(wrap, kind):
    cached = wrap(make_model(kind, **ARCHITECTURES[kind]).cuda())
    assert [hit(cached, prompt(length).cuda()) for length in (70, 70, 40, 120, 120)] == [0, 64, 32, 64, 112]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(model, wrap, dtype):
    cached = wrap(model.to("cuda", dtype))
    assert [hit(cached, prompt().cuda(), atol=0.3) for _ in range(2)] == [0, 64]


def test_kv_from_the_cpu_misses(model, wrap):
    cached = wrap(model)
    hit(cached)
    model.cuda()
    assert [hit(cached, prompt().cuda()) for _ in range(2)] == [0, 64]


def test_one_changed_weight_misses_until_changed_back(model, wrap):
    cached, tokens = wrap(model.cuda()), prompt().cuda()
    weight = model.get_input_embeddings().weight.data  # large enough to be summed on the device
    hit(cached, tokens)
    weight[3, 5] *= 2
    assert hit(cached, tokens) == 0
    weight[3, 5] /= 2
    assert hit(cached, tokens) == 64
