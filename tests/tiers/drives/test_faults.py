"""A drive that is unmounted, hangs, fails or belongs to another store costs its own packs, and only meanwhile."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from kvoffload.tiers.disk import mounts
from kvoffload.tiers.records import Tombstone
from tests.tiers import kit
from tests.tiers.disk.test_neighbours import in_namespaces
from tests.tiers.drives.support import LONG, await_state, is_on, packs_on, save_in_packs, write_in_one_group
from tests.tiers.faults import before_each_change, route_through_os
from tests.tiers.kit import chain, check_store, load, open_store, wait_for

OTHER = chain((2, 30))


def intercept(monkeypatch, drive, name, fault):
    """Call `fault` before each such system call that goes to this drive."""
    real = getattr(os, name)

    def call(place, *more, **named):
        if is_on(drive, named.get("dir_fd") or place):
            fault()
        return real(place, *more, **named)

    route_through_os(monkeypatch.setattr)
    monkeypatch.setattr(os, name, call)


def fail_with(code):
    def fail():
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def filled(path, bays):
    with open_store(path, drives=bays.paths) as store:
        assert save_in_packs(store, LONG)
    return bays


@pytest.mark.usefixtures("routines")
def test_an_unmounted_drives_packs_miss_and_return_and_its_mount_point_stays_empty(path, filled, caplog):
    gap = filled.first_block_on(2, path)
    with open_store(path) as store:
        filled.unmount(2)
        assert load(store, LONG) == gap > 0  # perhaps before the store has noticed
        assert store.lookup(LONG) == gap
        assert save_in_packs(store, OTHER) and load(store, OTHER) == 30
        wait_for(lambda: f"the drive {filled[2]} is not mounted" in caplog.text)
        filled.mount(2)
        wait_for(lambda: store.lookup(LONG) == 32)
        assert (load(store, LONG), filled.counts()) == (32, [9, 9, 4, 9])
        assert "errors.damaged_packs" not in store.counters.snapshot()
    check_store(path)


def test_a_prompt_that_is_saved_again_writes_only_what_the_lost_drive_had(path, filled):
    filled.unmount(1)
    with open_store(path) as store:
        assert save_in_packs(store, LONG) and load(store, LONG) == 32
        assert store.counters.snapshot()["saved.blocks"] == 8
        filled.mount(1)
        wait_for(lambda: not packs_on(filled[1]))
        assert load(store, LONG) == 32
    check_store(path)


def test_with_all_drives_away_nothing_is_saved_and_nothing_goes_to_the_stores_folder(path, filled):
    for number in range(4):
        filled.unmount(number)
    with open_store(path) as store:
        assert (store.lookup(LONG), kit.save(store, OTHER)) == (0, False)
        assert store.counters.snapshot()["dropped_saves.no_drive"] == 1
    assert not [it for folder in (path / "packs", *filled.paths) for it in folder.iterdir()]


@pytest.mark.parametrize("welcomed_by", ["service", "gc"])
def test_a_drive_that_a_rebuild_missed_is_indexed_when_it_returns(path, filled, cli, welcomed_by):
    gap = filled.first_block_on(3, path)
    filled.unmount(3)
    (path / "index/data.mdb").unlink()
    with open_store(path) as store:
        assert load(store, LONG) == gap
        if welcomed_by == "service":
            filled.mount(3)
            wait_for(lambda: store.lookup(LONG) == 32)
    if welcomed_by == "gc":
        assert cli.json("gc")["bytes"] == 0  # although the packs after the gaps hang on nothing
        filled.mount(3)
        assert cli.json("verify")["leftovers"] == []
        assert cli.json("gc")["bytes"] == 0
    with open_store(path) as store:
        assert load(store, LONG) == 32
    check_store(path)


def test_drives_that_are_mounted_in_each_others_places_are_found(path, filled):
    filled.unmount(0)
    filled[1].rename(filled[0])
    filled[1].mkdir()
    with open_store(path) as store:
        await_state(store, filled[0], "ok")
        await_state(store, filled[1], "missing")
    with open_store(path) as store:
        assert save_in_packs(store, OTHER) and not list(filled[1].iterdir())
        assert store._runtime.catalog.drives.removed() == []
        filled.unmounted(0).rename(filled[1])
        wait_for(lambda: store.lookup(LONG) == 32)
        assert load(store, LONG) == 32 and store._runtime.catalog.drives.removed() == []


@pytest.mark.parametrize("call", ["pwritev", "rename", "unlink", "statvfs"])
@pytest.mark.usefixtures("routines")
def test_saves_go_on_without_a_drive_that_hangs_and_it_is_tidy_afterwards(path, filled, monkeypatch, call):
    awake = threading.Event()
    monkeypatch.setattr("kvoffload.tiers.disk.watchdog.HUNG_SECONDS", 1.5)
    with open_store(path, disk_size="1MiB") as store:
        intercept(monkeypatch, filled[1], call, lambda: awake.wait(60))
        try:
            for token in range(2, 5):
                assert save_in_packs(store, last := chain((token, 30)))
            await_state(store, filled[1], "hung")
            assert save_in_packs(store, last) and load(store, last) == 30
        finally:
            awake.set()
        await_state(store, filled[1], "ok")
        wait_for(lambda: not [*path.glob("drives/*.postponed"), *filled[1].glob("*/incoming/*")])
    check_store(path, orphans=True)


@pytest.mark.parametrize("load_timeout", [30, 0.2])
def test_loads_go_on_without_a_drive_whose_reads_hang(path, filled, monkeypatch, load_timeout):
    awake, gap = threading.Event(), filled.first_block_on(3, path)
    monkeypatch.setattr("kvoffload.tiers.disk.watchdog.HUNG_SECONDS", 1.5)
    with open_store(path, load_timeout=load_timeout) as store:
        intercept(monkeypatch, filled[3], "preadv", lambda: awake.wait(60))
        try:
            assert load(store, LONG) <= gap
            await_state(store, filled[3], "hung")
            assert store.lookup(LONG) == gap and save_in_packs(store, OTHER) and store.lookup(OTHER) == 30
        finally:
            awake.set()
        wait_for(lambda: load(store, LONG) == 32)
    check_store(path)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.EROFS])
def test_a_write_that_one_drive_refuses_goes_to_another(path, filled, monkeypatch, code):
    with open_store(path) as store:
        intercept(monkeypatch, filled[0], "pwritev", fail_with(code))
        write_in_one_group(monkeypatch)
        assert save_in_packs(store, OTHER)
        assert (load(store, OTHER), load(store, LONG), filled.counts()[0]) == (30, 32, 4)
    check_store(path)


def test_a_dead_device_is_not_taken_for_damage_but_one_bad_pack_is(path, filled, monkeypatch):
    gap = filled.first_block_on(1, path)
    with open_store(path) as store:
        with monkeypatch.context() as patch:
            for name in ("preadv", "pread"):
                intercept(patch, filled[1], name, fail_with(errno.EIO))
            assert load(store, LONG) == gap
            await_state(store, filled[1], "failing")
        wait_for(lambda: load(store, LONG) == 32)
        for pack in packs_on(filled[1]):
            kit.flip(pack, 4096)
        assert load(store, LONG) == gap and store.counters.snapshot()["errors.damaged_packs"]
        assert save_in_packs(store, LONG) and load(store, LONG) == 32


def test_two_stores_on_the_same_drives_leave_each_other_alone(path, filled, cli, tmp_path):
    with open_store(tmp_path / "second", drives=filled.paths) as second:
        assert second.lookup(LONG) == 0 and save_in_packs(second, OTHER)
        cli("verify", "--repair")
        cli("purge", "--model", "test", "--yes")
        assert load(second, OTHER) == 30 and sum(filled.counts()) == 15


def test_a_copy_of_a_store_leaves_the_drives_alone_until_it_is_told_that_it_was_moved(path, filled, cli, tmp_path):
    shutil.copytree(path, copy := tmp_path / "copy")
    before = [kit.snapshot(it) for it in filled.paths]
    with open_store(copy) as store:
        assert (store.lookup(LONG), kit.save(store, OTHER)) == (0, False)
        cli.bare("gc", "--store", copy, "--max-size", "0")
        assert "the original is gone, rm " in cli.bare("doctor", "--store", copy).out
        assert [kit.snapshot(it) for it in filled.paths] == before
        for drive in filled.paths:
            next(drive.glob("*/owner")).unlink()
        wait_for(lambda: store.lookup(LONG) == 32)
        assert load(store, LONG) == 32


def test_a_damaged_record_and_a_deleted_folder_are_made_again(path, filled):
    next(path.glob("drives/*.json")).write_text("{")
    next(filled[0].glob("*/incoming")).rmdir()
    with open_store(path) as store:
        assert load(store, LONG) == 32 and save_in_packs(store, chain((2, 32)))
    assert filled.counts() == [8] * 4 and all(str(filled[0].parent) in it.read_text() for it in path.glob("drives/*"))


def test_a_new_drive_that_fstab_names_is_not_used_before_it_is_mounted(path, bays, tmp_path, monkeypatch, caplog):
    (fstab := tmp_path / "fstab").write_text(f"# drives\nUUID=1\t{bays[1]}  xfs defaults,nofail 0 2\n")
    monkeypatch.setattr(mounts, "FSTAB", fstab)
    with open_store(path, drives=[bays[0] / "kv", bays[1] / "kv"]) as store:
        assert save_in_packs(store, LONG) and load(store, LONG) == 32
    assert not list(bays[1].iterdir()) and "nothing is mounted there" in caplog.text


@pytest.mark.slow
def test_a_writer_that_is_killed_at_any_change_leaves_the_drives_sound(path, tmp_path):
    def replace_packs(change, prompt):
        with open_store(path) as store:
            store._runtime._closing.set()  # so that housekeeping does not move the count
            countdown = iter(range(change, -1, -1))
            before_each_change(setattr, lambda: None if next(countdown, 0) else kit.die())
            assert save_in_packs(store, prompt)
            os._exit(0)

    def save_and_bar(prompt):
        """Its two packs are then replaced by a save: each drive gains one and loses one."""
        with open_store(path, drives=[tmp_path / "a", tmp_path / "b"]) as store:
            assert save_in_packs(store, prompt) and load(store, prompt) == 4
        with kit.catalog_of(path, writable=True) as catalog:
            catalog.records.tombstones.add(Tombstone({"root": prompt.hashes[0].hex()}, time.time_ns()))

    for change in range(40):
        save_and_bar(chain((1, 4)))
        check_store(path, orphans=True)
        if kit.join(kit.fork(replace_packs, change, chain((1, 4)))) == 0:
            break
    assert 6 < change < 39


@in_namespaces
@pytest.mark.slow
def test_real_mounts_that_go_come_back_turn_read_only_and_are_replaced(tmp_path):
    script = """
