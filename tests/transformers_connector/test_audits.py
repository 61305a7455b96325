import pytest
import torch

from tests.transformers_connector.tiny import hit, make_model, prompt


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_audited_hit_is_a_block_short_and_passes(wrap, kind):
    cached = wrap(make_model(kind), audit="50%")
    assert [hit(cached) for _ in range(5)] == [0, 64, 48, 64, 48]
    assert hit(cached, torch.cat([prompt(), prompt(40, seed=1)], dim=1)) == 64
    assert cached.store.counters.snapshot()["audits.passed"] == 2


def test_other_weights_under_one_id_are_caught_and_nothing_is_built_on_them(wrap):
    writer, reader = (wrap(make_model(seed=seed), weights_id="v1", audit="100%") for seed in (0, 1))
    for seed in range(4):
        hit(writer, prompt(seed=seed))
    for seed in range(3):
        longer = torch.cat([prompt(seed=seed), prompt(40)], dim=1)
        reader.generate(longer, max_new_tokens=1)
        assert (reader.last.cached_tokens, reader.last.bypass) == (48, "audit_failed")
        assert hit(reader, longer, bypass="audit_failed") == 0
        assert reader.store.lookup(reader.chain(longer[0])) == 4
    assert hit(reader, prompt(seed=3), bypass="audit_failed") == 0
    assert reader.store.counters.snapshot()["audits.failed"] == 3
