"""A neighbour that is stopped, holds a lock or forks stops nobody else."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading

import pytest

from kvoffload.tiers.disk import index
from tests.release import release_paths
from tests.tiers import kit
from tests.tiers.kit import chain, check_store, fork, join, load, open_store, run_cli, save, wait_for

STOP_IN_A_SNAPSHOT = """
import os, pathlib, signal, sys
from kvoffload.tiers.opening import open_existing
catalog = open_existing(pathlib.Path(sys.argv[1]), writable=False)
count = lambda tables: sum(entry.blocks for entry in tables.entries())
print(catalog.read(lambda tables: os.kill(os.getpid(), signal.SIGSTOP) or count(tables)), catalog.read(count))
"""


@contextlib.contextmanager
def locked(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def python(code, *arguments, is_release=False):
    environment = os.environ | ({"PYTHONPATH": os.pathsep.join(release_paths())} if is_release else {})
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("is_release", [False, True])
def test_a_reader_that_is_stopped_in_its_snapshot_ends_neither_hits_nor_saves(path, is_release, monkeypatch):
    monkeypatch.setattr(index, "_READER_SECONDS", 2.0)
    with open_store(path, load_timeout=1) as store:
        save(store, chain((1, 8)))
        reader = python(STOP_IN_A_SNAPSHOT, path, is_release=is_release)
        try:
            os.waitpid(reader.pid, os.WUNTRACED)
            store.save(chain((2, 8)), kit.kv_for(chain((2, 8))))
            while not store.lookup(chain((2, 8))):
                assert load(store, chain((1, 8))) == 8
                assert not any(name.startswith("dropped") for name in store.counters.snapshot())
            assert all(save(store, chain((token, 8))) for token in range(3, 9))
        finally:
            reader.send_signal(signal.SIGCONT)
        assert reader.communicate()[0].split() == ["8", "64"]
    check_store(path)


def test_a_short_wait_that_failed_does_not_cut_a_saves_own_wait_short(store):
    save(store, chain((2, 8)))
    with locked(store.path / "write.lock"):
        with pytest.raises(kit.kv.StoreError):
            store._runtime.catalog.change(lambda change: None, timeout=0.05)
        store.save(chain((1, 8)), kit.kv_for(chain((1, 8))))
        assert not store.flush(timeout=1)
    assert store.flush()
    assert load(store, chain((1, 8))) == 8


def test_the_off_switch_and_a_new_size_need_no_lock(store):
    save(store, chain((1, 8)))
    with locked(store.path / "write.lock"), locked(store.path):
        open_store(store.path, disk_size="50GiB").close(0)
        assert run_cli("config", "mode=off", "--store", store.path).returncode == 0
        wait_for(lambda: store.mode == "off")
    assert store.settings.disk_size == 50 << 30


def test_a_child_that_is_forked_amid_saves_and_lookups_can_use_the_store(store):
    def child():
        signal.alarm(30)
        assert load(store, chain((1, 8))) == 8

    def look_up():
        while not done.is_set():
            store.lookup(chain((1, 8)))

    save(store, chain((1, 8)))
    done, thread = threading.Event(), threading.Thread(target=look_up)
    thread.start()
    try:
        for token in range(2, 40):
            store.save(chain((token, 1)), kit.kv_for(chain((token, 1))))
            assert join(fork(child)) == 0
    finally:
        done.set()
        thread.join()


def test_the_release_and_the_present_code_share_a_store_its_settings_and_its_index(path):
    code = """
import sys, time, numpy as np, kvoffload as kv
assert "a5c7182" in kv.__file__
ns = kv.Namespace("test", "ab", 4, (8192,), "uint8")
with kv.Store(sys.argv[1], ram_size=0, staging_size="16MiB", min_free=0) as store:
    store.save(ns.chain([2] * 4), np.zeros((1, 8192), np.uint8))
    print(store.flush(), store.lookup(ns.chain([1] * 32)), flush=True)
    deadline = time.monotonic() + 60
    while store.mode != "off" and time.monotonic() < deadline:
        time.sleep(0.05)
    print(store.mode)
"""
    with open_store(path) as store:
        save(store, chain((1, 8)))
    inode = (path / "index/data.mdb").stat().st_ino
    assert run_cli("config", "audit=5%", "load=always", "--store", path).returncode == 0
    release = python(code, path, is_release=True)
    assert release.stdout.readline().split() == ["True", "8"]
    with open_store(path) as store:
        assert (store.settings.audit, store.settings.load, store.lookup(chain((2, 1)))) == (0.05, "always", 1)
    run_cli("config", "mode=off", "audit=0", "--store", path)
    assert release.communicate()[0].split() == ["off"]
    assert (path / "index/data.mdb").stat().st_ino == inode
