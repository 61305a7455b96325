import io
import os
import stat
import subprocess
import sys
import time

import pytest

import kvoffload as kv
from kvoffload.format.keyring import NO_KEYS
from kvoffload.maintenance import bundle, bundling
from kvoffload.maintenance.purge import apply_purge
from kvoffload.tiers.records import Pin
from tests.migration.kit import packs
from tests.tiers.kit import (
    BLOCK_BYTES,
    HYBRID,
    NS,
    TWO_RANKS,
    allocated,
    catalog_of,
    chain,
    check_store,
    cli_json,
    die,
    entries,
    flip,
    fork,
    join,
    kv_for,
    load,
    namespace,
    open_store,
    pack_path,
    part,
    run_cli,
    save,
    snapshot,
)

LORA = kv.Lora("sql", "cd")


def fill(path, *chains, **settings):
    with open_store(path, **settings) as store:
        for each in chains:
            assert all(save(store, each, number) for number in range(len(each.namespace.parts)))
    return path


def export(store, file, **options):
    with catalog_of(store) as catalog, open(file, "wb") as stream:
        return bundling.export_bundle(catalog, stream, **options)


def import_(store, file, **options):
    with open(file, "rb") as stream:
        return bundling.import_bundle(store, stream, file.name, **options)


def loaded(path, *chains):
    with open_store(path, mode="read_only") as store:
        return [min(load(store, each, number) for number in range(len(each.namespace.parts))) for each in chains]


def test_every_kind_of_chain_arrives_with_its_labels(tmp_path):
    chains = [
        chain((1, 300)),
        chain((1, 5), (2, 4)),
        chain((1, 6), cache_salt="acme"),
        chain((1, 6), lora=LORA),
        chain((1, 6), media=[kv.Media("ef", 0, 3)]),
        chain((3, 7), ns=TWO_RANKS),
    ]
    source = fill(tmp_path / "source", *chains)
    before = snapshot(source)
    assert export(source, tmp_path / "bundle").blocks == 329
    report = import_(tmp_path / "node", tmp_path / "bundle")
    assert (report.blocks, report.bytes, report.dropped) == (329, 336 * BLOCK_BYTES, {})
    assert loaded(tmp_path / "node", *chains) == list(map(len, chains))
    assert snapshot(source) == before
    check_store(tmp_path / "node")

    def labels(path):
        return {(h.root, h.tenant, h.adapter, h.adapter_digest, h.has_media) for h in (e.header for e in entries(path))}

    assert labels(tmp_path / "node") == labels(source)
    assert {entry.header.origin for entry in entries(tmp_path / "node")} == {"bundle"}
    assert b"acme" not in (tmp_path / "bundle").read_bytes()


@pytest.mark.parametrize("ns", [HYBRID, namespace(parts=[part(window=1)])], ids=["hybrid", "checkpoints alone"])
def test_checkpoints_arrive_without_the_blocks_between_them(tmp_path, ns):
    whole, last = chain((1, 50), ns=ns), len(ns.parts) - 1
    with open_store(tmp_path / "source") as store:
        assert not last or save(store, whole)
        assert save(store, whole.head(8), last, 7) and save(store, whole, last, 49)
    export(tmp_path / "source", tmp_path / "bundle")
    assert not import_(tmp_path / "node", tmp_path / "bundle").dropped
    with open_store(tmp_path / "node") as store:
        assert [store.lookup(whole), store.lookup(whole.head(49))] == [50, 8]
        assert load(store, whole, last, 49) == 1


def test_a_second_import_writes_nothing_and_a_partial_store_gets_the_rest(tmp_path):
    whole = chain((1, 20))
    export(fill(tmp_path / "source", whole), tmp_path / "bundle")
    node = fill(tmp_path / "node", whole.head(7))
    report = import_(node, tmp_path / "bundle")
    assert (report.blocks, report.present, loaded(node, whole)) == (13, 7, [20])
    before = snapshot(node)
    assert import_(node, tmp_path / "bundle").present == 20
    assert snapshot(node) == before


def test_the_hottest_are_pinned_prefixes_and_then_the_most_recent(tmp_path):
    pinned, cold, warm, hot = chains = [chain((token, 10)) for token in range(4)]
    source = fill(tmp_path / "source", *chains)
    with catalog_of(source, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(pinned.head(6)))
    report = export(source, tmp_path / "bundle", hottest=19 * BLOCK_BYTES)
    assert (report.blocks, report.dropped) == (19, {"not_hottest": 21})
    import_(tmp_path / "node", tmp_path / "bundle")
    assert loaded(tmp_path / "node", pinned, cold, warm, hot) == [6, 0, 3, 10]


