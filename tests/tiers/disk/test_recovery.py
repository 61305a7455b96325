"""A lost index is rebuilt behind a store that goes on serving, saving and purging."""

import errno
import os
import shutil
import subprocess
import sys
import threading

import pytest

from kvoffload.maintenance.gc import apply_gc, plan_gc
from kvoffload.settings import Settings
from kvoffload.tiers.disk import crashes, rebuild, recovery
from kvoffload.tiers.disk.tables import INDEX_VERSION, IndexState
from tests.tiers import kit
from tests.tiers.disk.test_neighbours import in_namespaces
from tests.tiers.faults import route_through_os
from tests.tiers.kit import chain, check_store, fork, join, load, open_store, run_cli, save, wait_for

PACKS, BATCH = 12, 4


def prompt(number):
    return chain((number, 2), cache_salt="acme" if number in (1, 10) else None)


def found(store):
    return [number for number in range(PACKS) if store.lookup(prompt(number))]


def state(path):
    with kit.catalog_of(path) as catalog, catalog.index.read() as tables:
        return tables.state()


@pytest.fixture
def lost(path, monkeypatch):
    """As after power loss. The first prompt was used last."""
    monkeypatch.setattr(rebuild, "PACKS_PER_CHANGE", BATCH)
    monkeypatch.setattr(recovery, "GRACE_SECONDS", 0.0)
    with open_store(path) as store:
        assert all(save(store, prompt(number)) for number in range(PACKS))
        store.touch(prompt(0))
    os.utime(path / "index/data.mdb")
    return path


@pytest.fixture
def halted(lost, monkeypatch):
    """A store whose rebuild waits after its first batch, and the event that lets it go on."""
    may_go_on, read, reads = threading.Event(), rebuild._read_entry, []

    def read_or_wait(*arguments):
        reads.append(arguments)
        assert len(reads) <= BATCH or may_go_on.wait(100)
        return read(*arguments)

    monkeypatch.setattr(rebuild, "_read_entry", read_or_wait)
    with open_store(lost) as store:
        wait_for(lambda: store.lookup(prompt(0)))
        yield store, may_go_on
        may_go_on.set()


def test_the_most_recently_used_serve_first_and_saves_go_on(halted):
    store, may_go_on = halted
    assert found(store) == [0, 9, 10, 11] and load(store, prompt(0)) == 2
    assert save(store, chain((50, 3))) and load(store, chain((50, 3))) == 3
    assert save(store, prompt(2))  # which the rebuild has yet to find
    assert "rebuild has not ended" in run_cli("doctor", "--store", store.path).stdout
    may_go_on.set()
    wait_for(lambda: not state(store.path).rebuild)
    assert found(store) == list(range(PACKS)) and len(list((store.path / "packs").iterdir())) == PACKS + 1
    check_store(store.path)


@pytest.mark.parametrize("stretches", [[(2, 1)], [(2, 1), (60, 2)]], ids=["shorter", "branch"])
def test_a_save_amid_a_rebuild_does_not_displace_a_stored_prompt_that_begins_alike(halted, stretches):
    store, may_go_on = halted
    assert save(store, alike := chain(*stretches))
    may_go_on.set()
    wait_for(lambda: not state(store.path).rebuild)
    assert (load(store, prompt(2)), load(store, alike)) == (2, 1)
    assert save(store, alike) and load(store, alike) == len(alike)
    check_store(store.path)


def test_an_evicted_pack_that_power_loss_brings_back_does_not_displace_its_successor(path, tmp_path):
    evicted, successor = chain((1, 1), (2, 1)), chain((1, 1), (3, 1))
    for folder, saved in ((tmp_path / "earlier", evicted), (path, successor)):
        with open_store(folder) as store:
            assert save(store, saved)
    shutil.copytree(tmp_path / "earlier/packs", path / "packs", dirs_exist_ok=True)
    os.utime(path / "index/data.mdb")
    with open_store(path) as store:
        assert (load(store, evicted), load(store, successor)) == (1, 2)
    check_store(path)


