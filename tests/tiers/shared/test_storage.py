"""What the tier needs from each kind of storage, and what `doctor` says of it."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvoffload as kv
from kvoffload.settings import resolve
from tests.tiers import kit
from tests.tiers.kit import chain, load

NAME = "packs/some/object"
OPERATIONS = {"shared_create", "shared_read", "shared_list", "shared_delete"}


@pytest.fixture
def fleet(storage):
    return storage


def doctor(run, url, code=0):
    return {check["name"]: check for check in run("doctor", "--shared", url, code=code)["checks"]}


def failures(checks):
    """The remedy of each check that failed."""
    return {name: check["remedy"] for name, check in checks.items() if check["status"] == "failed"}


@pytest.mark.parametrize("size", [0, 1, 16384, 16385, 3_000_001])
def test_any_range_of_an_object_is_read(fleet, size):
    data = os.urandom(size)
    assert fleet.storage.read(NAME, 0, 9) is None
    assert fleet.storage.create(NAME, data)
    for start, stop in ((0, 1), (0, 2**25), (1, 16384), (16383, 16385), (278_000, 2_500_000), (size, size + 5)):
        found = fleet.storage.read(NAME, start, stop)
        assert (bytes(found.data), found.object_bytes) == (data[start:stop], size)


@pytest.mark.parametrize("size", [9, 2_000_000])
def test_one_of_racing_writers_creates_an_object(fleet, size):
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda number: fleet.storage.create(NAME, bytes([number]) * size), range(4)))
    assert won.count(True) == 1
    assert fleet.read(NAME) == bytes([won.index(True)]) * size
    assert list(fleet.storage.list("incoming")) == []


@pytest.mark.parametrize("name", [NAME, "tombstones/a.json"])
def test_replacing_listing_and_deleting(fleet, name):
    folder, began = name.partition("/")[0], time.time()
    for other in (f"{folder}/kept", f"{folder}-not/listed"):
        fleet.storage.replace(other, b"x")
    fleet.storage.replace(name, bytes(2_000_000))
    fleet.storage.replace(name, b"short")
    listed = {item.name: item for item in fleet.storage.list(folder)}
    assert {name: item.size for name, item in listed.items()} == {name: 5, f"{folder}/kept": 1}
    assert began - 2 <= listed[name].created_at <= time.time() + 2
    fleet.storage.delete([f"{folder}/never-there", name, f"{folder}/nor-this"])
    fleet.storage.delete([name])
    assert [item.name for item in fleet.storage.list(folder)] == [f"{folder}/kept"]


def test_every_character_that_a_prefix_may_have(served, fleet_at):
    fleet = fleet_at(f"{served.url}/a=b+c!d_.-e", dict(os.environ))
    fleet.seed(chain((1, 4)))
    assert load(fleet.node(), chain((1, 4))) == 4
    fleet.storage.delete(names := fleet.names())
    assert len(names) == 1 and fleet.names() == []


def test_doctor_tries_each_operation_and_leaves_nothing_behind(fleet, run):
    fleet.seed(chain((1, 4)))
    assert {name: check["status"] for name, check in doctor(run, fleet.url).items()} == dict.fromkeys(OPERATIONS, "ok")
    assert list(fleet.storage.list("incoming")) == []


def test_doctor_checks_a_stores_tier_and_writes_nothing_for_a_read_only_node(folder, run, monkeypatch):
    monkeypatch.setattr("kvoffload.inspection.disk_speed._MOST_BYTES", 4 << 20)
    folder.seed(chain((1, 4)))
    store = folder.folder / "node0"
    assert {check["name"] for check in run("doctor", "--store", store)["checks"]} > OPERATIONS
    monkeypatch.setenv("KVOFFLOAD_SHARED_MODE", "read_only")
    before = kit.snapshot(folder.folder / "shared")
    assert doctor(run, folder.url).keys() == {"shared_read", "shared_list"}
    assert kit.snapshot(folder.folder / "shared") == before
    assert doctor(run, f"{folder.url}-new")["shared"]["status"] == "warning"


@pytest.mark.parametrize(
    "url",
    ["s3://id:hunter2@bucket/kv", "s3://bucket/kv?secret=hunter2", "https://hunter2", "/hunter2", "file://hunter2/kv",
     "s3://", "s3://bucket//hunter2", "s3://bucket/../hunter2", "s3://bucket/hunter2 x", 7, "az://c/kv?sig=hunter2",
     "gs://hunter2@bucket", "valkey://:hunter2@host/kv", "rediss://user:hunter2@host:6379/0", "valkey://host:hunter2",
     "valkey://host/kv?password=hunter2", "valkey://host:0", "valkey://host:65536", "valkey://a:1,b:2/hunter2",
     "valkey://host/{hunter2}", "valkey://host/hunter2*", "valkey:///hunter2", "redis://host:6379/0",
     "valkey://[:::]:1"],
)  # fmt: skip
def test_a_bad_url_is_refused_and_not_echoed(tmp_path, url):
    with pytest.raises(kv.InputError, match="shared: ") as refusal:
        kv.Store(tmp_path / "store", shared=url)
    assert "hunter2" not in str(refusal.value)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("given", "spelled"),
    [
        ("S3://bucket/a/b/", "s3://bucket/a/b"),
        (" s3://bucket ", "s3://bucket"),
        ("file:///mnt//kv/", "file:///mnt/kv"),
        ("AZ://container/kv/", "az://container/kv"),
        ("gs://bucket/", "gs://bucket"),
        ("redis://Cache.internal/kv/", "valkey://cache.internal:6379/kv"),
        ("rediss://cache:6380", "valkeys://cache:6380"),
        ("valkeys://[::1]:7000/a/2", "valkeys://[::1]:7000/a/2"),
    ],
)
def test_urls_have_one_spelling(given, spelled):
    assert resolve({"shared": given}).shared == spelled


@pytest.mark.parametrize(
    ("url", "extra"), [("s3://b", "s3"), ("az://c", "azure"), ("gs://b", "gcs"), ("redis://127.0.0.1:1", "valkey")]
)
def test_without_its_client_the_remedy_is_named(tmp_path, monkeypatch, url, extra):
    for module in (extra, "bucket", "valkey_client"):
        monkeypatch.delitem(sys.modules, f"kvoffload.tiers.shared.{module}", raising=False)
    for client in ("obstore.exceptions", "glide_sync"):
        monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(kv.InputError, match=rf"kvoffload\[{extra}\]"):
        kv.Store(tmp_path, shared=url)