def test_a_small_store_takes_the_hottest_evicts_nothing_and_keeps_their_order(tmp_path):
    chains, own = [chain((token, 50)) for token in range(12)], chain((99, 50))
    export(fill(tmp_path / "source", *chains), tmp_path / "bundle")
    node = fill(tmp_path / "node", own, disk_size="2MiB")
    planned, report = import_(node, tmp_path / "bundle", dry_run=True), import_(node, tmp_path / "bundle")
    assert planned == report and report.dropped["no_room"] == 600 - report.blocks
    assert 1.7 * 2**20 < allocated(node) <= 2 * 2**20
    assert loaded(node, own, *chains[-3:], *chains[:8]) == [50] * 4 + [0] * 8
    assert import_(node, tmp_path / "bundle").blocks == 0
    fill(node, chain((98, 150)))
    assert loaded(node, own, chains[-3], chains[-1]) == [0, 0, 50]


@pytest.mark.parametrize("setting", [{"compression": "zstd"}, {"keep_tokens": True}], ids=str)
def test_compressed_packs_and_kept_tokens_travel(tmp_path, setting):
    whole = namespace(block_bytes=4096).chain(range(80))
    blocks = kv_for(whole) & 3
    for name in ("source", "node"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kvoffload.toml").write_text("".join(f"{k} = '{v}'\n" for k, v in setting.items()))
    with open_store(tmp_path / "source") as store:
        store.save(whole, blocks)
    with open_store(tmp_path / "node") as store:
        store.save(whole.head(5), blocks[:5])
    export(tmp_path / "source", tmp_path / "bundle")
    assert import_(tmp_path / "node", tmp_path / "bundle").blocks == 15
    with open_store(tmp_path / "node") as store, catalog_of(tmp_path / "node") as catalog:
        out = blocks * 0
        assert store.load(whole, out) == 20 and (out == blocks).all()
        header, tokens, *_ = catalog.files.read_head(entries(tmp_path / "node")[-1].header.id)
    if "compression" in setting:
        assert header.codec == "zstd" and (tmp_path / "bundle").stat().st_size < blocks.size / 2
    else:
        assert tokens == whole.block_tokens(5, 20)


def test_a_bundle_that_is_changed_or_cut_anywhere_changes_nothing(tmp_path):
    small = namespace(block_bytes=64)
    export(fill(tmp_path / "source", chain((1, 2), ns=small), chain((2, 2), ns=small)), tmp_path / "good")
    good, node, bad = (tmp_path / "good").read_bytes(), fill(tmp_path / "node", chain((5, 1))), tmp_path / "bad"
    before = snapshot(node)
    places = [*range(40), *range(40, len(good), 61), *range(len(good) - 30, len(good))]
    flipped = (good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in places)
    for content in (*flipped, *(good[:at] for at in places[::3]), good + b"\0", good + good):
        bad.write_bytes(content)
        for store in (node, tmp_path / "missing"):
            with pytest.raises(kv.InputError, match=r"^bad (is|has format)"):
                import_(store, bad)
    assert snapshot(node) == before and not (tmp_path / "missing").exists()
    assert import_(node, tmp_path / "good").blocks == 4


def test_a_pack_that_does_not_fit_its_namespace_is_refused_under_a_sound_checksum(tmp_path):
    stream = io.BytesIO()
    writer = bundle.BundleWriter(stream, compress=False, keyring=NO_KEYS)
    writer.begin([NS])
    writer.put(chain((1, 2)), 0, 0, kv_for(chain((1, 2)))[:, :4096].copy(), lambda: None)
    writer.end()
    (tmp_path / "bundle").write_bytes(stream.getvalue())
    with pytest.raises(kv.InputError, match="does not fit its namespace"):
        import_(tmp_path / "node", tmp_path / "bundle")


def test_damage_at_the_source_ends_its_chain_and_fails_the_export_in_part(tmp_path):
    hurt, below, other = chain((1, 10)), chain((1, 10), (2, 5)), chain((3, 4))
    source = fill(tmp_path / "source", hurt, below, other)
    entry = next(entry for entry in entries(source) if entry.blocks == 10)
    flip(pack_path(source, entry), entry.payload_offset + 6 * BLOCK_BYTES)
    report = cli_json("export", tmp_path / "bundle", "--store", source, exit_code=1)
    assert (report["blocks"], report["dropped"]) == (10, {"damaged": 4, "no_parent": 5})
    assert not import_(tmp_path / "node", tmp_path / "bundle").dropped
    assert loaded(tmp_path / "node", below, other) == [6, 4]


def test_ranks_that_run_out_early_bound_what_is_exported(tmp_path):
    whole = chain((1, 8), ns=TWO_RANKS)
    with open_store(tmp_path / "source") as store:
        assert save(store, whole, 0) and save(store, whole.head(5), 1)
    report = export(tmp_path / "source", tmp_path / "bundle")
    assert (report.blocks, report.dropped) == (5, {"incomplete": 3})


def test_a_purge_bars_a_bundle_that_was_computed_before_it(tmp_path):
    gone, stays = chain((1, 5), cache_salt="gone"), chain((1, 5), cache_salt="stays")
    export(fill(tmp_path / "source", gone, stays), tmp_path / "bundle")
    with catalog_of(node := fill(tmp_path / "node"), writable=True) as catalog:
        apply_purge(catalog, [{"tenant": gone.tenant}])
    assert import_(node, tmp_path / "bundle", dry_run=True).dropped == {"purged": 5}
    assert import_(node, tmp_path / "bundle").dropped == {"purged": 5}
    assert loaded(node, gone, stays) == [0, 5]


def test_a_purge_during_an_import_holds_and_a_clock_ahead_does_not_escape_one(tmp_path):
    future = time.time_ns() + 10**15
    chains = [kv.Chain(NS, chain((token, 2)).hashes, computed_at=future * (token > 19)) for token in range(21)]
    export(fill(tmp_path / "source", *chains), tmp_path / "bundle")

    def purge_once(done, total):
        with catalog_of(tmp_path / "node", writable=True) as catalog:
            if not catalog.records.tombstones.all():
                assert all(entry.header.computed_at < time.time_ns() for entry in catalog.entries())
                apply_purge(catalog, [{"origin": "bundle"}])

    assert import_(tmp_path / "node", tmp_path / "bundle", progress=purge_once).dropped["purged"] >= 34
    assert entries(tmp_path / "node") == []


def test_an_import_resumes_after_kill_9(tmp_path):
    chains = [chain((token, 4)) for token in range(30)]
    export(fill(tmp_path / "source", *chains), tmp_path / "bundle")
    node = tmp_path / "node"
    assert join(fork(lambda: import_(node, tmp_path / "bundle", progress=lambda done, _: done > 3e5 and die()))) == -9
    before = set(packs(node)) & {pack_path(node, entry).name for entry in entries(node)}
    report = import_(node, tmp_path / "bundle")
    assert 0 < report.present == 120 - report.blocks < 120
    assert loaded(node, *chains) == [4] * 30 and before < set(packs(node))
    check_store(node)


def test_a_bundle_streams_through_a_pipe_without_torch(tmp_path):
    other = namespace(model="other", weights="cd")
    source = fill(tmp_path / "source", chain((1, 40)), chain((1, 3), ns=other))
    command = [sys.executable, "-X", "importtime", "-m", "kvoffload"]
    written = subprocess.run([*command, "export", "-", "--store", source, "--model", "test"], capture_output=True)
    read = subprocess.run(
        [*command, "import", "-", "--store", tmp_path / "a/b"], input=written.stdout, capture_output=True
    )
    assert b"Exported 40 blocks" in written.stderr and b"Imported 40 blocks" in read.stdout
    assert b" torch\n" not in written.stderr + read.stderr
    assert loaded(tmp_path / "a/b", chain((1, 40)), chain((1, 3), ns=other)) == [40, 0]


def test_the_file_is_private_and_appears_whole_or_not_at_all(tmp_path):
    (folder := tmp_path / "out").mkdir()
    source = fill(tmp_path / "source", chain((1, 3)))
    assert cli_json("export", folder / "bundle", "--store", source, "--dry-run")["blocks"] == 3
    with pytest.raises(KeyboardInterrupt), bundling.written_whole(folder / "bundle"):
        raise KeyboardInterrupt
    assert os.listdir(folder) == []
    cli_json("export", folder / "bundle", "--store", source)
    assert stat.S_IMODE((folder / "bundle").stat().st_mode) == 0o600
    assert cli_json("import", folder / "bundle", "--store", tmp_path / "node", "--dry-run")["blocks"] == 3
    assert not (tmp_path / "node").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["import", "absent"], "cannot read absent"),
        (["import", "."], "is a folder, not a bundle"),
        (["export", "."], "is a folder"),
        (["export", "absent/bundle"], "cannot write"),
        (["export", "bundle", "--hottest", "lots"], "is not a size"),
        (["export", "bundle", "--namespace", "zz"], "no namespace"),
    ],
)
def test_bad_arguments_name_their_cause(tmp_path, arguments, message):
    done = run_cli(*arguments, "--store", fill(tmp_path / "store"), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr
    assert os.listdir(tmp_path) == ["store"]


def test_a_store_that_is_set_to_read_only_takes_no_bundle(tmp_path):
    export(fill(tmp_path / "source", chain((1, 3))), tmp_path / "bundle")
    (fill(tmp_path / "node") / "kvoffload.toml").write_text('mode = "read_only"\n')
    with pytest.raises(kv.InputError, match="mode is read_only"):
        import_(tmp_path / "node", tmp_path / "bundle")
