"""`migrate encrypt` and `migrate rekey` on a store, and bundles between stores."""

import errno
import itertools
import shutil

import numpy as np
import pytest

from kvoffload.inspection.tree import Span, kept_tokens
from kvoffload.maintenance import encrypting, purge, rewriting
from kvoffload.tiers.disk.files import PackFiles
from tests.migration import kit as migration
from tests.tiers import faults, kit
from tests.tiers.encryption.support import (
    BF16,
    FOREIGN,
    IDS,
    NEW,
    OLD,
    compressible,
    key_file,
    leaks,
    open_with,
    prompt,
)
from tests.tiers.encryption.test_store import PROMPT, fill, markers, packs
from tests.tiers.kit import HYBRID, chain, load, save

CHAINS = [PROMPT, prompt(9), prompt(3, cache_salt="acme"), chain((1, 300)), chain((2, 3), ns=HYBRID)]


def convert(path):
    with kit.catalog_of(path, writable=True) as catalog:
        return encrypting.convert(catalog, trusts_plain=True, progress=lambda done, total: None)


def serves_all(path, *keys, chains=CHAINS):
    with open_with(path, *keys) as store:
        return all(load(store, it, part) == len(it) for it in chains for part in range(len(it.namespace.parts)))


def histories(path):
    return {
        entry.key: (entry.stretches, entry.header.computed_at, entry.header.tenant, entry.header.origin)
        for entry in kit.entries(path)
    }


def applying(cli):
    return [it["migration"] for it in cli.json("migrate")["migrations"] if it["applies"] and it["migration"] != "scan"]


def test_a_plain_store_is_encrypted_whole_and_keeps_its_history(path, cli, use_keys):
    fill(path, chains=CHAINS, keep_tokens=True)
    with open_with(path) as store:
        assert load(store, prompt(2)) == 2
    (path / "incoming" / f"{'a' * 32}.pack").write_bytes(kit.kv_for(PROMPT).tobytes())
    before, files = histories(path), kit.snapshot(path)
    assert "no key was given" in cli.refusal("migrate", "encrypt")
    use_keys(NEW)
    assert applying(cli) == ["encrypt"]
    planned = cli.json("migrate", "encrypt", "--dry-run")
    assert {name: data for name, (_, data) in kit.snapshot(path).items()} == {n: d for n, (_, d) in files.items()}
    assert cli.json("migrate", "encrypt") == planned | {"dry_run": False}
    assert (planned["packs"], planned["bytes"], planned["key_id"]) == (7, 318 * kit.BLOCK_BYTES, IDS[NEW])
    assert markers(path) == ["kvoffload-format-2"] and leaks(path, prompt(9)) == set()
    assert histories(path) == before and applying(cli) == []
    kit.check_store(path)
    with kit.catalog_of(path) as catalog:
        header = next(entry.header for entry in catalog.entries() if entry.header.hash_at(0) == PROMPT.hashes[0])
        assert kept_tokens(catalog, [Span(header, 0, 1)]) == list(range(0x1234_5600, 0x1234_5604))
    assert serves_all(path, NEW)
    assert "Encrypted 0 packs, 0 B" in (again := cli("migrate", "encrypt").out) and "7 were under it already" in again


def test_rekey_moves_older_keys_and_vouches_for_nothing(path, cli, use_keys):
    fill(path, chains=[chain((7, 2))])
    fill(path, FOREIGN, chains=[chain((8, 2))])
    fill(path, OLD, chains=CHAINS)
    use_keys(NEW, OLD)
    assert applying(cli) == ["encrypt", "rekey"]
    done = cli.json("migrate", "rekey")
    assert (done["packs"], done["skipped"], done["dropped"]) == (7, {"plain": 1, "unknown_key": 1}, {})
    assert serves_all(path, NEW) and serves_all(path, FOREIGN, chains=[chain((8, 2))])
    assert not serves_all(path, NEW, chains=[chain((7, 2))]) and not serves_all(path, OLD, chains=[PROMPT])


