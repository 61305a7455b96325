import errno
import fcntl
import os
import stat

import numpy as np
import pytest
import torch

import kvoffload as kv
from kvoffload import settings
from kvoffload.tiers.disk import layout
from kvoffload.units import parse_duration, parse_size
from tests.tiers import kit
from tests.tiers.faults import route_through_os
from tests.tiers.kit import BLOCK_BYTES, chain, load, open_store, save, wait_for


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        (torch.zeros(2, BLOCK_BYTES), "dtype float32"),
        (torch.zeros(3, BLOCK_BYTES, dtype=torch.uint8), r"shape \(3, 8192\)"),
        (np.zeros((2, 2, BLOCK_BYTES // 2), np.uint8), "shape"),
        (bytearray(5), "5 bytes"),
        ([1, 2], "not list"),
    ],
)
def test_wrong_blocks_are_refused_and_nothing_changes(store, blocks, cause):
    for call in (store.save, store.load):
        with pytest.raises(kv.InputError, match=cause):
            call(chain((1, 2)), blocks)
    assert store.flush()
    assert list((store.path / "packs").iterdir()) == []


@pytest.mark.parametrize(
    "out", [bytes(2 * BLOCK_BYTES), torch.zeros(1, BLOCK_BYTES, dtype=torch.uint8).expand(2, -1)], ids=type
)
def test_a_destination_that_cannot_be_written_is_refused(store, out):
    with pytest.raises(kv.InputError, match="cannot be written"):
        store.load(chain((1, 2)), out)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"disk_size": "10 parsecs"}, "disk_size: '10 parsecs' is not a size"),
        ({"disk_size": 200}, "counts bytes"),
        ({"ram_size": -1}, "ram_size"),
        ({"ram_size": 0.5}, "ram_size: 0.5 is not a size"),
        ({"ram_size": 20}, "ram_size: 20 is less than .* without a unit"),
        ({"ram_size": "20480"}, "ram_size: '20480' is less than"),
        ({"ram_size": True}, "ram_size"),
        ({"disk_szie": "1GiB"}, "did you mean 'disk_size'"),
        ({"mode": "rw"}, "on, read_only, off"),
        ({"load_timeout": 0}, "longer than zero"),
        ({"load_timeout": float("nan")}, "not a duration"),
        ({"tenant_share": 25}, "25%"),
        ({"keep_tokens": "maybe"}, "neither true nor false"),
    ],
)
def test_a_bad_setting_is_named_and_creates_nothing(path, given, cause):
    with pytest.raises(kv.InputError, match=cause):
        kv.Store(path, **given)
    assert not path.exists()


def test_sizes_and_durations_as_people_write_them():
    sizes = {"200GiB": 200 << 30, "1.5 tb": 15 * 10**11, "8Gi": 8 << 30, "10G": 10**10, " 4096 ": 4096, 1e6: 10**6}
    assert {text: parse_size(text) for text in sizes} == sizes
    assert [parse_duration(text) for text in ("500ms", "90", "7d", "2 hours")] == [0.5, 90, 604800, 7200]


def test_a_file_or_somebody_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    before = kit.snapshot(tmp_path)
    for target, cause in (
        (tmp_path, "thesis.txt"),
        (tmp_path / "thesis.txt", "is a file"),
        (tmp_path / "thesis.txt/x", "is a file"),
    ):
        with pytest.raises(kv.InputError, match=cause):
            kv.Store(target, disk_size="1GiB")
    assert kit.snapshot(tmp_path) == before


def test_fingerprints_remembered_before_the_first_start_do_not_make_a_folder_foreign(path):
    (path / "fingerprints").mkdir(parents=True)
    with open_store(path) as store:
        assert save(store, chain((1, 2)))


def test_a_newer_format_is_refused_and_left_untouched(path):
    with open_store(path) as store:
        save(store, chain((1, 2)))
    (path / "kvoffload-format-1").rename(path / "kvoffload-format-3")
    before = kit.snapshot(path)
    with pytest.raises(kv.StoreError, match=r"format 3.*upgrade"):
        open_store(path, disk_size="1GiB")
    assert kit.snapshot(path) == before


