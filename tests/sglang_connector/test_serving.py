"""Hits, identity and faults on a real SGLang. A hit is SGLang's own count, and its output is that of computing."""

import json
import random
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rig import random_tokens, tiny_adapter, wait_until
from tests.sglang_connector.rig import BLOCK, Server, linker_config
from tests.sglang_connector.support import (
    FULL_HIT,
    LORA,
    NO_RAM,
    PROMPT,
    await_blocks,
    computed,
    faults,
    long_set,
    model,
    right,
)
from tests.store.kit import entries, pack_path
from tests.vllm_connector.support import flip_block
from tests.warmup.support import pictured

pytestmark = pytest.mark.engine

MISPLACED = """
from kvoffload.transfer.copier import Copier
sink = Copier.sink
Copier.sink = lambda self, pages, ids, start: sink(self, pages, [it + 9 * bool(start) for it in ids], start)
"""
BLIND = """
from kvoffload.keys.namespace import Namespace
describe = Namespace.__init__
Namespace.__init__ = lambda self, model, weights, *args, **kwargs: describe(self, model, "00", *args, **kwargs)
"""


def generating(tokens, count):
    return {"input_ids": tokens, "sampling_params": {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    store = tmp_path_factory.mktemp("warm") / "store"
    with Server(model(), store, settings=NO_RAM) as server:
        assert server.ask(PROMPT) == (0, right())
        await_blocks(store, 20)
    return store


@pytest.fixture
def warm_store(original, path):
    return shutil.copytree(original, path)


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


@long_set
def test_generated_tokens_can_be_left_out():
    with Server(model(), settings={"disk_size": 0, "save_generated": False}) as server:
        following = PROMPT + server.ask(PROMPT, 3 * BLOCK).output.tokens
        assert server.from_store(following).cached == FULL_HIT


def test_other_weights_at_the_same_path_miss_and_say_why(path, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "model")
    with Server(folder, path) as server:
        server.ask(PROMPT)
        await_blocks(path, 20)
    shutil.copyfile(model(seed=1) / "model.safetensors", folder / "model.safetensors")
    with Server(folder, path) as server:
        cached, output = server.ask(PROMPT)
        assert cached == 0 and output != right()
        assert "starts cold" in server.log and "differs in weights" in server.log
    with Server(model(), path, served_model_name="another") as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())


@pytest.mark.parametrize(
    "arguments",
    [
        {"json_model_override_args": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
        pytest.param({"dtype": "bfloat16"}, marks=long_set),
        pytest.param({"page_size": 16}, marks=long_set),
        pytest.param({"env": {"SGLANG_SOME_NEW_KERNEL": "1"}}, marks=long_set),
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_decides_the_kv_decides_the_namespace(warm_store, arguments):
    with Server(model(), warm_store, **arguments) as server:
        assert server.ask(PROMPT, 1).cached == 0 and server.from_store(PROMPT, 1).cached == FULL_HIT


def test_an_adapter_is_its_content_and_no_salt_or_extra_key_passes_for_it(path, tmp_path):
    adapter = tiny_adapter(tmp_path / "sql")
    with Server(model(), path, lora_paths=[f"sql={adapter}"], **LORA) as server:
        adapted = computed(server, PROMPT, lora_path="sql")
        assert adapted != right()
        its_id = uuid.uuid5(uuid.NAMESPACE_URL, f"sql\0{adapter}").hex
        # In SGLang's own cache the first two are one and the same, unless the connector keeps them apart.
        lookalikes = [{"extra_key": its_id}, {"extra_key": "sql"}, {"cache_salt": "sql"}, {"cache_salt": its_id}, {}]
        assert server.ask(PROMPT, **lookalikes[0]) == (0, right())
        assert server.ask(PROMPT, lora_path="sql") == (0, adapted)
        assert server.ask(PROMPT, lora_path="sql", extra_key="sql") == (0, adapted)
        for fields in lookalikes[1:]:
            assert server.ask(PROMPT, **fields) == (0, right())
        await_blocks(path, 7 * 20)
    copy = shutil.copytree(adapter, tmp_path / "copy")
    tiny_adapter(adapter, seed=1)
    with Server(model(), path, lora_paths=[f"sql={adapter}"], **LORA) as server:
        for fields in lookalikes:
            assert server.ask(PROMPT, **fields) == (FULL_HIT, right())
        cached, output = server.ask(PROMPT, lora_path="sql")
        assert cached == 0 and output != adapted
        # One that is loaded later has a random id.
        server.post("/unload_lora_adapter", lora_name="sql")
        server.post("/load_lora_adapter", lora_name="sql", lora_path=str(copy))
        tiny_adapter(copy, seed=2)
        assert server.ask(PROMPT, lora_path="sql") == (FULL_HIT, adapted)
        assert server.ask(PROMPT, lora_path="sql", extra_key="sql") == (FULL_HIT, adapted)


@pytest.mark.parametrize("flushes", [False, pytest.param(True, marks=long_set)])
def test_a_weight_update_stops_loads_and_saves(warm_store, flushes):
    other = random_tokens(100, seed=1)
    with Server(model(), warm_store) as server:
        server.post("/update_weights_from_disk", model_path=str(model(seed=1)), flush_cache=flushes)
        cached, output = server.ask(PROMPT)
        assert cached == 0 and output != right()
        assert (server.ask(other).cached, server.from_store(other).cached) == (0, 0)
        server.await_metric("bypasses_total", 3, reason="weights_changed")
        server.await_metric("stopped", 1, reason="identity")
        assert server.log.count("kvoffload is bypassed (weights_changed)") == 1
    assert sum(entry.blocks for entry in entries(warm_store)) == 20


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        ("llama", {"load_format": "dummy"}, "vouch for them with weights_id"),
        ("gemma3", {}, "set --page-size 16"),
        pytest.param("llama", {"env": {"SGLANG_PLUGINS": "other"}}, "add kvoffload to it", marks=long_set),
    ],
    ids=["unknown weights", "small pages", "no plugin"],
)
def test_an_engine_that_cannot_be_served_says_so_once_and_serves_uncached(path, kind, arguments, words):
    with Server(model(kind), path, **arguments) as server:
        first = server.ask(PROMPT)
        assert server.ask(PROMPT).cached == len(PROMPT) - 1
        assert server.from_store(PROMPT) == (0, first.output)
        assert server.log.count("serves uncached") == server.log.count(words) == 1
        assert server.metric("stopped", reason="unsupported") == 1
        assert server.metric("bypasses_total", reason="unsupported") == (0 if "env" in arguments else 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"load_mode": "layer_wise"}, "does not support load_mode='layer_wise'"),
        pytest.param({"linker_extra_config": {"ram": "1GiB"}}, "ram_size", marks=long_set),
        pytest.param({"linker_extra_config": {}}, "needs a folder", marks=long_set),
    ],
    ids=["load mode", "misspelled setting", "no folder"],
)
def test_a_wrong_config_stops_the_engine(path, change, words):
    with pytest.raises(RuntimeError, match=words):
        Server(model(), path, unified_cache_external_linker_config=linker_config(path) | change)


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


