"""Full attention, MLA, sliding windows and Mamba hybrids on a real SGLang, with one rank and with two."""

import json

import pytest

from tests.rig import random_tokens, wait_until
from tests.sglang_connector.rig import Server
from tests.sglang_connector.support import FULL_HIT, NO_RAM, PROMPT, computed, long_set, model
from tests.tiers.kit import entries

pytestmark = pytest.mark.engine

NO_OVERLAP = {"disable_overlap_schedule": True}
CHUNKED = {"page_size": 16, "chunked_prefill_size": 96}
PYTHON_TREE = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
MISPLACED = """
from kvoffload.transfer.copier import Copier
sink = Copier.sink
Copier.sink = lambda self, pages, ids, start: sink(self, pages, [it + 9 * bool(start) for it in ids], start)
"""


@pytest.mark.parametrize(
    ("kind", "arguments", "hit", "parts"),
    [
        pytest.param("llama", {"tp_size": 2}, FULL_HIT, 2, id="llama-two_ranks"),
        pytest.param("mla", {"tp_size": 2}, FULL_HIT, 1, id="mla-two_ranks"),
        pytest.param("gemma3", {"page_size": 16}, FULL_HIT, 2, id="gemma3-one_rank"),
        pytest.param("mamba", {}, 5 * 64, 2, id="mamba-one_rank"),
        pytest.param("llama", {}, FULL_HIT, 1, id="llama-one_rank", marks=long_set),
        pytest.param("mla", {}, FULL_HIT, 1, id="mla-one_rank", marks=long_set),
        pytest.param("llama", NO_OVERLAP | {"page_size": 64}, 5 * 64, 1, id="llama-large_pages", marks=long_set),
        pytest.param("gemma3", CHUNKED | {"tp_size": 2}, FULL_HIT, 4, id="gemma3-two_ranks", marks=long_set),
        pytest.param("mamba", {"page_size": 16}, 5 * 64, 2, id="mamba-large_pages", marks=long_set),
        pytest.param("llama", {"env": PYTHON_TREE}, FULL_HIT, 1, id="llama-python_tree", marks=long_set),
    ],
)
def test_each_kind_of_model_hits_from_ram_and_after_a_restart(path, cli, kind, arguments, hit, parts):
    with Server(model(kind), path, **arguments) as server:
        expected = computed(server, PROMPT)
        assert server.ask(PROMPT) == (0, expected)
        computed(server, random_tokens(len(PROMPT), seed=1))  # over the pages that still hold it
        assert server.from_store(PROMPT) == (hit, expected)
        server.await_metric("hit_tokens_total", hit, tier="ram")
        wait_until(lambda: cli.json("explain", "--tokens", json.dumps(PROMPT))["hit_tokens"] == hit, 20)
    assert len({entry.header.part for entry in entries(path)}) == parts
    with Server(model(kind), path, settings=NO_RAM, **arguments) as server:
        assert server.ask(PROMPT) == (hit, expected)
        server.await_metric("hit_tokens_total", hit, tier="disk")


@long_set
@pytest.mark.parametrize(("kind", "arguments"), [("gemma3", {"page_size": 16}), ("mamba", {})])
def test_these_tests_see_a_window_or_a_state_that_lands_in_the_wrong_pages(kind, arguments):
    with Server(model(kind), settings={"disk_size": 0}, prelude=MISPLACED, **arguments) as server:
        expected = computed(server, PROMPT)
        server.ask(PROMPT)
        server.from_store(random_tokens(len(PROMPT), seed=1))
        cached, output = server.from_store(PROMPT)
        assert cached == FULL_HIT and output != expected


@pytest.mark.parametrize(
    ("kind", "arguments"), [("gemma3", {"page_size": 16}), pytest.param("mamba", {}, marks=long_set)]
)
def test_a_checkpoint_is_saved_where_prompts_part(kind, arguments):
    first, second, third = (PROMPT[:192] + random_tokens(200, seed) for seed in (1, 2, 3))
    with Server(model(kind), settings={"disk_size": 0}, **arguments) as server:
        expected = computed(server, third)
        assert (server.ask(first).cached, server.ask(second).cached) == (0, 0)
        assert server.from_store(third) == (192, expected)


@long_set
def test_a_state_that_is_kept_only_where_a_request_ends_serves_the_next_turn():
    arguments = NO_OVERLAP | {"mamba_radix_cache_strategy": "no_buffer"}
    with Server(model("mamba"), settings={"disk_size": 0}, **arguments) as server:
        turn = PROMPT + server.ask(PROMPT).output.tokens + random_tokens(30, seed=1)
        expected = computed(server, turn)
        assert server.from_store(turn) == (len(PROMPT) + 7, expected)
