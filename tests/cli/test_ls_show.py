import random
from collections import Counter

import pytest
from tokenizers import Tokenizer, models

from kvoffload.keys import tenant_digest
from tests.cli.support import HOSTILE, SQL, hit
from tests.tiers.kit import HYBRID, NS, TWO_RANKS, chain, entries, namespace, open_store, part, save


def last(of):
    return of.hashes[-1].hex()


def test_prefixes_end_where_prompts_part_or_hits_change(store, cli):
    for tail in (2, 3):
        save(store, chain((1, 3), (tail, 4)))
    save(store, chain((1, 3), (2, 6)))  # another pack of the same prefix
    hit(store, chain((1, 3), (3, 1)), times=2)
    rows = {row["id"]: (row["parent"], row["blocks"], row["hits"]) for row in cli.json("ls", "prefixes")}
    trunk, asked = last(chain((1, 3))), last(chain((1, 3), (3, 1)))
    assert rows == {
        trunk: (None, 3, 2),
        last(chain((1, 3), (2, 6))): (trunk, 9, 0),
        asked: (trunk, 4, 2),
        last(chain((1, 3), (3, 4))): (asked, 7, 0),
    }


@pytest.mark.parametrize("seed", range(3))
def test_prefixes_cover_every_block_once(seed, store, cli):
    rng, blocks, hits = random.Random(seed), set(), Counter()
    for _ in range(25):
        each = chain(*((rng.randrange(2), rng.randint(1, 3)) for _ in range(rng.randint(1, 4))))
        save(store, each)
        blocks.update(each.hashes)
        if rng.random() < 0.4:
            hit(store, each)
            hits.update(each.hashes)
    rows = {row["id"]: row for row in cli.json("ls", "prefixes")}
    above = {name: rows.get(row["parent"], {"blocks": 0, "disk_bytes": 0}) for name, row in rows.items()}
    assert sum(row["blocks"] - above[name]["blocks"] for name, row in rows.items()) == len(blocks)
    assert sum(r["disk_bytes"] - above[n]["disk_bytes"] for n, r in rows.items()) == cli.json("ls")[0]["disk_bytes"]
    assert all(row["hits"] == hits[bytes.fromhex(name)] for name, row in rows.items())


def test_a_prefix_stands_for_all_its_parts(store, cli):
    recurrent = namespace(parts=[part(window=1)])
    for ns, index, start in ((TWO_RANKS, 0, 0), (TWO_RANKS, 1, 0), (HYBRID, 0, 0), (HYBRID, 1, 3), (recurrent, 0, 3)):
        save(store, chain((1, 4), ns=ns), index, start)
    found = sorted((row["namespace"], row["blocks"], row["disk_bytes"]) for row in cli.json("ls", "prefixes"))
    assert found == sorted((row["id"], 4, row["disk_bytes"]) for row in cli.json("ls"))


@pytest.mark.parametrize("kind", ["namespaces", "prefixes", "packs"])
def test_sorting(kind, store, cli):
    two, three, five = (chain((1, blocks), ns=namespace(weights=str(blocks))) for blocks in (2, 3, 5))
    for each in (two, three, five):
        save(store, each)
    hit(store, two, times=2)
    hit(store, five)
    save(store, three)

    def order(*flags):
        return [row["blocks"] for row in cli.json("ls", kind, *flags)]

    assert (order("--sort", "size"), order("--sort", "hits"), order("--sort", "age")) == (
        [5, 3, 2],
        [2, 5, 3],
        [3, 5, 2],
    )
    assert order("--sort", "size", "--reverse", "--limit", 2) == [2, 3]


@pytest.mark.parametrize("kind", ["namespaces", "prefixes", "packs"])
def test_filters(kind, store, cli):
    save(store, chain((1, 2), lora=SQL))
    save(store, chain((1, 3), cache_salt="acme"))
    save(store, chain((1, 7), ns=namespace(model="/models/other", weights="cd")))

    def blocks(*flags):
        return sum(row["blocks"] for row in cli.json("ls", kind, *flags))

    assert (blocks(), blocks("--model", "other"), blocks("--namespace", NS.id[:4])) == (12, 7, 5)
    assert (blocks("--adapter", "sql"), blocks("--salt", "acme"), blocks("--salt", "nobody")) == (2, 3, 0)
    assert blocks("--tenant", tenant_digest("acme")[:5]) == 3
    assert "did you mean 'test'" in cli.refusal("ls", kind, "--model", "tset")


def test_a_long_table_has_every_row(store, cli, monkeypatch):
    monkeypatch.setattr("kvoffload.cli.common._ROWS_THAT_SET_WIDTHS", 2)
    for token in range(5):
        save(store, chain((token, 1)))
    assert len(cli("ls", "packs").out.splitlines()) == 6


def test_show_takes_the_short_ids_that_ls_prints(store, cli, path):
    save(store, chain((1, 3), lora=SQL))
    printed = {kind: cli("ls", kind).out.splitlines()[1].split()[0] for kind in ("namespaces", "packs", "prefixes")}
    shown = {kind: cli.json("show", short_id.upper()) for kind, short_id in printed.items()}
    assert [row["id"] for row in shown.values()] == [NS.id, entries(path)[0].header.id, last(chain((1, 3), lora=SQL))]
    assert shown["namespaces"]["fields"]["block_tokens"] == 4
    assert shown["packs"]["adapter_digest"] == SQL.digest and shown["prefixes"]["pack_ids"] == [shown["packs"]["id"]]
    assert all(row["id"] in cli("show", row["id"]).out for row in shown.values())
    assert "no namespace, pack or prefix" in cli.refusal("show", "xyz")


def test_an_ambiguous_id_is_refused(store, cli):
    by_digit = {}
    for weights in range(17):
        by_digit.setdefault((ns := namespace(weights=str(weights))).id[0], []).append(ns)
    digit, twins = next(item for item in by_digit.items() if len(item[1]) > 1)
    for ns in twins:
        save(store, chain((1, 1), ns=ns))
    assert "could be any of" in cli.refusal("show", digit)


def test_show_prints_only_the_fields_that_differ(store, cli):
    first = namespace(traits={"rope": {"theta": 1e4, "type": "yarn"}, "scale": 1, "gone": None})
    second = namespace(model="renamed", traits={"rope": {"theta": 5e5, "type": "yarn"}, "scale": 1.0})
    for ns in (first, second):
        save(store, chain((1, 1), ns=ns))
    expected = {"traits.gone": [None, None], "traits.rope.theta": [1e4, 5e5], "traits.scale": [1, 1.0]}
    assert cli.json("show", first.id, second.id)["differences"] == expected
    text = cli("show", first.id, second.id).out
    assert "500000" in text and "yarn" not in text


def test_kept_text_is_shown_on_request_as_text(path, cli, tmp_path):
    Tokenizer(models.WordLevel({"?": 0, "hello": 1, HOSTILE: 2}, "?")).save(str(tmp_path / "tokenizer.json"))
    with open_store(path, keep_tokens=True) as store:
        for each in (chain((1, 1)), chain((1, 1), (2, 1)), salted := chain((1, 1), cache_salt="acme")):
            save(store, each)
    name = last(chain((1, 1), (2, 1)))
    assert "text" not in cli.json("show", name)
    assert cli.json("show", name, "--tokenizer", tmp_path)["text"] == " ".join(["hello"] * 4 + [HOSTILE] * 4)
    assert cli("show", name, "--tokenizer", tmp_path).out.replace("\n", "").isprintable()
    assert cli.json("show", last(salted), "--tokenizer", tmp_path)["text"] is None
