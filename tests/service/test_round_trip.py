import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import kvoffload as kv
from tests.tiers import kit
from tests.tiers.kit import HYBRID, NS, TWO_RANKS, chain, check_store, kv_for, load, open_store, save

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", [{}, {"ram_size": "8MiB"}, {"compression": "zstd"}], ids=str)
def test_every_bit_pattern_comes_back(path, dtype, settings):
    shape = (3, 7, 331)  # no multiple of a page
    prompt = kv.Namespace("m", "ab", 4, shape, dtype).chain(range(42))
    blocks = torch.randn(10, *shape, generator=torch.Generator().manual_seed(0)).abs().to(dtype)
    noise = np.random.default_rng(0).integers(0, 256, math.prod(shape) * dtype.itemsize, dtype=np.uint8)
    blocks[3].view(torch.uint8).view(-1).copy_(torch.from_numpy(noise))  # NaNs and all
    out = torch.zeros_like(blocks)
    with open_store(path, **settings) as store:
        store.save(prompt, blocks)
        assert store.flush()
        assert store.load(prompt, out) == 10
        tier = "ram" if "ram_size" in settings else "disk"
        assert store.counters.snapshot()[f"hit_tokens.{tier}"] == 40
    assert torch.equal(out.view(torch.uint8), blocks.view(torch.uint8))
    assert {entry.header.codec for entry in kit.entries(path)} == {"zstd" if "compression" in settings else "raw"}
    check_store(path)


def test_strided_tensors_and_inference_tensors_work(store):
    prompt = kv.Namespace("m", "ab", 4, (3, 5), "bfloat16").chain(range(8))
    blocks = torch.randn(5, 3, 2, dtype=torch.bfloat16, requires_grad=True).permute(2, 1, 0)
    store.save(prompt, blocks)
    store.flush()
    with torch.inference_mode():
        out = torch.zeros(3, 2, 5, dtype=torch.bfloat16).transpose(0, 1)
    assert store.load(prompt, out) == 2
    assert torch.equal(out, blocks)


@pytest.mark.gpu
def test_tensors_on_a_gpu_round_trip(store):
    prompt = kv.Namespace("m", "ab", 4, (3, 5), "bfloat16").chain(range(8))
    blocks = torch.randn(2, 3, 5, dtype=torch.bfloat16, device="cuda")
    store.save(prompt, blocks)
    store.flush()
    assert store.load(prompt, out := torch.zeros_like(blocks)) == 2
    assert torch.equal(out, blocks)


def test_the_callers_blocks_are_reusable_on_return(store):
    prompt = chain((1, 600))
    blocks = kv_for(prompt).copy()
    store.save(prompt, blocks)
    blocks[:] = 0
    store.flush()
    assert load(store, prompt) == 600


def test_a_prompt_shorter_than_a_block_is_a_clean_miss(store):
    assert save(store, NS.chain([1]))
    assert (store.lookup(NS.chain([1])), load(store, NS.chain([1])), store.probe(NS.chain([]))) == (0, 0, 0)


@pytest.mark.parametrize("compression", ["off", "zstd"])
def test_branches_share_their_head_on_disk(path, compression):
    with open_store(path, compression=compression) as store:
        save(store, chain((1, 10)))
        save(store, chain((1, 6), (2, 3)))
        save(store, chain((1, 12)))
        assert store.counters.snapshot()["saved.blocks"] == 15
        assert load(store, chain((1, 6), (2, 5))) == 9
        assert load(store, chain((1, 20))) == 12
        assert load(store, chain((1, 3), (3, 3))) == 3
        assert load(store, chain((1, 12)), start=5) == 7
    check_store(path)


def test_blocks_without_their_parent_are_dropped(store):
    assert not save(store, chain((1, 8)), start=4)
    assert store.counters.snapshot()["dropped_saves.no_parent"] == 1
    assert kit.entries(store.path) == []


