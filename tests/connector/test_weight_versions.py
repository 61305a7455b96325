import numpy as np

from kvoffload import Namespace, Store
from kvoffload.connector.weight_versions import version_namespace

BLOCKS = 48  # of 8 KiB, so that a MiB holds two such chains and not three


def loaded(weights="aa", **traits):
    return Namespace("model", weights, 4, (2048,), "float32", {"weight_files": weights, "device": "cpu", **traits})


def save(store, namespace, first=0):
    chain = namespace.chain(range(first, first + 4 * BLOCKS))
    store.save(chain, np.ones((BLOCKS, 2048), np.float32))
    assert store.flush()
    return chain


def test_a_version_goes_by_its_weights_and_its_engine_and_not_by_the_first_checkpoint():
    first, second = (version_namespace(loaded(), [digest], persist=False) for digest in "12")
    assert first == version_namespace(loaded("bb"), ["1"], persist=False) != second
    assert first.lineage == second.lineage == Namespace.from_dict(first.to_dict()).lineage
    assert version_namespace(loaded(device="cuda"), ["1"], persist=False).lineage != first.lineage
    assert (loaded().lineage, loaded().is_short_lived, first.is_short_lived) == (None, False, True)


def test_only_a_version_that_is_to_persist_reaches_the_disk_and_the_shared_tier(tmp_path):
    (tmp_path / "shared").mkdir()
    shared = f"file://{tmp_path}/shared"
    with Store(tmp_path / "first", shared=shared) as store:
        chains = [save(store, version_namespace(loaded(), ["1"], persist=persist)) for persist in (False, True)]
        store.touch(chains[0])
        assert [store.lookup(chain) for chain in chains] == [BLOCKS, BLOCKS]
    for store in Store(tmp_path / "first"), Store(tmp_path / "second", shared=shared):
        with store:
            assert [store.lookup(chain) for chain in chains] == [0, BLOCKS]


def test_a_superseded_version_leaves_ram_before_older_blocks_do():
    first, second = (version_namespace(loaded(), [digest], persist=False) for digest in "12")
    with Store(disk_size=0, eviction="lru", ram_size="1MiB") as store:
        oldest, superseded = save(store, loaded("cc")), save(store, first)
        store.supersede(first.id)
        assert store.lookup(superseded) == BLOCKS, "a replica may still hold those weights"
        newest = save(store, second)
        assert [store.lookup(chain) for chain in (oldest, superseded, newest)] == [BLOCKS, 128 - 2 * BLOCKS, BLOCKS]
