"""The setting `drives` as people type it, and the commands on a store that has drives."""

import dataclasses
import errno
import os
import re
from pathlib import Path

import pytest

from kvoffload import settings
from kvoffload.errors import InputError
from kvoffload.inspection.evidence import Evidence
from kvoffload.tiers.tier import RamRuns
from tests.docs.pages import examples
from tests.rig.service import NodeService
from tests.service.node import Worker
from tests.tiers import kit
from tests.tiers.drives.support import LONG, packs_on, save_in_packs
from tests.tiers.drives.test_faults import fail_with, intercept
from tests.tiers.kit import chain, check_store, entries, load, open_store, wait_for

SALTED = chain((2, 32), cache_salt="departed")


@pytest.fixture
def filled(path, bays, monkeypatch):
    monkeypatch.setattr("kvoffload.inspection.disk_speed._MOST_BYTES", 1 << 20)
    with open_store(path, drives=bays.paths) as store:
        assert save_in_packs(store, LONG, SALTED)
    return bays


@pytest.fixture
def key_file(tmp_path):
    (file := tmp_path / "keys").write_text(os.urandom(32).hex())
    file.chmod(0o600)
    return file


def listing(*paths):
    return "drives=" + ",".join(map(str, paths))


@pytest.mark.parametrize(
    "typed",
    [
        ["/mnt/a", "/mnt/b c"],
        (Path("/mnt/a"), "/mnt/b c/"),
        "/mnt/a,/mnt/b c",
        " /mnt/a , /mnt/b c/,",
        '["/mnt/a", "/mnt/b c"]',
        "['/mnt/a','/mnt/b c']",
        "[/mnt/a, /mnt/b c]",
        '"/mnt/a,/mnt/b c"',
        "/mnt/a\r\n/mnt/b c\n",
    ],
)
def test_the_forms_of_a_list(typed):
    assert settings.parse_values({"drives": typed})["drives"] == (Path("/mnt/a"), Path("/mnt/b c"))


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        *((it, "looks like several folders") for it in ("/a /b", "/a:/b", "/a; /b", ["/a,/b"])),
        *((it, "is a pattern") for it in ("/mnt/nvme*", "/mnt/nvme{0,1}", "/mnt/nvme[0-3]", "$DISKS/kv")),
        *((it, "not an absolute path") for it in ("/mnt/nvme0,1", "4", "nvme0", ["./kv"])),
        *((it, "is not a list") for it in (4, True, {"/a": "1TB"})),
        ("/a,/a/", "listed twice"),
        ("s3://bucket/kv", "a URL is not a local folder"),
        ("/mnt/\u200bnvme0", "cannot be seen"),
        ([f"/{number}{'x' * 200}" for number in range(30)], "longer than"),
    ],
)
def test_slips_are_refused_by_their_cause(typed, cause):
    with pytest.raises(InputError, match=f"drives: .*{cause}"):
        settings.parse_values({"drives": typed})


def test_a_list_over_several_lines_is_edited_whole(path, store, bays, cli):
    (path / "kvoffload.toml").write_text(f'drives = [\n  "{bays[0]}",  # first\n  "{bays[1]}",\n]\nttl = "1d"\n')
    cli("config", f"drives={bays[2]}", f"drives={bays[3]}")  # as a shell expands drives=/mnt/nvme{2,3}
    assert (path / "kvoffload.toml").read_text() == f'drives = ["{bays[2]}", "{bays[3]}"]\nttl = "1d"\n'
    assert cli.json("config", "drives")["drives"]["value"] == [str(bays[2]), str(bays[3])]


def test_config_refuses_what_cannot_be_a_drive_and_changes_nothing(path, store, bays, cli):
    (bays[1] / "file").touch()
    causes = {
        bays[1] / "file": "is not a folder",
        bays[1] / "a/b": "does not exist",
        path / "packs": "inside the store",
    }
    for bad, cause in causes.items():
        assert cause in cli.refusal("config", listing(bays[0], bad))
    assert "commas and no spaces" in cli.refusal("config", f"drives={bays[0]}", bays[1])
    assert not (path / "kvoffload.toml").exists() and not list(bays[0].iterdir())


def test_serve_takes_the_flag_twice_and_its_engines_hit_from_the_drives(path, bays, caplog):
    prompt, once_more = chain((1, 8)), ["sh", "-c", f'exec "$@" --drives {bays[2]}', "sh"]
    with NodeService(path, prefix=once_more, drives=f"{bays[0]},{bays[1]}", ram_size=0) as service:
        assert f"on the drives {bays[0]} {bays[1]} {bays[2]}," in service.log
        with Worker(path, drives=[str(bays[3])]) as worker:
            worker.save(prompt)
            wait_for(lambda: worker.probe(prompt) == 8 and entries(path))
            assert (worker.load(prompt), worker.tiers, bays.counts()) == (8, {"disk": 8}, [1, 0, 0, 0])
        assert "leaves this engine's drives aside" in caplog.text
        bays.unmount(2)
        wait_for(lambda: f'drive="{bays[2]}"}} 0' in service.get("/metrics"), 10)


