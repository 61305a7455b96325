"""kvcached's pool on vLLM 0.30, over an allocator that poisons what it takes back."""

import time

import pytest

from tests.rig import BLOCK, Engine, Prompt, elastic, random_tokens, tiny_adapter, tiny_model
from tests.rig.elastic import ELASTIC
from tests.rig.engine import generate, scheduler_of
from tests.vllm_connector.scheduler.test_scheduling import stop_after
from tests.vllm_connector.support import (
    FULL_HIT,
    PROMPT,
    counters,
    from_store,
    hold_up,
    let_go,
    needs_rig_kernels,
    outcome,
    packs,
    settle,
    uncached,
    worker_connector,
)

pytestmark = [pytest.mark.engine, needs_rig_kernels]

OLD = {"companions": ELASTIC["companions"]}
OTHER = random_tokens(len(PROMPT), seed=1)


def caching(tokens):
    """The most that kvcached keeps of finished requests."""
    return ELASTIC | {"env": {"KVCACHED_MAX_CACHED_TOKENS": str(tokens)}}


def assert_sound(engine):
    pool, trespasses = engine.call(
        lambda llm: (type(scheduler_of(llm).kv_cache_manager.block_pool).__name__, elastic.allocator.trespasses)
    )
    assert (pool, trespasses) == ("ElasticBlockPool", [])
    assert not [name for name in engine.call(counters) if name.startswith("errors.")]


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_what_the_pool_evicts_and_reuses_for_another_prefix_hits_from_the_store(tmp_path, kind):
    prompts = [PROMPT, OTHER, random_tokens(len(PROMPT), seed=2)]
    right = uncached(tiny_model(kind), prompts, **OLD)
    with Engine(tiny_model(kind), tmp_path, **caching(4 * BLOCK)) as engine:
        assert [outcome(engine.ask(prompt)) for prompt in prompts] == [(0, tokens) for tokens in right]
        allocations = engine.call(lambda llm: elastic.allocator.allocations)
        assert len(set(allocations)) < len(allocations)
        assert [outcome(engine.ask(prompt)) for prompt in prompts] == [(FULL_HIT, tokens) for tokens in right]
        assert engine.call(counters)["hit_tokens.ram"] >= 3 * (FULL_HIT - 4 * BLOCK)
        assert_sound(engine)
    with Engine(tiny_model(kind), tmp_path, **caching(0)) as engine:
        assert list(map(outcome, engine.generate(prompts))) == [(FULL_HIT, tokens) for tokens in right]
        assert_sound(engine)


def test_a_released_block_has_no_origin_and_a_finished_requests_is_not_saved(tmp_path):
    def with_origin(llm):
        scheduler = scheduler_of(llm)
        blocks, provenance = scheduler.kv_cache_manager.block_pool.blocks, scheduler.connector.scheduler._provenance
        return [(block.block_hash is not None) for block in blocks if provenance.of(block.block_id)]

    with Engine(tiny_model(), tmp_path, **caching(4 * BLOCK)) as engine:
        next_turn = PROMPT + engine.call(stop_after, PROMPT, 2 * BLOCK) + OTHER[:BLOCK]
        engine.call(settle)
        assert engine.call(with_origin) == [True] * 4
        answer = from_store(engine, next_turn)
        assert_sound(engine)
    assert outcome(answer) == (FULL_HIT, uncached(tiny_model(), [next_turn], **OLD)[0])


@pytest.mark.parametrize("ending", ["steps on", "shuts down"])
def test_a_copy_that_was_put_off_is_given_up_when_its_blocks_are_released(tmp_path, ending):
    long, settings = random_tokens(60 * BLOCK + 1, seed=3), {"ram_size": 0, "staging_size": "1MiB"}

    def ask_while_the_disk_hangs(llm):
        hold_up(llm, "os.pwritev")
        (answer,) = generate(llm, [long], 2)
        let_go(llm)
        time.sleep(0.2)  # for staging to empty
        return answer

    with Engine(tiny_model(), tmp_path, settings=settings, **caching(0)) as engine:
        first = engine.call(ask_while_the_disk_hangs)
        if ending == "steps on":
            engine.call(settle)
        else:
            engine.call(lambda llm: worker_connector().worker.finish_saves(time.monotonic() + 5))
        assert engine.call(counters)["dropped_saves.reused"] > 0
        assert_sound(engine)
    saved = sum(header.blocks for header, _ in packs(tmp_path))
    with Engine(tiny_model(), tmp_path, **caching(0)) as engine:
        assert outcome(engine.ask(long, 2)) == (saved * BLOCK, first.tokens) and 0 < saved < 60


def test_kv_that_the_untagged_hash_confuses_is_not_saved(tmp_path):
    """On 0.30, salt foo is served adapter foo's first block from the engine's own cache."""
    adapter, salted = Prompt(PROMPT, lora=("foo", tiny_adapter(tmp_path / "foo"))), Prompt(PROMPT, salt="foo")
    right = uncached(tiny_model(), [adapter, salted], enable_lora=True, **OLD)
    with Engine(tiny_model(), tmp_path / "store", enable_lora=True, **ELASTIC) as engine:
        assert outcome(engine.ask(adapter)) == (0, right[0])
        confused = engine.ask(salted)
        assert confused.cached == BLOCK and confused.tokens != right[1]
        assert engine.call(counters)["bypass.foreign_prefix"] == 1
        assert outcome(from_store(engine, salted)) == (0, right[1])
        assert [outcome(from_store(engine, it)) for it in (adapter, salted)] == [(FULL_HIT, it) for it in right]
        assert_sound(engine)
