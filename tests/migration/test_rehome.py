import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvoffload as kv
from kvoffload.format.comparison import TOLERANCES
from kvoffload.maintenance.copy.local import LocalTier
from kvoffload.maintenance.purge import apply_purge
from kvoffload.tiers.records import Pin
from kvoffload_migrations.compatibility import route_between
from tests.migration.kit import BLOCK_BYTES, compute, engine_namespace, packs, rehome, right_kv, served
from tests.tiers.kit import (
    allocated,
    catalog_of,
    chain,
    check_store,
    cli_json,
    die,
    entries,
    fork,
    join,
    open_store,
    run_cli,
    snapshot,
)

OLD, NEW = engine_namespace(), engine_namespace(tp=2)
arrangements = st.fixed_dictionaries(
    {
        "tp": st.sampled_from([1, 2, 4, 8]),
        "pp": st.sampled_from([1, 2, 3]),
        "order": st.sampled_from(["THNC", "TNHC", "HTNC"]),
        "kernel_blocks": st.sampled_from([1, 2, 4]),
    }
)


def prepare(path, *stretches, old=OLD, new=NEW, alter=lambda blocks: blocks, **settings):
    """The old engine has computed a chain for each stretch and a sample, and the new one the sample."""
    compute(path, *(chain(stretch, ns=old) for stretch in (*stretches, (0, 3))), **settings)
    compute(path, chain((0, 3), ns=new), alter=alter)


def namespaces_of(path):
    return {entry.header.namespace for entry in entries(path)}


@settings(max_examples=150)
@given(arrangements, arrangements)
def test_any_arrangement_converts_to_any_other(before, after):
    old, new = chain((1, 2), ns=engine_namespace(**before)), chain((1, 2), ns=engine_namespace(**after, device="new"))
    conversions = route_between(old.namespace, new.namespace).conversions
    assert sorted(part for conversion in conversions for part in conversion.targets) == list(
        range(len(new.namespace.parts))
    )
    for conversion in conversions:
        converted = conversion.convert(
            [right_kv(old, part).reshape(2, -1).view(np.uint8) for part in conversion.sources]
        )
        assert [blocks.tobytes() for blocks in converted] == [
            right_kv(new, part).tobytes() for part in conversion.targets
        ]


@pytest.mark.parametrize("windows", [(None,), (None, 2), (2,)], ids=str)
@pytest.mark.parametrize("sizes", [({}, {"tp": 2}), ({"tp": 4}, {"pp": 2}), ({}, {"engine": "vllm 0.36"})], ids=str)
def test_every_chain_is_carried_without_its_prompt_and_the_source_stays(tmp_path, windows, sizes):
    old, new = (engine_namespace(windows=windows, **size) for size in sizes)

    def chains(ns):
        tags = [{}, {"cache_salt": "acme"}, {"lora": kv.Lora("sql", "cd")}]
        return [chain((1, 9), ns=ns, **tag) for tag in tags] + [chain((1, 4), (2, 40), ns=ns)]

    compute(tmp_path, *chains(old))
    prepare(tmp_path, old=old, new=new)
    source = [entry for entry in entries(tmp_path) if entry.header.namespace == old.id]
    assert not rehome(tmp_path, old, new).dropped
    assert [served(tmp_path, each) for each in chains(new)] == [9, 9, 9, 44]
    assert [entry for entry in entries(tmp_path) if entry.header.namespace == old.id] == source
    before = snapshot(tmp_path)
    assert rehome(tmp_path, old, new).blocks == 0
    assert snapshot(tmp_path) == before
    check_store(tmp_path)


