"""Consecutive packs are indexed with one search, and end up as they would one by one."""

import pytest

from kvoffload.format.pack import build_pack
from kvoffload.tiers.disk.commit import Save
from kvoffload.tiers.disk.tables import Tables
from tests.tiers import kit
from tests.tiers.kit import TWO_RANKS, chain, kv_for

PACK = 2


def commit_packs(store, prompt, part=0):
    """Write a whole prompt's packs aside, offer them to one transaction, and return whether each was added."""
    disk, saves, descriptors = store._runtime.disk, [], []
    for start in range(0, len(prompt), PACK):
        rows = kv_for(prompt, part)[start : start + PACK]
        pack = build_pack(prompt, part, start, rows, compress=False, keep_tokens=False)
        descriptors.append(disk.catalog.files.write_aside(pack))
        saves.append(Save(prompt, part, start, start + PACK, pack))
    added = [result.is_added for result in disk.commit(saves)]
    for save, descriptor, is_added in zip(saves, descriptors, added, strict=True):
        disk.catalog.files.close_aside(save.pack.header.id, descriptor, is_published=is_added)
    return added


def test_a_run_of_packs_takes_a_few_reads_of_the_index_for_each(store, monkeypatch):
    prompt, reads, entry = chain((1, 16 * PACK)), [], Tables.entry
    with monkeypatch.context() as patch:
        patch.setattr(Tables, "entry", lambda tables, key: reads.append(key) or entry(tables, key))
        assert all(commit_packs(store, prompt))
    assert len(reads) <= 3 * 16 and kit.load(store, prompt) == len(prompt)
    kit.check_store(store.path)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_run_fills_a_gap_and_leaves_the_packs_around_it(store, lost):
    prompt = chain((1, 5 * PACK))
    commit_packs(store, prompt)
    gone = next(it for it in kit.entries(store.path) if it.header.depth == lost * PACK)
    store._runtime.disk.forget(gone, 0)
    assert commit_packs(store, prompt) == [at == lost for at in range(5)]
    assert kit.load(store, prompt) == len(prompt)
    kit.check_store(store.path)


def test_the_runs_of_two_ranks_get_one_time_and_one_rank(store):
    prompt = chain((1, 5 * PACK), ns=TWO_RANKS)
    commit_packs(store, prompt, 0)
    commit_packs(store, chain((2, PACK)))
    commit_packs(store, prompt, 1)
    own = [it for it in kit.entries(store.path) if it.header.namespace == TWO_RANKS.id]
    assert len(own) == 10 and len({(it.stretches, it.ranks) for it in own}) == 1
    kit.check_store(store.path)