def test_a_command_never_reads_a_part_of_an_index_that_is_lost_again(lost, monkeypatch):
    finish, losses = recovery.Recovery.finish, [1]

    def finish_and_lose(self):
        finish(self)
        if losses and losses.pop():
            (lost / "index/data.mdb").unlink()
            self._catalog.change_partial(lambda change: None)

    monkeypatch.setattr(recovery.Recovery, "finish", finish_and_lose)
    with kit.catalog_of(lost, writable=True) as catalog:
        assert len(list(catalog.entries())) == PACKS and not losses


def test_gc_deletes_no_pack_for_lack_of_an_entry_in_an_index_that_was_lost_since_its_plan(lost):
    with kit.catalog_of(lost, writable=True) as catalog:
        with open(kit.pack_path(lost, next(catalog.entries())), "ab") as file:
            file.write(b"left by a cut that was interrupted")
        plan = plan_gc(catalog, Settings())
        assert plan.leftovers
        (lost / "index/data.mdb").unlink()
        catalog.change_partial(lambda change: None)
        apply_gc(catalog, plan)
    assert len(kit.entries(lost)) == PACKS
    with open_store(lost) as store:
        assert found(store) == list(range(PACKS))


@pytest.mark.slow
def test_a_purge_and_the_off_switch_hold_before_the_rebuild_ends(halted):
    store, may_go_on = halted
    command = [sys.executable, "-m", "kvoffload", "purge", "--salt", "acme", "--yes", "--store", store.path]
    with subprocess.Popen(command) as purge:
        wait_for(lambda: found(store) == [0, 9, 11])
        assert run_cli("config", "mode=off", "--store", store.path).returncode == 0
        wait_for(lambda: store.mode == "off")
        may_go_on.set()
    assert purge.returncode == 0
    assert [entry.header.tenant for entry in kit.entries(store.path)] == [None] * (PACKS - 2)
    assert len(list((store.path / "packs").iterdir())) == PACKS - 2


def test_a_rebuild_that_was_killed_is_taken_up_with_the_times_of_use(lost):
    def rebuild_and_die():
        add = rebuild.Rebuild._add
        rebuild.Rebuild._add = lambda *given: kit.die() if given[-1].tables.state().packs_read else add(*given)
        with kit.catalog_of(lost, writable=True) as catalog:
            catalog.is_whole()

    assert join(fork(rebuild_and_die)) == -9
    assert state(lost).packs_read == BATCH
    with open_store(lost) as store:
        wait_for(lambda: len(found(store)) == PACKS and not state(lost).rebuild)
    newest = max(kit.entries(lost), key=lambda entry: entry.stretches[0].used_at)
    assert (newest.header.root, newest.stretches[0].hits) == (prompt(0).hashes[0], 1)
    check_store(lost)


def test_closing_a_store_ends_the_process_that_rebuilds_its_index(lost, monkeypatch):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(recovery, "FEW_PACKS", 2)
    monkeypatch.setattr(recovery, "STOP_SECONDS", 60)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: children.append(start(["sleep", "60"])) or children[-1])
    with open_store(lost) as store:
        store.lookup(prompt(0))
        wait_for(lambda: children)
    assert [child.returncode for child in children] == [-9]


@pytest.mark.slow
def test_a_large_store_is_rebuilt_by_a_process_of_its_own(lost, monkeypatch):
    monkeypatch.setattr(recovery, "FEW_PACKS", 2)
    monkeypatch.setattr(rebuild, "_read_entry", None)  # so this process cannot
    with open_store(lost) as store:
        wait_for(lambda: len(found(store)) == PACKS and not state(lost).rebuild)


