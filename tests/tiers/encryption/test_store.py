"""An encrypted store, with the right key, another, none, and a writer who has only the files."""

import functools
import shutil

import msgspec
import numpy as np
import pytest

import kvoffload as kv
from kvoffload.format.header import encode_head
from kvoffload.inspection.tree import Span, kept_tokens
from kvoffload.tiers.entry import Entry
from tests.tiers import kit
from tests.tiers.encryption.support import (
    BF16,
    FOREIGN,
    IDS,
    NEW,
    OLD,
    compressible,
    leaks,
    open_with,
    prompt,
)
from tests.tiers.kit import BLOCK_BYTES, TWO_RANKS, chain, load, save

PROMPT = prompt(6)


def markers(path):
    return [marker.name for marker in path.glob("kvoffload-format-*")]


def packs(path):
    return kit.snapshot(path / "packs")


def errors(store):
    return {name: count for name, count in store.counters.snapshot().items() if name.startswith("errors.")}


def fill(path, *keys, chains=(PROMPT,), **settings):
    with open_with(path, *keys, **settings) as store:
        for each in chains:
            assert all(save(store, each, part) for part in range(len(each.namespace.parts)))


def test_it_serves_after_a_restart_and_no_file_tells_of_the_kv(path, routines):
    fill(path, NEW, keep_tokens=True)
    with open_with(path, NEW) as store:
        assert (store.lookup(PROMPT), load(store, PROMPT), load(store, PROMPT, start=4)) == (6, 6, 2)
        assert store.counters.snapshot()["hit_tokens.disk"] and not errors(store)
    assert markers(path) == ["kvoffload-format-2"] and leaks(path, PROMPT) == set()
    fill(plain := path.with_name("plain"), keep_tokens=True)
    assert markers(plain) == ["kvoffload-format-1"] and len(leaks(plain, PROMPT)) == 2  # the pack and the index


@pytest.mark.parametrize("compression", ["off", "zstd"])
def test_eviction_cuts_a_pack_and_any_range_of_the_rest_loads(path, cli, compression):
    whole, blocks = kit.chain((1, 40), ns=BF16), compressible(40)
    with open_with(path, NEW, compression=compression) as store:
        store.save(whole, blocks.data)
        assert store.flush()
    cli("gc", "--max-size", cli.json("stats")["disk_bytes"] - 10 * BLOCK_BYTES)
    ((entry,), out) = kit.entries(path), np.zeros_like(blocks)
    assert 20 < entry.blocks < 40 and kit.pack_path(path, entry).stat().st_size == entry.file_bytes()
    assert entry.header.codec == compression.replace("off", "raw")
    shutil.rmtree(path / "index")
    with open_with(path, NEW) as store:
        assert store.load(whole, out[7:].data, start=7) == entry.blocks - 7
    assert np.array_equal(out[7 : entry.blocks], blocks[7 : entry.blocks])


def test_the_first_key_encrypts_and_all_decrypt(path):
    fill(path, OLD)
    with open_with(path, NEW, OLD) as store:
        assert save(store, prompt(9)) and load(store, prompt(9)) == 9 and not errors(store)
    assert [entry.header.key_id for entry in kit.entries(path)] == [IDS[OLD], IDS[NEW]]


@pytest.mark.parametrize("index", ["kept", "lost"])
@pytest.mark.parametrize(("keys", "why"), [((FOREIGN,), f"under key {IDS[NEW]}, which"), ((), "is not set")])
def test_another_key_or_none_misses_says_why_once_and_deletes_nothing(path, cli, use_keys, caplog, keys, why, index):
    fill(path, NEW)
    before = packs(path)
    if index == "lost":
        shutil.rmtree(path / "index")
    with open_with(path, *keys) as store:
        assert [(store.lookup(PROMPT), load(store, PROMPT)) for _ in range(3)] == [(0, 0)] * 3
        assert errors(store) == {"errors.encryption_key": 1}
    assert caplog.text.count(why) == 1
    use_keys(*keys)
    assert cli.json("verify", "--repair")["damage"] == [] and cli.json("gc")["packs"] == 0
    assert packs(path) == before
    with open_with(path, NEW) as store:
        assert load(store, PROMPT) == 6


def test_an_engine_without_a_key_puts_nothing_plain_in_an_encrypted_store_or_its_tier(path, tmp_path):
    fill(path, NEW)
    with open_with(path, shared=f"file://{tmp_path}") as store:
        assert store.mode == "read_only" and not save(store, other := prompt(3, first=0x7654_3200))
    assert leaks(tmp_path, other) == set()


