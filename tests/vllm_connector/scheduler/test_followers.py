"""Requests that arrive together load their stored prefix once."""

import pytest

from tests.rig import BLOCK, Engine, random_tokens, tiny_model, variations, wait_until
from tests.rig.engine import to_answer, to_vllm
from tests.vllm_connector.support import (
    MAMBA,
    counters,
    flip_block,
    held_blocks,
    held_calls,
    hold_up,
    let_go,
    needs_rig_kernels,
    outcome,
    settle,
    uncached,
)

pytestmark = pytest.mark.engine

PREFIX = random_tokens(24 * BLOCK)
NINE = [PREFIX + random_tokens(20, seed=seed + 1) for seed in range(9)]
NO_RAM = {"ram_size": 0, "compression": "off"}


def together(llm, prompts, meanwhile=lambda llm: None):
    """The answers, and the most blocks that were held at once."""
    for name, prompt in enumerate(prompts):
        llm.llm_engine.add_request(str(name), *to_vllm(prompt, 8)[:2])
    meanwhile(llm)
    answers, most = {}, 0
    while llm.llm_engine.has_unfinished_requests():
        answers |= {it.request_id: outcome(to_answer(it)) for it in llm.llm_engine.step() if it.finished}
        most = max(most, held_blocks(llm))
    return [answers[name] for name in sorted(answers)], most


def with_prefix_stored(folder, kind="llama", settings=NO_RAM, **arguments):
    engine = Engine(tiny_model(kind), folder, settings=settings, **arguments)
    engine.ask([*PREFIX, 5], 1)
    engine.call(settle)
    engine.forget()
    return engine


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        pytest.param("llama", {}, id="full"),
        pytest.param("llama", {"before": variations.async_scheduling}, id="async", marks=needs_rig_kernels),
        pytest.param("gemma3", {}, id="sliding"),
        pytest.param("mamba", MAMBA, id="mamba", marks=needs_rig_kernels),
    ],
)
def test_nine_requests_load_once_and_each_counts_its_hit(tmp_path, kind, arguments):
    prompts = [PREFIX + random_tokens(3 * BLOCK, seed=seed + 1)[: 20 if kind == "llama" else 50] for seed in range(9)]
    with with_prefix_stored(tmp_path, kind, **arguments) as engine:
        answers, most = engine.call(together, prompts)
        counts = engine.call(counters)
    assert answers == [(len(PREFIX), tokens) for tokens in uncached(tiny_model(kind), prompts, **arguments)]
    assert (counts["hit_tokens.disk"], counts["requests.hit"]) == (len(PREFIX), 9)
    assert kind != "llama" or most == 24 + 9


@pytest.mark.parametrize("lengths", [(24, 8, 16), (8, 16, 24)])
def test_prefixes_of_different_lengths_are_loaded_once_too(tmp_path, lengths):
    prompts = [PREFIX[: blocks * BLOCK] + random_tokens(20, seed=blocks) for blocks in lengths]
    with with_prefix_stored(tmp_path) as engine:
        answers, _ = engine.call(together, prompts)
        counts = engine.call(counters)
    assert answers == [(n * BLOCK, it) for n, it in zip(lengths, uncached(tiny_model(), prompts), strict=True)]
    assert (counts["hit_tokens.disk"], counts["requests.hit"]) == (len(PREFIX), 3)


@pytest.mark.parametrize(
    ("kind", "arguments", "second"),
    [
        pytest.param("llama", {"enable_prefix_caching": False}, NINE[1], id="no prefix caching"),
        pytest.param("gemma3", {}, PREFIX[: 20 * BLOCK + 1], id="before the checkpoint"),
        pytest.param("llama", {}, PREFIX[:BLOCK] + NINE[1], id="next to nothing in common"),
    ],
)
def test_nobody_waits_for_a_load_that_is_of_no_use_to_it(tmp_path, kind, arguments, second):
    def until_both_load(llm):
        from tests.rig.engine import scheduler_of

        requests = scheduler_of(llm).requests.values()
        wait_until(lambda: llm.llm_engine.step() or all(it.status.name == "WAITING_FOR_REMOTE_KVS" for it in requests))
        let_go(llm)

    with with_prefix_stored(tmp_path, kind, NO_RAM | {"load_timeout": "1h"}, **arguments) as engine:
        engine.call(hold_up, "os.preadv")
        answers, _ = engine.call(together, [NINE[0], second], until_both_load)
    assert [tokens for _, tokens in answers] == uncached(tiny_model(kind), [NINE[0], second], **arguments)
    assert all(cached for cached, _ in answers)


def test_followers_go_on_when_their_leader_is_aborted_meets_damage_or_hangs(tmp_path):
    def abort_the_leader(llm):
        wait_until(lambda: llm.llm_engine.step() or held_calls())
        llm.llm_engine.abort_request(["0"])
        let_go(llm)

    right = uncached(tiny_model(), NINE[:3])
    with with_prefix_stored(tmp_path) as engine:
        engine.call(hold_up, "os.preadv")
        assert engine.call(together, NINE[:3], abort_the_leader)[0] == [(len(PREFIX), it) for it in right[1:]]
    with Engine(tiny_model(), tmp_path, settings=NO_RAM | {"load_timeout": 0.5}) as engine:
        engine.call(hold_up, "os.preadv")
        assert [tokens for _, tokens in engine.call(together, NINE[:3])[0]] == right
        engine.call(let_go)
    flip_block(tmp_path, 20)
    with Engine(tiny_model(), tmp_path, settings=NO_RAM) as engine:
        answers, _ = engine.call(together, NINE[:3])
        assert [tokens for _, tokens in answers] == right and min(cached for cached, _ in answers) == 20 * BLOCK
        assert engine.call(held_blocks) == 0
