"""kvoffload's commands on the namespaces of a real SGLang."""

import json
import subprocess
import time

import pytest

from kvoffload.warmup import warm
from kvoffload_migrations.scan import scan
from tests.rig import Engine, Prompt, random_tokens, tiny_adapter, wait_until
from tests.sglang_connector.rig import BLOCK, PYTHON, Server, environment, flags_of, hicache_arguments
from tests.sglang_connector.support import FULL_HIT, LORA, PROMPT, await_blocks, long_set, model, right
from tests.warmup.support import chat, prose, write_lines

pytestmark = pytest.mark.engine

SALT = "tenant-a-secret"
SEEN_SECONDS = 0.8  # within which an engine reads a purge


def cached_by_openai_route(server, body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    usage = server.post(route, **{"model": "any", "max_tokens": 1, **body}).json()["usage"]
    whole_blocks = (usage["prompt_tokens"] - 1) // BLOCK * BLOCK
    return (usage["prompt_tokens_details"] or {"cached_tokens": 0})["cached_tokens"] / whole_blocks


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=long_set)])
def test_a_purge_and_the_off_switch_reach_sglangs_own_cache(path, cli, ranks):
    with Server(model(), path, tp_size=ranks) as server:
        for salt in (SALT, "another", None):
            assert server.ask(PROMPT, cache_salt=salt) == (0, right())
        await_blocks(path, 60 * ranks)
        assert cli.json("purge", "--salt", SALT, "--yes")["blocks"] == 20
        time.sleep(SEEN_SECONDS)
        assert server.ask(PROMPT, cache_salt=SALT, params={"kvoffload": "read_only"}) == (0, right())
        assert [server.ask(PROMPT, cache_salt=salt).cached for salt in ("another", None)] == [len(PROMPT) - 1] * 2
        assert cli.json("ls", "packs", "--salt", SALT) == []
        # What is computed after the purge is cached again, by SGLang and by us.
        assert server.ask(PROMPT, cache_salt=SALT).cached == len(PROMPT) - 1
        assert server.from_store(PROMPT, cache_salt=SALT) == (FULL_HIT, right())

        assert server.ask(PROMPT).cached == FULL_HIT
        cli("config", "mode=off")
        assert wait_until(lambda: [server.ask(PROMPT).cached] == [0], 10)
        assert server.from_store(PROMPT) == (0, right())
        wait_until(lambda: server.metric("bypasses_total", reason="mode_off"), 10)
        cli("config", "mode=on")
        assert wait_until(lambda: server.from_store(PROMPT) == (FULL_HIT, right()), 10)
        assert SALT not in server.log


def test_what_is_computed_on_purged_kv_is_not_stored(path, cli):
    deaf = "from kvoffload.connector.purges import PurgeWatch; PurgeWatch.take_new = lambda watch: None"
    with Server(model(), path, prelude=deaf) as server:
        server.ask(PROMPT, cache_salt=SALT)
        await_blocks(path, 20)
        cli("purge", "--salt", SALT, "--yes")
        assert server.ask(PROMPT + random_tokens(50, 1), cache_salt=SALT).cached >= len(PROMPT)
        wait_until(lambda: server.metric("dropped_saves_total", reason="purged"), 20)
        assert cli.json("ls", "packs", "--salt", SALT) == []


@long_set
def test_one_purge_covers_both_engines(path, cli):
    with Engine(model(), path) as engine:
        engine.ask(Prompt(PROMPT, salt=SALT))
    with Server(model(), path) as server:
        assert server.ask(PROMPT, cache_salt=SALT).cached == 0
        await_blocks(path, 10 + 20)
    assert len(cli.json("stats")["namespaces"]) == 2
    assert cli.json("purge", "--salt", SALT, "--yes")["blocks"] == 10 + 20


def test_a_server_is_warmed_and_its_prompts_are_explained_pinned_and_purged(path, cli, tmp_path):
    adapter = tiny_adapter(tmp_path / "sql")
    records = [
        {"messages": chat(prose(200, 1))},
        {"prompt": prose(150, 2), "cache_salt": SALT},
        {"prompt": prose(150, 3), "extra_key": "team"},
        {"messages": chat(prose(200, 4)), "model": "base:sql"},
    ]
    file, arguments = write_lines(tmp_path / "log.jsonl", records), {"served_model_name": "base", **LORA}
    with Server(model(), path, lora_paths=[f"sql={adapter}"], enable_cache_report=True, **arguments) as server:
        first, again = (warm(file, server=server.url, store=path) for _ in range(2))
        assert (first.ok, first.confirmed, first.warmed, again.cached) == (True, True, 4, 4)
        assert server.metric("requests_total", result="miss") == 0
        server.flush()
        assert [cached_by_openai_route(server, record) for record in records] == [1] * 4
        assert cached_by_openai_route(server, {"prompt": prose(150, 3)}) == 0

    (namespace,) = cli.json("stats")["namespaces"]
    assert (namespace["id"], namespace["model"]) == (first.namespace, "base")
    assert first.namespace[:12] in cli("ls").out
    assert {check["name"]: check["status"] for check in cli.json("doctor")["checks"]}["sglang"] == "ok"
    for record, flags in zip(records, ([], [], [], ["--adapter", f"sql={adapter}"]), strict=True):
        (body := tmp_path / "body.json").write_text(json.dumps(record))
        (outcome,) = cli.json("explain", body, "--tokenizer", model(), *flags)["outcomes"]
        assert outcome["hit_tokens"] == (outcome["prompt_tokens"] - 1) // BLOCK * BLOCK
    body.write_text(json.dumps(records[2]))
    cli("pin", body, "--tokenizer", model())
    assert cli.json("stats")["pins"] == 1
    assert cli.json("purge", body, "--tokenizer", model(), "--yes")["blocks"] == 150 // BLOCK


def test_warm_is_written_whatever_the_budget(path, tmp_path):
    in_ram = random_tokens(len(PROMPT), seed=1)
    file = write_lines(tmp_path / "log.jsonl", [{"prompt": it} for it in (PROMPT, in_ram)])
    with Server(model(), path, settings={"disk_writes_per_day": "1MiB"}) as server:
        for seed in range(2, 8):
            server.ask(random_tokens(len(PROMPT), seed), 1)
        expected = server.ask(in_ram).output
        wait_until(lambda: server.metric("dropped_saves_total"), 10)
        assert warm(file, server=server.url, store=path).warmed == 2
    with Server(model(), path) as server:
        assert [server.ask(PROMPT), server.ask(in_ram)] == [(FULL_HIT, right()), (FULL_HIT, expected)]


@long_set
def test_warm_starts_sglang_itself_and_fills_the_namespace_of_a_server(path, tmp_path):
    file = write_lines(tmp_path / "log.jsonl", [{"prompt_token_ids": PROMPT}])
    command = [PYTHON, "-m", "kvoffload", "warm", file, "--engine", "sglang", "--model", model(), "--store", path]
    done = subprocess.run([*command, "--json", "--", *flags_of({})], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    with Server(model(), path) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())


@long_set
def test_a_scan_knows_what_hicache_wrote(tmp_path):
    with Server(model(), page_size=BLOCK, **hicache_arguments(tmp_path)) as server:
        server.ask(PROMPT)
        wait_until(lambda: scan(tmp_path).blocks == 20, 20)
    assert (scan(tmp_path).kind, len(scan(tmp_path).models)) == ("sglang", 1)
