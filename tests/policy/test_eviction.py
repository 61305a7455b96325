import errno
import os
import shutil
import time

import pytest

from kvoffload.tiers.records import Pin
from tests.tiers import kit
from tests.tiers.disk.test_long_prompts import index_reads
from tests.tiers.kit import HYBRID, TWO_RANKS, allocated, chain, check_store, load, open_store, save, wait_for

LIMIT = 8 << 20  # about 1,000 blocks


@pytest.fixture
def store(path, request):
    with open_store(path, disk_size=LIMIT, ram_size="4MiB", eviction=getattr(request, "param", "auto")) as opened:
        yield opened


def crowd(store, blocks, first_token=100, between=lambda: None):
    for token in range(first_token, first_token + blocks // 25):
        assert save(store, chain((token, 25)))
        between()


def test_the_oldest_tail_goes_first_and_no_more_than_needed(store):
    save(store, chain((1, 500)))
    save(store, chain((2, 400)))
    save(store, chain((3, 300)))
    assert 250 < load(store, chain((1, 500))) < 324
    assert (load(store, chain((2, 400))), load(store, chain((3, 300)))) == (400, 300)
    assert 0.97 * LIMIT < allocated(store.path) < 1.02 * LIMIT
    check_store(store.path)


@pytest.mark.parametrize("use", ["load", "touch", "save"])
def test_a_hot_head_does_not_keep_its_cold_tail(store, use):
    whole = chain((1, 40))
    save(store, whole)
    uses = {"load": lambda c: load(store, c), "touch": store.touch, "save": lambda c: save(store, c)}
    crowd(store, 1200, between=lambda: uses[use](whole.head(10)))
    assert store.lookup(whole) == 10
    assert use != "load" or store.counters.snapshot()["hit_tokens.ram"] > 0
    check_store(store.path)


def test_a_lookup_is_no_use(store):
    save(store, chain((1, 40)))
    crowd(store, 1200, between=lambda: store.lookup(chain((1, 40))))
    assert store.lookup(chain((1, 40))) == 0


def test_a_chain_larger_than_the_store_keeps_its_head(store):
    save(store, chain((1, 3000)))
    assert 900 < load(store, chain((1, 3000))) < 1024
    check_store(store.path)


def test_stale_schemas_go_before_older_blocks(store):
    save(store, chain((1, 400)))
    save(store, chain((2, 400), ns=kit.namespace(key_schema=1)))
    crowd(store, 400)
    assert store.lookup(chain((1, 400))) == 400
    assert 0 < sum(entry.blocks for entry in kit.entries(store.path) if entry.header.key_schema == 1) < 250


def test_ranks_are_evicted_together(store):
    prompt = chain((1, 300), ns=TWO_RANKS)
    save(store, prompt, 0)
    save(store, chain((2, 50)))
    for end in (7, 130, 300):  # the ranks' packs do not line up
        save(store, prompt.head(end), 1)
    crowd(store, 700)
    held = [
        sum(e.blocks for e in kit.entries(store.path) if (e.header.namespace, e.header.part) == (TWO_RANKS.id, p))
        for p in (0, 1)
    ]
    assert 0 < held[0] == held[1] == store.lookup(prompt) < 300


@pytest.mark.parametrize("store", ["lru"], indirect=True)
def test_a_cold_checkpoint_goes_alone_and_a_head_never_outlives_its_last_one(store):
    prompt = chain((1, 80), ns=HYBRID)
    for end in (40, 80):
        save(store, prompt.head(end))
        save(store, prompt.head(end), part=1, start=end - 1)
        save(store, chain((end, 1)))
    assert store.lookup(prompt.head(79)) == 40
    crowd(store, 1200, between=lambda: store.touch(prompt))
    assert (store.lookup(prompt), store.lookup(prompt.head(79))) == (80, 0)

    def whole_or_gone():
        held = sum(entry.blocks for entry in kit.entries(store.path) if entry.header.namespace == HYBRID.id)
        assert held in (81, 0)

    crowd(store, 1200, first_token=500, between=whole_or_gone)
    assert store.lookup(prompt) == 0


def test_pinned_prefixes_stay_and_the_limit_still_holds(store):
    with kit.catalog_of(store.path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(chain((1, 30))))
    save(store, chain((1, 50)))
    crowd(store, 1500)
    assert load(store, chain((1, 50))) == 30
    assert allocated(store.path) < 1.02 * LIMIT


def test_a_save_does_not_walk_past_the_pinned_packs_again(store, monkeypatch):
    pinned = [chain((token, 1)) for token in range(1000, 1200)]
    with kit.catalog_of(store.path, writable=True) as catalog:
        for prompt in pinned:
            catalog.records.pins.add(Pin.of(prompt))
    assert all(save(store, prompt) for prompt in pinned)
    crowd(store, 1000)
    assert index_reads(monkeypatch, lambda: save(store, chain((1, 25)))) < 20
    with kit.catalog_of(store.path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(chain((2, 1))))
        catalog.records.pins.remove(Pin.of(unpinned := pinned.pop(100)).id)
    assert index_reads(monkeypatch, lambda: save(store, chain((3, 25)))) < 25
    on_disk = {entry.header.root for entry in kit.entries(store.path)}
    assert on_disk >= {prompt.hashes[0] for prompt in pinned} and unpinned.hashes[0] not in on_disk
    check_store(store.path)


def test_a_tenant_over_its_share_evicts_itself(path):
    with open_store(path, disk_size=LIMIT, tenant_share="25%") as store:
        save(store, chain((1, 100), cache_salt="quiet"))
        save(store, chain((1, 400)))
        for token in range(20):
            save(store, chain((token, 100), cache_salt="noisy"))
        noisy = [store.lookup(chain((token, 100), cache_salt="noisy")) for token in range(20)]
        assert noisy[-2:] == [100, 100] and sum(noisy) <= 256
        assert (store.lookup(chain((1, 100), cache_salt="quiet")), store.lookup(chain((1, 400)))) == (100, 400)


def test_expired_blocks_miss_at_once_and_are_deleted_unless_pinned(path, monkeypatch):
    with open_store(path, ttl="1h") as store:
        with kit.catalog_of(path, writable=True) as catalog:
            catalog.records.pins.add(Pin.of(chain((3, 2))))
        for token in (1, 2, 3):
            save(store, chain((token, 8)))
        now = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: now() + 2400 * 10**9)
        load(store, chain((2, 5)))
        store.flush()
        monkeypatch.setattr(time, "time_ns", lambda: now() + 4000 * 10**9)
        assert [store.lookup(chain((token, 8))) for token in (1, 2, 3)] == [0, 5, 2]
        wait_for(lambda: sum(entry.blocks for entry in kit.entries(path)) == 7)
        assert save(store, chain((2, 8))) and load(store, chain((2, 8))) == 8
    check_store(path)