def test_compressed_cut_damaged_and_purged_packs(path, cli, use_keys):
    squeezed, blocks = kit.chain((1, 8), ns=BF16), compressible(8)
    with open_with(path, compression="zstd", keep_tokens=True) as store:
        store.save(squeezed, blocks.data)
    fill(path, chains=[PROMPT, salted := prompt(3, cache_salt="acme")])
    by_hash = {entry.header.hash_at(0): entry for entry in kit.entries(path)}
    kit.flip(kit.pack_path(path, damaged := by_hash[PROMPT.hashes[0]]), damaged.file_bytes(4))
    with kit.catalog_of(path, writable=True) as catalog:
        catalog.change(lambda change: change.cut(by_hash[squeezed.hashes[0]], 5))
        purge._write_tombstones(catalog, [purge.Tombstone({"tenant": salted.tenant}, salted.computed_at)])
    use_keys(NEW)
    done = cli.json("migrate", "encrypt", code=1)
    assert (done["packs"], done["dropped"]) == (2, {"damaged": 1, "purged": 1})
    assert sorted((it.header.codec, it.blocks) for it in kit.entries(path)) == [("raw", 4), ("zstd", 5)]
    assert leaks(path, PROMPT) == leaks(path, salted) == set()
    with open_with(path, NEW) as store:
        assert store.load(squeezed, (out := np.zeros_like(blocks)).data) == 5 and load(store, PROMPT) == 4
    assert np.array_equal(out[:5], blocks[:5])


@pytest.mark.slow
def test_it_resumes_after_a_kill_at_any_change_to_a_file(tmp_path, use_keys, monkeypatch):
    chains = [PROMPT, prompt(9), chain((1, 2))]
    fill(plain := tmp_path / "plain", chains=chains)
    use_keys(NEW)
    monkeypatch.setattr(rewriting, "_BATCH_PACKS", 2)

    def dying(path, last):
        changes = itertools.count()
        faults.before_each_change(setattr, lambda: next(changes) == last and kit.die())
        convert(path)

    for last in itertools.count():
        path = shutil.copytree(plain, tmp_path / "store")
        code = kit.join(kit.fork(dying, path, last))
        report = convert(path)
        assert report.packs + report.present == 3 and not report.dropped
        assert leaks(path, prompt(9)) == set() and serves_all(path, NEW, chains=chains)
        shutil.rmtree(path)
        if code == 0:
            break
    assert last > 20


def test_a_full_disk_stops_it_and_loses_nothing(path, cli, use_keys, monkeypatch):
    fill(path, OLD, chains=CHAINS)
    use_keys(NEW, OLD)
    write, writes = PackFiles.write_aside, itertools.count()

    def filling(*arguments):
        if next(writes) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    monkeypatch.setattr(PackFiles, "write_aside", filling)
    assert "No space left" in cli("migrate", "rekey", code=1).err
    assert list((path / "incoming").iterdir()) == [] and serves_all(path, OLD)
    assert cli.json("migrate", "rekey")["packs"] == 7 and serves_all(path, NEW)


def test_what_is_evicted_or_purged_while_a_pack_is_rewritten_stays_gone(path, use_keys, monkeypatch):
    fill(path, OLD, chains=[PROMPT, prompt(3, cache_salt="acme")])
    use_keys(NEW, OLD)

    def meanwhile(folder):
        kit.purge_tenant(path, "acme")
        with kit.catalog_of(path, writable=True) as catalog:
            catalog.change(lambda change: change.cut(next(change.tables.entries()), 2))

    monkeypatch.setattr(rewriting, "sync_filesystem", meanwhile)
    assert convert(path).packs == 1
    assert [(entry.header.key_id, entry.blocks) for entry in kit.entries(path)] == [(IDS[NEW], 2)]
    kit.check_store(path)


def test_a_purge_takes_a_pack_that_was_rewritten_after_its_plan(path, use_keys):
    fill(path, OLD)
    use_keys(NEW, OLD)
    planned = kit.entries(path)
    convert(path)
    with kit.catalog_of(path, writable=True) as catalog:
        purge.delete_entries(catalog, planned)
    assert list((path / "packs").iterdir()) == []


