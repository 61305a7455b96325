"""One node computes and another loads, in a folder and in a bucket alike."""

import dataclasses
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

import kvoffload as kv
from kvoffload.tiers.rates import CodecTrials
from kvoffload.tiers.shared import uploads
from tests.tiers import kit
from tests.tiers.kit import BLOCK_TOKENS, HYBRID, TWO_RANKS, chain, load, save
from tests.tiers.shared.fleet import WIDE, counts, probe

SLIDING = kit.namespace(parts=[kit.part(window=12)])
RECURRENT = kit.namespace(parts=[kit.part(rank=0, window=1), kit.part(rank=1, window=1)])


def test_an_empty_node_loads_what_another_computed_and_keeps_it(fleet):
    prompt = chain((1, 600), cache_salt="acme", lora=kv.Lora("sql", "cd"))
    fleet.seed(prompt)
    node = fleet.node("new")
    assert (node.lookup(prompt, local=True), node.lookup(prompt), probe(node, prompt)) == (0, 600, 600)
    assert load(node, prompt) == 600
    assert node.flush()
    assert counts(node)["hit_tokens.shared"] == 600 * BLOCK_TOKENS
    assert counts(node)["uploaded.blocks"] == 0
    node.close()
    with kit.open_store(node.path) as alone:
        assert load(alone, prompt) == 600
    kit.check_store(node.path)
    kept = {(e.header.computed_at, e.header.tenant, e.header.adapter) for e in kit.entries(node.path)}
    assert kept == {(prompt.computed_at, prompt.tenant, "sql")}


def test_a_download_keeps_the_date_and_origin_of_the_computation(folder):
    old = dataclasses.replace(chain((1, 6)), computed_at=5, origin="rehome")
    with folder.node() as first:
        save(first, old.head(3))
        save(first, dataclasses.replace(old, computed_at=7, origin="engine"), start=3)
    with folder.node() as second:
        assert load(second, chain((1, 6))) == 6
    assert [(e.header.computed_at, e.header.origin) for e in kit.entries(second.path)] == [(5, "rehome"), (7, "engine")]


def test_other_tenants_adapters_and_namespaces_miss(folder):
    folder.seed(chain((1, 4), cache_salt="acme"))
    node = folder.node()
    others = [
        chain((1, 4)),
        chain((1, 4), cache_salt="b"),
        chain((1, 4), cache_salt="acme", ns=kit.namespace(weights="cd")),
    ]
    assert [node.lookup(other) for other in others] == [0, 0, 0]
    assert node.lookup(chain((1, 4), cache_salt="acme")) == 4


def test_prompts_that_leave_a_pack_midway(fleet):
    first, second = chain((1, 20)), chain((1, 7), (2, 9))
    fleet.seed(first)
    fleet.seed(second)
    assert [(header.depth, header.blocks) for header in fleet.headers()] == [(0, 20), (7, 9)]
    assert load(fleet.node(), second) == 16
    assert load(fleet.node(), chain((1, 7), (2, 4), (3, 5))) == 11
    assert load(fleet.node(), first, start=13) == 7


