"""One engine on two nodes, started as vLLM's manual says, on loopback. Each node's environment names another store."""

import contextlib
import json
import shutil
import time

import pytest

from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.records import Records
from tests.rig import BLOCK, Server, connector_config, random_tokens, tiny_model, variations, wait_until
from tests.rig.server import Headless, free_port
from tests.tiers.kit import check_store, cli_json, run_cli
from tests.vllm_connector.support import FULL_HIT, PROMPT, needs_rig_kernels, outcome, packs, uncached

pytestmark = [pytest.mark.engine, needs_rig_kernels]

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.fixture
def stores(tmp_path):
    return tmp_path / "first", tmp_path / "second"


@contextlib.contextmanager
def on_two_nodes(model, stores, settings=None, **arguments):
    arguments |= {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    arguments |= {"kv_transfer_config": connector_config(None, **(settings or {})), "shutdown_timeout": 20}
    first, second = ({"KVOFFLOAD_STORE": str(store)} for store in stores)
    with Headless(model, env=second, node_rank=1, **arguments), Server(model, env=first, **arguments) as server:
        yield server


def blocks_in(store):
    """By part, of the packs that are there now."""
    found = {}
    with contextlib.suppress(FileNotFoundError):
        for header, _ in packs(store):
            found[header.part] = found.get(header.part, 0) + header.blocks
    return found


def wait_for_blocks(stores, *expected):
    wait_until(lambda: [blocks_in(store) for store in stores] == list(expected), 30)


def metric(server, name):
    lines = server.client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:kvoffload_{name}"))


@pytest.mark.parametrize("parallel", [TENSOR, PIPELINE], ids=["tensor", "pipeline"])
def test_each_host_keeps_its_ranks_and_the_shortest_hit_counts(stores, parallel, right_tokens):
    other = random_tokens(len(PROMPT), seed=1)
    with on_two_nodes(tiny_model(), stores, **parallel) as server:
        server.ask(PROMPT[: 4 * BLOCK + 1], 1)
        wait_for_blocks(stores, {0: 4}, {1: 4})
        server.ask(PROMPT)
        others_tokens = server.ask(other).tokens
        wait_for_blocks(stores, {0: 20}, {1: 20})
        wait_until(lambda: server.ask([1], 1) and metric(server, "saved_total") == 40)
    for header, path in packs(stores[1]):
        if header.depth == 4:
            path.unlink()
    run_cli("verify", "--repair", "--store", stores[1])
    with on_two_nodes(tiny_model(), stores, {"ram_size": 0}, enable_prefix_caching=False, **parallel) as server:
        assert outcome(server.ask(other)) == (FULL_HIT, others_tokens)
        assert outcome(server.ask(PROMPT)) == (4 * BLOCK, right_tokens)
        wait_for_blocks(stores, {0: 20}, {1: 20})
        assert outcome(server.ask(PROMPT)) == (FULL_HIT, right_tokens)
        assert metric(server, "misses_total") == 0  # no load was tried and failed
    for rank, store in enumerate(stores):
        check_store(store)
        assert f"holds only rank {rank} of the 2 ranks" in run_cli("stats", "--store", store).stderr


def test_purges_the_off_switch_pins_and_warm_reach_every_host(stores, tmp_path, right_tokens):
    (log := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": PROMPT}))
    with on_two_nodes(tiny_model(), stores, **TENSOR) as server:
        warm = ("warm", log, "--server", server.url, "--store", stores[0], "--pin")
        assert json.loads(run_cli(*warm, "--json").stdout.splitlines()[-1])["warmed"] == 1
        assert json.loads(run_cli(*warm, "--json").stdout.splitlines()[-1])["cached"] == 1
        wait_for_blocks(stores, {0: 10}, {1: 10})
        wait_until(lambda: len(Records(Layout(stores[1])).pins.all()) == 1)

        # An idle engine passes on the first host's purge at once.
        server.ask(PROMPT, cache_salt="acme")
        wait_for_blocks(stores, {0: 20}, {1: 20})
        cli_json("purge", "--store", stores[0], "--salt", "acme", "--yes")
        wait_for_blocks(stores, {0: 10}, {1: 10})

        # It hears of another host's before it serves, from its own cache too.
        server.ask(PROMPT, cache_salt="zeta")
        wait_for_blocks(stores, {0: 20}, {1: 20})
        cli_json("purge", "--store", stores[1], "--salt", "zeta", "--yes")
        time.sleep(1)  # within which a purge is promised to reach the engine's own cache
        bypass = {"kv_transfer_params": {"kvoffload": "read_only"}}
        assert outcome(server.ask(PROMPT, cache_salt="zeta", **bypass)) == (0, right_tokens)
        wait_for_blocks(stores, {0: 10}, {1: 10})

        assert server.ask(PROMPT).cached == FULL_HIT
        run_cli("config", "--store", stores[1], "mode=off")
        wait_until(lambda: server.ask(PROMPT).cached == 0)
        server.ask(random_tokens(len(PROMPT), seed=1))
    assert [blocks_in(store) for store in stores] == [{0: 10}, {1: 10}]


def test_a_host_with_an_empty_disk_refills_from_the_shared_tier(stores, tmp_path):
    """With sliding windows, whose checkpoints every host must have."""
    model, settings = tiny_model("gemma3"), {"shared": f"file://{tmp_path / 'shared'}"}
    (tmp_path / "shared").mkdir()
    with on_two_nodes(model, stores, settings, **TENSOR) as server:
        first = server.ask(PROMPT)
        held = wait_until(lambda: len(blocks_in(stores[1])) == 2 and blocks_in(stores[1]))
        wait_until(lambda: server.ask([1], 1) and metric(server, "uploaded_total") == 2 * sum(held.values()))
    shutil.rmtree(stores[1])
    with on_two_nodes(model, stores, settings, **TENSOR) as server:
        assert outcome(server.ask(PROMPT)) == (FULL_HIT, first.tokens)
        wait_until(lambda: blocks_in(stores[1]).keys() == held.keys())
    assert [first.tokens] == uncached(model, [PROMPT])


def test_mla_latents_are_kept_once_on_each_host(stores):
    prompt, arguments = PROMPT[: FULL_HIT + 1], {"before": variations.prefix_caching_for_mla} | TENSOR
    with on_two_nodes(tiny_model("mla"), stores, **arguments) as server:
        first = server.ask(prompt)
        wait_for_blocks(stores, {0: 20}, {1: 20})  # of 16 tokens
    with on_two_nodes(tiny_model("mla"), stores, **arguments) as server:
        assert outcome(server.ask(prompt)) == (FULL_HIT, first.tokens)
