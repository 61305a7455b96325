"""KV groups that are rebuilt or read in part: the store gives the hit that the engine's own cache gives."""

import inspect

import pytest

from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.records import Records
from tests.rig import Engine, families, random_tokens, run_forked, tiny_model
from tests.rig.engine import scheduler_of
from tests.vllm_connector.support import counters, from_store, needs_rig_kernels, packs, settle

pytestmark = pytest.mark.engine

SIZE = 128
PROMPT = random_tokens(6 * SIZE + 9)
FOLLOWING = {
    "the same": PROMPT,
    "a next turn": PROMPT + random_tokens(3 * SIZE, seed=1),
    "another question": PROMPT[:-5] + random_tokens(20, seed=2),
    "a branch": PROMPT[: 3 * SIZE + 7] + random_tokens(2 * SIZE, seed=3),
    "its beginning": PROMPT[: 4 * SIZE + 30],
    "one block": PROMPT[:SIZE] + random_tokens(2 * SIZE, seed=4),
}


def engine_of(family, store, **arguments):
    arguments = {"block_size": SIZE, "enable_prefix_caching": True, "kv_cache_memory_bytes": 256 << 20} | arguments
    return Engine(tiny_model(), store, before=families.simulate(family), **arguments)


def test_every_cache_manager_is_supported_or_refused_by_name():
    def unnamed_and_gone():
        from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

        from kvoffload_vllm import groups

        kinds, found = [SingleTypeKVCacheManager], set()
        while kinds:
            kinds += (kind := kinds.pop()).__subclasses__()
            found |= set() if inspect.isabstract(kind) or kind.__name__.startswith("_") else {kind.__name__}
        supported = {*groups.KINDS, *groups.REBUILT}
        assert supported.isdisjoint(groups.REFUSED)
        return found, found - supported - set(groups.REFUSED)

    found, unnamed = run_forked(unnamed_and_gone)
    assert "FullAttentionManager" in found and not unnamed


@needs_rig_kernels
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_restart_hits_as_the_engines_own_cache_does(tmp_path, family):
    own = {}
    with engine_of(family, None) as engine:
        for name, prompt in FOLLOWING.items():
            engine.forget()
            engine.ask(PROMPT, 2)
            own[name] = engine.ask(prompt, 2)
    with engine_of(family, tmp_path) as engine:
        engine.ask(PROMPT, 2)
    with engine_of(family, tmp_path, settings={"mode": "read_only"}) as engine:
        ours = {name: from_store(engine, prompt, 2) for name, prompt in FOLLOWING.items()}
        assert not [name for name in engine.call(counters) if name.startswith(("miss.", "errors."))]
        cacheable = engine.call(lambda llm: scheduler_of(llm).kv_cache_config.prefix_cacheable_group_ids)
    assert ours == own and own["a next turn"].cached == 6 * SIZE
    (namespace,) = Records(Layout(tmp_path)).namespaces().values()
    assert sorted(part.group for part in namespace.parts) == list(cacheable)


@needs_rig_kernels
def test_a_replayed_hit_is_built_on_and_never_audited(tmp_path):
    longer = FOLLOWING["a next turn"]
    with engine_of("deepseek_v41", tmp_path, settings={"audit": "100%"}) as engine:
        engine.ask(PROMPT, 2)
        assert [from_store(engine, longer, 2).cached for _ in range(2)] == [6 * SIZE, 9 * SIZE]
        counts = engine.call(counters)
    assert (counts["audits.skipped"], counts["audits.passed"] + counts["audits.failed"]) == (2, 0)


@needs_rig_kernels
def test_replayed_blocks_of_unknown_origin_are_not_taken_for_computed(tmp_path):
    def lose_track_of_the_last_block(llm):
        settle(llm)
        scheduler = scheduler_of(llm)
        for block in scheduler.kv_cache_manager.block_pool.blocks:
            if block.block_hash is not None and block.block_hash_num_tokens == 6 * SIZE:
                scheduler.connector.scheduler._provenance._forget([block.block_id])

    with engine_of("deepseek_v41", tmp_path) as engine:
        engine.ask(PROMPT, 2)
        engine.call(lose_track_of_the_last_block)
        assert engine.ask(FOLLOWING["a next turn"], 2).cached == 6 * SIZE
        assert engine.call(counters)["bypass.foreign_prefix"] == 1
    assert max(header.depth + header.blocks for header, _ in packs(tmp_path)) == 6


@needs_rig_kernels
def test_a_drafters_blocks_that_were_not_loaded_stay_out_of_the_engines_cache(tmp_path):
    with engine_of("dflash", tmp_path) as engine:
        engine.ask(PROMPT, 2)
        assert from_store(engine, FOLLOWING["a branch"], 2).cached == 3 * SIZE
        # Its drafter reads the third block, which nobody has computed for it.
        assert engine.ask(PROMPT[: 3 * SIZE + 5], 2).cached == 2 * SIZE
