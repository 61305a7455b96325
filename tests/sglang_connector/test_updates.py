"""A model that changes in a running SGLang: new weights go on in a new namespace, and new code stops the cache."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from tests.rig import random_tokens, wait_until
from tests.rig.forks import scratch
from tests.sglang_connector.rig import Server
from tests.sglang_connector.support import FULL_HIT, PROMPT, await_blocks, generating, long_set, model, right
from tests.tiers.kit import entries

pytestmark = pytest.mark.engine

# Stands in for a trainer that shares the engine's memory, and for a plugin: it runs a file's text at the next message.
INTRUDER = """
import pathlib
from sglang.srt.managers.scheduler import Scheduler
process, order = Scheduler.process_input_requests, pathlib.Path({order!r})
done = [""]
def intrude(self, messages):
    if messages and (text := order.read_text()) != done[0]:
        done[0] = text
        exec(text, {{"model": self.tp_worker.model_runner.model}})
    return process(self, messages)
Scheduler.process_input_requests = intrude
"""
SMALL_SAMPLE = """
from kvoffload.connector import sample
sample._VALUES_PER_TENSOR = 1
"""
SAMPLE_ALONE = """
from kvoffload.connector import weights
weights.whole_digest = lambda *arguments: None
"""
KEYS = "model.model.layers[1].self_attn.qkv_proj.weight.data"


@pytest.fixture
def order(tmp_path):
    (path := tmp_path / "order").touch()
    return path


@functools.cache
def version(number):
    """The model after so many updates, each of a few values that one rank of two holds."""
    folder = shutil.copytree(model(), scratch() / f"sglang-version-{number}")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"][-1, :8] += number
    save_file(weights, folder / "model.safetensors")
    return str(folder)


@functools.cache
def uncached():
    """What an engine with no linker answers PROMPT with, for each version."""
    with Server(model()) as server:
        outputs = []
        for number in range(6):
            server.post("/update_weights_from_disk", model_path=version(number))
            outputs.append(server.ask(PROMPT).output)
    assert all(one != other for at, one in enumerate(outputs) for other in outputs[:at])
    return outputs


def blocks_on_disk(store):
    return sum(entry.blocks for entry in entries(store))


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=long_set), 2])
def test_five_updates_under_traffic_each_miss_the_old_kv_and_hit_their_own(path, ranks):
    expected = uncached()
    with Server(model(), path, tp_size=ranks) as server, ThreadPoolExecutor() as pool:
        assert server.ask(PROMPT) == (0, expected[0])
        await_blocks(path, 20 * ranks)
        for number in range(1, 6):
            # It spans the update, either with the KV that it has or retracted, and its output is asked for again.
            tokens, mode = random_tokens(40, seed=number), ("in_place", "retract")[number % 2]
            body = generating(tokens, 48) | {"stream": True}
            with server.client.stream("POST", "/generate", json=body) as reply:
                next(lines := reply.iter_lines())
                server.post("/pause_generation", mode=mode)
                server.post("/update_weights_from_disk", model_path=version(number), flush_cache=number == 3)
                waiting = pool.submit(server.ask, PROMPT)
                server.post("/continue_generation")
                tokens += json.loads([line for line in lines if "output_ids" in line][-1][5:])["output_ids"]
            assert waiting.result() == (0, expected[number])
            assert server.from_store(PROMPT) == (FULL_HIT, expected[number])
            cached, output = server.from_store(tokens)
            assert cached == (80 if mode == "retract" else 0)
            assert output == server.from_store(tokens, params={"kvoffload": "off"}).output
        server.post("/update_weights_from_disk", model_path=version(0))
        assert server.ask(PROMPT) == (FULL_HIT, expected[0])
        assert server.log.count("goes on in namespace") == 6 and server.metric("stopped") == 0
    assert len({entry.header.namespace for entry in entries(path)}) == 1


def test_whatever_changes_before_a_flush_is_found(warm_store, order):
    other = random_tokens(100, seed=1)
    with Server(model(), warm_store, prelude=INTRUDER.format(order=str(order))) as server:
        assert server.ask(PROMPT) == server.from_store(PROMPT) == (FULL_HIT, right())
        for change in (f"{KEYS}[-1, 77] += 9", "model.model.layers[0].self_attn.rotary_emb.cos_sin_cache[5] *= -1"):
            order.write_text(change)
            cached, output = server.from_store(PROMPT)
            assert cached == 0 and server.from_store(PROMPT) == (FULL_HIT, output)
        order.write_text("model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * 2)")
        assert [server.from_store(tokens).cached for tokens in (PROMPT, other, other)] == [0, 0, 0]
        server.await_metric("bypasses_total", 3, reason="code_changed")
        server.await_metric("stopped", 1, reason="identity")
        assert server.log.count("kvoffload is bypassed (code_changed)") == 1
    assert blocks_on_disk(warm_store) == 20


def test_nothing_is_cached_while_a_trainer_may_write(warm_store, order):
    with Server(model(), warm_store, prelude=INTRUDER.format(order=str(order))) as server:
        server.post("/begin_weight_update")
        assert server.ask(PROMPT) == (0, right())
        server.await_metric("bypasses_total", 1, reason="updating")
        order.write_text(f"{KEYS}[-1] += 1")
        server.post("/end_weight_update")
        cached, output = server.ask(PROMPT)
        assert cached == 0 and output != right() and server.from_store(PROMPT) == (FULL_HIT, output)


@long_set
def test_replicas_share_a_version_that_is_asked_to_persist(path):
    for start, hit in ((model(), 0), (version(2), FULL_HIT)):
        with Server(start, path, settings={"persist_weight_versions": True}) as server:
            server.post("/update_weights_from_disk", model_path=version(1))
            assert server.ask(PROMPT) == (hit, uncached()[1])
            await_blocks(path, 20)


@long_set
def test_under_a_forgotten_weights_id_an_edit_of_a_few_values_misses(path):
    for number, hit, blocks in ((0, 0, 20), (1, 0, 40), (0, FULL_HIT, 40)):
        with Server(version(number), path, settings={"weights_id": "v1"}, prelude=SMALL_SAMPLE) as server:
            assert server.ask(PROMPT) == (hit, uncached()[number])
            await_blocks(path, blocks)


@long_set
def test_the_first_weights_keep_a_namespace_that_has_only_their_sample(path):
    starts = ((0, SAMPLE_ALONE, 0), (0, "", FULL_HIT), (1, "", 0), (0, "", FULL_HIT))
    for number, prelude, hit in starts:
        with Server(version(number), path, settings={"weights_id": "v1"}, prelude=SMALL_SAMPLE + prelude) as server:
            assert server.ask(PROMPT) == (hit, uncached()[number])
            await_blocks(path, 20)


@long_set
def test_weights_that_a_check_overwrites_stop_the_saves_of_a_running_request(path):
    with Server(model(), path) as server, ThreadPoolExecutor() as pool:
        server.post("/weights_checker", action="snapshot")
        running = pool.submit(server.client.post, "/generate", json=generating(PROMPT, 600))
        await_blocks(path, 20)
        server.post("/weights_checker", action="reset_tensors")
        running.result()
        wait_until(lambda: "goes on in namespace" in server.log)
    assert blocks_on_disk(path) == 20


@long_set
def test_a_linker_that_is_attached_again_finds_what_changed_meanwhile(warm_store):
    with Server(model(), warm_store) as server:
        assert server.client.delete("/unified-cache/external-linker").is_success
        server.post("/update_weights_from_disk", model_path=version(1))
        wait_until(lambda: server.client.put("/unified-cache/external-linker").is_success, 10)
        assert server.ask(PROMPT) == (0, uncached()[1])
        assert server.from_store(PROMPT) == (FULL_HIT, uncached()[1])