from tests.tiers.drives.support import *
from tests.tiers.kit import *
import kvoffload.service.core
kvoffload.service.core._SECONDS_BETWEEN_REFRESHES = 0.02
root = Path(sys.argv[1])
bays, kept = Bays(root / "mnt", 3), root / "kept"
mount = lambda *words: subprocess.run(["mount", *words], check=True)
unmount = lambda point: subprocess.run(["umount", "--lazy", point], check=True)
kept.mkdir()
for point in bays.paths:
    mount("-t", "tmpfs", "-o", "size=1m", "drive", point)
mount("--bind", bays[1], kept)
with open_store(root / "store", drives=[it / "kv" for it in bays.paths], eviction="lru") as store:
    assert save_in_packs(store, LONG)
    unmount(bays[1])
    await_state(store, bays[1] / "kv", "missing")
    assert save_in_packs(store, chain((2, 8))) and load(store, LONG) == 2 and not list(bays[1].iterdir())
    mount("--bind", kept, bays[1])
    wait_for(lambda: load(store, LONG) == 32)

    mount("-o", "remount,bind,ro", bays[1])
    assert save_in_packs(store, chain((3, 8))) and load(store, LONG) == 32
    for token in range(4, 12):  # more than the others hold
        assert save_in_packs(store, last := chain((token, 32)))
    assert (load(store, last), store.lookup(LONG), len(packs_on(kept / "kv")) >= 5) == (32, 0, True)
    mount("-o", "remount,bind,rw", bays[1])
    wait_for(lambda: not packs_on(kept / "kv"))

    unmount(bays[2])
    mount("-t", "tmpfs", "-o", "size=1m", "blank", bays[2])
    await_state(store, bays[2] / "kv", "ok")
    wait_for(store._runtime.catalog.drives.removed)
    assert save_in_packs(store, last) and load(store, last) == 32 and packs_on(bays[2] / "kv")
(removal,) = cli_json("gc", "--store", root / "store")["removed_drives"]
assert (removal["is_present"], removal["left_packs"]) == (False, 0)
"""
    done = subprocess.run(["unshare", "-rm", sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