def test_an_engine_that_was_running_without_a_key_stops_saving(path):
    with open_with(path) as plain:
        assert save(plain, chain((1, 2)))
        open_with(path, NEW).close()
        assert not save(plain, PROMPT)
        kit.wait_for(lambda: plain.mode == "read_only")
    assert leaks(path, PROMPT) == set()


def test_a_key_makes_plain_packs_miss_until_they_are_saved_again(path, caplog):
    fill(path)
    for settings in ({"mode": "read_only"}, {"disk_size": 0, "ram_size": "1MiB"}):
        open_with(path, NEW, **settings).close()
        assert markers(path) == ["kvoffload-format-1"]
    with open_with(path, NEW) as store:
        assert (store.lookup(PROMPT), load(store, PROMPT)) == (0, 0)
        assert "kvoffload migrate encrypt" in caplog.text
        assert save(store, PROMPT) and load(store, PROMPT) == 6
    assert [entry.header.key_id for entry in kit.entries(path)] == [IDS[NEW]]


def test_a_plain_pack_that_is_planted_is_never_served_or_preloaded(path):
    fill(path, NEW, chains=[chain((1, 2))])
    with open_with(forger := path.with_name("forger")) as store:
        store.save(PROMPT, bytes(6 * BLOCK_BYTES))
    shutil.copytree(forger / "packs", path / "packs", dirs_exist_ok=True)
    shutil.rmtree(path / "index")
    (path / "kvoffload-format-2").rename(path / "kvoffload-format-1")
    with open_with(path, NEW, ram_size="4MiB") as store:
        store._runtime.preload.start(kit.NS, [0])
        kit.wait_for(lambda: store.counters.snapshot()["bytes.preloaded"])
        assert (store.lookup(PROMPT), load(store, PROMPT), load(store, chain((1, 2)))) == (0, 0, 2)


def put_in_index(key, entry, change):
    change.tables._put(b"p" + key, entry)


@pytest.mark.parametrize("change", [{"tenant": None}, {"computed_at": 2**60}], ids=["tenant", "time"])
def test_a_purged_pack_does_not_come_back_under_a_rewritten_header(path, change):
    fill(path, NEW, chains=[salted := prompt(6, cache_salt="acme")])
    (entry,) = kit.entries(path)
    payload = kit.pack_path(path, entry).read_bytes()[entry.payload_offset :]
    if "tenant" in change:
        kit.purge_tenant(path, "acme")
    kit.pack_path(path, entry).write_bytes(encode_head(msgspec.structs.replace(entry.header, **change), b"") + payload)
    shutil.rmtree(path / "index")
    with open_with(path, NEW) as store:
        assert load(store, salted) == 0 and errors(store) == {"errors.damaged_packs": 1}
        assert save(store, salted := prompt(6, cache_salt="acme")) and load(store, salted) == 6


def test_the_index_cannot_lead_to_an_authentic_pack_of_another_part_or_model(path):
    mine, other = chain((1, 4), ns=TWO_RANKS), chain((1, 4))
    fill(path, NEW, chains=[mine, other])
    entries = {(entry.header.namespace, entry.header.part): entry for entry in kit.entries(path)}
    for source in ((TWO_RANKS.id, 1), (kit.NS.id, 0)):
        with kit.catalog_of(path, writable=True) as catalog:
            catalog.change(functools.partial(put_in_index, entries[TWO_RANKS.id, 0].key, entries[source]))
        with open_with(path, NEW) as store:
            kit.wait_for(lambda: load(store, mine) == 4)  # which checks the bytes, once the index is rebuilt


def test_a_header_that_is_forged_in_the_index_alone_is_not_served(path):
    fill(path, NEW, chains=[salted := prompt(6, cache_salt="acme")])
    (entry,) = kit.entries(path)
    forged = Entry(msgspec.structs.replace(entry.header, origin="else"), entry.payload_offset, entry.stretches)
    with kit.catalog_of(path, writable=True) as catalog:
        catalog.change(functools.partial(put_in_index, entry.key, forged))
    with open_with(path, NEW) as store:
        assert load(store, salted) == 0