def test_an_index_of_a_later_release_is_left_alone_until_a_repair(path):
    with open_store(path) as store:
        save(store, prompt(0))
    with kit.catalog_of(path, writable=True) as catalog:
        catalog.change(lambda change: change.tables.set_state(IndexState(version=INDEX_VERSION + 1)))
    before = (path / "index/data.mdb").read_bytes()
    with open_store(path) as store:
        assert (found(store), save(store, prompt(2))) == ([], False)
    refused = run_cli("gc", "--store", path)
    assert refused.returncode == 1 and "verify --repair" in refused.stderr
    assert (path / "index/data.mdb").read_bytes() == before
    run_cli("verify", "--repair", "--store", path)
    with open_store(path) as store:
        assert found(store) == [0]


@pytest.mark.parametrize("small_bytes", [crashes.SMALL_INDEX_BYTES, pytest.param(0, marks=pytest.mark.slow)])
def test_the_start_after_a_crash_finds_rotten_pages_and_rebuilds(path, small_bytes, monkeypatch):
    monkeypatch.setattr(crashes, "SMALL_INDEX_BYTES", small_bytes)
    with open_store(path) as store:
        assert all(save(store, prompt(number)) for number in range(PACKS))
    with kit.catalog_of(path, writable=True) as catalog:
        with open(catalog.index.path, "r+b") as file:
            file.seek(8192)
            file.write(b"\xff" * (catalog.index.path.stat().st_size - 8192))
        with catalog.index._read_lock.held() as lock:
            catalog.index._seal(lock)  # rot changes no time
    (marker := path / "live" / "dead.open").touch()
    with open_store(path) as store:
        wait_for(lambda: not marker.exists())
        assert [load(store, prompt(number)) for number in range(PACKS)] == [2] * PACKS


def test_only_a_process_that_dies_leaves_its_mark(path):
    open_store(path).close()
    assert list(path.glob("live/*.open")) == []
    assert join(fork(lambda: (open_store(path), kit.die()))) == -9
    assert len(list(path.glob("live/*.open"))) == 1


def on_tmpfs(folder, options, script):
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {options} none "$0" && exec "$@"', folder]
    prelude = 'from tests.tiers.kit import *\npath = Path(sys.argv[1]) / "store"\n'
    subprocess.run([*mount, sys.executable, "-c", prelude + script, folder], check=True)


@in_namespaces
@pytest.mark.slow
def test_a_rebuild_on_a_full_filesystem_makes_its_own_room(tmp_path):
    script = """
with open_store(path) as store:
    assert all(save(store, chain((token, 1))) for token in range(300))
(path / "index/data.mdb").unlink()
with contextlib.suppress(OSError), open(path.parent / "other", "wb", buffering=0) as other:
    while other.write(bytes(4096)):
        pass
with open_store(path) as store:
    wait_for(lambda: sum(store.lookup(chain((token, 1))) for token in range(300)) > 150)
    assert load(store, chain((299, 1))) == 1
"""
    on_tmpfs(tmp_path, "size=8m", script)


@in_namespaces
@pytest.mark.slow
def test_eviction_answers_a_filesystem_that_is_out_of_inodes(tmp_path):
    script = """
with open_store(path) as store:
    assert all(save(store, chain((token, 1))) for token in range(400))
    assert (load(store, chain((0, 1))), load(store, chain((399, 1)))) == (0, 1)
    purge_tenant(path, "acme")  # whose tombstone needs one too
check_store(path)
"""
    on_tmpfs(tmp_path, "size=64m,nr_inodes=200", script)


def test_eviction_answers_a_quota(store, monkeypatch):
    def within_quota(descriptor, buffers, offset, write=os.pwritev):
        if kit.allocated(store.path / "packs") > 2**20:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return write(descriptor, buffers, offset)

    route_through_os(monkeypatch.setattr)
    monkeypatch.setattr(os, "pwritev", within_quota)
    assert all(save(store, chain((token, 4))) for token in range(100))
    assert (load(store, chain((0, 4))), load(store, chain((99, 4)))) == (0, 4)
    assert kit.allocated(store.path / "packs") > 2**19
