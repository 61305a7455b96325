import dataclasses
import errno
import os
import shutil
import threading
import time

import pytest

import kvoffload as kv
from kvoffload.keys import tenant_digest
from kvoffload.tiers.disk.files import PackFiles
from kvoffload.tiers.disk.layout import Layout
from tests.cli.support import SQL, all_bytes, hit, ids
from tests.tiers.kit import (
    NS,
    TWO_RANKS,
    chain,
    check_store,
    entries,
    kv_for,
    load,
    namespace,
    open_store,
    pack_path,
    save,
    snapshot,
)
from tests.warmup.bodies import chat_body, messages_body
from tests.warmup.stand_in import StandIn
from tests.warmup.support import write_lines

OTHER = namespace(model="/models/other", weights="cd")
STORED = {
    "plain": chain((1, 3)),
    "sibling": chain((1, 1), (2, 2)),
    "apart": chain((3, 3)),
    "acme": chain((1, 3), cache_salt="acme"),
    "zeta": chain((1, 3), cache_salt="zeta"),
    "sql": chain((1, 3), lora=SQL),
    "old sql": chain((3, 3), lora=kv.Lora("sql", "bb")),
    "acme sql": chain((3, 3), lora=SQL, cache_salt="acme"),
    "other": chain((1, 3), ns=OTHER),
}


@pytest.fixture
def filled(store):
    for each in STORED.values():
        save(store, each)
    return store


def gone(store):
    return {name for name, each in STORED.items() if load(store, each) < len(each)}


@pytest.mark.parametrize(
    ("flags", "purged"),
    [
        (["--salt", "acme"], {"acme", "acme sql"}),
        (["--salt", "acme", "--salt", "zeta"], {"acme", "acme sql", "zeta"}),
        (["--salt", "sql"], set()),
        (["--tenant", tenant_digest("zeta")[:6]], {"zeta"}),
        (["--adapter", "sql"], {"sql", "old sql", "acme sql"}),
        (["--adapter", "sql", "--salt", "acme"], {"acme sql"}),
        (["--model", "other"], {"other"}),
        (["--namespace", NS.id[:6]], set(STORED) - {"other"}),
        (["--tokens", ids((1, 3))], {"plain", "sibling", "sql", "other"}),
        (["--tokens", ids((1, 3)), "--model", "other"], {"other"}),
        (["--tokens", ids((1, 3)), "--adapter", "sql"], {"sql"}),
        (["--tokens", ids((3, 1)), "--salt", "acme"], {"acme sql"}),
    ],
)
def test_it_deletes_what_is_selected_and_nothing_else(flags, purged, filled, cli, path):
    plan, done = cli.json("purge", *flags, "--dry-run"), cli.json("purge", *flags, "--yes")
    assert plan | {"dry_run": False, "tombstone_ids": done["tombstone_ids"]} == done and done["tombstone_ids"]
    assert done["packs"] == len(purged) and gone(filled) == purged
    left = all_bytes(path)
    assert {name for name, each in STORED.items() if kv_for(each)[-1].tobytes() not in left} == purged
    check_store(path)


def test_the_plan_says_that_a_prompt_takes_all_with_its_first_block(filled, cli):
    assert "same first block" in cli("purge", "--tokens", ids((1, 3)), "--dry-run").out
    assert "same first block" in cli("purge", "--tokens", ids((1, 3)), stdin=b"n\n", code=1).err


def test_it_asks_first(filled, cli, path):
    assert "--yes" in cli("purge", "--salt", "zeta", code=2).err
    assert "--yes" in cli("purge", "--salt-file", "-", stdin=b"zeta\ny\n", code=2).err
    for answer in (b"\n", b"no\n"):
        assert "Will delete 3 blocks" in cli("purge", "--salt", "zeta", stdin=answer, code=1).err
    assert not gone(filled) and not os.listdir(path / "tombstones")
    assert cli.json("purge", "--salt", "zeta", stdin=b"Y\n")["blocks"] == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["acme\nzeta", "acme \r\n\r\n\tzeta\r\n", "acme\rzeta\r", "acme\n\ufeffzeta"])
def test_salts_from_a_file(text, encoding, filled, cli):
    cli("purge", "--salt-file", "-", "--yes", stdin=text.encode(encoding))
    assert gone(filled) == {"acme", "acme sql", "zeta"}