def test_an_engine_gives_its_drives_to_the_service_that_it_starts(path, bays):
    with Worker(path, drives=list(map(str, bays.paths))) as worker:
        worker.save(LONG)
    with open_store(path) as store:
        assert load(store, LONG) == 32 and sum(bays.counts()) == len(entries(path)) > 0


def test_stats_verify_doctor_and_explain_name_a_drive_that_is_away(path, filled, cli):
    assert cli.json("verify")["packs_read"] == 32 and cli.json("doctor")["ok"]
    filled.unmount(1)
    drives = cli.json("stats")["drives"]
    assert [(it["state"], it["packs"]) for it in drives] == [("ok", 8), ("missing", 8), ("ok", 8), ("ok", 8)]
    assert {it["disk_bytes"] for it in drives} == {sum(it.stat().st_size for it in packs_on(filled[0]))}
    assert re.search(rf"{filled[1]} +missing +8 ", cli("stats").out)
    assert f'drive="{filled[1]}"}} 0' in cli("stats", "--prometheus").out
    found = cli.json("verify", "--repair", code=1)
    assert (found["packs_read"], found["damage"], found["away_drives"]) == (24, [], [str(filled[1])])
    (failed,) = [it for it in cli.json("doctor", code=1)["checks"] if it["status"] == "failed"]
    assert f"{filled[1]} is not mounted" in failed["finding"]
    assert cli.json("gc")["bytes"] == 0
    with kit.catalog_of(path) as catalog:
        evidence, ram = Evidence(catalog, 0), RamRuns([[]])
        assert [it.kind for it in evidence.reasons(LONG, [], evidence.hit(LONG, ram), ram)] == ["drive_away"]
    filled.mount(1)
    with open_store(path) as store:
        assert load(store, LONG) == load(store, SALTED) == 32


def test_verify_finds_damage_and_gc_finds_leftovers_on_a_drive(filled, cli):
    kit.flip(pack := packs_on(filled[2])[0], 4096)
    (left := next(filled[3].glob("*/incoming")) / pack.name).write_bytes(b"torn")
    assert [it["path"] for it in cli.json("verify", code=1)["damage"]] == [str(pack)]
    assert "leftovers" in cli.json("gc")["reasons"] and not left.exists()
    cli("verify", "--repair")
    assert not pack.exists()


@pytest.mark.parametrize("index_is_lost", ["never", "before", "after"])
def test_a_purge_holds_for_a_drive_that_was_away(path, filled, cli, index_is_lost):
    filled.unmount(0)
    if index_is_lost == "before":
        (path / "index/data.mdb").unlink()
    done = cli("purge", "--salt", "departed", "--yes", code=1)
    assert f"the drive {filled[0]} is away" in done.err and filled.counts() == [0, 4, 4, 4]
    if index_is_lost == "after":
        (path / "index/data.mdb").unlink()
    filled.mount(0)
    with open_store(path) as store:
        assert store.lookup(SALTED) == 0
        wait_for(lambda: filled.counts() == [4] * 4 and not list(path.glob("drives/*.postponed")))
        assert (store.lookup(SALTED), load(store, LONG)) == (0, 32)
    check_store(path)


@pytest.mark.parametrize("away", [0, 1], ids=["the origin's", "the descendant's"])
@pytest.mark.parametrize("index_is_lost", ["before", "after"])
def test_what_was_computed_on_a_purged_origin_does_not_return_with_a_drive(path, bays, cli, index_is_lost, away):
    prompt = chain((1, 4))
    with open_store(path, drives=bays.paths[:2]) as store:
        assert kit.save(store, dataclasses.replace(chain((1, 2)), origin="import"))
        assert kit.save(store, prompt, start=2) and bays.counts() == [1, 1, 0, 0]
    bays.unmount(away)
    if index_is_lost == "before":
        (path / "index/data.mdb").unlink()
    cli("purge", "--origin", "import", "--yes", code=1)
    (path / "index/data.mdb").unlink()
    bays.mount(away)
    with open_store(path) as store:
        assert kit.save(store, chain((1, 2))) and store.lookup(prompt) == 2
    assert len(entries(path)) == 1


