"""Restarts, queues and settings on a real SGLang. A hit is SGLang's own count, and its output is that of computing."""

import random
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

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
from tests.tiers.kit import entries

pytestmark = pytest.mark.engine


def test_sigterm_drains_saves_and_a_restart_hits(path, tmp_path):
    prelude = faults(switch := tmp_path / "switch")
    with Server(model(), path, prelude=prelude) as server:
        switch.write_text("hung pwritev")
        assert server.ask(PROMPT, 3 * BLOCK).cached == 0
        following = PROMPT + server.ask(PROMPT, 3 * BLOCK).output.tokens
        with ThreadPoolExecutor() as pool:
            closed = pool.submit(server.close)
            wait_until(lambda: "Gracefully exiting" in server.log)
            time.sleep(1)
            assert not entries(path)
            switch.write_text("")
            closed.result()
    with Server(model(), path, max_total_tokens=6000, chunked_prefill_size=128, max_running_requests=4) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())
        assert server.from_store(PROMPT) == (FULL_HIT, right())
        server.await_metric("hit_tokens_total", 2 * FULL_HIT)
        assert server.metric("hit_tokens_total", tier="ram") >= FULL_HIT
        assert server.metric("requests_total", result="hit") == 2
        # From the middle of a block, where SGLang's own hit ends, and into what was generated.
        expected = computed(server, following)
        server.ask(PROMPT[:37], 1)
        assert server.ask(following) == (23 * BLOCK, expected)
        # Log-probabilities of the prompt need its tokens to be computed.
        assert server.from_store(PROMPT, logprob_start_len=40) == (2 * BLOCK, right())


@pytest.mark.parametrize(
    ("settings", "params"),
    [({}, {"kvoffload_save_generated": False}), pytest.param({"save_generated": False}, None, marks=long_set)],
    ids=["by a request", "by the setting"],
)
def test_generated_tokens_can_be_left_out(settings, params):
    with Server(model(), settings={"disk_size": 0} | settings) as server:
        following = PROMPT + server.ask(PROMPT, 3 * BLOCK, params=params).output.tokens
        expected = computed(server, following)
        assert server.from_store(following) == (FULL_HIT, expected)


def test_with_a_key_kv_is_encrypted_and_hits_only_with_that_key(path, cli, tmp_path):
    def settings(name):
        if not (file := tmp_path / name).exists():
            file.touch(0o600)
            file.write_text(secrets.token_hex(32))
        return {"encryption_key_file": str(file)}

    with Server(model(), path, settings=settings("ours")) as server:
        server.ask(PROMPT)
        await_blocks(path, 20)
    assert cli.json("verify")["unchecked"]  # which it could check without a key, were it plain
    with Server(model(), path, settings=settings("ours")) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())
    with Server(model(), path, settings=settings("another")) as server:
        assert server.ask(PROMPT) == (0, right())


def test_a_paused_engine_can_be_flushed_while_a_request_loads(warm_store, tmp_path):
    prelude, settings = faults(switch := tmp_path / "switch"), NO_RAM | {"load_timeout": 60}
    with Server(model(), warm_store, settings=settings, prelude=prelude) as server, ThreadPoolExecutor() as pool:
        switch.write_text("hung preadv")
        waiting = pool.submit(server.ask, PROMPT)
        server.await_metric("lookup_seconds_count", 1)
        server.post("/pause_generation", mode="retract")
        flushed = server.client.post("/flush_cache")
        switch.write_text("")
        server.post("/continue_generation")
        assert flushed.is_success and waiting.result() == (FULL_HIT, right())


def test_a_hit_that_sglang_evicts_while_the_request_queues_is_loaded(path):
    with Server(model(), path, max_total_tokens=1024, max_running_requests=1) as server, ThreadPoolExecutor() as pool:
        server.ask(PROMPT)
        # It takes all of the engine's pages, but only as it generates.
        blocker = pool.submit(server.ask, random_tokens(500, seed=1), 500)
        server.await_metric("requests_total", 2, result="miss")
        assert server.ask(PROMPT) == (FULL_HIT, right())
        blocker.result()
        server.await_metric("requests_total", 1, result="hit")


