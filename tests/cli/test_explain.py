import dataclasses
import json
import random
import time

import pytest

import kvoffload as kv
from kvoffload.tiers.records import Tombstone
from tests.cli.support import SQL, ids
from tests.tiers.kit import (
    HYBRID,
    NS,
    TWO_RANKS,
    catalog_of,
    chain,
    entries,
    namespace,
    open_store,
    pack_path,
    save,
    snapshot,
)


@pytest.fixture
def explain(cli):
    def explain(tokens, *flags):
        """The tokens that hit, and each reason's details by its kind."""
        (outcome,) = cli.json("explain", "--tokens", tokens, *flags)["outcomes"]
        assert all(reason["message"] in cli("explain", "--tokens", tokens, *flags).out for reason in outcome["reasons"])
        return outcome["hit_tokens"], {reason["kind"]: reason["details"] for reason in outcome["reasons"]}

    return explain


def cut(path, entry, keep):
    with catalog_of(path, writable=True) as catalog:
        catalog.change(lambda change: change.cut(entry, keep))


def test_a_whole_hit_and_a_short_prompt(store, cli, explain):
    save(store, chain((1, 3)))
    assert explain(ids((1, 3), extra=2)) == (12, {"complete": {}})
    assert "12 of 14 tokens would hit (12 from disk)" in cli("explain", "--tokens", ids((1, 3), extra=2)).out
    assert explain("1 1 1") == (0, {"too_short": {}})


def test_an_engine_computes_the_last_token(store, explain):
    save(store, chain((1, 3), ns=namespace(traits={"engine": "vllm 0.35"})))
    assert (explain(ids((1, 3)))[0], explain(ids((1, 3), extra=1))[0]) == (8, 12)


def test_it_does_not_guess_between_evicted_and_never_stored(store, cli, path, explain):
    save(store, chain((1, 2)))
    never_stored = cli("explain", "--tokens", ids((1, 5))).out
    save(store, chain((1, 5)))
    cut(path, entries(path)[1], 0)
    assert cli("explain", "--tokens", ids((1, 5))).out == never_stored
    assert "never stored or has been evicted" in never_stored
    assert explain(ids((1, 5))) == (8, {"absent": {}})


def test_it_says_removed_where_the_store_proves_it(store, path, explain):
    save(store, chain((1, 5)))
    cut(path, entries(path)[0], 3)
    assert explain(ids((1, 5))) == (12, {"removed": {}})
    assert explain(ids((1, 3), (2, 2))) == (12, {"absent": {}})
    save(store, chain((1, 8)))
    cut(path, entries(path)[0], 0)
    assert explain(ids((1, 8))) == (0, {"removed": {}})


@pytest.mark.parametrize("packs", [1, 2])
@pytest.mark.parametrize(("keep_tokens", "first", "last"), [(False, 8, 11), (True, 10, 10)])
def test_where_the_tokens_diverge(packs, keep_tokens, first, last, path, explain):
    with open_store(path, keep_tokens=keep_tokens) as store:
        for blocks in (2, 4)[-packs:]:
            save(store, chain((1, blocks)))
    details = {"first": first, "last": last} | ({"stored_tokens": [1] * 6} if keep_tokens else {})
    assert explain(ids((1, 2)) + ",1,1,7,1") == (8, {"diverges": details, "absent": {}})


def test_the_first_block_diverges_or_has_another_image(path, explain):
    with open_store(path, keep_tokens=True) as store:
        save(store, chain((1, 3), media=[kv.Media("ab", 5, 2)]))
    assert explain("1,1,7,1") == (0, {"diverges": {"first": 2, "last": 2, "stored_tokens": [1] * 6}, "absent": {}})
    assert explain("7,1,1,1") == (0, {"absent": {}})
    assert explain(ids((1, 3))) == (4, {"other_media": {"first": 4, "last": 7}, "absent": {}})


