"""A bundle of format 1 imports whole in every release. It was written once, by `write`, and is never written again."""

from pathlib import Path

import kvoffload as kv
from kvoffload.keys.hashing import unpack_tokens
from kvoffload.maintenance.bundling import import_bundle
from tests.frozen.contents import HYBRID, PLAIN, TOKENS, bytes_of
from tests.tiers import kit

BUNDLE = Path(__file__).with_name("frozen-1.kvb")


def chains():
    """The second leaves the first's pack midway."""
    return [
        PLAIN.chain(TOKENS),
        PLAIN.chain([*TOKENS[:8], *range(8)]),
        PLAIN.chain(TOKENS, lora=kv.Lora("sql", "ad"), cache_salt="acme"),
        HYBRID.chain(TOKENS[:8]),
    ]


def write(folder):
    with kv.Store(folder, keep_tokens=True) as store:
        for chain in chains():
            for part in range(len(chain.namespace.parts)):
                store.save(chain, bytes_of(chain, part), part=part)
    (folder / "kvoffload.toml").write_text('compression = "zstd"\n')
    kit.cli_json("export", BUNDLE, "--store", folder)


def test_every_block_arrives_bit_for_bit_with_its_labels(tmp_path):
    (tmp_path / "kvoffload.toml").write_text("keep_tokens = true\n")
    with BUNDLE.open("rb") as stream:
        report = import_bundle(tmp_path, stream, BUNDLE.name)
    assert (report.blocks, report.dropped) == (12, {})
    with kit.open_store(tmp_path) as store:
        for chain in chains():
            for part in range(len(chain.namespace.parts)):
                out = bytearray(len(bytes_of(chain, part)))
                assert store.load(chain, out, part=part) == len(chain) and out == bytes_of(chain, part)
    kit.check_store(tmp_path)
    plain, _, salted, _ = chains()
    headers = {
        entry.header.hash_at(0): entry.header for entry in kit.entries(tmp_path) if entry.header.dtype == "bfloat16"
    }
    assert (headers[salted.hashes[0]].tenant, headers[salted.hashes[0]].adapter) == (salted.tenant, "sql")
    with kit.catalog_of(tmp_path) as catalog:
        assert unpack_tokens(catalog.files.read_head(headers[plain.hashes[0]].id)[1])[:8] == TOKENS[:8]
        assert set(catalog.records.namespaces().values()) == {PLAIN, HYBRID}
