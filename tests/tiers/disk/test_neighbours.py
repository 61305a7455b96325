"""Other processes, users, containers and mounts beside a live store."""

import contextlib
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import kvoffload as kv
from kvoffload.cli.app import build_app
from kvoffload.client.store import Store  # noqa: F401  (imported before any child gives up its rights)
from tests.tiers import kit
from tests.tiers.kit import chain, check_store, cli_json, fork, join, load, open_store, save

ENGINE, OPERATOR, STRANGER, GROUP = 43210, 43211, 43212, 43000
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="changing users needs root")


def can_unshare():
    return shutil.which("unshare") and not subprocess.run(["unshare", "-rmpf", "true"], capture_output=True).returncode


in_namespaces = pytest.mark.skipif(not can_unshare(), reason="this machine does not allow `unshare`")


@pytest.fixture
def volume():
    """As Kubernetes mounts one: owned by root, writable by a group, with lost+found."""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 0, GROUP)
        os.chmod(folder, 0o2775)
        (Path(folder) / "lost+found").mkdir(mode=0o700)
        yield Path(folder)


def as_user(uid, function, groups=(GROUP,)):
    # The interpreter may lie where only root can read, so whatever is imported on demand is imported now.
    import encodings.utf_8_sig  # noqa: F401

    import lmdb.verify  # noqa: F401

    import kvoffload.maintenance.verify  # noqa: F401

    def become():
        os.setgroups(groups)
        os.setgid(uid)
        os.setuid(uid)
        os.umask(0o077)
        os.environ["HOME"] = "/proc"
        with pytest.raises(KeyError):
            pwd.getpwuid(uid)
        function()

    assert join(fork(become)) == 0


def fill(path, token, blocks=40, **settings):
    with open_store(path, **settings) as store:
        assert save(store, chain((token, blocks)))
        assert load(store, chain((token, blocks))) == blocks


@as_root
def test_users_of_one_group_share_a_fresh_volume_and_nobody_else_reads_it(volume):
    apps = {verb: build_app(verb) for verb in ("gc", "verify")}

    def operate():
        for command in (["verify"], ["gc", "--max-size", "300KiB"], ["verify", "--repair"]):
            assert not apps[command[0]]([*command, "--store", str(volume)], standalone_mode=False)

    def pry():
        with pytest.raises(kv.StoreError, match="Permission denied"):
            open_store(volume)

    with contextlib.redirect_stdout(None):
        apps["gc"](["gc", "--help"], standalone_mode=False)
    as_user(ENGINE, lambda: fill(volume, 1, disk_size="1MiB"))
    as_user(OPERATOR, operate)
    assert 0 < sum(entry.blocks for entry in kit.entries(volume)) < 40
    as_user(OPERATOR, lambda: fill(volume, 2))
    as_user(ENGINE, lambda: [fill(volume, token) for token in (3, 4, 5)])
    as_user(STRANGER, pry, groups=())
    assert kit.allocated(volume) < 1.1 * 2**20
    check_store(volume)


@as_root
@pytest.mark.parametrize("mode", [0o700, 0o777], ids=["private", "emptyDir"])
def test_root_leaves_nothing_that_the_engine_cannot_evict(volume, mode):
    os.chown(volume, ENGINE if mode == 0o700 else 0, 0)
    os.chmod(volume, mode)
    as_user(ENGINE, lambda: fill(volume, 1, disk_size="1MiB"), groups=())
    fill(volume, 2, disk_size="2MiB")
    roots = set((volume / "packs").iterdir())
    cli_json("verify", "--repair", "--store", volume)
    as_user(ENGINE, lambda: [fill(volume, token, 100) for token in (3, 4, 5)], groups=())
    assert not roots & set((volume / "packs").iterdir())
    check_store(volume)


@as_root
def test_a_volume_that_cannot_be_written_is_named(volume):
    def refused():
        with pytest.raises(kv.StoreError, match=r"cannot create a store at .*Permission denied"):
            open_store(volume)

    as_user(STRANGER, refused, groups=())


@in_namespaces
@pytest.mark.slow
def test_commands_from_another_container_work_on_a_live_store(path):
    stop, saved = threading.Event(), []

    def serve(store):
        while not stop.wait(0.01):
            prompt = chain((1, 5), (len(saved) + 2, 20))
            saved.append(save(store, prompt))
            load(store, prompt)

    with open_store(path, disk_size="4MiB") as store:
        save(store, chain((1, 200)))
        engine = threading.Thread(target=serve, args=(store,))
        engine.start()
        try:
            container = ["unshare", "--map-root-user", "--pid", "--fork"]
            assert cli_json("verify", "--store", path, prefix=container)["packs"] > 0
            assert cli_json("gc", "--max-size", "1MiB", "--store", path, prefix=container)["blocks"] > 0
            assert cli_json("verify", "--repair", "--store", path, prefix=container)["damage"] == []
        finally:
            stop.set()
            engine.join()
        assert saved and all(saved)
        assert "miss.damaged" not in store.counters.snapshot()
    check_store(path)


