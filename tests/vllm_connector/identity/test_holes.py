"""What decides KV though no config of the engine shows it, and what does not though it lies beside the model."""

import re

import pytest

from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.records import Records
from kvoffload_vllm.identity import variables
from tests.cli.support import run
from tests.rig import Engine, Server, run_forked, tiny_model, variations
from tests.vllm_connector.identity.support import HIT, TOKENS, ask_once, copy_of, uncached
from tests.vllm_connector.identity.test_updates import EXTENSION
from tests.vllm_connector.support import FULL_HIT, PROMPT, needs_rig_kernels, outcome

pytestmark = pytest.mark.engine


def namespaces(store):
    return list(Records(Layout(store)).namespaces().values())


def cold_starts(log):
    return [line for line in log.splitlines() if "WARNING" in line and "starts cold" in line]


@needs_rig_kernels
def test_llama4_shares_kv_only_between_engines_that_tune_its_temperature_alike(tmp_path):
    def cached(length, **arguments):
        return ask_once(tiny_model("llama4"), tmp_path, max_model_len=length, **variations.LLAMA4, **arguments)[0]

    tuned = {"override_generation_config": {"attn_temperature_tuning": True}}
    assert [cached(32768), cached(40000), cached(2048, **tuned), cached(2048)] == [0, 0, HIT, HIT]
    assert len(namespaces(tmp_path)) == 2


def test_every_variable_that_vllm_reads_is_classified():
    read = run_forked(variables.read_by_vllm)
    assert {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "VLLM_DIST_IDENT"} <= read
    assert read - variables.DECIDING - variables.HARMLESS == set()
    assert variables.DECIDING.isdisjoint(variables.HARMLESS)


def test_only_variables_that_vllm_reads_and_that_may_change_kv_count(tmp_path):
    def declare_it():
        from vllm import envs

        envs.environment_variables["VLLM_NEW_IN_THIS_BUILD"] = lambda: None

    def cached(env, **arguments):
        return ask_once(tiny_model(), tmp_path, env=env, **arguments)[0]

    assert cached({"VLLM_LLAMA_FP8_SERVICE_HOST": "10.96.0.7"}) == 0
    assert cached({"VLLM_LLAMA_FP8_SERVICE_HOST": "10.96.3.9", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "9"}) == HIT
    assert cached({"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}) == 0
    assert [cached({"VLLM_NEW_IN_THIS_BUILD": "a secret"}, before=declare_it) for _ in range(2)] == [0, HIT]
    assert not any("a secret" in path.read_text() for path in (tmp_path / "namespaces").iterdir())


def test_files_that_the_engine_never_reads_take_no_part(tmp_path):
    model, store = copy_of(tiny_model(), tmp_path / "model"), tmp_path / "store"
    assert ask_once(model, store) == (0, uncached())
    copy_of(tiny_model(seed=1), model / "original")
    (model / "values.yaml").write_text("replicas: 2")
    assert ask_once(model, store) == (HIT, uncached())


@needs_rig_kernels
def test_data_parallel_ranks_with_other_experts_share_a_namespace_and_leave_it_together(tmp_path):
    def supply_collectives():
        """The CPU's communicator lacks the two by which ranks exchange their experts' tokens."""
        import torch
        from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

        def of_all_ranks(group, value):
            torch.distributed.all_gather_object(values := [None] * group.world_size, value, group.cpu_group)
            return values

        def all_gatherv(group, tensors, dim=0, sizes=None):
            return [torch.cat(shares) for shares in zip(*of_all_ranks(group, tensors), strict=True)]

        def reduce_scatterv(group, tensor, dim=0, sizes=None):
            return sum(of_all_ranks(group, tensor)).split(sizes)[group.rank_in_group]

        CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv

    def first_engines_answer():
        assert server.client.post("/reset_prefix_cache").is_success
        return outcome(server.ask(TOKENS, 4))

    arguments = {"data_parallel_size": 2, "enable_expert_parallel": True, "settings": {"weights_id": "v1"}} | EXTENSION
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "0", "VLLM_SERVER_DEV_MODE": "1"}
    with Server(
        tiny_model("moe"), tmp_path, api_server_count=1, env=env, before=supply_collectives, **arguments
    ) as server:
        found = re.findall(r"Its namespace is (\w+)", server.log)
        assert (len(found), len(set(found))) == (2, 1)
        server.client.headers["X-data-parallel-rank"] = "0"
        (_, old), again = first_engines_answer(), first_engines_answer()
        assert again == (HIT, old)
        assert server.client.post("/collective_rpc", json={"method": "train_the_last_engines_experts"}).is_success
        (cached, new), again = first_engines_answer(), first_engines_answer()
        assert (cached, again) == (0, (HIT, new))
        assert new != old


def test_a_cold_start_names_the_difference_the_size_and_a_command_that_works(warm_store, right_tokens):
    with Engine(tiny_model(), warm_store) as engine:
        assert not cold_starts(engine.log)
    with Engine(tiny_model(), warm_store, block_size=64) as engine:
        (line,) = cold_starts(engine.log)
        assert re.search(r"holds \d+\.\d KiB .* block_tokens \(32, now 64\).* cannot be carried over", line)
    with Engine(tiny_model(), warm_store, tensor_parallel_size=2) as engine:
        (line,) = cold_starts(engine.log)
        engine.ask(PROMPT[:70], 1)
    assert "parallel.tensor_parallel_size (1, now 2)" in line
    run(*line.partition("run: kvoffload ")[2].split())
    assert ask_once(tiny_model(), warm_store, PROMPT, tensor_parallel_size=2) == (FULL_HIT, right_tokens)


def test_a_cold_start_looks_into_the_shared_tier_too_and_a_snapshot_is_labelled_by_its_hub_id(tmp_path):
    model = copy_of(tiny_model(), tmp_path / "models--acme--tiny-1b" / "snapshots" / ("0" * 40))
    settings = {"shared": f"file://{tmp_path}/shared"}
    (tmp_path / "shared").mkdir()
    ask_once(model, tmp_path / "first", TOKENS, settings=settings)
    assert [it.model for it in namespaces(tmp_path / "first")] == ["acme/tiny-1b"]
    with Engine(model, tmp_path / "second", settings=settings, dtype="bfloat16") as engine:
        (line,) = cold_starts(engine.log)
    assert re.search(r"/shared holds \d+\.\d KiB in namespace \w+ \(acme/tiny-1b\).*dtype", line)