def test_a_disk_that_is_slower_than_computing_is_declined(path, tmp_path):
    prelude, prompts = faults(switch := tmp_path / "switch"), [random_tokens(2000, seed) for seed in range(8)]
    with Server(model(), path, settings=NO_RAM | {"load": "auto"}, prelude=prelude) as server:
        outputs = [server.ask(prompt, 4).output for prompt in prompts]
        await_blocks(path, 8 * 125)
        switch.write_text("slow 1")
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


@pytest.mark.parametrize(
    ("kind", "arguments", "hit", "parts"),
    [
        ("llama", {"tp_size": 2}, FULL_HIT, 2),
        ("mla", {"tp_size": 2}, FULL_HIT, 1),
        ("gemma3", {"page_size": 16}, FULL_HIT, 2),
        ("mamba", {}, 5 * 64, 2),
        pytest.param("mla", {}, FULL_HIT, 1, marks=long_set),
        pytest.param("llama", {"page_size": 64, "disable_overlap_schedule": True}, 5 * 64, 1, marks=long_set),
        pytest.param(
            "gemma3", {"page_size": 16, "tp_size": 2, "chunked_prefill_size": 96}, FULL_HIT, 4, marks=long_set
        ),
        pytest.param("mamba", {"page_size": 16}, 5 * 64, 2, marks=long_set),
        pytest.param("llama", {"env": {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}}, 320, 1, marks=long_set),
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
    arguments = {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True}
    with Server(model("mamba"), settings={"disk_size": 0}, **arguments) as server:
        turn = PROMPT + server.ask(PROMPT).output.tokens + random_tokens(30, seed=1)
        expected = computed(server, turn)
        assert server.from_store(turn) == (len(PROMPT) + 7, expected)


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


@long_set
def test_weights_that_a_check_overwrites_stop_the_saves_of_a_running_request(path):
    with Server(model(), path) as server, ThreadPoolExecutor() as pool:
        server.post("/weights_checker", action="snapshot")
        running = pool.submit(server.client.post, "/generate", json=generating(PROMPT, 600))
        await_blocks(path, 20)
        assert server.metric("stopped") == 0
        server.post("/weights_checker", action="reset_tensors")
        running.result()
        server.await_metric("stopped", 1, reason="identity")
    assert sum(entry.blocks for entry in entries(path)) == 20


def test_a_burst_on_one_prefix_loads_it_once(warm_store, tmp_path):
    prelude, prompts = faults(switch := tmp_path / "switch"), [PROMPT + random_tokens(9, seed) for seed in range(6)]
    with Server(model(), warm_store, settings=NO_RAM, prelude=prelude) as server, ThreadPoolExecutor(6) as pool:
        switch.write_text("slow 1")
        assert all(FULL_HIT <= answer.cached <= len(PROMPT) + 2 for answer in pool.map(server.ask, prompts))
        server.await_metric("requests_total", 6, result="hit")
        assert server.metric("hit_tokens_total") == FULL_HIT


def test_two_ranks_take_the_hit_that_both_have(path):
    with Server(model(), path, settings=NO_RAM, tp_size=2) as server:
        server.ask(PROMPT)
        await_blocks(path, 40)
        for pack in (entry for entry in entries(path) if entry.header.part == 1):
            pack_path(path, pack).unlink()
        assert server.from_store(PROMPT) == (0, right())
        await_blocks(path, 40)
        assert server.from_store(PROMPT) == (FULL_HIT, right())


def test_another_node_hits_from_the_shared_tier(tmp_path):
    settings = {"shared": f"file://{tmp_path}/shared"}
    (tmp_path / "shared").mkdir()
    with Server(model(), tmp_path / "first", settings=settings) as server:
        server.ask(PROMPT)
        server.await_metric("uploaded_total", 20)
    with Server(model(), tmp_path / "second", settings=settings) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())
        server.await_metric("hit_tokens_total", FULL_HIT, tier="shared")


@long_set
def test_images_are_keyed_by_their_content(path):
    def ask(server, seed):
        image = pictured(seed)[0]["content"][1]["image_url"]["url"]
        return server.ask([*PROMPT[:40], 259, *PROMPT[40:100]], image_data=image)

    with Server(model("llava"), path) as server:
        cached, first = ask(server, 0)
        await_blocks(path, 10)
    with Server(model("llava"), path) as server:
        assert (cached, ask(server, 0)) == (0, (10 * BLOCK, first))
        server.flush()
        cached, other = ask(server, 1)
        assert cached <= 2 * BLOCK and other != first


@long_set
def test_a_linker_that_is_attached_again_trusts_nothing_in_the_tree(warm_store):
    with Server(model(), warm_store) as server:
        assert server.client.delete("/unified-cache/external-linker").is_success
        assert server.ask(PROMPT) == (0, right())
        wait_until(lambda: server.client.put("/unified-cache/external-linker").is_success, 10)
        assert server.ask(PROMPT) == (FULL_HIT, right())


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
        assert server.metric("requests_total", result="hit") > 15
        assert server.metric("audits_total", result="passed") + server.metric("audits_total", result="skipped") > 2
        assert server.metric("errors_total") == server.metric("audits_total", result="failed") == 0