def test_an_entry_of_another_key_schema_is_never_served(store):
    old = chain((1, 4), ns=kit.namespace(key_schema=1))
    assert save(store, old)
    assert [entry.header.key_schema for entry in kit.entries(store.path)] == [1]
    assert (store.lookup(old), load(store, old), store.lookup(chain((1, 4)))) == (0, 0, 0)


def test_ranks_use_what_all_of_them_have(store):
    prompt = chain((1, 8), ns=TWO_RANKS)
    save(store, prompt, part=0)
    assert store.lookup(prompt) == 0
    save(store, prompt.head(5), part=1)
    assert (store.lookup(prompt), load(store, prompt, 0), load(store, prompt, 1)) == (5, 5, 5)


def test_a_hybrid_hit_ends_at_the_deepest_checkpoint(store):
    prompt = chain((1, 8), ns=HYBRID)
    save(store, prompt)
    assert store.lookup(prompt) == 0
    for end in (2, 4):
        save(store, prompt.head(end), part=1, start=end - 1)
    assert [store.lookup(prompt.head(blocks)) for blocks in (8, 4, 3, 1)] == [4, 4, 2, 0]
    assert load(store, prompt.head(4), part=1, start=3) == 1


@pytest.mark.parametrize("seed", range(20))
def test_windows_agree_with_a_search_by_brute_force(store, seed):
    random, windows = np.random.default_rng(seed), (None, 3, 5)
    ns = kit.namespace(parts=[kv.Part(block_shape=(8,), group=g, window=w) for g, w in enumerate(windows)])
    prompt, present = chain((1, 60), ns=ns), [set(range(55)), set(), set()]
    save(store, prompt.head(55))
    for part in (1, 2):
        for start in random.choice([0, *range(0, 54, 3)], 8, replace=False).tolist():
            stop = start + int(random.integers(1, 7))
            save(store, prompt.head(stop), part, start)
            present[part] |= set(range(start, stop))
    for limit in range(61):
        complete = [
            n
            for n in range(limit + 1)
            if all(set(range(max(0, n - (w or n)), n)) <= have for w, have in zip(windows, present, strict=True))
        ]
        assert store.lookup(prompt.head(limit)) == (hit := max(complete))
        assert load(store, prompt.head(hit), 2, max(0, hit - 5)) == min(hit, 5)


def test_flushed_blocks_survive_kill_9_and_are_not_written_again(path):
    script = (
        "import sys; from tests.tiers.kit import *\n"
        "store = open_store(sys.argv[1]); save(store, chain((1, 300), cache_salt='s')); die()"
    )
    killed = subprocess.run([sys.executable, "-c", script, path], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert killed.returncode == -9
    before = kit.snapshot(path / "packs")
    with open_store(path) as store:
        assert load(store, chain((1, 300), cache_salt="s")) == 300
        assert save(store, chain((1, 300), cache_salt="s"))
    assert kit.snapshot(path / "packs") == before


def test_queued_saves_are_finished_at_exit(path):
    script = (
        "import sys; from tests.tiers.kit import *; c = chain((1, 900)); open_store(sys.argv[1]).save(c, kv_for(c))"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    with open_store(path) as store:
        assert load(store, chain((1, 900))) == 900


def test_tokens_are_kept_only_on_request_and_never_for_salts_or_in_the_index(path):
    def holders(token):
        needle = token.to_bytes(4, "little") * 4
        return [file.parent.name for file, (_, data) in kit.snapshot(path).items() if data and needle in data]

    with open_store(path) as store:
        save(store, chain((111, 2)))
    with open_store(path, keep_tokens=True) as store:
        save(store, chain((222, 2)))
        save(store, chain((333, 2), cache_salt="top-secret"))
    assert (holders(111), holders(222), holders(333)) == ([], ["packs"], [])
    assert not any(data and b"top-secret" in data for _, data in kit.snapshot(path).values())
    check_store(path)
