"""Other caches' folders, and stores of other releases."""

import pytest

import kvoffload as kv
from kvoffload_migrations.scan import scan
from tests.migration.kit import BLOCK_BYTES, compute, engine_namespace, write_log
from tests.migration.test_bundles import export, fill, loaded
from tests.migration.test_import import PROMPTS, write_folder
from tests.tiers.kit import chain, cli_json, entries, namespace, open_store, run_cli, snapshot

LMCACHE_NAMES = {
    "local disk": "org-model@2@{rank}@-{chunk}f3a@bfloat16.pt",
    "layer by layer": "org-model@1@0@{chunk}f3a@half@{rank}.pt",
    "fs connector": "org-SEP-model@2@{rank}@{chunk}f3a@bfloat16@tag%value.data",
    "server": "org-SEP-model@0x0200000{rank}@0@0{chunk}f3a9c@secret-salt.data",
}


def write_lmcache(folder, name=LMCACHE_NAMES["local disk"]):
    folder.mkdir()
    for chunk in range(3):
        for rank in range(2):
            (folder / name.format(rank=rank, chunk=chunk)).write_bytes(bytes(100))
    return folder


def test_a_vllm_tier_is_counted_by_model_without_its_unfinished_files(tmp_path):
    files = write_folder(tmp_path, PROMPTS, name="org/one")
    write_folder(tmp_path, PROMPTS[:1], name="two", per_file=2, pp_size=2)
    files[0][0].with_suffix(".bin_123.tmp").write_bytes(b"half")
    found = cli_json("migrate", "scan", tmp_path)
    assert (found["kind"], found["blocks"], found["bytes"], found["importable"]) == ("vllm", 24, 24 * BLOCK_BYTES, True)
    assert [(m["name"], m["blocks"], bool(m["obstacle"])) for m in found["models"]] == [
        ("org/one", 20, 0),
        ("two", 4, 1),
    ]
    assert "migrate import" in found["advice"] and "random seed" in found["advice"]
    one = scan(tmp_path / "two_0123456789ab_r0")
    assert (one.blocks, one.importable) == (4, False)


@pytest.mark.parametrize("backend", LMCACHE_NAMES)
def test_lmcache_is_recognised_and_no_salt_is_shown(tmp_path, backend):
    found = scan(write_lmcache(tmp_path / "old", LMCACHE_NAMES[backend]))
    assert (found.kind, found.blocks, found.bytes, found.importable) == ("lmcache", 3, 600, False)
    assert [model.name.replace("/", "-") for model in found.models] == ["org-model"]
    assert "secret" not in repr(found)


@pytest.mark.parametrize("trust", [[], ["--trust-source"]])
def test_lmcache_is_never_imported_and_warming_is_offered(tmp_path, trust):
    compute(tmp_path / "store", engine_namespace().chain(PROMPTS[0]))
    log, old = write_log(tmp_path / "log.jsonl", {"prompt": PROMPTS[0]}), write_lmcache(tmp_path / "old")
    done = run_cli("migrate", "import", old, "--requests", log, "--store", tmp_path / "store", *trust)
    assert done.returncode == 2 and "cannot be attributed" in done.stderr and "kvoffload warm" in done.stderr


def test_other_folders_are_named_for_what_they_are(tmp_path):
    (tmp_path / "notes@home.txt").write_text("not a cache")
    assert [scan(path).kind for path in (tmp_path, fill(tmp_path / "store"))] == ["unknown", "kvoffload"]
    with pytest.raises(kv.InputError, match="there is no folder"):
        scan(tmp_path / "absent")


@pytest.mark.parametrize("kind", ["vllm", "lmcache", "newer"])
def test_a_folder_that_is_not_ours_to_use_is_refused_and_untouched(tmp_path, kind):
    folder = tmp_path / kind
    export(fill(tmp_path / "newer", chain((1, 2))), tmp_path / "bundle")
    (tmp_path / "newer/kvoffload-format-1").rename(tmp_path / "newer/kvoffload-format-3")
    write_folder(tmp_path / "vllm", PROMPTS)
    write_lmcache(tmp_path / "lmcache")
    before, message = snapshot(folder), "upgrade kvoffload" if kind == "newer" else "not a kvoffload store"
    with pytest.raises(kv.KVOffloadError, match=message):
        open_store(folder)
    for arguments in (["migrate"], ["import", tmp_path / "bundle"]):
        done = run_cli(*arguments, "--store", folder)
        assert done.returncode and message in done.stderr
    assert snapshot(folder) == before


@pytest.mark.parametrize("schema", [1, 3])
def test_another_key_schema_is_counted_never_served_and_goes_first(tmp_path, schema):
    ours, theirs = chain((1, 50)), chain((1, 50), ns=namespace(key_schema=schema))
    store = fill(tmp_path / "store", ours, theirs, disk_size="1MiB")
    assert loaded(store, ours, theirs) == [50, 0]
    listed = {row["migration"]: row for row in cli_json("migrate", "--store", store)["migrations"]}
    assert listed["stale"]["applies"] and f"key schema {schema}" in listed["stale"]["why"]
    report = export(store, tmp_path / "bundle")
    assert (report.blocks, report.dropped) == (50, {"stale": 50})
    fill(store, chain((2, 40)))
    assert loaded(store, ours) == [50]
    assert 0 < sum(entry.blocks for entry in entries(store) if entry.header.key_schema == schema) < 50
    cli_json(*listed["stale"]["command"].split()[1:], "--store", store)
    assert {entry.header.key_schema for entry in entries(store)} == {kv.KEY_SCHEMA}


def test_the_list_says_why_a_migration_does_not_apply(tmp_path):
    listed = cli_json("migrate", "--store", fill(tmp_path, chain((1, 2))))["migrations"]
    assert {row["migration"]: row["applies"] for row in listed} == {"import": 0, "rehome": 0, "scan": 1, "stale": 0}
    compute(
        tmp_path, chain((1, 2), ns=engine_namespace(weights="12")), chain((1, 2), ns=engine_namespace(weights="34"))
    )
    rows = {
        line.split()[0]: line.split(maxsplit=2)[1:]
        for line in run_cli("migrate", "--store", tmp_path).stdout.splitlines()
    }
    assert rows["import"][0] == "yes" and rows["rehome"][0] == "no" and "their weights differ" in rows["rehome"][1]


def test_sglangs_pages_are_counted_once_for_all_ranks_and_pools_and_never_imported(tmp_path):
    for page in ("0" * 64, "f" * 64):
        for name in ("_org-one_0_2", "_org-one_1_2", ".mamba_org-one_0_2", "_mla"):
            (tmp_path / f"{page}{name}.bin").write_bytes(bytes(100))
    (tmp_path / "pytorch_model.bin").write_bytes(bytes(100))
    found = scan(tmp_path)
    assert (found.kind, found.importable, "untagged" in found.advice) == ("sglang", False, True)
    assert [(model.name, model.blocks, model.bytes) for model in found.models] == [("mla", 2, 200), ("org-one", 2, 600)]