def test_a_network_filesystem_is_refused(path, monkeypatch):
    table = path.with_name("mountinfo")
    table.write_text(f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:50 / {path.parent} rw shared:1 - nfs4 host:/x rw\n")
    monkeypatch.setattr("kvoffload.tiers.disk.mounts.MOUNT_TABLE", table)
    with pytest.raises(kv.StoreError, match=r"network filesystem \(nfs4\).*local disk"):
        open_store(path)
    assert not path.exists()


def test_a_store_that_we_create_is_private(store):
    save(store, chain((1, 2)))
    assert {stat.S_IMODE(p.stat().st_mode) for p in kit.snapshot(store.path)} == {0o700, 0o600}


def test_arguments_beat_variables_which_beat_the_file_but_the_strictest_mode_wins(path, monkeypatch):
    path.mkdir()
    (path / "kvoffload.toml").write_text('ram_size = "1MiB"\nload_timeout = 1\nttl = 1\nmode = "read_only"\n')
    for name, value in {"STORE": str(path), "RAM_SIZE": "2MiB", "LOAD_TIMEOUT": "2", "SERVICE_HOST": "x"}.items():
        monkeypatch.setenv(f"KVOFFLOAD_{name}", value)
    found = settings.resolve({"ram_size": "3MiB", "mode": "on"})
    assert (found.ram_size, found.load_timeout, found.ttl, found.mode) == (3 << 20, 2, 1, "read_only")
    monkeypatch.setenv("KVOFFLOAD_DISKSIZE", "1GiB")
    with pytest.raises(kv.InputError, match=r"KVOFFLOAD_DISKSIZE.*did you mean 'disk_size'"):
        kv.Store()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_last_size_given_is_remembered_and_comments_stay(path, encoding):
    path.mkdir()
    (path / "kvoffload.toml").write_bytes('# ours\r\ndisk_size = "3GiB"\r\nttl = "1d"\r\n'.encode(encoding))
    with open_store(path) as first:
        assert first.settings.disk_size == 3 << 30
        open_store(path, disk_size="4GiB").close()
        wait_for(lambda: first.settings.disk_size == 4 << 30)
    open_store(path, disk_size="2GiB").close()
    assert (path / "kvoffload.toml").read_text() == '# ours\ndisk_size = "2GiB"\nttl = "1d"\n'


def test_a_live_store_follows_its_mode_and_outlasts_a_broken_file(store):
    save(store, chain((1, 2)))
    for mode, hits in (("off", 0), ("read_only", 2)):
        (store.path / "kvoffload.toml").write_text(f'mode = "{mode}"')
        wait_for(lambda: store.mode == mode)  # noqa: B023
        assert (load(store, chain((1, 2))), save(store, chain((2, 2)))) == (hits, False)
    (store.path / "kvoffload.toml").write_text("mode = ")
    wait_for(lambda: store.counters.snapshot()["errors.settings"])
    assert store.mode == "read_only"


def test_read_only_mode_serves_and_changes_nothing(path):
    with open_store(path) as store:
        save(store, chain((1, 2)))
    before = kit.snapshot(path)
    with open_store(path, mode="read_only", disk_size="1MiB") as store:
        assert (load(store, chain((1, 2))), save(store, chain((2, 2)))) == (2, False)
    assert kit.snapshot(path) == before


@pytest.mark.parametrize("refused_at", ["open", "transfer"])
def test_a_filesystem_without_direct_io_works(store, monkeypatch, refused_at):
    refusals = []

    def refusing(real, is_direct):
        def call(descriptor, *arguments):
            if is_direct(descriptor, *arguments):
                refusals.append(real)
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(descriptor, *arguments)

        return call

    route_through_os(monkeypatch.setattr)
    if refused_at == "open":
        monkeypatch.setattr("kvoffload.native._releasing_gil", None)  # C's own call is out of reach
        monkeypatch.setattr(
            fcntl, "fcntl", refusing(fcntl.fcntl, lambda _, *rest: rest == (fcntl.F_SETFL, os.O_DIRECT))
        )
    else:
        for name in ("preadv", "pwritev"):
            monkeypatch.setattr(
                os, name, refusing(getattr(os, name), lambda d, *_: fcntl.fcntl(d, fcntl.F_GETFL) & os.O_DIRECT)
            )
    assert save(store, chain((1, 4)))
    assert load(store, chain((1, 4))) == 4
    assert refusals


def test_a_closed_store_says_so(store):
    store.close()
    with pytest.raises(kv.StoreError, match="closed"):
        store.lookup(chain((1, 2)))


@pytest.mark.parametrize(
    "text",
    [
        "disk_size = " + "9" * 4000,
        "ttl = " + "[" * 2000,
        "a" + ".a" * 20000 + " = 1",
        f'tenant_share = "{"1" * 4000}x"',
    ],
    ids=["digits", "brackets", "dots", "share"],
)
def test_an_absurd_settings_file_is_refused_by_name(path, text):
    path.mkdir()
    (path / settings.SETTINGS_FILE).write_text(text)
    with pytest.raises(kv.InputError, match=settings.SETTINGS_FILE):
        open_store(path)


def test_the_second_settings_file_counts_until_a_writer_merges_it(path):
    open_store(path).close()
    first, second = path / settings.SETTINGS_FILE, path / settings.SECOND_SETTINGS_FILE
    first.write_text('# ours\neviction = "lru"')
    second.write_text('audit = "5%"\neviction = "auto"\nsave_generated = false\nmode = "off"\nunheard_of = 1')
    expected = {"audit": 0.05, "eviction": "lru", "save_generated": False}
    open_store(path, mode="read_only").close()
    assert second.exists() and settings.file_values(path) == expected
    open_store(path).close()
    assert not second.exists() and settings.file_values(path) == expected
    assert first.read_text().startswith("# ours\n")


def test_a_linked_settings_file_is_not_replaced_by_a_merge(path, tmp_path):
    path.mkdir()
    (deployed := tmp_path / "deployed.toml").write_text('ttl = "1s"')
    (path / settings.SETTINGS_FILE).symlink_to(deployed)
    (path / settings.SECOND_SETTINGS_FILE).write_text('audit = "5%"')
    open_store(path).close()
    deployed.write_text('ttl = "2s"')
    assert settings.file_values(path) == {"audit": 0.05, "ttl": 2}


@pytest.mark.parametrize("kind", ["gpfs", "wekafs", "virtiofs", "9p"])
def test_a_filesystem_that_is_not_known_to_be_local_gets_a_warning(path, kind, monkeypatch, caplog):
    monkeypatch.setattr(layout, "filesystem_type", lambda path: kind)
    with open_store(path) as store:
        assert save(store, chain((1, 1)))
    assert f"{kind} is not known to be a local filesystem" in caplog.text


def test_another_caches_folder_is_pointed_to_migrate(tmp_path):
    (tmp_path / "model@1@0@abc@bfloat16.pt").touch()
    with pytest.raises(kv.InputError, match=f"kvoffload migrate scan {tmp_path}"):
        open_store(tmp_path)
