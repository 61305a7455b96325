"""Folders that are made up here, for the cases that need no engine. test_with_vllm.py has those of vLLM's own code."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

import kvoffload as kv
from kvoffload.maintenance.purge import apply_purge
from kvoffload_migrations import vllm_import
from kvoffload_migrations.old_hash import ALGORITHMS
from kvoffload_migrations.scan import scan
from kvoffload_migrations.vllm_rows import ORDERS
from tests.migration.kit import (
    BLOCK_BYTES,
    HEADS,
    LAYERS,
    compute,
    engine_namespace,
    old_hashes,
    served,
    whole_kv,
    write_log,
)
from tests.tiers.kit import BLOCK_TOKENS, catalog_of, check_store, cli_json, die, entries, fork, join, run_cli, snapshot

NS = engine_namespace()
SAMPLE, LONG, BRANCH = [0] * 16, list(range(1, 50)), [*range(1, 20), *range(100, 114)]
PROMPTS = [SAMPLE, LONG, BRANCH]


def write_folder(root, prompts, *, name="tiny", order=ORDERS[0], tp=1, per_file=1, hashing=(), **config):
    """Returns each prompt's files."""
    base = root / f"{name.replace('/', '_')}_0123456789ab"
    base.mkdir(parents=True, exist_ok=True)
    group = {"tokens_per_block": BLOCK_TOKENS, "layer_names": [f"{layer}.0" for layer in LAYERS]}
    usual = {"model_name": name, "tokens_per_hash": BLOCK_TOKENS, "kv_cache_groups": [group]}
    config = usual | {"blocks_per_file": per_file, "tp_size": tp} | config
    (base / "config.json").write_text(json.dumps(config))
    files, step = [], per_file * BLOCK_TOKENS // config["tokens_per_hash"]
    for prompt in prompts:
        files.append([])
        hashes, names = NS.chain(prompt).hashes, old_hashes(prompt, config["tokens_per_hash"], *hashing)
        for number, name in enumerate(name.hex() for name in names[step - 1 :: step]):
            blocks = np.stack([whole_kv(block) for block in hashes[number * per_file : (number + 1) * per_file]])
            slots = np.split(blocks.repeat(max(1, tp // HEADS), axis=2), tp, axis=2)
            axes = ["FLHNSD".index(axis) for axis in order if axis != "T"]
            files[-1].append(path := Path(f"{base}_r0/{name[:3]}/{name[3:5]}_g0/{name}.bin"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"".join(s.reshape(*s.shape[:-1], 2, -1).transpose(axes).tobytes() for s in slots))
    return files


def prepare(tmp_path, prompts=PROMPTS, ns=NS, **folder):
    compute(tmp_path / "store", ns.chain(SAMPLE))
    write_log(tmp_path / "log.jsonl", *({"prompt": prompt} for prompt in prompts))
    return write_folder(tmp_path / "old", prompts, **folder)


def import_(tmp_path, progress=lambda done, total: None, folder="old", log="log.jsonl", **options):
    with (
        catalog_of(tmp_path / "store", writable=True) as catalog,
        vllm_import.plan(
            catalog, tmp_path / folder, [str(tmp_path / log)], warm_file=tmp_path / "warm", **options
        ) as plan,
    ):
        plan.apply(progress)
        return plan.report()


def command(tmp_path, *more):
    return (
        "migrate",
        "import",
        tmp_path / "old",
        "--requests",
        tmp_path / "log.jsonl",
        "--store",
        tmp_path / "store",
        *more,
    )


def hits(tmp_path, ns=NS):
    return [served(tmp_path / "store", ns.chain(prompt)) for prompt in PROMPTS]


def refused(tmp_path, message, **options):
    before = snapshot(tmp_path)
    with pytest.raises(kv.InputError, match=message):
        import_(tmp_path, **{"delete_source": True} | options)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("old_tp", "per_file", "new"), [(1, 1, {}), (2, 2, {"tp": 4, "order": "TNHC"}), (8, 4, {"pp": 2})]
)
def test_the_order_of_a_row_is_found_by_comparison(tmp_path, order, old_tp, per_file, new):
    prepare(tmp_path, ns=(ns := engine_namespace(**new)), order=order, tp=old_tp, per_file=per_file)
    report = import_(tmp_path)
    assert (report.blocks, report.present, report.dropped, report.proof.error) == (16, 4, {}, 0)
    assert hits(tmp_path, ns) == [4, 12, 8]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("seed", "given"), [(None, []), ("0", []), ("1234", ["1234"])])
def test_each_algorithm_and_seed_is_found(tmp_path, algorithm, seed, given):
    prepare(tmp_path, hashing=(algorithm, seed), tokens_per_hash=2)
    import_(tmp_path, seeds=given)
    assert hits(tmp_path) == [4, 12, 8]


def test_a_random_seed_is_explained_and_warming_offered(tmp_path):
    prepare(tmp_path, hashing=("xxhash", os.urandom(32).hex()))
    refused(tmp_path, r"--seed.*at random.*kvoffload warm")


def test_a_file_of_other_weights_within_the_sample_refuses_the_folder(tmp_path):
    file = prepare(tmp_path)[0][2]
    file.write_bytes((np.frombuffer(file.read_bytes(), np.float32) * np.float32(1.01)).tobytes())
    refused(tmp_path, r"does not hold what this engine computes \(the worst relative error in 4 blocks is 0.01,")


def test_without_a_block_in_common_there_is_no_proof(tmp_path):
    prepare(tmp_path, [LONG])
    refused(tmp_path, "there is no proof.*kvoffload warm")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pp_size": 2}, "pipeline or context parallelism"),
        ({"kv_cache_groups": [{"tokens_per_block": 16}]}, "blocks have 16 tokens and the engine's 4"),
        ({"kv_cache_groups": [{"tokens_per_block": 4, "layer_names": ["a"]}]}, "layers are not the engine's"),
        ({"tp_size": 3}, "3 ranks cannot have shared"),
        ({"tp_size": 8}, "has 8,192 bytes where this engine's KV would take 16,384"),
        ({"blocks_per_file": 0}, "config.json is missing, damaged"),
    ],
)
def test_a_folder_that_does_not_fit_the_engine_is_refused(tmp_path, config, message):
    prepare(tmp_path, **config)
    refused(tmp_path, message)


