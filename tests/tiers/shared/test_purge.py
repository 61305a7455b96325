"""A purge reaches the shared tier and every node's disk, running or not."""

import dataclasses
import threading

import pytest

import kvoffload as kv
from kvoffload.keys import tenant_digest
from kvoffload.tiers.shared import records
from kvoffload.tiers.shared.folder import Folder
from kvoffload.tiers.shared.storage import SharedError
from tests.tiers import kit
from tests.tiers.kit import HYBRID, chain, load, save, wait_for
from tests.tiers.shared.fleet import counts


def secret(**more):
    return chain((1, 6), cache_salt="acme", **more)


def public():
    return chain((1, 6))


def purge(run, fleet, *selection):
    return run("purge", "--shared", fleet.url, *(selection or ("--salt", "acme")), "--yes")


def tenants_on_disk(node):
    return [entry.header.tenant for entry in kit.entries(node.path)]


def pending(run, fleet):
    status = run("purge", "--status", "--shared", fleet.url, code=None)
    return {node["store"]: len(node["pending"]) for node in status["nodes"]}


def test_a_running_node_applies_it_and_later_requests_store_anew(fleet, run, quick_polls):
    computed_before, node = secret(), fleet.node(ram_size="8MiB")
    assert save(node, computed_before) and save(node, public())
    done = purge(run, fleet)
    assert (done["blocks"], done["shared"]["packs"]) == (6, 1)
    assert [header.tenant for header in fleet.headers()] == [None]
    wait_for(lambda: pending(run, fleet) == {str(node.path): 0})
    assert tenants_on_disk(node) == [None] and len(list((node.path / "packs").iterdir())) == 1
    assert (load(node, secret()), load(node, public())) == (0, 6)
    assert not save(node, computed_before)
    assert save(node, secret())
    assert load(fleet.node(), secret()) == 6


def test_a_node_that_was_down_applies_it_before_it_serves(fleet, run):
    with fleet.node("away") as node:
        save(node, secret())
        save(node, public())
    purge(run, fleet)
    assert pending(run, fleet) == {str(node.path): 1}
    assert "0 of 1 nodes" in run("purge", "--status", "--shared", fleet.url, code=1, text=True).out
    for settings in ({"mode": "read_only"}, {"shared_mode": "read_only"}, {}):
        with fleet.node("away", **settings) as node:
            assert (node.lookup(secret()), load(node, secret()), node.lookup(public())) == (0, 0, 6)
    assert tenants_on_disk(node) == [None]
    assert pending(run, fleet) == {str(node.path): 0}


def test_a_node_that_cannot_read_the_purges_serves_only_what_is_new(folder, run, quick_polls):
    with folder.node("away") as node:
        save(node, secret())
        save(node, public())
    purge(run, folder)
    (folder.folder / "shared").rename(folder.folder / "elsewhere")
    (folder.folder / "shared").touch()
    node = folder.node("away")
    assert save(node, chain((2, 3)))
    assert [node.lookup(prompt) for prompt in (secret(), public(), chain((2, 3)))] == [0, 0, 3]
    (folder.folder / "shared").unlink()
    (folder.folder / "elsewhere").rename(folder.folder / "shared")
    wait_for(lambda: node.lookup(public(), local=True) == 6)
    assert node.lookup(secret()) == 0


def test_what_an_engine_loaded_before_the_news_came_is_not_saved_again(folder, run):
    node = folder.node()
    save(node, secret())
    purge(run, folder)
    late_request = secret()  # as the engine dates what it loads now, from a disk that has not heard yet
    node._runtime.shared._check()
    assert not save(node, late_request)
    assert folder.names() == []


def test_an_upload_that_lands_after_the_purge_is_deleted_by_its_node(folder, run, quick_polls, monkeypatch):
    node, create = folder.node(), Folder.create
    save(node, public())
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(Folder, "create", lambda *arguments: (began.set(), may_end.wait()) and create(*arguments))
    node.save(secret(), kit.kv_for(secret()))
    began.wait()
    assert purge(run, folder)["packs"] == 0
    may_end.set()
    wait_for(lambda: counts(node)["uploaded.blocks"] == 12)
    wait_for(lambda: len(folder.names()) == 1)


