"""Each API's bodies on a real `vllm serve` whose template is not the model's own, with and without /render routes."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvoffload.warmup import warm
from tests.cli.test_with_vllm import run_all
from tests.docs import pages
from tests.rig import BLOCK, Server, engine_environment, run_forked, tiny_model, wait_until
from tests.warmup.bodies import BODIES, TEMPLATE, chat_body
from tests.warmup.support import prose, write_lines

pytestmark = pytest.mark.engine
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module", params=[True, False], ids=["with render", "without"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (template := folder / "tools.jinja").write_text(TEMPLATE)
    flags = {"chat_template": template, "enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    flags |= {"enable_scale_out": request.param, "middleware": "kvoffload_vllm.recorder.Recorder"}
    flags |= {"enable_prefix_caching": False, "enable_log_requests": True}  # so that each hit is the store's
    env = {"KVOFFLOAD_RECORD_DIR": str(folder / "requests"), "VLLM_REQUEST_BODY_LOG_LEVEL": "INFO"}
    with Server(
        tiny_model(), folder / "store", settings={"keep_tokens": True, "ram_size": 0}, env=env, **flags
    ) as server:
        yield SimpleNamespace(
            server=server, folder=folder, store=folder / "store", renders=request.param, template=template
        )


def ask(site, route, body):
    response = site.server.client.post(route, json={"model": site.server.model, "temperature": 0, **body})
    assert response.is_success, response.text
    return response.json()


def said(reply):
    """The text of an answer, in any of the APIs."""
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    return [part["text"] for item in reply.get("output", [reply]) for part in item["content"]]


def send(site, route, body):
    return counts(route, ask(site, route, body)["usage"])


def counts(route, usage):
    """The prompt's tokens, and how many of them hit."""
    if route == "/v1/messages":
        cached = usage.get("cache_read_input_tokens", 0)
        return usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0), cached
    name = "input_tokens" if route == "/v1/responses" else "prompt_tokens"
    return usage[name], (usage.get(f"{name}_details") or {}).get("cached_tokens", 0)


def command(site, *words, code=0, server=True):
    words += ("--store", site.store, *(["--server", site.server.url] if server else []))
    arguments = [sys.executable, "-X", "importtime", "-m", "kvoffload", *map(str, words)]
    done = subprocess.run(arguments, capture_output=True, text=True, env=engine_environment())
    errors = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    assert done.returncode == code, errors
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported and (not server or imported.isdisjoint({"torch", "vllm", "transformers"}))
    return done.stdout + "\n".join(errors)


def whole_blocks(tokens):
    return (tokens - 1) // BLOCK * BLOCK


@pytest.mark.parametrize("route", BODIES)
def test_what_warm_confirms_hits_on_its_own_route(site, route):
    body = BODIES[route](10)
    summary = warm(body, server=site.server.url, store=site.store)
    assert (summary.warmed, summary.confirmed) == (1, True), summary
    longer = body | {"max_output_tokens" if "input" in body else "max_tokens": 12}
    hit, cold = ask(site, route, longer), ask(site, route, longer | {"cache_salt": route.rpartition("/")[2]})
    tokens, cached = counts(route, hit["usage"])
    assert (summary.tokens, cached, counts(route, cold["usage"])[1]) == (tokens, whole_blocks(tokens), 0)
    assert said(hit) and said(hit) == said(cold)
    assert warm(body, server=site.server.url, store=site.store).cached == 1


def test_a_gateways_record_warms_the_request_and_server_side_state_is_skipped(site):
    body = chat_body(20)
    record = {"call_type": "acompletion", "messages": body["messages"], "model_parameters": {"tools": body["tools"]}}
    summary = warm([record, {"input": "More", "previous_response_id": "r1"}], server=site.server.url, store=site.store)
    assert summary.ok and (summary.warmed, summary.skipped) == (1, {"server_state": 1})
    tokens, cached = send(site, "/v1/chat/completions", body)
    assert cached == whole_blocks(tokens)


def test_a_sharegpt_call_warms_the_next_turn(site):
    turns = [
        ("human", prose(90, 25)),
        ("function_call", '{"name": "f", "arguments": {"id": "A"}}'),
        ("observation", "x"),
    ]
    record = {"conversations": [{"from": who, "value": what} for who, what in turns]}
    assert warm(record, server=site.server.url, store=site.store).warmed == 1
    call = {"id": "t", "type": "function", "function": {"name": "f", "arguments": '{"id":"A"}'}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "t", "content": "x"}]
    tokens, cached = send(site, CHAT, {"messages": [{"role": "user", "content": turns[0][1]}, *later], "max_tokens": 1})
    assert cached == whole_blocks(tokens) >= 5 * BLOCK


