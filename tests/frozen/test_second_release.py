"""A plain store, a shared tier and a bundle that release 135d414 wrote open whole.

They were written once, by `python -m tests.frozen.test_second_release DIR`, which runs that release.
"""

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import kvoffload as kv
from kvoffload.maintenance.bundling import import_bundle
from tests.frozen import contents
from tests.release import LATEST, run_release
from tests.rig.environment import ROOT
from tests.tiers import kit

SAMPLES = Path(__file__).with_name(LATEST)
PINS = {"greeting": (8, False), "for a century": (12, True)}  # their tokens, and whether they expire
SAVE = """
import sys
import kvoffload as kv
sys.path.insert(0, sys.argv[1])
from tests.frozen.contents import bytes_of, purged, served
assert sys.argv[2] in kv.__file__
for chain, compression in [*served(), (purged(), "off")]:
    with kv.Store(sys.argv[3], shared=sys.argv[4], disk_size="64MiB", compression=compression) as store:
        for part in range(len(chain.namespace.parts)):
            store.save(chain, bytes_of(chain, part), part=part)
"""


def assert_pins_are_kept(path):
    with kit.catalog_of(path) as catalog:
        found = {it.label: (it.hashes, it.expires_at is not None) for it in catalog.records.pins.all().values()}
    assert found == {
        label: (b"".join(contents.PLAIN.chain(contents.TOKENS[:tokens]).hashes), expires)
        for label, (tokens, expires) in PINS.items()
    }


def assert_the_purge_holds(store):
    old = dataclasses.replace(contents.purged(), computed_at=1)
    store.save(old, contents.bytes_of(old))
    assert not store.flush() and store.counters.snapshot()["dropped_saves.purged"] == 1
    assert store.lookup(old) == 0


@pytest.mark.parametrize("mode", ["on", "read_only"])
def test_the_store_keeps_its_blocks_settings_pins_and_purge(tmp_path, mode):
    path = shutil.copytree(SAMPLES / "store", tmp_path / "store")
    with kv.Store(path, mode=mode, ram_size=0) as store:
        contents.assert_all_load(store)
        if mode == "on":
            assert_the_purge_holds(store)
            kit.check_store(path)
    assert (path / "kvoffload-newer.toml").exists() == (mode == "read_only")
    with kv.Store(path, mode=mode, ram_size=0) as store:
        now = store.settings
    assert (now.disk_size, now.tenant_share, now.audit, now.disk_writes_per_day) == (64 << 20, 0.5, 0.05, 1 << 40)
    assert_pins_are_kept(path)


def test_the_shared_tier_serves_its_blocks_and_passes_on_its_purge(tmp_path):
    tier = shutil.copytree(SAMPLES / "shared", tmp_path / "tier")
    with kv.Store(tmp_path / "store", shared=f"file://{tier}", ram_size=0) as store:
        contents.assert_all_load(store)
        kit.wait_for(lambda: list((tmp_path / "store/tombstones").glob("*.json")))
        assert_the_purge_holds(store)


def test_the_bundle_brings_its_blocks_and_pins(tmp_path):
    with (SAMPLES / "bundle.kvb").open("rb") as stream:
        assert import_bundle(tmp_path, stream, "bundle").dropped == {}
    with kv.Store(tmp_path, ram_size=0) as store:
        contents.assert_all_load(store)
    assert_pins_are_kept(tmp_path)


def write(folder, scratch):
    def command(*words):
        run_release(LATEST, "-m", "kvoffload", *words, "--store", scratch / "store")

    url = f"file://{scratch}/shared"
    (scratch / "shared").mkdir()
    run_release(LATEST, "-c", SAVE, ROOT, LATEST, scratch / "store", url)
    command("config", "tenant_share=50%", "audit=5%", "disk_writes_per_day=1TiB")
    for label, (tokens, expires) in PINS.items():
        prefix = ["--tokens", ",".join(map(str, contents.TOKENS[:tokens])), "--namespace", contents.PLAIN.id]
        command("pin", *prefix, "--label", label, *(["--for", "36500d"] if expires else []))
    command("purge", "--salt", "departed", "--shared", url, "--yes")
    command("export", scratch / "bundle.kvb")
    shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("shared.json", "nodes"))  # they name the machine


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]), Path(scratch))
