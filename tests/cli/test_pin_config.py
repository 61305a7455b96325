import json
import time
from datetime import datetime

import pytest

from tests.cli.support import SQL, ids
from tests.tiers.kit import NS, chain, namespace, open_store, save, wait_for

OTHER = namespace(model="other", weights="cd")


def test_a_pinned_prefix_outlasts_eviction_until_it_is_unpinned(path, cli):
    with open_store(path, disk_size="1MiB") as store:
        save(store, chain((1, 8)))
        (pin,) = cli.json("pin", "--tokens", ids((1, 5)), "--label", "system")["pins"]
        assert cli.json("ls", "pins") == [pin] and (pin["blocks"], pin["label"]) == (5, "system")
        for token in range(2, 8):
            save(store, chain((token, 32)))
        assert store.lookup(chain((1, 8))) == 5
        cli("unpin", pin["id"][:6])
        save(store, chain((9, 32)))
        assert store.lookup(chain((1, 8))) == 0


def test_a_prefix_by_its_id_is_the_same_pin_as_by_its_tokens(store, cli):
    tags = ("--adapter", "sql", "--salt", "acme")
    for blocks in (2, 5):
        save(store, chain((1, blocks), lora=SQL, cache_salt="acme"))
    (prefix,) = cli.json("ls", "prefixes")
    cli("pin", prefix["id"][:8])
    cli("pin", "--tokens", ids((1, 5)), *tags)
    assert [pin["prefix"] for pin in cli.json("ls", "pins")] == [prefix["id"]]
    assert "is not pinned" in cli.refusal("unpin", "--tokens", ids((1, 5)))
    cli("unpin", "--tokens", ids((1, 5)), *tags)
    assert cli.json("ls", "pins") == []


def test_which_namespaces_get_the_pin(store, cli):
    assert "no engine has saved" in cli.refusal("pin", "--tokens", ids((1, 2)))
    save(store, chain((1, 1)))
    save(store, chain((2, 1), ns=OTHER))
    assert [pin["namespace"] for pin in cli.json("pin", "--tokens", ids((1, 2)))["pins"]] == [NS.id]
    assert "--namespace" in cli.refusal("pin", "--tokens", ids((3, 2)))
    cli("pin", "--tokens", ids((3, 2)), "--model", "other")
    cli("unpin", "--all", "--model", "test")
    assert [pin["namespace"] for pin in cli.json("ls", "pins")] == [OTHER.id]


def test_bad_pins_and_large_ones(path, cli):
    with open_store(path, disk_size="1MiB") as store:
        save(store, chain((1, 1)))
    assert "shorter than one block" in cli.refusal("pin", "--tokens", "1")
    assert "NAME=DIR" in cli.refusal("pin", "--tokens", ids((1, 1)), "--adapter", "new")
    assert "no pin" in cli.refusal("unpin", "abc")
    assert "say what" in cli.refusal("unpin")
    assert "pins now claim 800.0 KiB" in cli("pin", "--tokens", ids((1, 100))).err


def test_gc_says_that_pins_keep_the_rest(store, cli):
    save(store, chain((1, 5)))
    cli("pin", "--tokens", ids((1, 2)))
    printed = cli("gc", "--model", "test", "--older-than", "0").out
    assert "Removed 3 blocks" in printed and "The blocks of 1 pin stay" in printed
    assert "Removed 1 pin" in cli("gc", "--model", "test").out


def test_each_value_and_where_it_came_from(store, cli, monkeypatch):
    cli("config", "ttl=7d", "compression=zstd")
    monkeypatch.setenv("KVOFFLOAD_COMPRESSION", "off")
    found = {name: (row["value"], row["origin"]) for name, row in cli.json("config").items()}
    assert (found["ttl"], found["compression"]) == ((604800, "file"), ("off", "environment"))
    assert (found["keep_tokens"], found["store"][1]) == ((False, "default"), "argument")
    assert "KVOFFLOAD_COMPRESSION wins" in cli("config", "compression=auto").err
    assert cli.json("config", "--unset", "ttl") == {"ttl": {"value": 0, "origin": "default"}}
    assert json.loads(cli.bare("config", "mode", "--json").out) == {"mode": {"value": "on", "origin": "default"}}


def test_a_setting_reaches_a_running_store(store, cli):
    save(store, chain((1, 2)))
    cli("config", "mode=off")
    wait_for(lambda: store.lookup(chain((1, 2))) == 0)


def test_a_no_break_space_in_the_file_is_named(store, path, cli):
    (path / "kvoffload.toml").write_text('ttl =\xa0"7d"\n')
    assert "no-break" in cli.refusal("config")


def test_it_keeps_comments_and_can_mend_a_bad_value(path, cli):
    open_store(path).close()
    (path / "kvoffload.toml").write_text('# ours\ndisk_size = "lots"\n')
    assert "lots" in cli.refusal("config")
    cli("config", "disk_size=2GiB")
    assert (path / "kvoffload.toml").read_text() == '# ours\ndisk_size = "2GiB"\n'


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["disk-size=1GiB"], "did you mean 'disk_size'"),
        (["ttl=7d", "mode=maybe"], "not one of"),
        (["disk_size=200"], "less than 1MiB"),
        (["store=/elsewhere"], "cannot be set"),
        (["set", "mode", "off"], "NAME=VALUE"),
        (["mode", "off"], "NAME=VALUE"),
        (["weights_id=\udcff"], "not UTF-8"),
        (["ttl=1d", "--unset", "ttl"], "both"),
    ],
)
def test_a_bad_setting_changes_nothing(words, cause, store, cli, path):
    assert cause in cli.refusal("config", *words)
    assert not (path / "kvoffload.toml").exists()


def test_a_pin_for_a_while_says_until_when_and_then_goes(store, cli, monkeypatch):
    save(store, chain((1, 8)))
    assert "longer than zero" in cli.refusal("pin", "--tokens", ids((1, 5)), "--for", "0")
    assert "not a duration" in cli.refusal("pin", "--tokens", ids((1, 5)), "--for", "soon")
    (pin,) = cli.json("pin", "--tokens", ids((1, 5)), "--for", "2h")["pins"]
    lasts = datetime.fromisoformat(pin["expires_at"]) - datetime.fromisoformat(pin["pinned_at"])
    assert round(lasts.total_seconds() / 60) == 120 and cli.json("ls", "pins") == [pin]
    monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + 7300 * 10**9)
    assert cli.json("ls", "pins") == []