def test_the_operator_chooses_between_folders_and_between_namespaces(tmp_path):
    prepare(tmp_path, name="org/one")
    write_folder(tmp_path / "old", PROMPTS, name="org/two")
    compute(tmp_path / "store", (other := engine_namespace(tp=2)).chain(SAMPLE))
    refused(tmp_path, "say which folder goes into which namespace: .*org_two")
    assert import_(tmp_path, folder="old/org_two_0123456789ab", namespace_id=other.id[:5]).blocks == 16
    assert (hits(tmp_path), hits(tmp_path, other)) == ([4, 0, 0], [4, 12, 8])


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: b"", lambda data: data * 2, lambda data: data[:4096] + bytes(4096)],
    ids=["short", "empty", "long", "a page lost to a power cut"],
)
def test_a_visibly_damaged_file_ends_its_chain_and_is_not_deleted(tmp_path, damage):
    files = prepare(tmp_path)[1]
    files[6].write_bytes(damage(files[6].read_bytes()))
    report = import_(tmp_path, delete_source=True)
    assert report.is_partial and report.dropped == {"damaged": 6}
    assert hits(tmp_path) == [4, 6, 8]
    assert set((tmp_path / "old").rglob("*.bin")) == set(files[6:])


def test_blocks_below_a_missing_file_or_of_no_request_are_unattributed(tmp_path):
    prepare(tmp_path)[1][6].unlink()
    write_folder(tmp_path / "old", [[7] * 8])
    assert import_(tmp_path).dropped == {"unattributed": 7}
    assert hits(tmp_path) == [4, 6, 8]


