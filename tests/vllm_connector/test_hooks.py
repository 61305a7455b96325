"""The connector's hooks fail closed, and an engine that does not use it is left as it is."""

import sys

import pytest

from kvoffload_vllm import hooks
from tests.rig import Engine, run_forked, tiny_model
from tests.vllm_connector.support import FULL_HIT, PROMPT, outcome, packs, warnings_in

pytestmark = pytest.mark.engine

GATES = {"VllmConfig.__post_init__", "WorkerWrapperBase.init_device", "KVConnectorFactory.create_connector"}


def test_the_installed_engine_has_every_hooks_attribute():
    def missing():
        named = (name for name, hook in hooks.HOOKS.items() if hook.module)
        return [name for name in named if not hasattr(hooks.owner_of(name), name.rpartition(".")[2])]

    assert run_forked(missing) == []


def patched(llm):
    """The functions of kvoffload that are attributes of vLLM's modules, classes or chief objects."""
    core = llm.llm_engine.engine_core.engine_core
    manager, worker = core.scheduler.kv_cache_manager, core.model_executor.driver_worker.worker
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("vllm.") and module]
    classes = {value for module in modules for value in list(vars(module).values()) if issubclass(type(value), type)}
    objects = core, core.scheduler, core.model_executor, manager, manager.block_pool, worker, worker.get_model()
    members = [value for owner in (*modules, *classes, *objects) for value in list(vars(owner).values())]
    functions = [it.__func__ if type(it) in (staticmethod, classmethod) else it for it in members]
    ours = [it for it in functions if type(it) is type(patched) and it.__globals__["__name__"].startswith("kvoffload")]
    return {getattr(it, "kvoffload_hook", it.__qualname__) for it in ours}


def test_every_patch_is_in_the_table_and_an_engine_without_the_connector_has_only_the_gates(tmp_path):
    with Engine(tiny_model(), tmp_path) as engine:
        assert GATES < engine.call(patched) <= hooks.HOOKS.keys()
    with Engine(tiny_model()) as engine:
        assert engine.call(patched) == GATES
        assert not engine.call(lambda _: "kvoffload_vllm.connector" in sys.modules)


def test_no_change_to_vllm_makes_the_plugin_raise():
    def register_in_a_changed_vllm():
        from vllm.distributed.kv_transfer.kv_connector import factory
        from vllm.v1.worker import worker_base

        from kvoffload_vllm import plugin

        del worker_base.WorkerWrapperBase.init_device
        plugin.register()
        del factory.KVConnectorFactory
        plugin.register()
        return hooks.check().cause

    assert "WorkerWrapperBase.init_device" in run_forked(register_in_a_changed_vllm)


def without(*names):
    def remove():
        for name in names:
            attribute = name.rpartition(".")[2]
            for cls in (*hooks.owner_of(name).__mro__, *hooks.owner_of(name).__subclasses__()):
                if attribute in vars(cls):
                    delattr(cls, attribute)

    return remove


@pytest.mark.parametrize("name", ["Worker.update_weights", "BlockPool.reset_prefix_cache"])
def test_without_a_hook_that_guards_identity_the_engine_serves_uncached_and_says_which(warm_store, right_tokens, name):
    before = packs(warm_store)
    with Engine(tiny_model(), warm_store, before=without(name)) as engine:
        assert outcome(engine.ask(PROMPT, 40))[0] == 0
        assert engine.ask(PROMPT).tokens == right_tokens
    (warning,) = warnings_in(engine.log)
    assert f"(hook_missing): this vLLM has no {name}" in warning
    assert packs(warm_store) == before


def test_without_another_hook_it_warns_and_hits(warm_store, right_tokens):
    with Engine(tiny_model(), warm_store, before=without("CoreEngineProcManager.shutdown")) as engine:
        assert outcome(engine.ask(PROMPT)) == (FULL_HIT, right_tokens)
    (warning,) = warnings_in(engine.log)
    assert "CoreEngineProcManager.shutdown" in warning
