"""A store written in format 1 opens whole. A release that fails here needs a migration, not a new sample."""

import dataclasses
import shutil
from pathlib import Path

import pytest

import kvoffload as kv
from kvoffload.keys.hashing import unpack_tokens
from kvoffload.tiers.entry import entry_key
from tests.frozen import contents
from tests.tiers import kit


@pytest.fixture(params=["with its index", "without"])
def path(request, tmp_path):
    path = shutil.copytree(Path(__file__).with_name("store-1"), tmp_path / "store")
    if request.param == "without":
        shutil.rmtree(path / "index")
    return path


@pytest.mark.parametrize("mode", ["on", "read_only"])
def test_every_block_loads_bit_for_bit(path, mode):
    with kv.Store(path, mode=mode, ram_size=0) as store:
        contents.assert_all_load(store)
        assert store.lookup(contents.STALE.chain(contents.TOKENS)) == 0
        assert (store.settings.disk_size, store.settings.tenant_share) == (64 << 20, 0.5)
    if mode == "on":
        kit.check_store(path)


def test_its_records_tokens_and_counts_are_kept(path):
    with kit.catalog_of(path) as catalog:
        assert set(catalog.records.namespaces().values()) == {contents.PLAIN, contents.HYBRID, contents.STALE}
        (pin,) = catalog.records.pins.all().values()
        assert (pin.label, pin.hashes) == ("greeting", b"".join(contents.PLAIN.chain(contents.TOKENS[:8]).hashes))
        entries = list(catalog.entries())
        key = entry_key(contents.PLAIN.chain(contents.TOKENS).hashes[0], contents.PLAIN.id, 0)
        (first,) = (entry for entry in entries if entry.key == key)
        assert unpack_tokens(catalog.files.read_head(first.header.id)[1]) == contents.TOKENS
    assert {entry.header.codec for entry in entries} == {"raw", "zstd"}
    assert first.stretches[0].hits == (path / "index").exists()
    stats = kit.cli_json("stats", "--store", path)
    assert (stats["stale_blocks"], stats["counters"]["hit_tokens.disk"]) == (4, 16)


def test_its_purge_still_holds(path):
    old = dataclasses.replace(contents.purged(), computed_at=1)
    with kv.Store(path) as store:
        store.save(old, contents.bytes_of(old))
        assert not store.flush() and store.counters.snapshot()["dropped_saves.purged"] == 1
        assert store.lookup(old) == 0
