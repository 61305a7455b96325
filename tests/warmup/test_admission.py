"""`warm` caches nothing that opted out, was purged since, or may have lost a tenant's salt."""

from datetime import UTC, datetime

import pytest

import kvoffload as kv
from kvoffload.maintenance.purge import apply_purge
from kvoffload.warmup import admission, warm
from tests.tiers import kit
from tests.warmup.stand_in import StandIn
from tests.warmup.support import chat, prose

SECRET, OTHER = ({"prompt": first + prose(40)} for first in "AB")


def recorded(body, **more):
    return {"time": datetime.now(UTC).isoformat(), "url": "/v1/completions", "body": body | more}


def litellm(text="A contract"):
    return {"call_type": "acompletion", "startTime": 1.7e9, "messages": chat(text), "model_parameters": {}}


def purge(store, **match):
    with kit.catalog_of(store, writable=True) as catalog:
        apply_purge(catalog, [match])


@pytest.fixture(params=[{}, {"budget": "1GiB"}], ids=["each", "log"])
def run(request, server, store):
    return lambda records, **more: warm(records * 2, server=server.url, store=store, **request.param, **more)


def test_a_request_that_opted_out_is_not_sent(run, server):
    flags = [{"kv_transfer_params": {"kvoffload": "off"}}, {"custom_params": {"kvoffload": "read_only"}}]
    summary = run([*(SECRET | flag for flag in flags), OTHER])
    assert summary.ok and summary.skipped == {"opted_out": 4}
    assert (server.stored_tokens(SECRET), server.stored_tokens(OTHER)) == (0, 40)


def test_a_purged_tenant_comes_back_only_by_later_requests(run, server, store):
    log = [recorded(SECRET, cache_salt="acme"), SECRET | {"cache_salt": "acme"}, recorded(SECRET, cache_salt="other")]
    kit.purge_tenant(store, "acme")
    assert run([*log, recorded(OTHER, cache_salt="acme")]).skipped == {"purged": 4}
    held = [server.stored_tokens(body | {"cache_salt": it}) for body in (SECRET, OTHER) for it in ("acme", "other")]
    assert held == [0, 40, 40, 0]


@pytest.mark.parametrize("kind", ["root", "adapter"])
def test_so_does_a_purged_prompt_or_adapter(run, server, store, kind):
    secret = SECRET | {"model": "sql"}
    log = [recorded(secret), recorded(OTHER)]
    purge(store, **{kind: server.chain(secret).hashes[0].hex() if kind == "root" else "sql"})
    purge(store, origin="import")
    assert run(log).skipped == {"purged": 2}
    assert (server.stored_tokens(secret), server.stored_tokens(OTHER)) == (0, 40)
    assert run([recorded(secret)]).ok and server.stored_tokens(secret) == 40


def test_a_purge_amid_a_run_keeps_out_what_is_left(server, store, monkeypatch):
    monkeypatch.setattr(admission, "_SECONDS_BETWEEN_READS", 0)
    log = [recorded(OTHER)] * 3 + [recorded(SECRET, cache_salt="acme")] * 2
    server.before = lambda body: kit.purge_tenant(store, "acme")
    summary = warm(log, server=server.url, store=store, budget="1GiB", concurrency=1)
    assert (summary.warmed, summary.skipped) == (1, {"purged": 1})


def test_the_tiers_purges_and_tenants_count_although_the_store_has_not_heard(tmp_path, store):
    shared, log = f"file://{tmp_path}/shared", [recorded(SECRET, cache_salt="acme")]
    with kit.open_store(tmp_path / "another", shared=shared) as another:
        assert kit.save(another, kit.chain((1, 4), cache_salt="other"))
    with StandIn(store, shared=shared) as server:
        with pytest.raises(kv.InputError, match="has tenants"):
            warm([litellm()], server=server.url, store=store)
        kit.cli_json("purge", "--shared", shared, "--salt", "acme", "--yes")
        for place in ({"store": store}, {"shared": shared}):
            assert warm(log, server=server.url, **place).skipped == {"purged": 1}
        assert not server.requests


def test_beside_tenants_a_log_without_salts_needs_a_salt_or_to_be_called_public(run, server):
    assert run([litellm("Before any tenant")]).warmed
    assert kit.save(server.store, kit.chain((1, 4), cache_salt="acme"))
    server.requests.clear()
    with pytest.raises(kv.InputError, match=r"--salt.*--public"):
        run([litellm()])
    assert not server.requests and run([recorded(OTHER)]).warmed
    body = {"messages": litellm()["messages"]}
    assert run([litellm()], salt="acme").warmed
    assert server.stored_tokens(body | {"cache_salt": "acme"}) > 40 and server.stored_tokens(body) <= len("<system>")
    assert run([litellm()], public=True).warmed and server.stored_tokens(body) > 40


def test_a_list_of_prompts_is_no_log_unless_it_has_a_budget(server, store):
    assert kit.save(server.store, kit.chain((1, 4), cache_salt="acme"))
    assert warm([OTHER], server=server.url, store=store).warmed == 1
    with pytest.raises(kv.InputError, match="has tenants"):
        warm([SECRET] * 2, server=server.url, store=store, budget="1GiB")


def test_a_log_needs_the_store_or_the_tier_to_be_checked_against(server, plain):
    for log, more in (([recorded(OTHER)], {}), ([recorded(OTHER, cache_salt="acme")], {"public": True})):
        with pytest.raises(kv.InputError, match="--store or --shared"):
            warm(log, server=server.url, **more)
    assert warm([recorded(OTHER)], server=server.url, public=True).warmed == 1
    assert warm([recorded(OTHER)], server=plain.url).warmed == 1
