"""What a shared tier decides for all its nodes: encryption, the off switch, and how long KV lasts."""

import os
import shutil
import time

import pytest

import kvoffload as kv
from tests.tiers import kit
from tests.tiers.encryption.support import NEW, VARIABLE, key_file
from tests.tiers.kit import chain, load, save, wait_for
from tests.tiers.shared.test_storage import doctor, failures

SERVERS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("bucket", "azure", "valkey")]


@pytest.fixture(params=["folder", *SERVERS])
def fleet(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def key(tmp_path):
    return {"encryption_key_file": key_file(tmp_path, NEW)}


@pytest.mark.parametrize("is_marked", [True, False], ids=["marked", "as release 0.1 leaves it"])
def test_a_replica_without_the_key_stores_nothing_and_says_why(fleet, key, run, caplog, is_marked):
    fleet.seed(chain((1, 4)), **key)
    assert fleet.names(".json", "controls") == ["controls/encrypted.json"]
    fleet.storage.delete([] if is_marked else ["controls/encrypted.json"])
    before = fleet.names()
    with fleet.node() as node:
        assert node.mode == "read_only" and not save(node, chain((2, 4)))
    assert (fleet.names(), kit.entries(node.path)) == (before, [])
    assert caplog.text.count("is encrypted and encryption_key_file is not set") == 1
    assert failures(doctor(run, fleet.url, code=1)).keys() == {"shared_encryption"}


def test_one_command_makes_the_tier_plain_and_a_node_with_a_key_leaves_it_so(folder, key, run, quick_polls):
    folder.seed(chain((1, 4)), **key)
    node = folder.node()
    assert run("config", "--shared", folder.url, "encrypted=false")["encrypted"]["value"] is False
    folder.seed(chain((3, 4)), **key)
    wait_for(lambda: node.mode == "on")
    assert save(node, chain((2, 4))) and load(folder.node(), chain((2, 4))) == 4


def test_a_running_node_stops_saving_once_the_tier_is_encrypted_and_its_packs_fail_verify(
    folder, key, run, quick_polls, monkeypatch
):
    node = folder.node()
    assert save(node, chain((1, 4)))
    folder.seed(chain((2, 4)), **key)
    wait_for(lambda: node.mode == "read_only")
    monkeypatch.setenv(VARIABLE, str(key["encryption_key_file"]))
    assert failures(doctor(run, folder.url, code=1)).keys() == {"shared_plain"}
    assert run("verify", "--shared", folder.url, code=1)["plain_packs"] == 1
    run("verify", "--shared", folder.url, "--repair")
    assert [bool(header.key_id) for header in folder.headers()] == [True]
    assert not failures(doctor(run, folder.url)) and run("verify", "--shared", folder.url)["damage"] == []


@pytest.mark.parametrize("is_encrypted", [True, False])
def test_a_new_node_that_cannot_ask_the_tier_keeps_its_kv_in_ram(folder, key, quick_polls, is_encrypted):
    folder.seed(chain((1, 4)), **(key if is_encrypted else {}))
    (tier := folder.folder / "shared").rename(away := folder.folder / "away")
    tier.touch()
    node = folder.node(ram_size="8MiB")
    save(node, chain((2, 4)))
    assert load(node, chain((2, 4))) == 4 and kit.entries(node.path) == []
    tier.unlink()
    away.rename(tier)
    if is_encrypted:
        wait_for(lambda: node.mode == "read_only")
        node.close()
        assert (len(folder.names()), kit.entries(node.path)) == (1, [])
    else:
        wait_for(lambda: save(node, chain((3, 4))))
        assert load(folder.node(), chain((3, 4))) == 4


def test_commands_without_the_key_add_nothing_for_an_encrypted_fleet(folder, key, run, monkeypatch):
    folder.seed(chain((1, 4)), name="old")
    run("export", bundle := folder.folder / "hot.kvb", "--store", folder.folder / "old")
    folder.seed(chain((2, 4)), **key)
    monkeypatch.setenv("KVOFFLOAD_SHARED", folder.url)
    for command in (["import", bundle], ["warm", "--from-shared"]):
        assert "is encrypted" in run(*command, "--store", folder.folder / "new", code=2, text=True).err
    assert kit.entries(folder.folder / "new") == []


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_key_setting_is_an_error(tmp_path, monkeypatch, blank):
    with pytest.raises(kv.InputError, match="encryption_key_file"):
        kv.Store(tmp_path / "store", encryption_key_file=blank)
    monkeypatch.setenv(VARIABLE, blank)
    with pytest.raises(kv.InputError, match="is blank"):
        kv.Store(tmp_path / "store")


def test_the_off_switch_reaches_running_and_new_nodes(fleet, run, quick_polls):
    running = fleet.node(ram_size="8MiB")
    assert save(running, chain((1, 4)))
    run("config", "--shared", fleet.url, "mode=off")
    new = fleet.node()
    assert (new.mode, new.lookup(chain((1, 4))), save(new, chain((2, 4)))) == ("off", 0, False)
    wait_for(lambda: running.lookup(chain((1, 4))) == 0)
    assert doctor(run, fleet.url)["shared_mode"]["status"] == "warning"
    run("config", "--shared", fleet.url, "--unset", "mode")
    wait_for(lambda: load(new, chain((1, 4))) == load(running, chain((1, 4))) == 4)
    assert fleet.node(mode="read_only", name=running.path.name).mode == "read_only"


def test_nodes_remember_the_controls_and_put_them_back(folder, key, run):
    folder.seed(chain((1, 4)), **key)
    run("config", "--shared", folder.url, "mode=off")
    folder.node("node").close()
    shutil.rmtree(tier := folder.folder / "shared")
    tier.touch()
    with folder.node("node") as cut_off:
        assert cut_off.mode == "off"
    tier.unlink()
    folder.node("node").close()
    shown = run("config", "--shared", folder.url)
    assert (shown["mode"]["value"], shown["encrypted"]["value"]) == ("off", True)


def test_a_damaged_control_is_at_its_strictest_and_bad_ones_are_refused(folder, run):
    folder.seed(chain((1, 4)))
    for word, cause in (("ttl=1d", "holds only mode and encrypted"), ("mode=of", "not one of"), ("encrypted=", "true")):
        assert cause in run("config", "--shared", folder.url, word, code=2, text=True).err
    folder.storage.replace("controls/mode.json", b"{")
    assert folder.node().mode == "off"


def test_nothing_is_served_from_the_tier_past_the_ttl_and_a_new_save_replaces_it(fleet, monkeypatch):
    with monkeypatch.context() as two_hours_ago:
        two_hours_ago.setattr(time, "time_ns", lambda now=time.time_ns: now() - 7200 * 10**9)
        fleet.seed(chain((1, 4)), ttl="3h")
    assert load(fleet.node(ttl="3h"), chain((1, 4))) == 4
    (before,) = fleet.headers()
    node = fleet.node(ttl="1h")
    assert (node.lookup(chain((1, 4))), load(node, chain((1, 4)))) == (0, 0)
    node = fleet.node(ttl="1h", disk_size=0, ram_size="8MiB")
    assert save(node, chain((1, 4))) and fleet.headers()[0].id != before.id


def test_gc_and_warm_follow_the_longest_ttl_of_the_nodes_that_upload(folder, run):
    folder.seed(chain((1, 4)), ttl="1h")
    folder.seed(chain((2, 4)), ttl="2h", name="longest")
    folder.node(shared_mode="read_only").close()
    for name, hours in zip(folder.names(), (1.5, 2.5), strict=True):
        os.utime(folder.folder / "shared/kvoffload-1" / name, (then := time.time() - hours * 3600, then))
    assert run("gc", "--shared", folder.url)["reasons"]["expired"]["packs"] == 1
    for name in ("node0", "longest"):
        folder.node(name, ttl="1ms").close()
    assert run("warm", "--from-shared", "--shared", folder.url, "--store", folder.folder / "new")["bytes"] == 0
    folder.node().close()  # which keeps blocks for ever
    assert run("gc", "--shared", folder.url)["packs"] == 0