def test_a_salt_that_matches_nothing_is_pointed_out_but_not_quoted(filled, cli):
    done = cli("purge", "--salt-file", "-", "--yes", stdin=b"acme\nzetta\n")
    assert "1 of the 2 tenants" in done.out and "zetta" not in done.out + done.err


@pytest.mark.parametrize(
    ("flags", "stdin", "cause"),
    [
        ([], b"", "say what to purge"),
        (["--salt", "", "--model", "test"], b"", "--salt is empty"),
        (["--adapter", "", "--model", "test"], b"", "--adapter is empty"),
        (["--namespace", ""], b"", "no namespace"),
        (["--prompt", "", "--model", "test"], b"", "empty"),
        (["--salt-file", "-", "--model", "test"], b"\n", "holds no salt"),
        (["--salt-file", "-"], b"acme\xe9\n", "not UTF-8"),
        (["--salt-file", "/no/such"], b"", "/no/such"),
        (["--tenant", "acme"], b"", "goes with --salt"),
        (["--tokens", "1,1,1"], b"", "shorter than one block"),
        (["-"], b'{"prompt": [1,1,1,1]}\n{"prompt": [1,', "stdin:2"),
    ],
)
def test_bad_input_deletes_nothing(flags, stdin, cause, filled, cli, path):
    message = cli.refusal("purge", *flags, "--yes", stdin=stdin)
    assert cause in message and "acme" not in message
    assert not gone(filled) and not os.listdir(path / "tombstones")


def test_old_kv_never_returns_and_new_kv_is_stored(path, cli):
    with open_store(path, ram_size="16MiB") as store:
        old, queued = chain((1, 3), cache_salt="acme"), chain((2, 3), cache_salt="acme")
        save(store, old)
        hit(store, old)
        assert store.counters.snapshot()["hit_tokens.ram"] == 12
        buffer, purged = store.reserve(NS, 0, 3), threading.Event()
        buffer.array[:] = kv_for(queued)
        store.submit_save(queued, 0, 0, buffer, ready=purged.wait)
        try:
            cli("purge", "--salt", "acme", "--yes")
        finally:
            purged.set()
        assert not store.flush() and not save(store, old)
        assert store.counters.snapshot()["dropped_saves.purged"] == 2
        assert load(store, old) == load(store, queued) == 0 and not entries(path)
        assert save(store, chain((1, 3), cache_salt="acme")) and load(store, old) == 3


def test_a_commit_in_flight_does_not_slip_past(store, cli, path, monkeypatch):
    publish, committing = PackFiles.publish, threading.Event()

    def publish_after_the_tombstone(files, pack_id):
        committing.set()
        while not list((path / "tombstones").glob("*.json")):
            time.sleep(0.005)
        time.sleep(0.1)  # a purge that did not wait for us would be over by now
        publish(files, pack_id)

    monkeypatch.setattr(PackFiles, "publish", publish_after_the_tombstone)
    store.save(STORED["acme"], kv_for(STORED["acme"]))
    assert committing.wait(60)
    assert cli.json("purge", "--salt", "acme", "--yes")["blocks"] == 3
    assert not os.listdir(path / "packs")


def test_every_part_and_pinned_blocks_go_with_their_pins(store, cli, path):
    for part in (0, 1):
        save(store, chain((1, 3), ns=TWO_RANKS, cache_salt="acme"), part)
    for flags in (["--salt", "acme"], []):
        cli("pin", "--tokens", ids((1, 2)), *flags)
    done = cli.json("purge", "--salt", "acme", "--yes")
    assert (done["blocks"], done["packs"], done["pins"], len(cli.json("ls", "pins"))) == (3, 2, 1, 1)
    assert cli.json("purge", "--tokens", ids((1, 1)), "--yes")["pins"] == 1  # of a prompt that is not stored
    assert not os.listdir(path / "packs") and not cli.json("ls", "pins")


def test_files_that_the_index_does_not_hold_go_too(store, cli, path, tmp_path):
    with open_store(tmp_path / "elsewhere") as elsewhere:
        for name in ("acme", "zeta"):
            save(elsewhere, STORED[name])
    save(store, STORED["plain"])
    files = {entry.header.tenant: pack_path(elsewhere.path, entry) for entry in entries(elsewhere.path)}
    acme, zeta = files[tenant_digest("acme")], files[tenant_digest("zeta")]
    for source, folder in ((acme, "packs"), (zeta, "packs"), (acme, "incoming")):
        shutil.copy(source, path / folder)
    (path / "packs" / f"{'0' * 32}.pack").write_bytes(b"damaged" + acme.read_bytes())
    cli("purge", "--salt", "acme", "--yes")
    assert kv_for(STORED["acme"])[0].tobytes() not in all_bytes(path)
    assert (path / "packs" / zeta.name).exists() and load(store, STORED["plain"]) == 3


