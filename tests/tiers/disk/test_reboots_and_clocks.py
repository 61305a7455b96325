import time

import pytest

from kvoffload.tiers import record_folder
from kvoffload.tiers.disk import index
from tests.tiers import kit
from tests.tiers.kit import chain, check_store, fork, join, load, open_store, save

YEAR_NS = 365 * 86400 * 10**9


def is_sealed(path):
    with kit.catalog_of(path) as opened:
        return opened.index.is_sealed()


@pytest.mark.parametrize("is_clean", [True, False])
def test_an_index_outlasts_a_reboot_only_if_nothing_changed_after_a_clean_close(path, is_clean, monkeypatch):
    with open_store(path) as store:
        save(store, chain((1, 8)))
    if not is_clean:
        assert join(fork(lambda: save(open_store(path), chain((2, 8))))) == 0
    monkeypatch.setattr(index, "_BOOT_ID", "the-next-boot")
    assert is_sealed(path) == is_clean
    with open_store(path) as store:
        assert load(store, chain((1, 8))) == 8
        assert save(store, chain((3, 8)))
    check_store(path)


def test_times_of_use_come_back_from_a_clock_that_was_ahead_and_keep_their_order(store, monkeypatch):
    save(store, chain((1, 8)))
    with monkeypatch.context() as ahead:
        ahead.setattr(time, "time_ns", lambda real=time.time_ns: real() + YEAR_NS)
        save(store, chain((2, 8)))
        save(store, chain((2, 4), (3, 4)))
    save(store, chain((4, 8)))
    times = {entry.header.hash_at(entry.blocks - 1): entry.stretches[-1].used_at for entry in kit.entries(store.path)}
    last_blocks = [it.hashes[-1] for it in (chain((1, 8)), chain((2, 8)), chain((2, 4), (3, 4)), chain((4, 8)))]
    assert sorted(times, key=times.get) == last_blocks
    assert max(times.values()) <= time.time_ns()
    check_store(store.path)


@pytest.mark.parametrize("clock_error", [0, -YEAR_NS])
def test_lookups_stop_listing_the_tombstones_soon_after_a_purge(store, clock_error, monkeypatch):
    save(store, chain((1, 8)))
    kit.purge_tenant(store.path, "gone")
    monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + clock_error)
    for _ in range(2):
        assert store.lookup(chain((1, 8))) == 8
        time.sleep(0.1)
    listed, names = [], record_folder._file_names
    monkeypatch.setattr(record_folder, "_file_names", lambda folder: listed.append(folder.name) or names(folder))
    assert store.lookup(chain((1, 8))) == 8
    assert "tombstones" not in listed