def test_a_request_with_any_extra_key_is_set_aside_whole(tmp_path):
    prepare(tmp_path)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    aside = [
        {"prompt": LONG, "cache_salt": "acme"},
        {"prompt": LONG, "adapter": "sql"},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "look"}, image]}]},
    ]
    write_log(
        tmp_path / "log.jsonl", {"prompt": SAMPLE, "model": "tiny"}, *aside, {"prompt_embeds": "AAAA", "prompt": LONG}
    )
    report = import_(tmp_path)
    assert (report.blocks, report.warm_requests) == (0, 3)
    assert [json.loads(line) for line in (tmp_path / "warm").read_text().splitlines()] == aside
    assert len(report.problems) == 1 and "log.jsonl:5: prompt_embeds" in report.problems[0]
    refused(tmp_path, "would be overwritten", log="warm")


def test_a_bad_line_is_reported_by_number_and_the_rest_is_imported(tmp_path):
    prepare(tmp_path)
    write_log(tmp_path / "log.jsonl", {"prompt": SAMPLE}, '{"prompt": [1, 2', {"prompt": LONG}, {"prompt": [-1]})
    done = run_cli(*command(tmp_path, "--trust-source"))
    assert done.returncode == 1 and [line.split(":")[2] for line in done.stderr.splitlines()] == ["2", "4"]
    assert "Imported 12 blocks" in done.stdout and "Checked 25.0%" in done.stdout
    assert hits(tmp_path) == [4, 12, 4]


def test_a_log_without_requests_is_refused_and_a_compressed_one_is_read(tmp_path):
    prepare(tmp_path)
    (tmp_path / "log.gz").write_bytes(gzip.compress((tmp_path / "log.jsonl").read_bytes()))
    write_log(tmp_path / "log.jsonl", {"id": 1})
    refused(tmp_path, r"the log gave no request: .*log.jsonl:1")
    assert import_(tmp_path, log="log.gz").blocks == 16


def test_only_a_dry_run_goes_without_trust(tmp_path):
    prepare(tmp_path)
    before = snapshot(tmp_path)
    done = run_cli(*command(tmp_path), cwd=tmp_path)
    assert done.returncode == 2 and "--trust-source" in done.stderr
    planned = cli_json(*command(tmp_path, "--dry-run", "--delete-source"), cwd=tmp_path)
    assert snapshot(tmp_path) == before
    assert planned | {"dry_run": False} == cli_json(*command(tmp_path, "--trust-source", "--delete-source"))
    assert (planned["blocks"], planned["deleted_bytes"]) == (16, 20 * BLOCK_BYTES)
    assert scan(tmp_path / "old").blocks == 0 and import_(tmp_path, delete_source=True).blocks == 0


def test_it_resumes_after_kill_9_and_later_requests_win_a_small_store(tmp_path):
    prompts = [SAMPLE, *([token] * 40 for token in range(1, 21))]
    prepare(tmp_path, prompts)
    (tmp_path / "store/kvoffload.toml").write_text('disk_size = "1MiB"\n')
    assert join(fork(lambda: import_(tmp_path, lambda done, total: die(), delete_source=True))) == -9
    report = import_(tmp_path)
    assert report.present > 4 and report.blocks and report.dropped["no_room"]
    lengths = [served(tmp_path / "store", NS.chain(prompt)) for prompt in prompts[1:]]
    assert lengths == sorted(lengths) and lengths[0] == 0 and lengths[-8:] == [10] * 8
    check_store(tmp_path / "store")


def test_a_purge_by_origin_takes_the_import_out_and_keeps_it_out(tmp_path):
    prepare(tmp_path)
    import_(tmp_path)
    with catalog_of(tmp_path / "store", writable=True) as catalog:
        apply_purge(catalog, [{"origin": "import"}])
    assert import_(tmp_path).dropped == {"purged": 16}
    assert hits(tmp_path) == [4, 0, 0]


def test_tokens_are_kept_where_the_store_keeps_them(tmp_path):
    prepare(tmp_path)
    (tmp_path / "store/kvoffload.toml").write_text("keep_tokens = true\n")
    import_(tmp_path)
    (tail,) = (entry.header for entry in entries(tmp_path / "store") if entry.header.blocks == 8)
    with catalog_of(tmp_path / "store") as catalog:
        assert catalog.files.read_head(tail.id)[1] == NS.chain(LONG).block_tokens(4, 12)