def test_a_node_that_hears_of_a_purge_amid_it_leaves_the_deleting_and_the_count_to_it(folder, run, monkeypatch):
    node, add = folder.node(), records.add_tombstones
    assert save(node, secret())
    node._runtime.shared._check()

    def add_and_let_the_node_apply(link, tombstones):
        add(link, tombstones)
        if threading.current_thread() is threading.main_thread():
            node._runtime.shared._check()
            wait_for(lambda: not tenants_on_disk(node))

    monkeypatch.setattr(records, "add_tombstones", add_and_let_the_node_apply)
    assert purge(run, folder)["packs"] == 1 and folder.names() == []


def test_a_purged_object_that_is_still_there_is_neither_served_nor_in_the_way(fleet, run):
    fleet.seed(secret())
    (name,) = fleet.names()
    data = fleet.read(name)
    purge(run, fleet)
    fleet.storage.create(name, data)  # as from a node that died before it heard
    node = fleet.node()
    assert (node.lookup(secret()), load(node, secret())) == (0, 0)
    assert len(run("verify", "--shared", fleet.url)["leftovers"]) == 1
    assert save(node, secret())
    assert load(fleet.node(), secret()) == 6


def test_what_a_dead_writer_left_aside_is_purged_too(folder, run):
    folder.seed(secret(), public())
    for name, header in zip(folder.names(), folder.headers(), strict=True):
        folder.storage.replace(f"incoming/{('a' if header.tenant else 'b') * 32}", folder.read(name)[:-100])
    purge(run, folder)
    assert folder.names("", "incoming") == ["incoming/" + "b" * 32]


def test_a_store_that_was_only_warmed_remembers_its_tier(folder, run):
    folder.seed(secret())
    run("warm", "--from-shared", "--shared", folder.url, "--store", folder.folder / "new")
    done = run("purge", "--store", folder.folder / "new", "--salt", "acme", "--yes")
    assert (done["blocks"], done["shared"]["blocks"]) == (6, 6)


def test_a_damaged_hot_list_cannot_hide_warmed_blocks_from_a_purge(folder, run):
    prompt = chain((1, 9), ns=kit.namespace(parts=[kit.part(window=2)]))
    with folder.node() as node:
        assert save(node, prompt, start=7)
    (name,) = folder.names("", "hot")
    folder.flip(name, folder.read(name).index(prompt.hashes[0]))
    run("warm", "--from-shared", "--shared", folder.url, "--store", folder.folder / "new")
    assert {entry.header.root for entry in kit.entries(folder.folder / "new")} == {prompt.hashes[0]}


def test_a_store_remembers_its_tier_so_that_a_purge_there_reaches_the_fleet(folder, run):
    folder.seed(chain((2, 4), cache_salt="acme", ns=kit.namespace(weights="cd")))  # of a model version it never ran
    with folder.node() as node:
        save(node, secret())
    plan = run("purge", "--store", node.path, "--model", "test", "--dry-run")
    assert (plan["blocks"], plan["shared"]["blocks"], len(folder.names())) == (6, 10, 2)
    done = run("purge", "--store", node.path, "--model", "test", text=True, stdin=b"y\n")
    assert "In the shared tier: 10 blocks" in done.out and "In the shared tier: 10 blocks" in done.err
    assert (folder.names(), kit.entries(node.path)) == ([], [])


def test_with_the_tier_out_of_reach_the_store_is_purged_and_the_command_fails(folder, run):
    with folder.node() as node:
        save(node, secret())
    (folder.folder / "shared").rename(folder.folder / "elsewhere")
    assert "left out" in run("purge", "--store", node.path, "--salt", "acme", "--yes", code=1, text=True).err
    assert kit.entries(node.path) == []


