"""A node that may have missed a purge serves nothing that it could cover, and `--status` says only what it knows."""

import os
import shutil
import threading
import time

import pytest

from kvoffload.tiers.shared import purges
from tests.tiers import kit
from tests.tiers.kit import chain, load, save, wait_for
from tests.tiers.shared.fleet import counts
from tests.tiers.shared.test_controls import fleet
from tests.tiers.shared.test_purge import pending, public, purge, secret, tenants_on_disk

__all__ = ["fleet"]


def test_a_node_that_is_cut_off_serves_only_what_is_new_until_it_is_back(folder, quick_polls, monkeypatch):
    node, tier = folder.node(ram_size="8MiB"), folder.folder / "shared"
    assert save(node, public())
    tier.rename(folder.folder / "away")
    wait_for(lambda: counts(node)["errors.shared_outage"])
    monotonic, later = time.monotonic, [purges.TRUST_SECONDS - 60]
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(later))
    assert load(node, public()) == 6
    later.append(60)
    assert (node.lookup(public()), load(node, public())) == (0, 0)
    assert save(node, chain((2, 4))) and load(node, chain((2, 4))) == 4
    later.append(purges.TRUST_SECONDS)
    assert load(node, chain((2, 4))) == 0
    (folder.folder / "away").rename(tier)
    wait_for(lambda: node.lookup(public(), local=True) == 6)
    assert load(node, chain((2, 4))) == 4 and not counts(node)["errors.shared_rolled_back"]


@pytest.mark.parametrize("settings", [{}, {"shared_mode": "read_only"}, {"mode": "read_only"}])
def test_a_tier_that_was_emptied_while_a_node_was_down_costs_it_what_it_had(fleet, run, settings):
    fleet.seed(secret(), name="down")
    purge(run, fleet)
    folders = ("packs", "tombstones", "namespaces", "hot")  # its own report is spared, so that only the id tells
    fleet.storage.delete(["id", "purges", *(name for it in folders for name in fleet.names("", it))])
    fleet.seed(public())
    with fleet.node("down", **settings) as node:
        assert load(node, secret()) == 0 and counts(node)["errors.shared_rolled_back"] == 1


def test_a_rollback_is_answered_once_and_for_good(folder, run):
    tier, backup = folder.folder / "shared", folder.folder / "backup"
    folder.seed(public(), name="node")
    shutil.copytree(tier, backup)
    folder.seed(secret(), name="node")
    purge(run, folder)
    shutil.rmtree(tier)
    backup.rename(tier)
    with folder.node("node") as node:
        assert (load(node, secret()), load(node, public())) == (0, 0)
        assert save(node, chain((2, 4)))
    assert tenants_on_disk(node) == [None]
    with folder.node("node") as node:
        assert (load(node, secret()), node.lookup(chain((2, 4)), local=True)) == (0, 4)
        assert not counts(node)["errors.shared_rolled_back"]


def test_processes_of_one_store_and_copies_of_its_volume_see_no_rollback(folder, run, quick_polls, monkeypatch):
    folder.seed(public(), name="node")
    shutil.copytree(folder.folder / "node", folder.folder / "copy")
    nodes = [folder.node("node") for _ in range(3)]
    for number in range(3):
        purge(run, folder, "--salt", f"tenant {number}")
    wait_for(lambda: pending(run, folder) == {str(nodes[0].path): 0})
    for node in nodes:
        node.close()
    monkeypatch.setattr("socket.gethostname", lambda: "another host")
    nodes.append(folder.node("copy"))
    assert nodes[-1].lookup(public(), local=True) == 6
    assert not any(counts(node)["errors.shared_rolled_back"] for node in nodes)


def test_status_waits_for_a_replica_that_uploads_nothing(fleet, run):
    fleet.seed(secret(), name="writer")
    with fleet.node("reader", shared_mode="read_only") as reader:
        assert load(reader, secret()) == 6
    purge(run, fleet)
    fleet.node("writer").close()
    status = ("purge", "--status", "--shared", fleet.url)
    assert not run(*status, "--wait", "10ms", code=1)["confirmed"] and pending(run, fleet)[str(reader.path)] == 1
    (restart := threading.Timer(0.1, lambda: fleet.node("reader", shared_mode="read_only").close())).start()
    assert "read-only credentials" in run(*status, "--wait", "60s", text=True).out
    restart.join()
    assert kit.entries(reader.path) == []


def test_a_store_that_is_only_read_is_pending_while_it_holds_purged_kv_or_until_it_is_forgotten(folder, run):
    folder.seed(secret(), name="holds")
    folder.seed(public(), name="clean")
    purge(run, folder)
    for name in ("holds", "clean"):
        folder.node(name, mode="read_only").close()
    status = ("purge", "--status", "--shared", folder.url)
    lagging, done = run(*status, code=1)["nodes"]
    assert (lagging["store"], len(lagging["pending"]), done["pending"]) == (str(folder.folder / "holds"), 1, [])
    assert run(*status, "--forget", lagging["id"][:8])["confirmed"]


def test_status_finds_what_an_interrupted_purge_left_however_old(folder, run):
    folder.seed(secret(), name="node")
    (name,) = folder.names()
    data = folder.read(name)
    purge(run, folder)
    folder.node("node").close()
    folder.storage.create(name, data)
    os.utime(folder.folder / "shared/kvoffload-1" / name, (0, 0))
    assert "verify --repair" in run("purge", "--status", "--shared", folder.url, code=1, text=True).out
    run("verify", "--repair", "--shared", folder.url)
    assert run("purge", "--status", "--shared", folder.url)["confirmed"]


def test_an_import_leaves_out_what_the_fleet_has_purged(fleet, run, monkeypatch):
    fleet.seed(secret(), public(), name="old")
    run("export", bundle := fleet.folder / "hot.kvb", "--store", fleet.folder / "old")
    purge(run, fleet)
    monkeypatch.setenv("KVOFFLOAD_SHARED", fleet.url)
    for more in (["--dry-run"], []):
        assert run("import", bundle, "--store", fleet.folder / "new", *more)["dropped"] == {"purged": 6}
    monkeypatch.delenv("KVOFFLOAD_SHARED")
    with kit.open_store(fleet.folder / "new") as alone:
        assert (load(alone, secret()), load(alone, public())) == (0, 6)


def test_an_import_adds_nothing_while_the_stores_tier_is_out_of_reach(folder, run):
    folder.seed(secret(), name="old")
    folder.node("new").close()
    (folder.folder / "shared").rename(folder.folder / "away")
    run("export", bundle := folder.folder / "hot.kvb", "--store", folder.folder / "old")
    assert "cannot be read" in run("import", bundle, "--store", folder.folder / "new", code=1, text=True).err
    assert kit.entries(folder.folder / "new") == []
