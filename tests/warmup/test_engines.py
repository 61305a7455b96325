"""Warm, restart, and the first request hits: on real engines."""

import json
import subprocess
import sys

import psutil
import pytest

import kvoffload as kv
from kvoffload.tiers.counters import lifetime_counts
from kvoffload.tiers.disk.layout import Layout
from kvoffload.warmup import warm
from kvoffload.warmup.child import running
from kvoffload.warmup.clock import Clock
from kvoffload_vllm.warming.offline import _MAIN, _store_and_flags
from tests.rig import BLOCK, Server, engine_environment, run_forked, tiny_adapter, tiny_model, wait_until
from tests.rig.engine import connector_config
from tests.rig.environment import ENGINE_DEFAULTS
from tests.rig.server import _flags
from tests.warmup.support import chat, packs, pictured, prose, request, write_lines
from tests.warmup.test_chains import look_up

SYSTEM = prose(200, 9)
RECORDS = [
    {"messages": chat(prose(200, 1))},
    {"messages": chat(prose(200, 2)), "model": "sql"},
    {"prompt": prose(200, 3), "cache_salt": "acme"},
]
LONE = {"messages": chat(SYSTEM)[:1]}


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return {"enable_lora": True, "lora_modules": [f"sql={tiny_adapter(tmp_path_factory.mktemp('sql'))}"]}


def assert_first_requests_hit(server):
    for record in RECORDS:
        tokens, cached = request(server, record)
        assert cached == tokens // BLOCK * BLOCK > 0
    assert request(server, {"messages": chat(SYSTEM, prose(90))})[1] == 6 * BLOCK
    assert request(server, {**RECORDS[2], "cache_salt": "other"})[1] == 0


@pytest.mark.engine
def test_through_a_server(store, lora, monkeypatch):
    given = [*RECORDS, {"prompt": prose(3000)}, LONE]
    with Server(tiny_model(), store, env={"VLLM_API_KEY": "sk-1"}, **lora) as server:
        assert "VLLM_API_KEY" in warm(given, server=server.url).error
        monkeypatch.setenv("VLLM_API_KEY", "sk-1")
        summary = warm(given, server=server.url, store=store)
        assert (summary.warmed, summary.failed, summary.confirmed) == (4, 1, True)
        assert summary.problems[0].where == "prompt 4" and "2048" in summary.problems[0].cause
        server.kill()  # what was confirmed needs no orderly shutdown
    monkeypatch.delenv("VLLM_API_KEY")
    before = packs(store)
    with Server(tiny_model(), store, **lora) as server:
        assert warm([*RECORDS, LONE], server=server.url, store=store).cached == 4
        assert packs(store) == before
        assert_first_requests_hit(server)