@pytest.mark.parametrize("selection", [("--tokens", "1,1,1,1"), ("--tenant", tenant_digest("acme")[:8])])
def test_prompts_and_short_ids_are_resolved_in_the_tier(folder, run, selection):
    folder.seed(secret(), public(), chain((1, 6), lora=kv.Lora("sql", "cd")), chain((2, 6)))
    assert purge(run, folder, *selection)["packs"] == (2 if "--tokens" in selection else 1)


def test_no_key_of_a_purged_prompt_stays_in_marks_or_hot_lists(folder, run):
    gone = secret(ns=HYBRID)
    folder.seed(gone, chain((1, 6), ns=HYBRID))

    def traces():
        files = kit.snapshot(folder.folder / "shared").items()
        return [path for path, (_, data) in files if gone.hashes[0] in (data or b"")]

    assert {path.suffix for path in traces()} == {".pack", ".mark", ""}
    purge(run, folder)
    assert traces() == []
    assert folder.node().lookup(chain((1, 7), ns=HYBRID)) == 6


def test_a_purge_by_origin_takes_what_was_built_on_it_everywhere(folder, run):
    with folder.node("away") as node:
        save(node, dataclasses.replace(chain((1, 4)), origin="rehome"))
        save(node, chain((1, 9)), start=4)
    assert purge(run, folder, "--origin", "rehome")["blocks"] == 9
    folder.node("away").close()
    assert kit.entries(node.path) == []


def test_what_a_node_built_on_a_purged_origin_before_the_news_came_is_taken_back(folder, run):
    node = folder.node()
    assert save(node, dataclasses.replace(chain((1, 4)), origin="rehome"))
    kit.wait_for(lambda: folder.names(".json", "nodes"))
    purge(run, folder, "--origin", "rehome")
    save(node, chain((1, 9)), start=4)
    node._runtime.shared._check()
    wait_for(lambda: pending(run, folder) == {str(node.path): 0})
    assert folder.names() == []


def test_a_head_that_is_computed_anew_amid_a_purge_by_origin_does_not_hide_its_tail(folder, run, monkeypatch):
    with folder.node() as node:
        assert save(node, dataclasses.replace(chain((1, 4)), origin="rehome")) and save(node, chain((1, 9)), start=4)
    add = records.add_tombstones
    monkeypatch.setattr(records, "add_tombstones", lambda *given: (add(*given), folder.seed(chain((1, 4)))))
    purge(run, folder, "--origin", "rehome")
    folder.seed(chain((1, 4)))
    assert folder.node().lookup(chain((1, 9))) == 4


def test_an_interrupted_purge_by_origin_is_completed_by_the_next(folder, run, monkeypatch):
    with folder.node() as node:
        assert save(node, dataclasses.replace(chain((1, 4)), origin="rehome"))
        assert save(node, chain((1, 6)), start=4) and save(node, chain((1, 9)), start=6)
    delete = Folder.delete

    def delete_one_and_fail(self, names):
        delete(self, names[:1])
        raise SharedError("the mount is gone")

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "delete", delete_one_and_fail)
        run("purge", "--shared", folder.url, "--origin", "rehome", "--yes", code=1, text=True)
    assert purge(run, folder, "--origin", "rehome")["packs"] == 2
    assert folder.names() == []


def test_nodes_put_back_a_tombstone_that_has_expired(folder, run):
    with folder.node("away") as node:
        save(node, secret())
    purge(run, folder)
    folder.node("present").close()
    folder.storage.delete(folder.names(".json", "tombstones"))
    folder.node("present").close()
    assert folder.node("away").lookup(secret()) == 0


def test_a_damaged_tombstone_bars_all_that_is_older(folder, run):
    folder.seed(secret(), public())
    purge(run, folder)
    folder.flip(folder.names(".json", "tombstones")[0], 25)
    assert folder.node().lookup(public()) == 0
    assert len(run("verify", "--shared", folder.url, code=1)["damage"]) == 1
    run("verify", "--shared", folder.url, "--repair")
    assert run("verify", "--shared", folder.url)["damage"] == []
    assert [found["match"] for found in run("ls", "tombstones", "--shared", folder.url)] == [{}]
