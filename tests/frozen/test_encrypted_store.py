"""A store and a bundle in format 2 open whole. A release that fails here needs a migration, not new samples.

They were written once, by `python -m tests.frozen.test_encrypted_store DIR`, under keys that protect nothing.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import kvoffload as kv
from kvoffload.inspection.tree import Span, kept_tokens
from tests.frozen import contents
from tests.tiers import kit
from tests.tiers.encryption.support import NEW, OLD, VARIABLE, key_file

HERE = Path(__file__).parent
KEY_IDS = {"aa8be22c6a62f233", "1bb4d67b4ed08512"}


@pytest.fixture(autouse=True)
def _keys(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(key_file(tmp_path, NEW, OLD)))


@pytest.mark.parametrize("has_index", [True, False])
def test_every_block_and_token_of_the_store_loads_bit_for_bit(tmp_path, has_index):
    path = shutil.copytree(HERE / "store-2", tmp_path / "store")
    if not has_index:
        shutil.rmtree(path / "index")
    with kv.Store(path, ram_size=0) as store:
        contents.assert_all_load(store)
    kit.check_store(path)
    with kit.catalog_of(path) as catalog:
        headers = [entry.header for entry in catalog.entries()]
        first = next(
            it
            for it in headers
            if it.hashes == b"".join(contents.PLAIN.chain(contents.TOKENS).hashes) and it.namespace == contents.PLAIN.id
        )
        assert kept_tokens(catalog, [Span(first, 0, 4)]) == contents.TOKENS
    assert {it.key_id for it in headers} == KEY_IDS and {it.codec for it in headers} == {"raw", "zstd"}


@pytest.mark.slow
def test_the_bundle_imports(tmp_path):
    kit.cli_json("import", HERE / "bundle-2.kvb", "--store", tmp_path / "store")
    with kv.Store(tmp_path / "store", ram_size=0) as store:
        contents.assert_all_load(store)


def test_the_shared_tiers_objects_are_found(tmp_path):
    tier = shutil.copytree(HERE / "shared-2", tmp_path / "tier")
    with kv.Store(tmp_path / "store", shared=f"file://{tier}", ram_size=0) as store:
        contents.assert_all_load(store)


def write(folder, scratch):
    for number, (chain, compression) in enumerate(contents.served()):
        os.environ[VARIABLE] = str(key_file(scratch, *((NEW, OLD) if number % 2 else (OLD, NEW))))
        settings = {"keep_tokens": True, "compression": compression, "shared": f"file://{folder}/shared-2"}
        with kv.Store(folder / "store-2", **settings) as store:
            for part in range(len(chain.namespace.parts)):
                store.save(chain, contents.bytes_of(chain, part), part=part)
    kit.cli_json("export", folder / "bundle-2.kvb", "--store", folder / "store-2")
    (folder / "store-2/shared.json").unlink()  # these two name the machine
    shutil.rmtree(folder / "shared-2/kvoffload-1/nodes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]).absolute(), scratch)