@pytest.mark.engine
def test_offline_with_the_servers_own_flags(store, lora, tmp_path):
    asked = {"instructions": prose(200, 4), "input": "What now?", "max_output_tokens": 1}
    path = write_lines(tmp_path / "prompts.jsonl", [*RECORDS, LONE, {"instructions": asked["instructions"]}])
    flags = _flags(ENGINE_DEFAULTS | lora | {"kv_transfer_config": connector_config(store), "api_key": "theirs"})
    command = [sys.executable, "-m", "kvoffload", "warm", path, "--model", tiny_model(), "--json", "--", *flags]
    done = subprocess.run(command, env=engine_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert [json.loads(line) for line in done.stdout.splitlines()][-1]["warmed"] == 5
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(store) in " ".join(p.info["cmdline"] or ())]
    with Server(tiny_model(), store, **lora) as server:
        assert_first_requests_hit(server)
        usage = server.client.post("/v1/responses", json=asked).json()["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] == 6 * BLOCK


@pytest.mark.engine
def test_a_log_and_an_old_namespace_warm_sliding_windows_and_a_restart_preloads(store):
    log = [{"messages": chat(SYSTEM, start + prose(99))} for start in "XYZ"]
    later = {"messages": chat(SYSTEM, "Something new")}
    with Server(tiny_model("gemma3"), store, settings={"keep_tokens": True}) as server:
        old = warm(log, server=server.url, store=store, budget="1GiB", pin=True)
        assert old.ok and (old.warmed, old.pinned) == (1, 1)
    with Server(tiny_model("gemma3", seed=1), store) as server:
        new = warm(from_namespace=old.namespace[:12], server=server.url, store=store)
        assert new.ok and new.warmed == 1 and new.namespace != old.namespace
    with Server(tiny_model("gemma3", seed=1), store) as server:
        wait_until(lambda: counters(store).get("bytes.preloaded") == new.bytes)
        assert request(server, later)[1] == 6 * BLOCK
        wait_until(lambda: counters(store)["hit_tokens.ram"] + counters(store)["hit_tokens.disk"])
    assert (counters(store)["hit_tokens.ram"], counters(store)["hit_tokens.disk"]) == (6 * BLOCK, 0)


def counters(store):
    return lifetime_counts(Layout(store))


@pytest.mark.engine
def test_images_are_confirmed_and_found_cached(store):
    given = [{"messages": pictured(0)}, {"messages": [*pictured(1), {"role": "assistant", "content": prose(70)}]}]
    with Server(tiny_model("llava"), store) as server:
        assert warm(given, server=server.url, store=store).warmed == 2
    before = packs(store)
    with Server(tiny_model("llava"), store) as server:
        tokens, cached = request(server, given[0])
        assert cached == tokens // BLOCK * BLOCK > 4 * BLOCK
        assert warm(given, server=server.url, store=store).cached == 2 and packs(store) == before


def warm_then_generate(model, adapter, store):
    import torch
    from peft import PeftModel

    from kvoffload_transformers import CachedModel
    from kvoffload_transformers.loading import load_model

    given = [*RECORDS, LONE, {"prompt": [10**6] * 20}]
    arguments = {"model": model, "engine": "transformers", "store": store}
    first, second = (warm(given, engine_arguments=["--lora-modules", f"sql={adapter}"], **arguments) for _ in range(2))
    loaded, tokenizer = load_model(model)

    def reused(cached, messages=None, prompt=None, cache_salt=None, model=None):
        text = prompt or tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        cached.generate(torch.tensor([tokenizer.encode(text)]), max_new_tokens=1, cache_salt=cache_salt)
        return cached.last.cached_tokens

    with CachedModel(loaded, store) as cached:
        wait_until(lambda: cached.store.counters.snapshot().get("bytes.preloaded") == first.bytes)
        hits = [reused(cached, **record) for record in (*RECORDS, {"messages": chat(SYSTEM)})]
    with CachedModel(PeftModel.from_pretrained(loaded, adapter, adapter_name="sql").eval(), store) as cached:
        return first, second, [*hits, reused(cached, **RECORDS[1])]


@pytest.mark.engine
def test_offline_with_transformers(store, tmp_path):
    first, second, hits = run_forked(warm_then_generate, tiny_model(), tiny_adapter(tmp_path / "sql"), store)
    assert (first.warmed, first.failed, second.cached, second.warmed) == (4, 1, 4, 0)
    assert "vocabulary" in first.problems[0].cause
    assert hits == [224, 0, 192, 208, 224]
    assert run_forked(look_up, store, [*RECORDS, LONE]) == [[(14, 14)], [(14, 14)], [(12, 12)], [(13, 13)]]


def test_the_offline_store_comes_from_the_flags_or_the_caller_and_they_must_agree(store, tmp_path):
    multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [connector_config(store)]}}
    given = [f"--kv-transfer-config={json.dumps(multi)}", "-tp", "2"]
    assert _store_and_flags(given, None) == (store, [])
    assert "KVOffloadConnector" in _store_and_flags(["-tp", "2"], store)[1][1]
    for arguments, where, cause in [
        (given, tmp_path, "but --kv-transfer-config says"),
        ([], None, "no store"),
        (["--kv-transfer-config", "{}"], store, "does not name"),
        (["--kv-transfer-config", "{oops"], store, "not a JSON object"),
    ]:
        with pytest.raises(kv.InputError, match=cause):
            _store_and_flags(arguments, where)


def test_the_offline_engine_ends_when_its_parent_is_gone(store, monkeypatch):
    for name, value in engine_environment().items():
        monkeypatch.setenv(name, value)
    with running(_MAIN, ["--version"], store, Clock()) as child:
        child.stdin.close()
        assert child.wait(120) == -9