def test_another_adapter(store, cli, explain, tmp_path):
    save(store, chain((1, 3), lora=SQL))
    there = {"other_adapter": {"tokens": 12, "adapter": dataclasses.asdict(SQL)}}
    assert explain(ids((1, 3)), "--adapter", "sql")[0] == 12
    assert explain(ids((1, 3))) == (0, {"absent": {}, **there})
    assert explain(ids((1, 3)), "--adapter", "chat") == (0, {"adapter_absent": {}, **there})
    save(store, chain((1, 1), lora=kv.Lora("sql", "bb")))
    found = cli.json("explain", "--tokens", ids((1, 3)), "--adapter", "sql")["outcomes"]
    assert [(outcome["adapter"]["digest"], outcome["hit_tokens"]) for outcome in found] == [(SQL.digest, 12), ("bb", 4)]
    assert "has other weights" in found[1]["reasons"][-1]["message"]


def test_salts(store, cli, explain):
    save(store, chain((1, 3)))
    save(store, chain((2, 3), cache_salt="acme"))
    assert explain(ids((2, 3)), "--salt", "acme")[0] == 12
    assert explain(ids((2, 3))) == (0, {"absent": {}, "salts_unchecked": {}})
    assert explain(ids((1, 3)), "--salt", "acme") == (0, {"absent": {}, "other_salt": {"tokens": 12}})
    assert cli.json("explain", "--tokens", ids((2, 3)), "--salt-file", "-", stdin=b"acme\n")["hit_tokens"] == 12


def test_a_missing_rank(store, explain):
    save(store, chain((1, 8), ns=TWO_RANKS), part=0)
    save(store, chain((1, 5), ns=TWO_RANKS), part=1)
    assert explain(ids((1, 8))) == (20, {"missing_part": {"rank": 1, "group": 0, "tokens": 20}})


def test_a_missing_checkpoint(store, explain):
    save(store, chain((1, 8), ns=HYBRID))
    save(store, chain((1, 4), ns=HYBRID), part=1, start=3)
    assert explain(ids((1, 8))) == (16, {"missing_checkpoint": {"rank": 0, "group": 1, "tokens": 32}})


def test_another_namespace_and_how_it_differs(store, cli, explain):
    old, new = (namespace(traits={"rope_theta": theta, "backend": "x"}) for theta in (1e4, 5e5))
    save(store, chain((1, 3), ns=old))
    save(store, chain((2, 1), ns=new))
    there = {"tokens": 12, "namespace": old.id, "differences": {"traits.rope_theta": [5e5, 1e4]}}
    assert explain(ids((1, 3)), "--namespace", new.id[:8]) == (0, {"absent": {}, "other_namespace": there})
    assert f"under namespace {old.id[:12]}, which differs in rope_theta." in cli("explain", "--tokens", ids((1, 3))).out
    assert [outcome["hit_tokens"] for outcome in cli.json("explain", "--tokens", ids((1, 3)))["outcomes"]] == [12, 0]


def test_a_purge_before_and_after_its_files_are_deleted(store, cli, path, explain):
    save(store, chain((1, 3)))
    with catalog_of(path, writable=True) as catalog:
        catalog.records.tombstones.add(Tombstone({"namespace": NS.id}, time.time_ns()))
    assert explain(ids((1, 3))) == (0, {"purged": {}})
    cli("purge", "--model", "test", "--yes")
    assert list(explain(ids((1, 3)))[1]) == ["purged", "absent"]


def test_what_is_indexed_but_not_served(path, cli, explain):
    stale = namespace(key_schema=1)
    with open_store(path) as store:
        save(store, chain((1, 3), ns=stale))
        save(store, chain((1, 3)))
    prompt = (ids((1, 3)), "--namespace", NS.id)
    assert explain(ids((1, 3)), "--namespace", stale.id) == (0, {"key_schema": {}})
    cli("config", "mode=off")
    assert explain(*prompt) == (0, {"mode": {}})
    cli("config", "mode=on", "ttl=0.001ms")
    assert explain(*prompt) == (0, {"expired": {}})
    cli("config", "--unset", "ttl")
    (entry,) = (entry for entry in entries(path) if entry.header.namespace == NS.id)
    pack_path(path, entry).write_bytes(pack_path(path, entry).read_bytes()[:-1])
    tokens, reasons = explain(*prompt)
    assert (tokens, next(iter(reasons))) == (8, "damaged")


