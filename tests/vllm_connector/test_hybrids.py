"""Hybrids hit as far as the engine's own cache does, with states handed out from the middle of a step as on a GPU."""

import pytest

from tests.rig import Engine, Prompt, Server, random_tokens, tiny_model, variations, wait_until
from tests.tiers.kit import run_cli
from tests.vllm_connector.support import (
    MAMBA,
    flip_block,
    from_store,
    needs_036,
    outcome,
    packs,
    settle,
    warnings_in,
    with_mode,
    with_parameters,
)

pytestmark = [pytest.mark.engine, needs_036]

SIZE = 128
INSIDE = MAMBA | {"block_size": SIZE, "prefix_match_unit": 16}
FIRST = random_tokens(2 * SIZE + 105)  # whose state lies at 352
SECOND = FIRST + random_tokens(SIZE, seed=1)  # 480
THIRD = SECOND + random_tokens(20, seed=2)  # 496, in the block of the last


def as_on_a_gpu():
    variations.async_scheduling()
    variations.gpu_connector_calls()


def first_turns(engine, prompts):
    """Each prompt's tokens, and its hit in the engine's own cache right afterwards."""
    answers = [(engine.ask(prompt), engine.ask(prompt)) for prompt in prompts]
    assert all(first.tokens == again.tokens for first, again in answers)
    return [outcome(again) for _, again in answers]


def test_vllm_serve_hits_after_a_restart_with_a_gated_deltanet(tmp_path):
    arguments = {"dtype": "bfloat16", "block_size": SIZE}
    with Server(tiny_model("gdn"), tmp_path, **arguments) as server:
        own = first_turns(server, [FIRST, SECOND])
    with Server(tiny_model("gdn"), tmp_path, **arguments) as server:
        # The longer first, so that the engine has no state of its own for either.
        assert [outcome(server.ask(prompt)) for prompt in (SECOND, FIRST)] == own[::-1]
    assert [hit for hit, _ in own] == [2 * SIZE, 3 * SIZE]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        pytest.param("mamba", {"before": as_on_a_gpu}, id="exported"),
        # This kernel exports a state only every 64 tokens, so the engine ends a step there and copies the state aside.
        pytest.param("gdn", {"dtype": "bfloat16"}, id="copied aside"),
    ],
)
def test_a_hit_ends_inside_a_block_where_the_engines_own_does(tmp_path, kind, arguments):
    with Engine(tiny_model(kind), tmp_path, **INSIDE | arguments) as engine:
        own = first_turns(engine, [FIRST, SECOND, THIRD])
        assert [hit for hit, _ in own] == [352, 480, 496]
        assert outcome(from_store(engine, FIRST)) == own[0]
    with Engine(tiny_model(kind), tmp_path, **INSIDE | arguments) as engine:
        assert [outcome(from_store(engine, prompt)) for prompt in (FIRST, SECOND, THIRD)] == own
        assert from_store(engine, Prompt(FIRST, salt="another tenant")).cached == 0
        assert from_store(engine, with_mode([*FIRST[:351], 95, *FIRST[352:]], "read_only")).cached <= 2 * SIZE
        assert from_store(engine, with_mode(SECOND[:479] + FIRST, "read_only")).cached == 352
    assert warnings_in(engine.log) == []
    assert run_cli("verify", "--store", tmp_path).returncode == 0


def test_a_conversation_goes_on_from_a_partial_block_on_another_node(tmp_path):
    (tmp_path / "shared").mkdir()
    settings = {"shared": f"file://{tmp_path}/shared", "compression": "off", "ram_size": 0}
    with Engine(tiny_model("mamba"), tmp_path / "one", settings=settings, **INSIDE) as engine:
        right = engine.ask(with_mode(SECOND, "off")).tokens
        engine.forget()
        engine.ask(FIRST)
    with Engine(tiny_model("mamba"), tmp_path / "other", settings=settings, **INSIDE) as engine:
        assert from_store(engine, with_parameters(SECOND, kv_load_tiers=[], kvoffload="read_only")).cached == 0
        assert outcome(from_store(engine, SECOND)) == (352, right)
        assert outcome(from_store(engine, SECOND)) == (480, right)


def test_a_partial_block_holds_no_kv_that_must_not_be_stored_and_may_be_damaged(tmp_path):
    def states():
        engine.call(settle)
        return [header.depth for header, _ in packs(tmp_path) if header.checkpoint]

    with Engine(tiny_model("mamba"), tmp_path, settings={"compression": "off", "ram_size": 0}, **INSIDE) as engine:
        engine.ask(with_mode(SECOND, "off"))
        assert engine.ask(THIRD, 1).cached == 480  # in a copy of a page with the other request's later tokens
        assert states() == []

        engine.forget()
        right = engine.ask(with_parameters(FIRST, max_offload_tokens=355)).tokens
        assert states() == [1]  # at the last whole block within the limit
        assert outcome(from_store(engine, with_parameters(FIRST, kvoffload_save_generated=False))) == (2 * SIZE, right)
        assert outcome(from_store(engine, FIRST)) == (352, right)

        flip_block(tmp_path, 2, part=1)
        assert outcome(from_store(engine, FIRST)) == (2 * SIZE, right)

        warmed = random_tokens(len(FIRST), seed=3)  # which has a state at its last whole block too
        engine.ask(with_parameters(warmed, kvoffload_warmup=True), 1)
        assert from_store(engine, warmed[: 2 * SIZE] + FIRST).cached == 2 * SIZE


def test_prompts_that_never_become_hits_are_reported_with_the_reason(tmp_path):
    def withhold_states():
        from vllm.v1.core.kv_cache_manager import KVCacheManager

        take = KVCacheManager.take_boundary_state_offloads
        KVCacheManager.take_boundary_state_offloads = lambda manager: take(manager) and {}

    def is_reported():
        engine.ask([1, 2, 3], 2)
        return warnings_in(engine.log)

    with Engine(tiny_model("mamba"), tmp_path, before=withhold_states, **MAMBA) as engine:
        engine.generate([random_tokens(260, seed) for seed in range(8)], 1)
        (warning,) = wait_until(is_reported, 30)
    assert "none of 8 prompts" in warning and "no recurrent state" in warning