def test_a_removed_drive_serves_until_gc_has_moved_its_packs(path, filled, cli):
    assert "kvoffload gc` moves" in cli("config", listing(*filled.paths[:2])).err
    with open_store(path) as store:
        assert save_in_packs(store, chain((3, 4))) and load(store, LONG) == 32 and filled.counts() == [9, 9, 8, 8]
        assert [it["moved_packs"] for it in cli.json("gc", "--dry-run")["removed_drives"]] == [8, 8]
        assert filled.counts() == [9, 9, 8, 8]
        assert cli("gc").out.count("Moved 8 packs") == 2
        assert load(store, LONG) == load(store, SALTED) == 32 and filled.counts() == [17, 17, 0, 0]
    assert not list(filled[3].iterdir()) and len(cli.json("stats")["drives"]) == 2
    cli("config", "--unset", "drives")
    cli("gc")
    with open_store(path) as store:
        assert load(store, LONG) == 32 and len(list((path / "packs").iterdir())) == 34
    check_store(path)


def test_packs_stay_on_a_removed_drive_if_their_new_one_refuses_them(path, filled, cli, monkeypatch):
    cli("config", listing(*filled.paths[:3]))
    with monkeypatch.context() as patch:
        intercept(patch, filled[0], "rename", fail_with(errno.EACCES))
        cli("gc", code=1)
    with open_store(path) as store:
        assert load(store, LONG) == load(store, SALTED) == 32
    cli("gc")
    assert (sum(filled.counts()), filled.counts()[3]) == (32, 0)


def test_gc_forgets_a_removed_drive_that_is_away_and_doctor_names_its_folder_if_it_returns(path, filled, cli):
    filled.unmount(3)
    cli("config", listing(*filled.paths[:3]))
    assert cli.json("gc")["reasons"]["drive_removed"]["packs"] == 8
    filled.mount(3)
    cli("config", listing(*filled.paths))
    assert [it["packs"] for it in cli.json("stats")["drives"]] == [8, 8, 8, 0]
    assert "neither uses nor purges" in cli("doctor").out
    check_store(path, orphans=True)


def test_encryption_covers_all_drives_and_one_that_was_away_later(path, filled, cli, key_file, monkeypatch):
    monkeypatch.setenv("KVOFFLOAD_ENCRYPTION_KEY_FILE", str(key_file))
    filled.unmount(2)
    report = cli.json("migrate", "encrypt")
    assert (report["packs"], report["skipped"]) == (24, {"drive_away": 8})
    filled.mount(2)
    assert cli.json("migrate", "encrypt")["packs"] == 8
    with open_store(path) as store:
        assert save_in_packs(store, later := chain((3, 32))) and load(store, LONG) == load(store, later) == 32
    stored = b"".join(pack.read_bytes() for drive in filled.paths for pack in packs_on(drive))
    assert filled.counts() == [12] * 4
    assert not any(block[:64].tobytes() in stored for prompt in (LONG, later) for block in kit.kv_for(prompt))
    cli("config", listing(*filled.paths[:3]))
    with monkeypatch.context() as patch:
        patch.delenv("KVOFFLOAD_ENCRYPTION_KEY_FILE")
        assert "still has 12 packs" in cli("gc", code=1).err
    cli("gc")
    with open_store(path) as store:
        assert load(store, later) == 32 and filled.counts() == [16, 16, 16, 0]


def test_a_bundle_goes_from_some_drives_to_others(path, filled, cli, tmp_path, monkeypatch):
    cli("export", bundle := tmp_path / "all.kvb")
    monkeypatch.setenv("KVOFFLOAD_DRIVES", f"{tmp_path}/a,{tmp_path}/b")
    assert cli.bare("import", bundle, "--store", tmp_path / "second").code == 0
    monkeypatch.delenv("KVOFFLOAD_DRIVES")
    with open_store(tmp_path / "second") as second:
        assert load(second, LONG) == 32 and packs_on(tmp_path / "a") and packs_on(tmp_path / "b")
    gap = min(
        it.header.depth for it in entries(path) if not it.header.tenant and it.header.id in str(packs_on(filled[3]))
    )
    filled.unmount(3)
    cli("export", partial := tmp_path / "some.kvb")
    assert cli.bare("import", partial, "--store", tmp_path / "third").code == 0
    with open_store(tmp_path / "third") as third:
        assert load(third, LONG) == gap


def test_the_manuals_commands_add_four_drives_and_remove_one(path, bays, store, cli, monkeypatch):
    monkeypatch.setattr("kvoffload.inspection.disk_speed._MOST_BYTES", 1 << 20)
    add, remove = examples("docs/drives.md", "sh", {"/var/cache/kv": path, "/mnt": bays[0].parent})
    assert [cli.bare(*line.split()[1:]).code for line in add.splitlines()] == [0, 0, 0]
    wait_for(lambda: len(store._runtime.catalog.drives.writable()) == 4)
    assert save_in_packs(store, LONG) and bays.counts() == [4] * 4
    assert [cli.bare(*line.split()[1:]).code for line in remove.splitlines()] == [0, 0]
    assert load(store, LONG) == 32 and bays.counts()[3] == 0
