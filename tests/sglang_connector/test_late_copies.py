"""RAM as large as SGLang's pool adds to it: it drops what the radix tree holds, and gets that back in time."""

import random

import pytest

from tests.rig import random_tokens, wait_until
from tests.rig.service import NodeService
from tests.service.test_held_blocks import shed_writes
from tests.sglang_connector.rig import Server
from tests.sglang_connector.support import computed, long_set, model
from tests.sglang_connector.test_models import PYTHON_TREE
from tests.tiers.kit import cli_json, entries

pytestmark = pytest.mark.engine

HIT, POOL_TOKENS, TOKEN_BYTES = 256, 1536, 2048
PROMPTS = [random_tokens(HIT + 1, seed) for seed in range(9)]  # three quarters of pool and RAM together
SIZES = {"max_total_tokens": POOL_TOKENS, "chunked_prefill_size": 128, "context_length": 512}
TIGHT = {"disk_size": 0, "ram_size": POOL_TOKENS * TOKEN_BYTES, "staging_size": "2MiB"}


def fill(server, prompts=PROMPTS, **body):
    return [server.ask(prompt, 2, **body).output for prompt in prompts]


def assert_all_repeats_hit(server, expected, count):
    for number in random.Random(0).choices(range(len(expected)), k=count):
        assert server.ask(PROMPTS[number], 2) == (HIT, expected[number])
    wait_until(lambda: server.metric("late_copies_total", result="made"))


def test_prompts_that_fill_pool_and_ram_all_hit_and_outlast_a_flush_but_no_purge(path):
    with NodeService(path, **TIGHT), Server(model(), path, settings=TIGHT, **SIZES) as server:
        expected = fill(server)
        assert_all_repeats_hit(server, expected, 16)
        assert not server.metric("late_copies_total", result="lost")

        fill(server)
        server.flush()
        assert [server.ask(prompt, 2) for prompt in PROMPTS[:-4:-1]] == [(HIT, it) for it in expected[:-4:-1]]

        for salt, hit in (("kept", HIT), ("purged", 0)):
            fill(server)
            fill(server, PROMPTS[:1], cache_salt=salt)
            fill(server, PROMPTS[1:2])
            if not hit:
                cli_json("purge", "--store", path, "--yes", "--salt", salt)
            fill(server, PROMPTS[2:8])
            assert server.ask(PROMPTS[0], 2, cache_salt=salt) == (hit, expected[0])


@long_set
def test_a_prompt_that_returns_reaches_the_disk_from_the_tree_if_its_write_was_shed(path):
    settings = TIGHT | {"disk_size": "64MiB"}
    with NodeService(path, **settings) as service, Server(model(), path, settings=settings, **SIZES) as server:
        service.call(shed_writes, True)
        expected = fill(server)
        service.call(shed_writes, False)
        assert not entries(path)
        wait_until(lambda: server.ask(PROMPTS[-2], 2) and sum(it.blocks for it in entries(path)) == HIT // 16)
        server.close()
    with Server(model(), path, settings=settings, **SIZES) as server:
        assert server.ask(PROMPTS[-2], 2) == (HIT, expected[-2])


@long_set
def test_a_clean_shutdown_hands_over_what_only_the_tree_had(path):
    with NodeService(path, **TIGHT):
        with Server(model(), path, settings=TIGHT, **SIZES) as server:
            expected = fill(server)
            server.close()
        with Server(model(), path, settings=TIGHT, **SIZES) as server:
            assert [server.ask(prompt, 2) for prompt in PROMPTS[:-5:-1]] == [(HIT, it) for it in expected[:-5:-1]]


@long_set
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("gemma3", {"page_size": 16}),
        ("mamba", {"max_mamba_cache_size": 12, "max_running_requests": 2}),
        ("llama", {"tp_size": 2, "env": PYTHON_TREE}),
    ],
)
def test_windows_states_and_ranks_add_to_the_pool_too(path, kind, arguments):
    """RAM takes six of the eight prompts, and the pool fewer."""
    prompts, arguments = PROMPTS[:8], SIZES | arguments
    with Server(model(kind), path, settings={"disk_size": 0}, **arguments) as server:
        expected = [computed(server, prompt, 2) for prompt in prompts]
        fill(server, prompts)
        all_bytes = wait_until(lambda: (it := cli_json("stats", "--store", path))["ram_blocks"] >= 32 and it)[
            "ram_bytes"
        ]
    with Server(model(kind), settings=TIGHT | {"ram_size": all_bytes * 6 // 8}, **arguments) as server:
        assert fill(server, prompts) == expected
        assert_all_repeats_hit(server, expected, 20)
