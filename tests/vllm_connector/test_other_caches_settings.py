"""Settings that operators bring from other caches do what they did there, or stop the start."""

import pytest

from kvoffload_vllm.multi_connector import our_arguments
from tests.rig import Engine, random_tokens, tiny_model
from tests.rig.engine import connector_config
from tests.rig.forks import Fork
from tests.vllm_connector.support import FULL_HIT, PROMPT, outcome, packs


def consumer(store, **settings):
    return connector_config(store, **settings) | {"kv_role": "kv_consumer"}


def among_others(member, role="kv_both"):
    return {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": {"connectors": [member]}}


@pytest.mark.engine
def test_a_consumer_loads_and_saves_nothing(warm_store, right_tokens):
    before, other = packs(warm_store), random_tokens(len(PROMPT), seed=7)
    with Engine(tiny_model(), kv_transfer_config=consumer(warm_store, mode="on")) as engine:
        assert outcome(engine.ask(PROMPT)) == (FULL_HIT, right_tokens)
        first = outcome(engine.ask(other))
        engine.forget()
        assert outcome(engine.ask(other)) == first and first[0] == 0
    assert packs(warm_store) == before


def test_only_the_connectors_own_role_counts_and_it_loosens_no_mode():
    assert our_arguments(among_others(consumer("kv")))["mode"] == "read_only"
    assert "mode" not in our_arguments(among_others(connector_config("kv"), role="kv_consumer"))
    assert [our_arguments(consumer("kv", mode=mode))["mode"] for mode in ("off", False)] == ["off", False]


@pytest.mark.engine
def test_vllms_own_offloading_flag_stops_only_an_engine_that_names_the_connector(tmp_path):
    with pytest.raises(RuntimeError, match=r"--kv-offloading-size would put .* in place of KVOffloadConnector"):
        Engine(tiny_model(), tmp_path, kv_offloading_size=1)

    def configure_without_kvoffload(model):
        from vllm.engine.arg_utils import EngineArgs

        return EngineArgs(model, kv_offloading_size=1).create_engine_config().kv_transfer_config.kv_connector

    fork = Fork()
    try:
        assert fork.call(configure_without_kvoffload, str(tiny_model())) == "OffloadingConnector"
    finally:
        fork.kill()
