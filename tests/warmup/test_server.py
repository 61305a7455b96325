"""How a job treats a server that is late, busy, broken or wrongly set up."""

import email.utils
import threading
import time

import pytest

from kvoffload import InputError
from kvoffload.warmup import client, job, warm
from kvoffload.warmup.clock import Clock
from tests.rig.server import free_port
from tests.tiers import kit
from tests.warmup.stand_in import StandIn
from tests.warmup.support import chat, packs, prose


def records(count, length=40):
    return [{"prompt": prose(length, seed)} for seed in range(count)]


def counts(summary):
    return summary.prompts, summary.warmed, summary.cached, summary.failed


def test_a_plain_server_gets_one_token_requests_for_its_own_model(plain):
    given = [{"prompt": "Hi", "max_tokens": 99}, {"messages": chat("S")[:1], "model": "sql", "cache_salt": "acme"}]
    summary = warm(given, server=f"{plain.url}/v1/", concurrency=1)
    once = {"max_tokens": 1, "temperature": 0}
    assert plain.requests == [
        {"model": "base", "prompt": "Hi", **once},
        {"model": "sql", "messages": chat("S", "a"), "cache_salt": "acme", **once},
    ]
    assert summary.ok and counts(summary) == (2, 2, 0, 0) and not summary.confirmed and plain.keys == {None}


def test_concurrency_is_used_and_bounded(plain):
    together, running, most = threading.Barrier(3, timeout=60), set(), []

    def before(body):
        running.add(body["prompt"])
        together.wait()
        most.append(len(running))
        together.wait()
        running.remove(body["prompt"])

    plain.before = before
    assert warm(records(12), server=plain.url, concurrency=3).warmed == 12
    assert max(most) == 3


def test_it_waits_for_the_server_but_not_for_ever():
    port, servers = free_port(), []
    summary = warm(records(1), server=f"127.0.0.1:{port}", wait="50ms")
    assert "not ready within 0.05 s" in summary.error and not summary.ok
    threading.Timer(0.3, lambda: servers.append(StandIn(port=port))).start()
    assert warm(records(1), server=f"127.0.0.1:{port}").warmed == 1
    kit.wait_for(lambda: servers)[0].__exit__()


@pytest.mark.parametrize("header", [lambda: "20", lambda: email.utils.formatdate(time.time() + 20, usegmt=True)])
def test_retry_after_is_honoured(plain, header, monkeypatch):
    pauses = []
    monkeypatch.setattr(Clock, "sleep", lambda clock, seconds: pauses.append(seconds) or clock_forward(seconds))

    def clock_forward(seconds):
        monkeypatch.setattr(time, "monotonic", lambda before=time.monotonic: before() + seconds)

    plain.before = lambda body: len(plain.requests) == 1 and (429, {"Retry-After": header()}, {})
    assert warm(records(1), server=plain.url).ok
    assert len(plain.requests) == 2 and 15 < sum(pauses) <= 21


def test_passing_faults_are_retried_and_refusals_are_not(plain):
    def before(body):
        tries = sum(request["prompt"] == body["prompt"] for request in plain.requests)
        if body["prompt"] == "dropped" and tries == 1:
            raise ConnectionError
        status = {"flaky": 503 * (tries < 3), "broken": 500, "long": 400}.get(body["prompt"])
        return status and (status, {}, {"error": {"message": f"no {body['prompt']}"}})

    plain.before = before
    summary = warm({"prompt": ["flaky", "broken", "long", "dropped"]}, server=plain.url, concurrency=1)
    sent = [request["prompt"] for request in plain.requests]
    assert sent == ["flaky"] * 3 + ["broken"] * client.ATTEMPTS + ["long"] + ["dropped"] * 2
    assert [str(problem) for problem in summary.problems] == [
        "prompt 1 item 2: the server answered 500: no broken",
        "prompt 1 item 3: the server answered 400: no long",
    ]