@long_set
def test_a_request_that_waits_for_room_does_not_keep_an_earlier_one_from_starting(warm_store):
    large, other = PROMPT + random_tokens(600, seed=1), random_tokens(400, seed=2)
    with Server(model(), warm_store, max_total_tokens=1024, max_running_requests=1) as server:
        expected = server.ask(other).output
        server.from_store(other[:200], 1)
        with ThreadPoolExecutor() as pool:
            pool.submit(server.ask, random_tokens(20, seed=3), 300)
            server.await_metric("requests_total", 2, result="miss")
            first = pool.submit(server.ask, large)
            server.await_metric("hit_tokens_total", 12 * BLOCK + FULL_HIT)
            assert server.ask(other) == (24 * BLOCK, expected) and first.result().cached == FULL_HIT


def test_a_burst_on_one_prefix_loads_it_once(warm_store, tmp_path):
    prelude, prompts = faults(switch := tmp_path / "switch"), [PROMPT + random_tokens(9, seed) for seed in range(6)]
    with Server(model(), warm_store, settings=NO_RAM, prelude=prelude) as server, ThreadPoolExecutor(6) as pool:
        switch.write_text("slow 1")
        assert all(FULL_HIT <= answer.cached <= len(PROMPT) + 2 for answer in pool.map(server.ask, prompts))
        server.await_metric("requests_total", 6, result="hit")
        assert server.metric("hit_tokens_total") == FULL_HIT


def test_another_node_hits_from_the_shared_tier(tmp_path):
    settings = {"shared": f"file://{tmp_path}/shared"}
    (tmp_path / "shared").mkdir()
    with Server(model(), tmp_path / "first", settings=settings) as server:
        server.ask(PROMPT)
        server.await_metric("uploaded_total", 20)
    with Server(model(), tmp_path / "second", settings=settings) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())
        server.await_metric("hit_tokens_total", FULL_HIT, tier="shared")


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("llama", {"tp_size": 2}),
        pytest.param("llama", {"sleep_on_idle": False, "env": {"SGLANG_TEST_RETRACT": "1"}}, marks=long_set),
        pytest.param("mla", {"tp_size": 2}, marks=long_set),
        pytest.param("gemma3", {"page_size": 16}, marks=long_set),
        pytest.param("mamba", {}, marks=long_set),
    ],
)
def test_concurrent_requests_with_aborts_answer_as_an_uncached_engine_does(path, kind, arguments):
    rng = random.Random(0)
    stems = [random_tokens(rng.randrange(100, 500), seed) for seed in range(8)]
    prompts = [stem + random_tokens(rng.randrange(1, 90), rng.random()) for stem in stems * 3]
    with Server(model(kind), disable_radix_cache=True) as server:
        expected = [server.ask(prompt).output for prompt in prompts]
    settings = {"audit": "20%", "ram_size": "3MiB"}
    with Server(
        model(kind), path, settings=settings, max_total_tokens=2048, chunked_prefill_size=256, **arguments
    ) as server:

        def ask(number, index):
            if number % 4:
                return server.ask(prompts[index]).output == expected[index]
            with server.client.stream(
                "POST", "/generate", json={"input_ids": prompts[index], "rid": f"r{number}-", "stream": True}
            ):
                server.post("/abort_request", rid=f"r{number}-")
            return True

        order = [rng.randrange(len(prompts)) for _ in range(96)]
        with ThreadPoolExecutor(12) as pool:
            assert all(pool.map(ask, range(len(order)), order))
        server.flush()  # which needs every request to have ended
        assert server.ask(prompts[0]).output == expected[0]  # after SGLang's own check for leaked pages
        # How many depends on the order in which requests arrive, and for a state on where prefill chunks end.
        assert server.metric("requests_total", result="hit") > 5
        assert server.metric("audits_total", result="passed") + server.metric("audits_total", result="skipped") > 0
        assert server.metric("errors_total") == server.metric("audits_total", result="failed") == 0
