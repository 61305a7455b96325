"""Nodes with different keys, or none, around one tier, and a writer who has only the tier."""

import itertools

import msgspec
import pytest

from kvoffload.format.header import decode_head, encode_head
from kvoffload.tiers.shared import hot, names
from kvoffload.tiers.shared.link import Link
from tests.tiers import kit
from tests.tiers.encryption.conftest import use_keys
from tests.tiers.encryption.support import FOREIGN, IDS, NEW, OLD, key_file, leaks, prompt, telltales
from tests.tiers.kit import HYBRID, chain, load, save
from tests.tiers.shared.fleet import counts
from tests.tiers.shared.test_commands import use

__all__ = ["use_keys"]

PROMPT = prompt(6)


@pytest.fixture
def keys(tmp_path):
    """A node's settings for these keys, whatever the environment says."""
    return lambda *keys: {"encryption_key_file": key_file(tmp_path, *keys) if keys else None}


@pytest.fixture
def fleet(storage):
    return storage


def key_ids(fleet):
    return sorted(str(header.key_id) for header in fleet.headers())


def test_each_key_has_objects_of_its_own_and_a_purge_without_any_reaches_all(fleet, keys, run, quick_polls):
    fleet.admit_plain_nodes()
    salted, nodes = prompt(6, cache_salt="acme"), [fleet.node(**keys(*it)) for it in ((), (OLD,), (NEW,))]
    for node in nodes:
        assert load(node, salted) == 0 and save(node, salted)
    assert key_ids(fleet) == sorted(["None", IDS[OLD], IDS[NEW]])
    assert [load(fleet.node(**keys(*it)), salted) for it in ((), (OLD,), (NEW,), (FOREIGN,))] == [6, 6, 6, 0]
    assert [any(it in fleet.read(name) for it in telltales(salted)) for name in fleet.names()].count(True) == 1
    stats, sizes = run("stats", "--shared", fleet.url), [len(fleet.read(name)) for name in fleet.names()]
    assert (stats["blocks"], stats["packs"]) == (6, 3) and stats["disk_bytes"] >= sum(sizes)
    found = run("verify", "--repair", "--shared", fleet.url)
    assert (found["packs_read"], found["unchecked"], found["damage"]) == (1, {IDS[OLD]: 1, IDS[NEW]: 1}, [])
    assert not [name for node in nodes for name in counts(node) if "damaged" in name] and len(fleet.names()) == 3
    assert run("purge", "--shared", fleet.url, "--salt", "acme", "--yes")["packs"] == 3
    assert fleet.names() == []
    kit.wait_for(lambda: not any(node.lookup(salted) for node in nodes))


@pytest.mark.parametrize(
    ("writer", "reader", "why"),
    [((NEW,), (), "is not set"), ((NEW,), (OLD,), f"under key {IDS[NEW]}, which"), ((), (NEW,), "not encrypted")],
)
def test_a_node_says_once_why_it_misses(folder, keys, caplog, writer, reader, why):
    folder.admit_plain_nodes()
    folder.seed(PROMPT, other := chain((1, 2), ns=kit.namespace(weights="cd")), **keys(*writer))
    with folder.node(shared_mode="read_only", **keys(*reader)) as node:
        assert node.lookup(PROMPT) == 0
        kit.wait_for(lambda: counts(node)["errors.shared_encryption_key"])
        assert (node.lookup(PROMPT), node.lookup(other)) == (0, 0)
    assert caplog.text.count(why) == 1


def test_a_fleet_with_one_key_or_none_is_told_nothing_and_a_plain_tier_gets_no_new_object(folder, keys, caplog):
    folder.seed(PROMPT)
    assert folder.names("", "keys") == []
    other = chain((1, 2), ns=kit.namespace(weights="cd"))
    folder.admit_plain_nodes()
    folder.seed(other, **keys(NEW))
    for settings, missing in ((keys(), prompt(9)), (keys(OLD, NEW), chain((2, 2), ns=other.namespace))):
        with folder.node(**settings) as node:
            assert node.lookup(missing) < len(missing)
            node._runtime.shared.lookups._mismatches.explain(missing.namespace.id)
    assert "misses" not in caplog.text


def test_during_a_rotation_older_objects_are_read_and_not_uploaded_again(folder, keys):
    folder.seed(chain((1, 300)), **keys(OLD))
    folder.seed(longer := chain((1, 300), (2, 4)), **keys(NEW, OLD))
    assert [header.key_id for header in folder.headers()] == [IDS[OLD], IDS[OLD], IDS[NEW]]
    assert [load(folder.node(**keys(*it)), longer) for it in ((NEW, OLD), (OLD, NEW), (OLD,))] == [304, 304, 300]


def test_checkpoints_are_found_and_their_marks_tell_nothing(folder, keys):
    with folder.node(**keys(NEW)) as node:
        assert save(node, chain((1, 40), ns=HYBRID)) and save(node, chain((1, 21), ns=HYBRID), part=1, start=20)
    assert [folder.node(**keys(key)).lookup(chain((1, 40), ns=HYBRID)) for key in (NEW, OLD)] == [21, 0]
    assert {decode_head(folder.read(name))[0].checksums for name in folder.names(".mark")} == {bytes(8)}