def model(**config):
    return {"model": {"hf_config": {"rope_theta": 1e4, **config}}}


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (engine_namespace(**model()), "the same namespace"),
        (engine_namespace(weights="cd", **model()), "weights differ"),
        (engine_namespace(**model(rope_theta=5e5)), r"model.hf_config.rope_theta \(10000.0 and 500000.0\)"),
        (engine_namespace(engine="vllm 0.36", **model(sliding_window=4096)), r"sliding_window \(unset and 4096\)"),
        (engine_namespace(model=model()["model"] | {"new_field": 1}), "model.new_field"),
        (engine_namespace(cache={"cache_dtype": "fp8"}, **model()), "cache.cache_dtype"),
        (engine_namespace(unheard_of=1, **model()), "unheard_of"),
        (engine_namespace(lookahead=1, **model()), "lookahead"),
        (engine_namespace(other_ranks=[{"weights": "cd"}], **model()), "other_ranks.0.weights"),
        (engine_namespace(windows=(2,), **model()), "KV groups differ"),
        (kv.Namespace("tiny", "ab", 8, (8,), "float32", model()), "block sizes differ"),
        (kv.Namespace("tiny", "ab", 4, (8,), "float16", model()), "dtypes differ"),
        (kv.Namespace("tiny", "ab", 4, (8,), "float32", model()), "cannot be rearranged"),
        (kv.Namespace("tiny", "ab", 4, (8,), "float32", model(), key_schema=1), "schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_but_another_arrangement_is_refused(new, message):
    with pytest.raises(kv.InputError, match=message):
        route_between(engine_namespace(**model()), new)


def test_an_upgrade_may_add_fields_to_the_engine_s_own_config():
    new = engine_namespace(engine="vllm 0.36", model=model()["model"] | {"new_field": {"a": 1}}, backends={"FA": 4})
    assert route_between(engine_namespace(**model()), new).target == new


def one_head_off(blocks):
    blocks[:, :, 2, 1, :, 16:] *= 1.05
    return blocks


def one_block_of_nans(blocks):
    blocks[1] = np.nan
    return blocks


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda blocks: blocks[..., ::-1].copy(), "disagree after conversion"),
        (lambda blocks: blocks * 1.05, "disagree after conversion"),
        (one_head_off, "disagree after conversion"),
        (one_block_of_nans, "disagree after conversion"),
        (np.zeros_like, "there is no proof"),
    ],
)
def test_blocks_that_disagree_change_nothing(tmp_path, alter, message):
    prepare(tmp_path, (1, 5), alter=alter)
    before = snapshot(tmp_path)
    with pytest.raises(kv.InputError, match=message):
        rehome(tmp_path, OLD, NEW, delete_source=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("dtype", "noise"),
    [("float32", 1e-4), ("float16", 0.005), ("bfloat16", 0.02), ("float8_e4m3fn", 0.03), ("float8_e5m2", 0.02)],
)
def test_rounding_passes_in_each_dtype_and_other_values_do_not(tmp_path, dtype, noise):
    values, others = torch.randn(2, 3, 4, 16, 64, generator=torch.Generator().manual_seed(0))
    old, near, far = (kv.Namespace("m", "ab", 4, (4, 16, 64), dtype, {"engine": name}) for name in "abc")
    with open_store(tmp_path) as store:
        for ns, blocks in ((old, values), (near, values * (1 + noise * others)), (far, values + 0.3 * others)):
            store.save(chain((1, 3), ns=ns), blocks.to(getattr(torch, dtype)))
    proof = rehome(tmp_path, old, near).proof
    assert proof.blocks == 3 and proof.error < 2 * noise and proof.tolerance == TOLERANCES[dtype]
    with pytest.raises(kv.InputError, match="disagree"):
        rehome(tmp_path, old, far)


def test_only_what_the_new_engine_computed_is_proof(tmp_path):
    compute(tmp_path, chain((1, 5), ns=OLD), chain((2, 5), ns=NEW))
    compute(tmp_path, kv.Chain(NEW, chain((1, 2), ns=NEW).hashes, origin="rehome"))
    done = run_cli("migrate", "rehome", OLD.id[:6], NEW.id[:6], "--store", tmp_path)
    assert done.returncode == 2 and "there is no proof" in done.stderr and "kvoffload warm" in done.stderr


def test_a_dry_run_reports_what_the_run_does(tmp_path):
    prepare(tmp_path, (1, 10), (2, 10))
    before = snapshot(tmp_path)
    arguments = ("migrate", "--store", tmp_path, "rehome", OLD.id, NEW.id, "--hottest", 15 * BLOCK_BYTES)
    planned = cli_json(*arguments, "--dry-run")
    assert snapshot(tmp_path) == before
    assert planned | {"dry_run": False} == cli_json(*arguments)
    assert (planned["blocks"], planned["present"], planned["dropped"]) == (12, 3, {"not_hottest": 8})
    assert [served(tmp_path, chain((token, 10), ns=NEW)) for token in (1, 2)] == [2, 10]
    assert "Rehomed 0 blocks, 0 B; 15 were already there." in run_cli(*arguments).stdout


