"""Damage, a disk that hangs, fills up or crawls, and wrong KV that an audit finds, on a real SGLang."""

import time

import pytest

from tests.rig import random_tokens, wait_until
from tests.sglang_connector.rig import BLOCK, Server
from tests.sglang_connector.support import (
    FULL_HIT,
    NO_RAM,
    PROMPT,
    await_blocks,
    computed,
    faults,
    long_set,
    model,
    right,
)
from tests.tiers.kit import entries, pack_path
from tests.vllm_connector.support import flip_block

pytestmark = pytest.mark.engine

BLIND = """
from kvoffload.keys.namespace import Namespace
describe = Namespace.__init__
Namespace.__init__ = lambda self, model, weights, *args, **kwargs: describe(self, model, "00", *args, **kwargs)
"""


def test_only_the_sound_head_is_served_and_the_next_save_heals(warm_store):
    flip_block(warm_store, 7)
    with Server(model(), warm_store, settings=NO_RAM) as server:
        assert server.ask(PROMPT) == (7 * BLOCK, right())
        server.await_metric("misses_total", 1, reason="damaged")
        await_blocks(warm_store, 20)
        assert server.from_store(PROMPT) == (FULL_HIT, right())


def test_a_hung_disk_and_a_full_one_cost_no_request(warm_store, tmp_path):
    prelude, other = faults(switch := tmp_path / "switch"), random_tokens(len(PROMPT), seed=1)
    settings = NO_RAM | {"load_timeout": 0.5, "staging_size": "4MiB"}
    with Server(model(), warm_store, settings=settings, prelude=prelude, max_total_tokens=2100) as server:
        switch.write_text("hung preadv")
        assert server.ask(PROMPT) == (0, right())
        server.await_metric("misses_total", 1, reason="timeout")
        first = server.from_store(other)  # into the pages that the load was given
        switch.write_text("full")
        server.ask(random_tokens(100, seed=2))
        wait_until(lambda: server.metric("dropped_saves_total", reason="disk_full"), 20)
        assert server.ask(other).output == first.output
        # Staging fills up, and saves that wait for it must not keep the engine's pages for long.
        switch.write_text("hung pwritev")
        assert [server.ask(random_tokens(2000, seed), 1).cached < BLOCK for seed in (3, 4, 5)] == [True] * 3
        wait_until(lambda: server.metric("dropped_saves_total", reason="stalled"), 20)
        switch.write_text("")
        assert wait_until(lambda: server.from_store(PROMPT) == (FULL_HIT, right()), 20)


@long_set
def test_a_disk_that_is_slower_than_computing_is_declined(path, tmp_path):
    prelude, prompts = faults(switch := tmp_path / "switch"), [random_tokens(2000, seed) for seed in range(8)]
    with Server(model(), path, settings=NO_RAM | {"load": "auto", "load_timeout": 120}, prelude=prelude) as server:
        began = time.monotonic()
        outputs = [server.ask(prompt, 4).output for prompt in prompts]
        delay = 4 * (time.monotonic() - began) / len(prompts)  # however fast this machine computes
        await_blocks(path, 8 * 125)
        switch.write_text(f"slow {delay}")
        answers = [server.from_store(prompt, 4) for prompt in prompts]
        assert [answer.output for answer in answers] == outputs
        assert answers[0].cached > 1900 and answers[-1].cached == 0
        wait_until(lambda: server.metric("declined_loads_total", tier="disk"), 10)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=long_set)])
def test_an_audit_passes_right_kv_and_ends_the_use_of_wrong_kv(path, ranks):
    arguments = {"settings": {"audit": "100%"}, "prelude": BLIND, "tp_size": ranks}
    with Server(model(), path, **arguments) as server:
        server.ask(PROMPT)
        assert server.from_store(PROMPT) == (FULL_HIT - BLOCK, right())
        server.await_metric("audits_total", 1, result="passed")
        await_blocks(path, 20 * ranks)
    longer = PROMPT + random_tokens(3 * BLOCK, seed=1)
    with Server(model(seed=1), path, **arguments) as server:
        expected = computed(server, longer)
        cached, output = server.ask(longer)
        assert cached == FULL_HIT - BLOCK and output != expected
        server.await_metric("audits_total", 1, result="failed")
        assert server.ask(longer) == (0, expected)  # nor from SGLang's own cache
        server.await_metric("bypasses_total", 1, reason="audit_failed")
        assert "found a mismatch" in server.log
    assert sum(entry.blocks for entry in entries(path)) == 20 * ranks


def test_two_ranks_take_the_hit_that_both_have(path):
    with Server(model(), path, settings=NO_RAM, tp_size=2) as server:
        server.ask(PROMPT)
        await_blocks(path, 40)
        for pack in (entry for entry in entries(path) if entry.header.part == 1):
            pack_path(path, pack).unlink()
        assert server.from_store(PROMPT) == (0, right())
        await_blocks(path, 40)
        assert server.from_store(PROMPT) == (FULL_HIT, right())


@long_set
def test_prompts_that_never_become_hits_are_reported(tmp_path):
    with Server(model(), tmp_path / "store", settings=NO_RAM, prelude=faults(switch := tmp_path / "switch")) as server:
        switch.write_text("full")
        for seed in range(8):
            server.ask(random_tokens(260, seed))
        wait_until(lambda: server.ask([1, 2, 3]) and "can serve none of 8 prompts" in server.log, 30)
    assert "their KV is in no tier" in server.log
