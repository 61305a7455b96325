"""An engine that hit under release a5c7182 hits under the present code, unless its KV was in doubt."""

import pytest

from tests.release import as_the_release
from tests.rig import tiny_model, variations
from tests.vllm_connector.identity.support import HIT, ask_once, copy_of, uncached
from tests.vllm_connector.support import needs_rig_kernels

pytestmark = pytest.mark.engine


def write_as_the_release(model, store, settings=None, before=None, **arguments):
    settings = {"store": str(store), **(settings or {})}
    connector = {"kv_connector": "KVOffloadConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    cached, tokens = ask_once(model, None, kv_transfer_config=connector, before=as_the_release(before), **arguments)
    assert cached == 0
    return tokens


@pytest.mark.parametrize("kind", ["llama", "llava"])
def test_a_plain_engine_hits_unless_a_variable_puts_its_kv_in_doubt(kind, tmp_path):
    tokens = write_as_the_release(tiny_model(kind), tmp_path)
    assert ask_once(tiny_model(kind), tmp_path) == (HIT, tokens)
    if kind == "llama":
        assert ask_once(tiny_model(), tmp_path, env={"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"})[0] == 0


def test_files_and_variables_that_no_longer_count_keep_their_namespace_and_may_then_change(tmp_path):
    model, store = copy_of(tiny_model(), tmp_path / "model"), tmp_path / "store"
    shared, links = {"shared": f"file://{tmp_path}/shared"}, {"VLLM_LLAMA_FP8_SERVICE_HOST": "10.96.0.7"}
    (tmp_path / "shared").mkdir()
    (model / "values.yaml").write_text("replicas: 2")
    write_as_the_release(model, store, shared, env=links)
    assert ask_once(model, store, env=links) == (HIT, uncached())
    assert ask_once(model, tmp_path / "new node", settings=shared, env=links) == (HIT, uncached())
    (model / "values.yaml").write_text("replicas: 3")
    assert ask_once(model, store) == (HIT, uncached())
    copy_of(tiny_model(seed=1), model)
    assert ask_once(model, store) == (0, uncached(1))


@needs_rig_kernels
def test_the_releases_kv_of_llama4_is_in_doubt(tmp_path):
    arguments = variations.LLAMA4 | {"max_model_len": 40000}
    write_as_the_release(tiny_model("llama4"), tmp_path, **arguments | {"max_model_len": 2048})
    assert ask_once(tiny_model("llama4"), tmp_path, **arguments)[0] == 0
