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


def test_a_reader_that_is_stopped_in_its_snapshot_ends_neither_hits_nor_saves(path, monkeypatch):
    monkeypatch.setattr(index, "_READER_SECONDS", 2.0)
    with open_store(path, load_timeout=1) as store:
        save(store, chain((1, 8)))
        reader = subprocess.Popen([sys.executable, "-c", STOP_IN_A_SNAPSHOT, path], stdout=subprocess.PIPE, text=True)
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
        open_store(store.path, disk_size="150GiB").close(0)
        assert run_cli("config", "mode=off", "--store", store.path).returncode == 0
        wait_for(lambda: store.mode == "off")
    assert store.settings.disk_size == 150 << 30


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