def test_a_restored_file_stays_barred(filled, cli, path, tmp_path):
    shutil.copytree(path / "packs", tmp_path / "backup")
    cli("purge", "--salt", "zeta", "--yes")
    shutil.copytree(tmp_path / "backup", path / "packs", dirs_exist_ok=True)
    (path / "index" / "data.mdb").unlink()
    assert gone(filled) == {"zeta"}


def test_an_origin_takes_what_was_computed_on_top_of_it(store, cli, path):
    save(store, chain((1, 1)))
    save(store, dataclasses.replace(chain((1, 3)), origin="imported"))
    for each in (chain((1, 2), (2, 2)), chain((1, 2), (2, 4)), chain((1, 1), (3, 2))):
        save(store, each)
    cli("pin", "--tokens", ids((1, 3)))
    assert cli.json("purge", "--origin", "imported", "--yes")["blocks"] == 6
    assert (store.lookup(chain((1, 3))), store.lookup(chain((1, 1), (3, 2))), len(cli.json("ls", "pins"))) == (1, 3, 1)
    check_store(path)


def test_a_file_that_cannot_be_deleted_is_reported(filled, cli, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "immutable")

    with monkeypatch.context() as patch:
        patch.setattr("kvoffload.tiers.disk.files._trim", refuse)
        done = cli("purge", "--salt", "zeta", "--yes", code=1)
        assert "cannot delete" in done.err and gone(filled) == {"zeta"}
    assert cli.json("purge", "--salt", "zeta", "--yes")["undeleted"] == []


def test_on_a_full_disk_it_deletes_first_to_make_room_for_the_tombstone(filled, cli, path, monkeypatch):
    replace_file = Layout.replace_file

    def replace_if_room(layout, *arguments, **options):
        if len(os.listdir(path / "packs")) == len(STORED):
            raise OSError(errno.ENOSPC, "full")
        replace_file(layout, *arguments, **options)

    monkeypatch.setattr(Layout, "replace_file", replace_if_room)
    assert cli.json("purge", "--salt", "zeta", "--yes")["blocks"] == 3
    assert not save(filled, STORED["zeta"]) and gone(filled) == {"zeta"}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (messages_body(0) | {"tools": chat_body(0)["tools"]}, "Anthropic Messages"),
        ({"input": "More", "previous_response_id": "r"}, "previous_response_id"),
        ({"call_type": "anthropic_messages", "messages": []}, "LiteLLM"),
    ],
)
def test_one_record_in_doubt_stops_the_whole_purge(record, cause, filled, cli, path, tmp_path):
    file, before = write_lines(tmp_path / "leaked.jsonl", [{"prompt": [1] * 8}, record]), snapshot(path)
    assert cause in (said := cli.refusal("purge", file, "--yes")) and "leaked.jsonl:2" in said
    assert snapshot(path) == before


def test_a_prompt_that_matches_nothing_is_named(filled, cli, tmp_path):
    file = write_lines(tmp_path / "leaked.jsonl", [{"prompt": [1] * 8}, {"prompt": [77] * 8}])
    assert cli.json("purge", file, "--dry-run")["unmatched"] == [f"{file}:2"]
    assert f"No stored KV matches {file}:2, so nothing is deleted" in cli("purge", file, "--yes").out


def test_a_servers_tokens_are_not_taken_for_those_of_another_model(store, cli, path):
    ours, theirs = namespace(model="base"), namespace(model="coder", weights="cd")
    save(store, ours.chain(list(b"The ferry leaves")))
    save(store, chain((1, 4), ns=theirs))
    with StandIn(path) as server:
        flags = ("--prompt", "The ferry leaves", "--server", server.url)
        explained = cli.json("explain", *flags)
        assert (explained["hit_tokens"], list(explained["unchecked"])) == (16, [theirs.id])
        assert len(cli.json("explain", *flags, "--model", "coder")["outcomes"]) == 1
        purged = cli.json("purge", *flags, "--yes")
        assert purged["blocks"] == 4 and "does not serve coder" in purged["notes"][-1] and not server.requests