@pytest.mark.parametrize("ns", [NS, TWO_RANKS, HYBRID], ids=["plain", "ranks", "hybrid"])
def test_it_agrees_with_the_store_and_always_gives_a_reason(ns, store, cli):
    rng = random.Random(0)
    prompts = [[(rng.randrange(2), rng.randint(1, 3)) for _ in range(3)] for _ in range(40)]
    for stretches in prompts[:15]:
        whole = chain(*stretches, ns=ns)
        for index, part in enumerate(ns.parts):
            head = whole.head(rng.randint(1, len(whole)))
            save(store, head, index, len(head) - 1 if part.window else 0)
    log = "".join(f'{{"prompt": [{ids(*stretches)}]}}\n' for stretches in prompts)
    found = [json.loads(line) for line in cli("explain", "-", "--json", stdin=log.encode()).out.splitlines()]
    expected = [4 * store.lookup(chain(*stretches, ns=ns)) for stretches in prompts]
    assert [each["hit_tokens"] for each in found] == expected and len(set(expected)) > 2
    assert all(each["outcomes"][0]["reasons"] for each in found)


def test_a_request_body_brings_its_adapter_and_salt(store, cli):
    save(store, chain((1, 3), lora=SQL, cache_salt="acme"))
    body = {"model": "sql", "prompt": [1] * 12, "cache_salt": "acme"}
    assert cli.json("explain", "-", stdin=json.dumps(body).encode())["hit_tokens"] == 12


def test_it_says_when_it_takes_a_requests_model_for_the_base_model(store, cli):
    save(store, chain((1, 3)))
    for name, kinds in (("test", ["complete"]), ("unheard-of", ["complete", "assumes_base"])):
        found = cli.json("explain", "-", stdin=json.dumps({"model": name, "prompt": [1] * 12}).encode())
        assert [reason["kind"] for reason in found["outcomes"][0]["reasons"]] == kinds


def test_the_shared_tier_counts_too(path, cli, tmp_path, explain):
    url = (tmp_path / "tier").as_uri()
    with open_store(path) as store:
        save(store, chain((1, 2)))
    with open_store(tmp_path / "neighbour", shared=url, load_timeout=60) as neighbour:
        assert save(neighbour, chain((1, 5))) and save(neighbour, chain((1, 1), ns=TWO_RANKS))
    prompt, before = (ids((1, 7)), "--namespace", NS.id), snapshot(tmp_path)
    assert explain(*prompt)[0] == 8 and explain(*prompt, "--shared", url) == (20, {"absent": {}})
    found = cli.json("explain", "--tokens", ids((1, 7)), "--shared", url)["outcomes"]
    assert [outcome["tiers"] for outcome in found] == [{"disk": 8, "shared": 12}, {}]
    alone = ("explain", "--tokens", *prompt, "--shared", url, "--json")
    assert [outcome["tiers"] for outcome in json.loads(cli.bare(*alone).out)["outcomes"]] == [{"shared": 20}]
    assert snapshot(tmp_path) == before

    cli("config", f"shared={url}")
    assert cli.bare("purge", "--shared", url, "--namespace", NS.id, "--yes").code == 0
    assert explain(*prompt) == (0, {"purged": {}})  # which this node has yet to apply
    assert json.loads(cli.bare(*alone).out)["hit_tokens"] == 0
    (tmp_path / "tier").rename(tmp_path / "unmounted")
    done = cli("explain", "--tokens", *prompt, code=1)
    assert "8 of 28" in done.out and "was not looked at" in done.err
    done = cli.bare(*alone)
    assert done.code and not done.out and "tier" in done.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give a prompt"),
        (["--tokens", "1,-2"], "whole numbers"),
        (["--tokens", "1.5"], "whole numbers"),
        (["--tokens", "1" * 99], "whole numbers"),
        (["--tokens", "9999999999"], "below 2**32"),
        (["no-such-file"], "no-such-file"),
        (["--prompt", "a", "--image", "no-such.png"], "no-such.png"),
        (["--tokens", "1", "--salt", ""], "--salt is empty"),
        (["--tokens", "1", "--adapter", "sql=/no/such"], "/no/such"),
    ],
)
def test_bad_input(flags, cause, store, cli):
    assert cause in cli.refusal("explain", *flags)