def test_a_full_store_keeps_its_source_unless_told_to_move_it(tmp_path):
    stretches, limit = [(token, 30) for token in range(1, 65)], 16 * 2**20
    prepare(tmp_path, *stretches, disk_size=limit)
    report = rehome(tmp_path, OLD, NEW)
    assert report.dropped["no_room"] > 1800
    assert {served(tmp_path, chain(stretch, ns=OLD)) for stretch in stretches} == {30}

    peaks = []
    rehome(
        tmp_path,
        OLD,
        NEW,
        lambda *_: peaks.append(allocated(tmp_path) - allocated(tmp_path / "incoming")),
        delete_source=True,
    )
    assert namespaces_of(tmp_path) == {NEW.id} and max(peaks) < 1.05 * limit and allocated(tmp_path) <= limit
    assert {served(tmp_path, chain(stretch, ns=NEW)) for stretch in stretches[9:]} == {30}
    assert rehome(tmp_path, OLD, NEW, delete_source=True).blocks == 0
    check_store(tmp_path)


@pytest.mark.parametrize("share_done", [0.1, 0.6, 1.0])
def test_a_move_resumes_after_kill_9_and_loses_nothing(tmp_path, share_done):
    long = chain((1, 600), ns=OLD)
    compute(tmp_path, *(long.head(blocks) for blocks in range(20, 601, 20)))
    prepare(tmp_path)

    def killed():
        rehome(tmp_path, OLD, NEW, lambda done, total: done >= share_done * total and die(), delete_source=True)

    assert join(fork(killed)) == -9
    assert share_done < 0.5 or served(tmp_path, long) == 0
    rehome(tmp_path, OLD, NEW, delete_source=True)
    assert served(tmp_path, chain((1, 600), ns=NEW)) == 600 and namespaces_of(tmp_path) == {NEW.id}
    check_store(tmp_path)


def test_the_source_is_deleted_only_after_a_sync(tmp_path, monkeypatch):
    def fail(self):
        raise OSError("no sync")

    prepare(tmp_path, (1, 5))
    monkeypatch.setattr(LocalTier, "sync", fail)
    with pytest.raises(OSError, match="no sync"):
        rehome(tmp_path, OLD, NEW, delete_source=True)
    assert served(tmp_path, chain((1, 5), ns=OLD)) == 5


def test_it_runs_beside_an_engine_that_saves_the_same_chains(tmp_path):
    prepare(tmp_path, *((token, 12) for token in range(1, 41)))
    engine = threading.Thread(target=compute, args=[tmp_path, *(chain((t, 7), ns=NEW) for t in range(36, 0, -1))])
    report = rehome(tmp_path, OLD, NEW, lambda *_: engine.ident or engine.start())
    engine.join()
    assert not report.dropped
    assert {served(tmp_path, chain((token, 12), ns=NEW)) for token in range(1, 41)} == {12}
    check_store(tmp_path)


def test_blocks_that_are_evicted_meanwhile_are_no_damage(tmp_path):
    prepare(tmp_path, *((token, 2) for token in range(1, 21)))
    (coldest,) = (entry for entry in entries(tmp_path) if entry.header.root == chain((1, 1)).hashes[0])

    def evict(done, total):
        with catalog_of(tmp_path, writable=True) as catalog:
            catalog.change(lambda change: (entry := change.tables.entry(coldest.key)) and change.cut(entry, 0))

    report = rehome(tmp_path, OLD, NEW, evict)
    assert (report.blocks, report.dropped, report.is_partial) == (38, {"evicted": 2}, False)


def test_pins_follow_their_prefix(tmp_path):
    prepare(tmp_path, (1, 5))
    with catalog_of(tmp_path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(chain((1, 5), ns=OLD), "system"))
    rehome(tmp_path, OLD, NEW, delete_source=True)
    with catalog_of(tmp_path) as catalog:
        assert [(pin.namespace, pin.label) for pin in catalog.records.pins.all().values()] == [(NEW.id, "system")]


@pytest.mark.parametrize(("origin", "left"), [("rehome", [0, 0]), ("import", [5, 0])])
def test_a_purge_by_origin_finds_every_migration_that_a_pack_went_through(tmp_path, origin, left):
    compute(tmp_path, kv.Chain(OLD, chain((2, 5)).hashes, origin="import"))
    prepare(tmp_path, (1, 5))
    rehome(tmp_path, OLD, NEW)
    with catalog_of(tmp_path, writable=True) as catalog:
        apply_purge(catalog, [{"origin": origin}])
    before = packs(tmp_path)
    assert rehome(tmp_path, OLD, NEW).blocks == 0 and packs(tmp_path) == before
    assert [served(tmp_path, chain((token, 5), ns=NEW)) for token in (1, 2)] == left
    assert served(tmp_path, chain((0, 3), ns=NEW)) == 3