def test_damage_costs_the_blocks_from_there_on_and_heals(path):
    fill(path, NEW)
    (entry,) = kit.entries(path)
    kit.flip(kit.pack_path(path, entry), entry.file_bytes(4) - 1)  # in the tag of block 3
    with open_with(path, NEW) as store:
        assert (load(store, PROMPT), store.lookup(PROMPT)) == (3, 3)
        assert save(store, PROMPT) and load(store, PROMPT) == 6


def test_a_forked_child_keeps_the_keys(path):
    with open_with(path, NEW) as store:
        next(path.parent.glob("keys-*")).unlink()

        def child():
            assert save(store, PROMPT)

        assert kit.join(kit.fork(child)) == 0 and load(store, PROMPT) == 6
    assert leaks(path, PROMPT) == set()


def test_stats_gc_and_purge_need_no_key_even_if_the_file_is_gone(path, cli):
    fill(path, NEW, chains=[PROMPT, prompt(4, cache_salt="acme"), chain((1, 2))])
    cli("config", "encryption_key_file=/nowhere")
    assert cli.json("stats")["blocks"] == 12 and len(cli.json("ls", "packs")) == 3
    assert cli.json("purge", "--salt", "acme", "--yes")["blocks"] == 4
    assert cli.json("purge", "--tokens", "1,1,1,1", "--yes")["blocks"] == 2
    assert cli.json("gc", "--older-than", "0")["blocks"] == 6
    assert "/nowhere cannot be read" in cli.refusal("verify")


def test_verify_says_what_it_cannot_check(path, cli, use_keys):
    fill(path, chains=[chain((1, 2))])
    fill(path, OLD, chains=[chain((2, 2)), chain((3, 2))])
    fill(path, NEW)
    entry = next(entry for entry in kit.entries(path) if entry.header.key_id == IDS[NEW])
    kit.flip(kit.pack_path(path, entry), entry.file_bytes(2) + 9)
    found = cli.json("verify")
    assert (found["packs"], found["packs_read"], found["plain_packs"], found["damage"]) == (4, 1, 1, [])
    assert found["unchecked"] == {IDS[OLD]: 2, IDS[NEW]: 1}
    text = cli("verify").out
    assert f"Not checked: the blocks and the authenticity of 2 packs under key {IDS[OLD]}" in text
    assert "Not encrypted, and never served with a key: 1 pack" in text
    use_keys(NEW)
    found = cli.json("verify", code=1)
    assert found["unchecked"] == {IDS[OLD]: 2}
    assert [damage["problem"] for damage in found["damage"]] == ["block 2 fails authentication"]
    use_keys()
    with kit.pack_path(path, entry).open("r+b") as file:
        file.truncate(entry.file_bytes(1))
    assert [damage["problem"] for damage in cli.json("verify", code=1)["damage"]] == ["it is cut short"]


def test_kept_tokens_and_explain_go_by_the_commands_key(path, cli, use_keys):
    fill(path, NEW, keep_tokens=True)
    (entry,), tokens = kit.entries(path), list(range(0x1234_5600, 0x1234_5600 + 25))
    for keys, kept, reasons in (((OLD, NEW), tokens[4:8], []), ((), None, []), ((FOREIGN,), None, ["other_key"])):
        use_keys(*keys)
        with kit.catalog_of(path) as catalog:
            assert kept_tokens(catalog, [Span(entry.header, 1, 2)]) == kept
        said = cli("explain", "--tokens", ",".join(map(str, tokens)), "--json").out
        assert [kind for kind in ("other_key", "absent", "damaged") if f'"{kind}"' in said] == reasons


def test_doctor_checks_the_key(path, cli, use_keys, monkeypatch):
    def check(code=0):
        return next(check for check in cli.json("doctor", code=code)["checks"] if check["name"] == "encryption")

    monkeypatch.setattr("kvoffload.inspection.disk_speed._MOST_BYTES", 4 << 20)
    fill(path, NEW)
    assert check()["status"] == "warning"
    use_keys(NEW)
    assert check()["status"] == "ok" and IDS[NEW] in check()["finding"]
    next(path.parent.glob("keys-*")).chmod(0o644)
    assert "readable by every user" in check(code=1)["finding"]


def test_a_key_file_in_the_stores_settings_counts(path, cli):
    open_with(path, NEW).close()
    cli("config", f"encryption_key_file={next(path.parent.glob('keys-*'))}")
    with kv.Store(path) as store:
        assert save(store, PROMPT)
    assert leaks(path, PROMPT) == set() and cli.json("verify")["blocks_read"] == 6
