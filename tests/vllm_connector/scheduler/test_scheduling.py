"""What the scheduler does to requests and blocks, and what an operator does to the engine."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvoffload.maintenance.purge import apply_purge
from kvoffload.tiers.counters import lifetime_counts
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.opening import open_existing, set_lasting
from tests.rig import BLOCK, Engine, Prompt, Server, connector_config, random_tokens, tiny_model, variations, wait_until
from tests.rig.engine import generate, scheduler_of, to_vllm
from tests.vllm_connector.support import (
    FULL_HIT,
    MAMBA,
    PROMPT,
    counters,
    flip_block,
    from_store,
    held_blocks,
    hold_up,
    ignore_purges,
    let_go,
    look_up_in_step,
    needs_rig_kernels,
    outcome,
    packs,
    settle,
    uncached,
    with_mode,
    worker_connector,
)

pytestmark = pytest.mark.engine


def saved_blocks(store):
    return sum(header.blocks for header, _ in packs(store))


def stop_after(llm, prompt, tokens):
    """End a request as a stop string does, at a step that the scheduler could not know to be its last."""
    inputs, sampling, _ = to_vllm(prompt, tokens + 100)
    llm.llm_engine.add_request("0", inputs, sampling)
    generated = []
    while len(generated) < tokens:
        generated = next((list(output.outputs[0].token_ids) for output in llm.llm_engine.step()), generated)
    llm.llm_engine.abort_request(["0"])
    return generated


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        pytest.param("llama", {}, id="full"),
        pytest.param("llama", {"before": variations.async_scheduling}, id="async", marks=needs_rig_kernels),
        pytest.param("gemma3", {}, id="sliding"),
        pytest.param("mamba", MAMBA, id="mamba", marks=needs_rig_kernels),
    ],
)
def test_a_chats_next_turn_hits_what_was_generated(tmp_path, kind, arguments):
    with Engine(tiny_model(kind), tmp_path, **arguments) as engine:
        next_turn = PROMPT + engine.call(stop_after, PROMPT, 2 * BLOCK) + random_tokens(BLOCK, seed=1)
        answer = from_store(engine, next_turn)
    assert outcome(answer) == (12 * BLOCK, uncached(tiny_model(kind), [next_turn], **arguments)[0])


def test_generated_blocks_are_saved_in_runs_and_by_the_last_step(tmp_path):
    with Engine(tiny_model(), tmp_path) as engine:
        engine.ask(PROMPT, max_tokens=11 * BLOCK)
    assert [(header.depth, header.blocks) for header, _ in packs(tmp_path)] == [(0, 10), (10, 8), (18, 3)]


def test_a_finished_requests_blocks_are_not_saved_once_they_are_reused_or_reset(tmp_path):
    def stop_then(llm, prompt, reuse):
        stop_after(llm, prompt, 2 * BLOCK)
        reuse(llm)
        settle(llm)
        return counters(llm)["saved.blocks"]

    def take_every_block(llm):
        generate(llm, [with_mode(random_tokens(13 * BLOCK - 8, seed=2), "off")])

    with Engine(tiny_model(), tmp_path, num_gpu_blocks_override=14, max_model_len=13 * BLOCK) as engine:
        assert engine.call(stop_then, PROMPT, take_every_block) == 10
        assert engine.call(stop_then, random_tokens(len(PROMPT), 1), lambda llm: llm.reset_prefix_cache()) == 20
        assert engine.call(stop_then, random_tokens(len(PROMPT), 3), lambda llm: None) == 32


def test_a_block_that_is_handed_out_again_has_no_origin(tmp_path):
    def origins_before_and_after(llm):
        scheduler = scheduler_of(llm)
        pool, provenance = scheduler.kv_cache_manager.block_pool, scheduler.connector.scheduler._provenance
        before = sum(provenance.of(block.block_id) is not None for block in pool.blocks)
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        pool.free_blocks(blocks)
        return before, sum(provenance.of(block.block_id) is not None for block in pool.blocks)

    with Engine(tiny_model(), tmp_path) as engine:
        engine.ask(PROMPT)
        assert engine.call(origins_before_and_after) == (11, 0)


def test_requests_that_arrive_together_copy_their_shared_prefix_once(tmp_path):
    def copied_blocks(llm, prompts):
        copier, sizes = worker_connector().worker._copier, []
        gather = copier.gather
        copier.gather = lambda pages, ids, *args, **kw: sizes.append(len(ids)) or gather(pages, ids, *args, **kw)
        generate(llm, prompts, 1)
        return sizes

    prompts = [PROMPT + random_tokens(BLOCK, seed) for seed in range(5)]
    with Engine(tiny_model(), tmp_path) as engine:
        engine.call(look_up_in_step)
        assert engine.call(copied_blocks, prompts) == [10 + 5]
        assert [from_store(engine, prompt).cached for prompt in prompts] == [11 * BLOCK] * 5


def test_blocks_that_the_engine_cached_for_a_step_that_never_ran_are_not_saved(tmp_path):
    def preempt_within_a_step(llm):
        engine, seen = llm.llm_engine, {}
        for priority, tokens, max_tokens in ((0, [1, 2], 12), (5, low, 6), (0, random_tokens(BLOCK, seed=2), 3)):
            engine.add_request(str(len(tokens)), *to_vllm(tokens, max_tokens)[:2], priority=priority)
            engine.step()
        seen |= scheduler_of(llm).requests
        settle(llm)
        return sum(request.num_preemptions for request in seen.values()), counters(llm)["bypass.foreign_prefix"]

    low = random_tokens(120, seed=1)
    arguments = {"num_gpu_blocks_override": 7, "max_model_len": 128, "long_prefill_token_threshold": 40}
    with Engine(tiny_model(), tmp_path, scheduling_policy="priority", **arguments) as engine:
        engine.call(look_up_in_step)
        assert engine.call(preempt_within_a_step) == (1, 1)
    with Engine(tiny_model(), tmp_path) as engine:
        assert outcome(engine.ask(low)) == (2 * BLOCK, uncached(tiny_model(), [low])[0])


def test_prompt_logprobs_are_computed_in_full_and_still_saved(tmp_path):
    def scores(llm):
        inputs, sampling, _ = to_vllm(Prompt(PROMPT, sampling={"prompt_logprobs": 0}), 1)
        (output,) = llm.generate([inputs], sampling, use_tqdm=False)
        settle(llm)
        llm.reset_prefix_cache()
        return output.num_cached_tokens, [next(iter(step.values())).logprob for step in output.prompt_logprobs[1:]]

    with Engine(tiny_model(), tmp_path) as engine:
        engine.call(look_up_in_step)
        first, second = engine.call(scores), engine.call(scores)
        assert first == second and (first[0], len(first[1])) == (0, len(PROMPT) - 1)
        assert engine.call(counters)["bypass.must_compute"] == 1
        assert engine.ask(PROMPT).cached == FULL_HIT


def purge(store, match):
    catalog = open_existing(store, writable=True)
    apply_purge(catalog, [match])
    catalog.close()


def test_a_purge_empties_the_engines_own_cache_of_that_tenant_alone(tmp_path, right_tokens):
    def start(llm):
        llm.llm_engine.add_request("0", *to_vllm(acme, 3 * BLOCK)[:2])
        llm.llm_engine.step()

    def finish(llm):
        watch = scheduler_of(llm).connector.scheduler._purges
        wait_until(lambda: watch._new)
        while not (outputs := [output for output in llm.llm_engine.step() if output.finished]):
            pass
        settle(llm)
        blocks = scheduler_of(llm).kv_cache_manager.block_pool.blocks
        return list(outputs[0].outputs[0].token_ids[:8]), sum(block.block_hash is not None for block in blocks)

    acme, bystander = Prompt(PROMPT, salt="acme"), Prompt(PROMPT, salt="another")
    with Engine(tiny_model(), tmp_path) as engine:
        engine.ask(acme)
        engine.call(settle)
        tenant = packs(tmp_path)[0][0].tenant
        engine.ask(bystander)
        engine.call(start)
        purge(tmp_path, {"tenant": tenant})
        assert engine.call(finish) == (right_tokens, 10), "the running request goes on, and leaves nothing behind"
        assert [outcome(engine.ask(prompt)) for prompt in (acme, bystander)] == [
            (0, right_tokens),
            (FULL_HIT, right_tokens),
        ]
        assert not engine.call(counters)["requests.hit"]
        assert outcome(from_store(engine, acme)) == (FULL_HIT, right_tokens)


def test_until_the_engine_hears_of_a_purge_its_own_cache_is_not_saved_again(tmp_path):
    longer = PROMPT + random_tokens(2 * BLOCK, seed=1)
    with Engine(tiny_model(), tmp_path) as engine:
        engine.ask(PROMPT)
        engine.call(settle)
        engine.call(ignore_purges)
        purge(tmp_path, {"namespace": packs(tmp_path)[0][0].namespace})
        assert engine.ask(longer).cached == FULL_HIT
        assert from_store(engine, longer).cached == 0
        assert engine.call(counters)["dropped_saves.purged"] > 0
        assert from_store(engine, longer).cached == 12 * BLOCK


def test_a_request_can_bypass_the_cache(warm_store, right_tokens):
    other = random_tokens(100, seed=1)
    with Engine(tiny_model(), warm_store) as engine:
        for mode in ("off", False, "offf", ["off"]):
            assert outcome(from_store(engine, with_mode(PROMPT, mode))) == (0, right_tokens)
        assert outcome(from_store(engine, with_mode(PROMPT, "read_only"))) == (FULL_HIT, right_tokens)
        engine.generate([with_mode(other, "off"), with_mode(other[1:], "read_only")])
        engine.call(settle)
        assert (engine.call(counters)["bypass.request"], saved_blocks(warm_store)) == (5, 10)
        # What it left in the engine's own cache does not keep others from being saved.
        assert engine.ask(other).cached == from_store(engine, other).cached == 3 * BLOCK


def test_the_stores_mode_reaches_a_live_engine(warm_store, right_tokens):
    def switch(mode):
        catalog = open_existing(warm_store, writable=True)
        set_lasting(catalog, {"mode": mode})
        catalog.close()
        modes = lambda llm: {scheduler_of(llm).connector.store.mode, worker_connector().store.mode}  # noqa: E731
        wait_until(lambda: engine.call(modes) == {mode})

    with Engine(tiny_model(), warm_store) as engine:
        assert engine.ask(PROMPT).cached == FULL_HIT
        switch("off")
        assert [engine.ask(PROMPT).cached for _ in range(2)] == [0, FULL_HIT], "its own cache is emptied, once"
        for seed, (mode, hit, saved) in enumerate([("off", 0, 10), ("read_only", FULL_HIT, 10), ("on", FULL_HIT, 13)]):
            switch(mode)
            engine.ask(random_tokens(100, seed=seed + 1))
            assert outcome(from_store(engine, PROMPT)) == (hit, right_tokens)
            assert saved_blocks(warm_store) == saved
        assert engine.call(counters)["bypass.mode_off"] == 4


def test_saves_that_are_queued_survive_sleep(tmp_path, right_tokens):
    def sleep_and_lose_the_kv(llm):
        llm.sleep(level=1)
        # The CPU worker ignores sleep, so do what a GPU's does.
        worker_connector().unregister_kv_caches()
        for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
            layer.kv_cache.zero_()
        let_go(llm)
        worker_connector().restore_kv_caches()
        llm.wake_up()

    with Engine(tiny_model(), tmp_path) as engine:
        engine.call(hold_up, "kvoffload.tiers.disk.tier.DiskTier.guess_missing")
        engine.ask(PROMPT)
        engine.call(sleep_and_lose_the_kv)
        assert outcome(from_store(engine, PROMPT)) == (FULL_HIT, right_tokens)


def test_beside_another_connector_it_recomputes_failed_loads_and_keeps_nothing_of_the_others(tmp_path, warm_store):
    theirs = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "example")},
    }
    both = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [connector_config(warm_store), theirs]},
    }
    foreign = random_tokens(100, seed=1)
    with Engine(tiny_model(), kv_transfer_config=theirs) as engine:
        right = [answer.tokens for answer in engine.generate([foreign])]
    right += uncached(tiny_model(), [PROMPT])
    flip_block(warm_store, 4)
    with Engine(tiny_model(), kv_transfer_config=both) as engine:
        assert [outcome(engine.ask(prompt)) for prompt in (foreign, PROMPT)] == [(96, right[0]), (128, right[1])]
        assert engine.ask(foreign + PROMPT).cached == 96
        assert engine.call(held_blocks) == 0
    assert len({header.root for header, _ in packs(warm_store)}) == 1


@pytest.mark.parametrize("grace", [0, 60])
def test_sigterm_leaves_a_sound_store(tmp_path, right_tokens, grace):
    long = random_tokens(len(PROMPT), seed=1)
    with Server(tiny_model(), tmp_path, shutdown_timeout=grace) as server, ThreadPoolExecutor() as pool:
        under_way = pool.submit(server.ask, long, 300)
        wait_until(lambda: packs(tmp_path))
        server.ask(PROMPT)
        server.send(signal.SIGTERM)
        if grace:
            under_way.result()
            server.wait()
        else:
            server.wait_for_engine()
            server.kill()
    counts = lifetime_counts(Layout(tmp_path))
    assert counts["requests.miss"] == 2 and counts["saved.blocks"] >= (29 if grace else 20)
    with Engine(tiny_model(), tmp_path) as engine:
        answer = engine.ask(PROMPT)
        assert outcome(answer) == (FULL_HIT, right_tokens)
        assert engine.ask(long).cached == FULL_HIT
        if grace:
            assert engine.ask(long + under_way.result().tokens).cached == 19 * BLOCK
        assert not engine.call(counters)["miss.damaged"]
