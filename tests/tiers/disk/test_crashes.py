"""Kills a process before each system call of each write path in turn, and checks what the next one finds."""

import itertools
import shutil

import pytest

from kvoffload.maintenance.gc import apply_gc, plan_gc
from kvoffload.maintenance.verify import repair, verify
from kvoffload.settings import Settings
from tests.tiers import kit
from tests.tiers.faults import before_each_change
from tests.tiers.kit import chain, check_store, load, open_store, save

COLD, KEPT = chain((1, 70), cache_salt="cold"), chain((2, 20))


def create(path):
    shutil.rmtree(path)
    yield
    with open_store(path, disk_size="1MiB") as store:
        save(store, chain((3, 2)))


def save_and_evict(path):
    yield
    with open_store(path) as store:
        save(store, chain((2, 20), (3, 24)))
        assert store.lookup(COLD) < 70


def touch(path):
    yield
    with open_store(path) as store:
        load(store, KEPT)


def forget_damage(path):
    last = max(kit.entries(path), key=lambda entry: entry.header.depth)
    kit.flip(kit.pack_path(path, last), last.file_bytes() - 1)
    yield
    with open_store(path) as store:
        assert load(store, COLD) == 69


def rebuild(path):
    (path / "index" / "data.mdb").unlink()
    yield
    with open_store(path) as store:
        store.lookup(KEPT)


def gc(path):
    yield
    with kit.catalog_of(path, writable=True) as catalog:
        apply_gc(catalog, plan_gc(catalog, Settings(), max_size=700 << 10))


def repair_damage(path):
    last = max(kit.entries(path), key=lambda entry: entry.header.depth)
    kit.flip(kit.pack_path(path, last), last.file_bytes() - 1)
    yield
    with kit.catalog_of(path, writable=True) as catalog:
        repair(catalog, verify(catalog))


def purge(path):
    yield
    kit.purge_tenant(path, "cold")


@pytest.mark.slow
@pytest.mark.parametrize(
    "path_of_writes", [create, save_and_evict, touch, forget_damage, rebuild, gc, repair_damage, purge]
)
def test_a_crash_at_each_step(tmp_path, path_of_writes):
    def run_until(step, work):
        steps = itertools.count()
        before_each_change(setattr, lambda: kit.die() if next(steps) == step else None)
        next(work, None)

    for step in itertools.count():
        path = tmp_path / str(step)
        with open_store(path, disk_size="1MiB") as store:
            assert save(store, COLD) and save(store, KEPT)
        next(work := path_of_writes(path))
        exit_code = kit.join(kit.fork(run_until, step, work))
        assert exit_code in (0, -9)
        with open_store(path) as store:
            assert load(store, KEPT) == (0 if path_of_writes is create else 20)
            cold = load(store, COLD)
            assert cold == 0 or not list((path / "tombstones").glob("*.json"))
            assert save(store, chain((4, 2))) and load(store, chain((4, 2))) == 2
        check_store(path)  # the next writer has cleared up, with no gc
        shutil.rmtree(path)
        if exit_code == 0:
            break
    assert step >= 2