def test_the_key_is_sent_and_neither_it_nor_a_salt_is_repeated(plain, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\n")
    plain.before = lambda body: (400, {}, {"detail": f"{plain.keys} {body}"})
    summary = warm({"prompt": "x", "cache_salt": "tenant-7"}, server=plain.url)
    assert plain.keys == {"Bearer sk-secret"} and summary.problems[0].cause.count("***") == 2
    plain.before = lambda body: (401, {}, {"error": "bad key sk-secret"})
    refused = warm(records(50), server=plain.url.replace("//", "//me:hunter2@"))
    assert "OPENAI_API_KEY" in refused.error and len(plain.requests) < 10
    assert not any(secret in repr([summary, refused]) for secret in ("sk-secret", "tenant-7", "hunter2"))


def test_an_unknown_model_fails_unless_another_is_named_and_an_unknown_adapter_always(plain, caplog):
    given = [{"prompt": "x", "model": "gpt-4o"}, {"prompt": "y", "adapter": "slq"}]
    assert counts(summary := warm(given, server=plain.url)) == (2, 0, 0, 2)
    assert "only base, sql; --model" in summary.problems[0].cause
    assert counts(warm(given, server=plain.url, model="base")) == (2, 1, 0, 1) and "gpt-4o" in caplog.text
    with pytest.raises(InputError, match="no model 'other'"):
        warm(given, server=plain.url, model="other")


def test_what_is_stored_is_skipped_in_the_servers_own_namespace_only(store):
    given = [*records(3), {"prompt": "abc"}]
    with StandIn(store) as server:
        first = warm(given, server=server.url, store=store)
        before = packs(store)
        second = warm(given, server=server.url, store=store)
        assert (counts(first), counts(second)) == ((4, 3, 0, 0), (4, 0, 3, 0))
        assert len(server.requests) == 3 and packs(store) == before
        assert (first.bytes, second.bytes, second.cached_tokens) == (30 * kit.BLOCK_BYTES, 0, 120)
        assert first.confirmed and first.skipped == {"too_short": 1} and first.namespace == server.namespace.id
    with StandIn(store, weights="cd") as server:
        assert counts(warm(given, server=server.url, store=store)) == (4, 3, 0, 0)


def test_a_shared_start_is_computed_once(server, store):
    server.before = lambda body: time.sleep(0.02)
    given = [{"prompt": prose(400) + f"{number}tail end"} for number in range(6)]
    assert warm(given, server=server.url, store=store, concurrency=6).warmed == 6
    assert server.computed_blocks == 100 + 6 * 2


def test_a_dropped_save_is_made_again(server, store, monkeypatch):
    monkeypatch.setattr(job, "LANDING_SECONDS", (0.05, 60))
    server.before = lambda body: setattr(server, "saves", len(server.requests) > 1)
    assert warm(records(1), server=server.url, store=store).warmed == 1 and len(server.requests) == 2


def test_blocks_that_never_land_are_a_failure(server, store, tmp_path, impatient):
    kit.open_store(tmp_path / "other").close()
    summary = warm(records(50), server=server.url, store=tmp_path / "other")
    assert "saves nothing to" in summary.error and not summary.warmed and len(server.requests) <= 16
    server.store.flush()
    server.saves = False
    summary = warm({"prompt": "never seen before"}, server=server.url, store=store)
    assert "only 0 of its 4 blocks" in summary.problems[0].cause


def test_a_lone_unreadable_file_is_refused_at_once_and_one_of_several_is_reported(server, store, tmp_path):
    (tmp_path / "a.csv").write_text("question\nx\n")
    with pytest.raises(InputError, match="column named prompt"):
        warm(tmp_path / "a.csv", server=server.url)
    assert not server.keys
    (latin := tmp_path / "caf\udce9.txt").write_text(prose(40))
    summary = warm([tmp_path / "a.csv", latin], server=server.url, store=store, pin=True)
    assert counts(summary) == (2, 1, 0, 1) and summary.pinned == 1


def test_a_pin_for_a_while_gives_way_to_one_for_ever(server, store):
    def expiries(**more):
        assert warm(records(1), server=server.url, store=store, pin=True, **more).pinned == 1
        return [pin["expires_at"] for pin in kit.cli_json("ls", "pins", "--store", store)]

    assert expiries(pin_for="2h") != [None] == expiries() == expiries(pin_for="2h")
    with pytest.raises(InputError, match="goes with --pin"):
        warm(records(1), server=server.url, store=store, pin_for="2h")


def test_a_server_that_cannot_store_is_named(plain, store):
    assert "without kvoffload's connector" in warm(records(1), server=plain.url, store=store).error
    kit.open_store(store).close()
    with StandIn(store, mode="read_only") as server:
        assert "mode is not on" in warm(records(1), server=server.url, store=store).error


def test_prompts_that_push_each_other_out_fail_and_pinned_ones_stay(store):
    with StandIn(store, disk_size="2MiB") as server:
        assert warm(records(1, 100), server=server.url, store=store, pin=True).pinned == 1
        summary = warm(records(16, 100), server=server.url, store=store, concurrency=1)
        kept = sum(server.stored_tokens(record) == 100 for record in records(16, 100))
        assert summary.failed == 16 - kept > 0 and "evicted" in summary.problems[0].cause
        assert server.stored_tokens(records(1, 100)[0]) == 100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"server": None}, "--server URL"),
        ({"server": "ftp://127.0.0.1"}, "must be a URL"),
        ({"engine": "vllm"}, "neither --engine"),
        ({"server": None, "model": "m", "engine": "vlm"}, "did you mean 'vllm'"),
        ({"server": None, "model": "/no/model"}, "no model at"),
        ({"from_namespace": "ab"}, "either prompts"),
        ({"budget": "lots"}, "not a budget"),
        ({"deadline": "soon"}, "not a duration"),
        ({"concurrency": 0}, "concurrency"),
        ({"pin": True}, "no store"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(plain, arguments, cause):
    with pytest.raises(InputError, match=cause):
        warm(records(1), **{"server": plain.url} | arguments)
    assert not plain.keys