@in_namespaces
@pytest.mark.slow
@pytest.mark.parametrize("index", ["sound", "lost"])
def test_a_read_only_mount_serves_and_verifies(path, index):
    fill(path, 1)
    if index == "lost":
        (path / "index" / "data.mdb").unlink()
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"',
        str(path),
    ]
    script = (
        "from tests.tiers.kit import *; store = open_store(sys.argv[1], disk_size='1GiB')\n"
        "print(store.mode, load(store, chain((1, 40))), save(store, chain((2, 1))))"
    )
    served = subprocess.run([*mount, sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (served.stdout.split(), "read-only" in served.stderr) == (["read_only", "40", "False"], True)
    assert cli_json("verify", "--store", path, prefix=mount, exit_code=int(index == "lost"))["blocks_read"] == 40
    refused = kit.run_cli("gc", "--store", path, prefix=mount)
    assert refused.returncode == 1 and "read-only mount" in refused.stderr


@in_namespaces
@pytest.mark.slow
def test_a_filesystem_that_really_fills_up_drops_saves_and_gc_still_works(tmp_path):
    script = """
from tests.tiers.kit import *
path = Path(sys.argv[1]) / "store"
with open_store(path) as store:
    assert save(store, chain((1, 100)))
    with contextlib.suppress(OSError), open(path.parent / "other", "wb", buffering=0) as other:
        while other.write(bytes(4096)):
            pass
    assert not save(store, chain((2, 200)))
    assert store.counters.snapshot()["dropped_saves.disk_full"] == 1
    assert load(store, chain((1, 100))) == 100
    cli_json("gc", "--max-size", "0", "--store", path)
    assert save(store, chain((3, 20))) and load(store, chain((3, 20))) == 20
check_store(path)
"""
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=3m none "$0" && exec "$@"', tmp_path]
    subprocess.run([*mount, sys.executable, "-c", script, tmp_path], check=True)


def test_a_store_works_on_both_sides_of_a_fork(path):
    with open_store(path, ram_size="1MiB") as store:
        save(store, chain((1, 8)))

        def child():
            assert load(store, chain((1, 8))) == 8
            assert save(store, chain((2, 8)))
            fill(path, 3)
            store.close()

        assert join(fork(child)) == 0
        assert save(store, chain((4, 8)))
        assert [load(store, chain((token, 8))) for token in (1, 2, 3, 4)] == [8] * 4
    check_store(path)


def test_readers_that_always_overlap_do_not_starve_a_writer(store):
    stop = threading.Event()

    def read():
        with kit.catalog_of(store.path) as catalog:
            while not stop.is_set():
                catalog.read(lambda tables: stop.wait(0.02))

    save(store, chain((1, 1)))
    readers = [threading.Thread(target=read) for _ in range(4)]
    for reader in readers:
        reader.start()
        stop.wait(0.005)
    try:
        assert all(save(store, chain((token, 4))) for token in range(2, 8))
    finally:
        stop.set()
        for reader in readers:
            reader.join()


def test_a_process_with_little_address_space_hits_and_leaves_the_index_alone(path):
    fill(path, 1)
    index = (path / "index" / "data.mdb").stat().st_ino
    script = "from tests.tiers.kit import *; assert load(open_store(sys.argv[1]), chain((1, 40))) == 40"
    subprocess.run(["sh", "-c", 'ulimit -v 8000000 && exec "$@"', "sh", sys.executable, "-c", script, path], check=True)
    assert (path / "index" / "data.mdb").stat().st_ino == index


def test_two_stores_in_one_process_see_each_other(path):
    with open_store(path) as first:
        with open_store(path) as second:
            save(first, chain((1, 8)))
            save(second, chain((1, 12)))
        assert load(first, chain((1, 12))) == 12


def test_replicas_that_race_to_create_and_fill_a_store_hold_each_block_once(path):
    def replica(number):
        with open_store(path, disk_size="1GiB") as store:
            for token in range(10):
                for end in range(3 + number, 40, 3 + number):
                    store.save(prompt := chain((token, end)), kit.kv_for(prompt))
                assert save(store, chain((token, 40)))
                assert load(store, chain((token, 40))) == 40

    assert [join(pid) for pid in [fork(replica, number) for number in range(4)]] == [0] * 4
    assert sum(entry.blocks for entry in kit.entries(path)) == 400
    check_store(path)