def empty_the_store(site):
    """Not by a purge, which bars what the engine computes until it has heard of it."""
    command(site, "unpin", "--all", server=False)
    command(site, "gc", "--model", site.server.model, server=False)


def test_the_recorded_folder_and_the_servers_log_warm_what_their_requests_share(site):
    for route, body in BODIES.items():
        for start in "XY":
            send(site, route, body(30, start + prose(60)))
    send(site, CHAT, chat_body(31) | {"cache_salt": "acme"})
    streamed = {"model": site.server.model, "prompt": "The last", "max_tokens": 1, "stream": True}
    assert "[DONE]" in site.server.client.post("/v1/completions", json=streamed).text
    folder = site.folder / "requests"
    recorded = wait_until(lambda: "The last" in (it := "".join(map(Path.read_text, folder.iterdir()))) and it)
    assert "acme" not in recorded and "kvoffload_warmup" not in recorded
    (log := site.folder / "vllm.log").write_text(site.server.log)
    places = {"/var/lib/requests": folder, "/models/llama": site.server.model, "/var/cache/kv": site.store}
    documented = pages.examples("docs/recording.md", "sh", places | {"http://localhost:8000": site.server.url})[1]

    for script in (documented, documented.replace(str(folder), str(log))):
        # Asking again waits for the disk, so that nothing lands after the store was emptied.
        assert warm(
            [body(30, "X" + prose(60)) for body in BODIES.values()], server=site.server.url, store=site.store
        ).ok
        empty_the_store(site)
        simulating, warming = script.splitlines()
        assert re.search(r" [1-9]\d* warmed, .* 0 failed", pages.run_shell(warming))
        for route, body in BODIES.items():
            tokens, cached = send(site, route, body(30, "Z" + prose(60, len(script))))
            assert tokens - 80 - 2 * BLOCK < cached < tokens - 60
    assert not site.renders or "hit rate" in pages.run_shell(simulating.replace(str(log), str(folder)))


@pytest.mark.parametrize("route", BODIES)
def test_explain_pin_and_purge_take_the_servers_tokens(site, route, tmp_path):
    body = BODIES[route](40, "The ferry leaves at nine. " + prose(80))
    path = write_lines(tmp_path / "request.jsonl", [body])
    if not site.renders and route != "/v1/chat/completions":
        assert "--enable-scale-out" in command(site, "purge", path, "--yes", code=2)
        return
    tokens = warm(body, server=site.server.url, store=site.store).tokens
    other = BODIES[route](40, "The ferry leaves at ten. " + prose(80))
    lines = command(site, "explain", write_lines(tmp_path / "more.jsonl", [body, "{oops", other]), code=1)
    assert f"{whole_blocks(tokens)} of {tokens} tokens would hit" in lines and "more.jsonl:2: it is not JSON" in lines
    assert 'After "y leaves at ", this prompt has "ten. ' in lines and 'a stored one has "nine. ' in lines
    assert f"Pinned {tokens // BLOCK} blocks" in command(site, "pin", path)
    assert "1 pin" in command(site, "purge", path, "--yes")
    assert send(site, route, body)[1] == 0


def test_without_a_server_the_template_is_named_as_a_cause_and_can_be_given(site, tmp_path):
    bodies = [body(50) for body in BODIES.values()]
    assert warm(bodies, server=site.server.url, store=site.store).warmed == 3
    paths = [write_lines(tmp_path / f"{number}.jsonl", [body]) for number, body in enumerate(bodies)]
    told = (["explain", path, "--engine-args", f"--chat-template {site.template}"] for path in paths)
    commands = [["explain", paths[1]], ["purge", paths[1], "--yes"], *told]
    missed, purged, *answers = run_forked(run_all, *([*words, "--store", site.store] for words in commands))
    assert missed["hit_tokens"] == 0 and missed["outcomes"][0]["reasons"][-1]["kind"] == "default_template"
    assert (purged["blocks"], purged["unmatched"]) == (0, [f"{paths[1]}:1"]) and "--server" in purged["notes"][-1]
    assert [it["hit_tokens"] for it in answers] == [whole_blocks(it["outcomes"][0]["prompt_tokens"]) for it in answers]
