"""A tier of format 1 is read whole by every release. It was written once, by `write`, and is never written again."""

import dataclasses
import shutil
import socket
from pathlib import Path
from unittest import mock

import msgspec
import pytest

import kvoffload as kv
from kvoffload.tiers.shared import names
from tests.frozen.contents import PLAIN, TOKENS, bytes_of
from tests.tiers import kit

SAMPLE = Path(__file__).with_name("frozen-1")
HYBRID = kv.Namespace(
    "hybrid", "f4", 4, parts=[kv.Part(block_shape=(16,), dtype="uint8", group=at, window=at or None) for at in (0, 1)]
)


def chains():
    """Each with its compression. The second leaves the first's pack midway."""
    return [
        (PLAIN.chain(TOKENS), "off"),
        (PLAIN.chain([*TOKENS[:8], *range(8)]), "zstd"),
        (HYBRID.chain(TOKENS, lora=kv.Lora("sql", "ad"), cache_salt="acme"), "off"),
    ]


def purged():
    return PLAIN.chain(TOKENS, cache_salt="departed")


def first_block(chain, part):
    return len(chain) - (chain.namespace.parts[part].window or len(chain))


def blocks_of(chain, part):
    return bytes_of(chain, part)[first_block(chain, part) * chain.namespace.parts[part].block_bytes :]


def write(folder):
    url = f"file://{SAMPLE}"
    with mock.patch.object(socket, "gethostname", lambda: "node"):
        kit.open_store(folder, shared=url).close()
        kit.cli_json("purge", "--shared", url, "--salt", "departed", "--yes")
        for chain, compression in chains():
            with kit.open_store(folder, shared=url, compression=compression) as store:
                for part in range(len(chain.namespace.parts)):
                    store.save(chain, blocks_of(chain, part), part=part, start=first_block(chain, part))
                store.touch(chain)
    (report,) = SAMPLE.glob("*/nodes/*")
    report.write_bytes(msgspec.json.encode(msgspec.json.decode(report.read_bytes()) | {"store": "/var/cache/kv"}))


@pytest.fixture
def sample(folder):
    shutil.copytree(SAMPLE, folder.folder / "shared")
    return folder


def check_loads(store):
    for chain, _ in chains():
        assert store.lookup(chain) == len(chain) == 4
        for part in range(len(chain.namespace.parts)):
            out, start = bytearray(len(blocks_of(chain, part))), first_block(chain, part)
            assert store.load(chain, out, part=part, start=start) == 4 - start and out == blocks_of(chain, part)


def test_an_empty_node_loads_every_block_bit_for_bit(sample):
    longer = HYBRID.chain([*TOKENS, *range(40)], lora=kv.Lora("sql", "ad"), cache_salt="acme")
    with sample.node() as node:
        node.save(longer, bytes_of(longer))
        assert node.flush() and node.lookup(longer) == 4  # only the marks lead to its checkpoint
    check_loads(sample.node())
    assert {header.codec for header in sample.headers()} == {"raw", "zstd"}


def test_its_hot_list_warms_a_node(sample, run):
    run("warm", "--from-shared", "--shared", sample.url, "--store", sample.folder / "new")
    with kit.open_store(sample.folder / "new") as alone:
        check_loads(alone)


def test_its_records_are_read_and_its_purge_holds(sample, run):
    verified, status = run("verify", "--shared", sample.url), run("purge", "--status", "--shared", sample.url)
    assert (verified["packs_read"], verified["damage"], verified["leftovers"]) == (4, [], [])
    assert status["tombstones"] == 1
    assert [(node["host"], node["store"], node["pending"]) for node in status["nodes"]] == [
        ("node", "/var/cache/kv", [])
    ]
    assert {row["model"] for row in run("stats", "--shared", sample.url)["namespaces"]} == {"plain", "hybrid"}
    node, old = sample.node(), dataclasses.replace(purged(), computed_at=1)
    node.save(old, bytes_of(old))
    assert not node.flush() and node.lookup(old) == 0


@pytest.mark.parametrize(
    ("block_bytes", "window", "cell"),
    [
        (16, None, 256),
        (2**21, None, 8),
        (5 * 2**20, None, 3),
        (2**25, None, 1),
        (16, 3, 3),
        (16, 900, 8),
        (2**22, 64, 4),
    ],
)
def test_cells_keep_their_size(block_bytes, window, cell):
    """Readers and writers of different releases find each other's packs only if they agree on this."""
    assert names.stride(kv.Part(block_shape=(block_bytes,), dtype="uint8", window=window)) == cell