def plain_pack(fleet, name):
    fleet.admit_plain_nodes()
    with fleet.node() as forger:
        forger.save(PROMPT, bytes(6 * kit.BLOCK_BYTES))
    return fleet.read(names.pack_at(PROMPT, 0, 0))


def other_keys_pack_with_our_id(fleet, name):
    with fleet.node(encryption_key_file=key_file(fleet.folder, FOREIGN)) as forger:
        forger.save(PROMPT, bytes(6 * kit.BLOCK_BYTES))
    return rewritten(fleet.read(names.pack_at(PROMPT, 0, 0, IDS[FOREIGN])), key_id=IDS[NEW])


def authentic_pack_of_another_prompt(fleet, name):
    fleet.seed(other := chain((1, 6)), encryption_key_file=key_file(fleet.folder, NEW))
    data = fleet.read(names.pack_at(other, 0, 0, IDS[NEW]))
    return rewritten(data, hashes=b"".join(PROMPT.hashes), root=PROMPT.hashes[0])


def later_time(fleet, name):
    return rewritten(fleet.read(name), computed_at=PROMPT.computed_at + 1)


def rewritten(data, **changes):
    return encode_head(msgspec.structs.replace(decode_head(data)[0], **changes), b"") + data[4096:]


@pytest.mark.parametrize(
    "forge", [plain_pack, other_keys_pack_with_our_id, authentic_pack_of_another_prompt, later_time]
)
def test_a_forgery_under_our_name_is_never_a_hit_and_makes_way(folder, keys, forge):
    folder.seed(PROMPT, **keys(NEW))
    (name,) = folder.names()
    folder.storage.replace(name, forge(folder, name))
    node = folder.node(**keys(NEW))
    assert (node.lookup(PROMPT), load(node, PROMPT)) == (0, 0) and counts(node)["errors.damaged_shared_packs"] == 1
    assert save(node, PROMPT) and load(folder.node(**keys(NEW)), PROMPT) == 6


def test_a_forged_hot_list_cannot_put_authentic_kv_under_another_key(folder, run, use_keys):
    use_keys(NEW)
    use(folder, (stored := chain((1, 3)), 1))
    victim, link = chain((1, 1), (2, 1)), Link(folder.url)
    ((node, (listed,)),) = hot.published(link)
    hashes = b"".join((*victim.hashes, stored.hashes[2]))
    hot.publish(link, node, [msgspec.structs.replace(listed, hashes=hashes)])
    run("warm", "--from-shared", "--shared", folder.url, "--store", warmed := folder.folder / "warmed")
    with kit.open_store(warmed) as store:
        assert (load(store, victim), load(store, stored)) == (1, 3)
    assert {entry.header.key_id for entry in kit.entries(warmed)} == {IDS[NEW]}


def test_the_tier_is_encrypted_and_rekeyed_in_place(fleet, keys, run, use_keys, caplog):
    hybrid = chain((2, 9), ns=HYBRID)
    fleet.seed(PROMPT, chain((1, 300)), hybrid)
    fleet.seed(chain((3, 2)), **keys(FOREIGN))
    before = fleet.names()
    use_keys(OLD)
    assert run("migrate", "rekey", "--shared", fleet.url)["skipped"] == {"plain": len(before) - 1, "unknown_key": 1}
    planned = run("migrate", "encrypt", "--shared", fleet.url, "--dry-run")
    assert fleet.names() == before and planned["packs"] == len(before) - 1
    assert run("migrate", "encrypt", "--shared", fleet.url) == planned | {"dry_run": False}
    use_keys(NEW, OLD)
    assert run("migrate", "rekey", "--shared", fleet.url)["packs"] == planned["packs"]
    assert set(key_ids(fleet)) == {IDS[NEW], IDS[FOREIGN]} and len(fleet.names()) == len(before)
    node = fleet.node(**keys(NEW))
    assert (load(node, PROMPT), load(node, chain((1, 300))), node.lookup(hybrid)) == (6, 300, 9)
    assert msgspec.json.decode(fleet.read(f"keys/{HYBRID.id}.json")).keys() == {IDS[NEW]}


def test_an_interrupted_conversion_of_the_tier_resumes(folder, keys, run, use_keys, monkeypatch):
    folder.seed(*(chain((number, 2)) for number in range(5)), PROMPT)
    use_keys(NEW)
    create, creations = Link.create, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Link, "create", lambda *arguments: create(*arguments) / (next(creations) != 3))
        run("migrate", "encrypt", "--shared", folder.url)
    run("migrate", "encrypt", "--shared", folder.url)
    assert key_ids(folder) == [IDS[NEW]] * 6 and leaks(folder.folder / "shared", PROMPT) == set()
    assert load(folder.node(), PROMPT) == 6