def test_the_head_comes_from_disk_and_the_tail_from_the_middle_of_a_pack(fleet):
    prompt = chain((1, 20))
    fleet.seed(prompt)
    with kit.open_store(fleet.folder / "half") as alone:
        save(alone, prompt.head(5))
    node = fleet.node("half")
    assert load(node, prompt) == 20
    assert [counts(node)[f"hit_tokens.{tier}"] // BLOCK_TOKENS for tier in ("disk", "shared")] == [5, 15]
    assert counts(node)["bytes.downloaded"] < 16 * kit.BLOCK_BYTES + 2 * 16384
    assert node.flush() and node.lookup(prompt, local=True) == 20


def test_random_prompts_on_several_nodes_are_stored_once_and_found_by_all(folder):
    generator, nodes, stored = random.Random(8), [folder.node() for _ in range(3)], set()

    def random_chain():
        return chain(*((generator.randrange(2), generator.choice((1, 3, 100, 256))) for _ in range(3)))

    for _ in range(25):
        prompt, node = random_chain(), generator.choice(nodes)
        expected = sum(key in stored for key in prompt.keys)
        assert node.lookup(prompt) == expected == load(node, prompt)
        assert save(node, prompt, start=expected)
        stored.update(prompt.keys)
    assert sum(header.blocks for header in folder.headers()) == len(stored)


def test_racing_nodes_each_upload_from_where_they_differ(fleet):
    prompts = [chain((1, 10), (number + 2, 5)) for number in range(4)]
    threads = [threading.Thread(target=save, args=(fleet.node(), prompt)) for prompt in prompts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(header.blocks for header in fleet.headers()) == 10 + 4 * 5
    assert [load(fleet.node(), prompt) for prompt in prompts] == [15] * 4


def test_blocks_saved_one_by_one_go_as_one_object_when_the_store_closes(folder, monkeypatch):
    monkeypatch.setattr(uploads, "LINGER_SECONDS", 600)
    prompt = chain((1, 12))
    with folder.node() as node:
        for block in range(12):
            node.save(prompt.head(block + 1), kit.kv_for(prompt.head(block + 1), start=block), start=block)
    assert [header.blocks for header in folder.headers()] == [12]


def test_uploads_need_no_flush(folder):
    prompt = chain((1, 5))
    folder.node().save(prompt, kit.kv_for(prompt))
    other = folder.node()
    kit.wait_for(lambda: other.lookup(prompt) == 5)


def test_saving_a_tail_mends_a_head_that_has_expired(fleet):
    prompt = chain((1, 300))
    with fleet.node("writer") as writer:
        save(writer, prompt.head(280))
    fleet.storage.delete(fleet.names()[:1])
    reader = fleet.node()
    assert reader.lookup(prompt) == 0
    save(fleet.node("writer"), prompt, start=280)
    assert load(reader, prompt) == 300
    assert sum(header.blocks for header in fleet.headers()) == 300


def test_ranks_agree_on_the_shortest(fleet):
    prompt = chain((1, 8), ns=TWO_RANKS)
    with fleet.node() as writer:
        save(writer, prompt, part=0)
        save(writer, prompt.head(5), part=1)
    node = fleet.node()
    assert (node.lookup(prompt), load(node, prompt, part=0), load(node, prompt, part=1)) == (5, 5, 5)


def test_a_hybrid_hit_ends_at_the_deepest_checkpoint(fleet):
    prompt = chain((1, 700), ns=HYBRID)
    with fleet.node() as writer:
        save(writer, prompt, part=0)
        for end in (3, 301):
            save(writer, prompt.head(end), part=1, start=end - 1)
    node = fleet.node()
    assert [node.lookup(prompt.head(blocks)) for blocks in (700, 301, 300, 2)] == [301, 301, 3, 0]
    assert (load(node, prompt, part=0), load(node, prompt.head(301), part=1, start=300)) == (301, 1)
    assert node.flush() and node.lookup(prompt, local=True) == 301


@pytest.mark.parametrize("ns", [SLIDING, RECURRENT, HYBRID], ids=["sliding", "recurrent", "hybrid"])
def test_windows_are_found_as_a_local_store_finds_them(folder, ns):
    generator, writer = random.Random(3), folder.node()
    prompts = [
        chain((1, generator.randrange(90)), (number + 2, generator.randrange(1, 40)), ns=ns) for number in range(12)
    ]
    for prompt in prompts:
        for part, spec in enumerate(ns.parts):
            end = len(prompt) if generator.random() < 0.8 else generator.randrange(len(prompt)) + 1
            save(writer, prompt.head(end), part, start=max(0, end - (spec.window or end)))
    hits = []
    for prompt in [prompt.head(blocks) for prompt in prompts for blocks in (999, generator.randrange(1, 99))]:
        with folder.node(shared_mode="read_only") as node:
            hits.append(hit := node.lookup(prompt))
            assert hit == writer.lookup(prompt, local=True)
            for part, spec in enumerate(ns.parts):
                start = max(0, hit - (spec.window or hit))
                assert load(node, prompt.head(hit), part, start) == hit - start
    assert len(set(hits)) > 3


def test_a_miss_in_a_model_with_only_checkpoints_takes_few_requests(folder):
    folder.seed(chain((1, 16), ns=SLIDING))
    node = folder.node()
    before = counts(node)["shared_requests.get"]
    assert node.lookup(chain((2, 2000), ns=SLIDING)) == 0
    assert counts(node)["shared_requests.get"] - before <= 6


@pytest.mark.parametrize("settings", [{"shared_mode": "read_only"}, {"mode": "read_only"}])
def test_a_read_only_node_loads_and_writes_only_its_report(folder, settings):
    sound, damaged = chain((1, 6)), chain((2, 6))
    folder.seed(damaged)
    folder.flip(folder.names()[0], -1)
    folder.seed(sound)
    kit.open_store(folder.folder / "reader").close()
    before = kit.snapshot(folder.folder / "shared")
    with folder.node("reader", **settings) as node:
        assert (load(node, sound), load(node, damaged)) == (6, 5)
        save(node, chain((3, 4)))
    changed = {path for path, _ in kit.snapshot(folder.folder / "shared").items() ^ before.items() if path.is_file()}
    assert [path.parent.name for path in changed] == ["nodes"]


def test_mode_off_serves_nothing(folder):
    folder.seed(chain((1, 4)))
    node = folder.node(mode="off")
    assert (node.lookup(chain((1, 4))), node.probe(chain((1, 4))), load(node, chain((1, 4)))) == (0, 0, 0)


def test_token_ids_stay_on_the_node_and_files_are_private(folder):
    folder.seed(chain((1, 4)), keep_tokens=True)
    assert [header.has_tokens for header in folder.headers()] == [False]
    assert {path.stat().st_mode & 0o077 for path in (folder.folder / "shared").rglob("*")} == {0}


def test_a_small_staging_area_keeps_less_but_loads_everything(folder):
    prompt = chain((1, 40), ns=WIDE)
    folder.seed(prompt, compression="off")
    assert load(folder.node(staging_size="4MiB"), prompt) == 40


def bfloat16_blocks(blocks, block_bytes):
    values = np.random.default_rng(0).standard_normal(blocks * block_bytes // 2, np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8).reshape(blocks, block_bytes)


@pytest.mark.parametrize(("compression", "codec"), [("auto", "zstd"), ("zstd", "zstd"), ("off", "raw")])
def test_compressed_packs_load_from_any_block(fleet, compression, codec):
    prompt = chain((1, 9), ns=kv.Namespace("m", "ab", BLOCK_TOKENS, (4096,), "bfloat16"))
    blocks, out = bfloat16_blocks(9, 8192), np.zeros((9, 8192), np.uint8)
    with fleet.node(compression=compression) as writer:
        writer.save(prompt, blocks.data)
    assert [header.codec for header in fleet.headers()] == [codec]
    for start, stop in ((0, 9), (0, 2), (4, 7)):
        out[:] = 0
        assert fleet.node().load(prompt.head(stop), out[start:stop].data, start=start) == stop - start
        assert np.array_equal(out[start:stop], blocks[start:stop])


def test_auto_compresses_when_the_link_is_slower_than_the_codec():
    blocks = bfloat16_blocks(4, 2**19)
    choices = [
        CodecTrials(is_remote=True).should_compress("auto", link, blocks, "bfloat16") for link in (None, 1e3, 1e15)
    ]
    assert choices == [True, True, False]
    noise = np.random.default_rng(0).integers(256, size=blocks.shape, dtype=np.uint8)
    assert not CodecTrials(is_remote=True).should_compress("auto", 1.0, noise, "uint8")


@pytest.mark.slow
def test_a_store_without_a_shared_tier_does_not_even_import_it(tmp_path):
    code = "import sys, kvoffload; kvoffload.Store(sys.argv[1]).close(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True).stdout.split()
    assert "kvoffload.service.core" in modules
    assert not [name for name in modules if name.startswith(("obstore", "kvoffload.tiers.shared"))]