def test_a_clock_that_goes_back_keeps_the_order(store, monkeypatch):
    save(store, chain((1, 500)))
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() - 86400 * 10**9)
    save(store, chain((2, 700)))
    assert store.lookup(chain((2, 700))) == 700 > store.lookup(chain((1, 500))) > 0


def test_descriptions_of_evicted_namespaces_do_not_pile_up(path):
    with open_store(path, disk_size="2MiB") as store:
        for step in range(120):
            save(store, chain((1, 14), ns=kit.namespace(weights=f"{step:x}")))
    described = {file.stem for file in (path / "namespaces").iterdir()}
    assert {entry.header.namespace for entry in kit.entries(path)} <= described and len(described) < 40


def test_a_lowered_limit_is_reached_without_a_save(store):
    crowd(store, 900)
    kit.cli_json("config", "--store", store.path, "disk_size=2MiB")
    wait_for(lambda: allocated(store.path) < 1.1 * (2 << 20))
    assert store.lookup(chain((135, 25))) == 25


def test_the_floor_of_free_space_is_kept(path, monkeypatch):
    usage, volume = shutil.disk_usage(path.parent), [6 << 20]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=volume[0] - allocated(path)))
    with open_store(path, min_free="2MiB") as store:
        crowd(store, 1000)
        assert 3.5 * 2**20 < allocated(path) <= 4.05 * 2**20
        volume[0] = 1 << 20
        assert not save(store, chain((1, 25)))
        assert store.counters.snapshot()["dropped_saves.disk_full"] == 1


def test_when_one_file_cannot_be_deleted_others_go(store, monkeypatch):
    save(store, chain((1, 60)))
    (stuck,) = (store.path / "packs").iterdir()
    unlink, truncate = os.unlink, os.ftruncate

    def refuse(name):
        if name.endswith(stuck.name):
            raise PermissionError(errno.EPERM, "Operation not permitted")

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", lambda name, **more: refuse(str(name)) or unlink(name, **more))
        patch.setattr(os, "ftruncate", lambda d, n: refuse(os.readlink(f"/proc/self/fd/{d}")) or truncate(d, n))
        crowd(store, 1500)
        assert stuck.exists() and store.lookup(chain((1, 60))) == 0
        assert allocated(store.path) < 1.02 * LIMIT
    save(store, chain((2, 1)))
    assert not stuck.exists()
    check_store(store.path)


@pytest.mark.slow
def test_several_processes_write_five_times_the_limit_with_kills_between(path):
    def write(first_token):
        with open_store(path, disk_size=LIMIT) as store:
            for token in range(first_token, first_token + 10**4):
                prompt = chain((token % 3, 10), (token, 60))
                store.save(prompt, kit.kv_for(prompt))

    with open_store(path, disk_size=LIMIT) as store:
        save(store, chain((8, 1)))
    written, peak, packs = set(), 0, path / "packs"
    for generation in range(5):
        writers = [kit.fork(write, 10**4 * (3 * generation + writer + 1)) for writer in range(3)]
        goal = len(written) + 25
        deadline = time.monotonic() + 60
        while len(written) < goal and time.monotonic() < deadline:
            with kit.catalog_of(path) as catalog, catalog.write_lock.held(shared=True):
                peak = max(peak, allocated(path))
            written |= set(os.listdir(packs))
            time.sleep(0.005)
        for writer in writers:
            os.kill(writer, 9)
            assert kit.join(writer) == -9
    assert len(written) >= 125
    assert 0.9 * LIMIT < peak <= 1.1 * LIMIT + 3 * LIMIT / 16
    with open_store(path) as store:
        save(store, chain((7, 1)))
    check_store(path)