def test_an_engine_goes_on_beside_it(path, use_keys):
    fill(path, OLD, chains=CHAINS)
    use_keys(NEW, OLD)
    with open_with(path, NEW, OLD) as store:
        child = kit.fork(convert, path)
        for number in range(10, 30):
            assert save(store, chain((number, 2))) and load(store, chain((1, 300))) in range(301)
        assert kit.join(child) == 0
        assert not [name for name in store.counters.snapshot() if name.startswith("errors.")]
    assert serves_all(path, NEW)


def test_a_bundle_is_encrypted_and_needs_one_of_its_keys(path, tmp_path, cli, use_keys):
    fill(path, OLD, chains=CHAINS, keep_tokens=True)
    (folder := tmp_path / "out").mkdir()
    bundle, copy = folder / "all.kvb", tmp_path / "copy"
    assert "is encrypted: set KVOFFLOAD_ENCRYPTION_KEY_FILE" in cli.refusal("export", bundle)
    use_keys(OLD)
    assert cli.json("export", bundle)["blocks"] == 315 and leaks(folder, prompt(9)) == set()
    for keys in ((), (FOREIGN,)):
        use_keys(*keys)
        done = cli.bare("import", bundle, "--trust-source", "--store", copy)
        assert done.code == 2 and f"encrypted under key {IDS[OLD]}" in done.err and not copy.exists()
    open_with(copy, NEW).close()
    (copy / "kvoffload.toml").write_text("keep_tokens = true\n")
    use_keys(NEW, OLD)
    assert cli.bare("import", bundle, "--store", copy).code == 0
    assert serves_all(copy, NEW) and leaks(copy, prompt(9)) == set()
    with kit.catalog_of(copy) as catalog:
        header = next(entry.header for entry in catalog.entries() if entry.header.hash_at(0) == PROMPT.hashes[0])
        assert kept_tokens(catalog, [Span(header, 0, 1)]) == list(range(0x1234_5600, 0x1234_5604))


def test_a_plain_bundle_enters_an_encrypted_store_only_if_somebody_vouches_for_it(path, tmp_path, cli, use_keys):
    fill(plain := tmp_path / "plain")
    assert cli.bare("export", bundle := tmp_path / "plain.kvb", "--store", plain).code == 0
    fill(path, NEW, chains=[chain((1, 2))])
    before = packs(path)
    assert "is encrypted" in cli.refusal("import", bundle)
    use_keys(NEW)
    assert "--trust-source" in cli.refusal("import", bundle) and packs(path) == before
    assert cli.json("import", bundle, "--trust-source")["blocks"] == 6
    assert serves_all(path, NEW, chains=[PROMPT]) and leaks(path, PROMPT) == set()
    assert cli.bare("export", bundle, "--store", plain, "--json").out.count('"other_key": 6') == 1


def test_an_import_of_encrypted_packs_evicts_nothing(path, tmp_path, cli, use_keys):
    fill(source := tmp_path / "source", NEW, chains=[chain((number, 1)) for number in range(100)])
    fill(path, NEW, disk_size="1MiB")
    use_keys(NEW)
    assert cli.bare("export", bundle := tmp_path / "all.kvb", "--store", source).code == 0
    assert cli.json("import", bundle)["dropped"]["no_room"] and serves_all(path, NEW, chains=[PROMPT])


def test_rehome_works_on_an_encrypted_store(path, tmp_path, cli, use_keys):
    old, new = migration.engine_namespace(), migration.engine_namespace(tp=2)
    use_keys(NEW)
    migration.compute(path, old.chain(range(64)))
    migration.compute(path, new.chain(range(32)))
    assert cli.json("migrate", "rehome", old.id, new.id)["blocks"] == len(new.chain(range(32)))
    assert {entry.header.key_id for entry in kit.entries(path)} == {IDS[NEW]}
    with kit.open_store(path, encryption_key_file=key_file(tmp_path, NEW)) as store:
        assert store.lookup(new.chain(range(64))) == len(new.chain(range(64)))
