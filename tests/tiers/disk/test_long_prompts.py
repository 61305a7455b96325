"""A long prompt's packs are committed without a walk from its root each, and end up as they would with one."""

import random

import msgspec
import pytest

from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.ram.directory import Directory
from tests.tiers import kit

PACK = 2


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Packs of two blocks stand for packs of large ones, and the tests' saves count as close in time."""
    monkeypatch.setattr("kvoffload.format.header.PACK_BLOCKS", PACK)
    monkeypatch.setattr("kvoffload.policy.sharing.NS_PER_SECOND", 10**12)
    with kit.open_store(tmp_path / "store") as store:
        yield store


def index_reads(monkeypatch, work):
    reads, entry = [], Tables.entry
    with monkeypatch.context() as patch:
        patch.setattr(Tables, "entry", lambda tables, key: reads.append(key) or entry(tables, key))
        assert work()
    return len(reads)


@pytest.mark.parametrize("is_stored", [False, True])
def test_index_reads_grow_in_step_with_the_prompt(store, monkeypatch, is_stored):
    short, long = kit.chain((1, 40)), kit.chain((2, 160))
    assert not is_stored or (kit.save(store, short) and kit.save(store, long) and kit.save(store, kit.chain((3, 1))))
    reads = [index_reads(monkeypatch, lambda chain=chain: kit.save(store, chain)) for chain in (short, long)]
    assert reads[1] < 5 * reads[0]
    assert kit.load(store, long) == 160
    assert len({entry.stretches[0].used_at for entry in kit.entries(store.path) if entry.header.depth >= 40}) == 1
    kit.check_store(store.path)


def cut_as_an_older_release(change, entry, keep):
    """It knows nothing of `open_uses`, so it leaves the field out."""
    change.cut(entry, keep)
    totals, change.tables._totals = msgspec.structs.asdict(change.tables.totals), None
    change.tables._put(b"m", {name: totals[name] for name in ("disk_bytes", "clock")})


@pytest.mark.parametrize("cut", [Change.cut, cut_as_an_older_release])
def test_a_gap_made_since_the_last_pack_is_noticed_and_then_healed(store, cut):
    chain = kit.chain((1, 40))
    assert kit.save(store, chain.head(30))
    early = kit.entries(store.path)[2]
    with kit.catalog_of(store.path, writable=True) as catalog:
        catalog.change(lambda change: cut(change, early, 1))

    assert not kit.save(store, chain, start=30)
    assert store.counters.snapshot()["dropped_saves.no_parent"] == 5
    assert kit.save(store, chain)
    assert kit.load(store, chain) == 40


@pytest.mark.parametrize("seed", range(4))
def test_ranks_and_branches_in_any_order_leave_no_block_newer_than_its_parent(store, seed):
    rng, saved = random.Random(seed), {}
    chains = [kit.chain((1, shared), (2 + shared, 45 - shared), ns=kit.TWO_RANKS) for shared in (9, 21, 44)]
    for _ in range(60):
        chain, rank = rng.choice(chains[:1] * 4 + chains), rng.randrange(2)
        held = saved.get((chain.keys[-1], rank), 0)
        start = rng.choice([held, rng.randint(0, held)])
        stop = min(45, start + rng.randint(1, 12))
        assert kit.save(store, chain.head(stop), rank, start)
        saved[chain.keys[-1], rank] = max(held, stop)
    kit.check_store(store.path)
    for chain in chains:
        assert kit.load(store, chain) >= min(saved.get((chain.keys[-1], rank), 0) for rank in range(2))


def save_in_turns(store, chains, stop):
    return all(kit.save(store, it.head(start + PACK), start=start) for start in range(0, stop, PACK) for it in chains)


@pytest.mark.parametrize("tier", ["disk", "ram"])
def test_prompts_that_take_turns_cost_no_more_for_being_long(store, tier, monkeypatch):
    def steps(blocks):
        chains, walked, runs = [kit.chain((blocks + token, blocks)) for token in range(3)], [], Directory.runs
        with kit.open_store(None, disk_size=0, ram_size="64MiB") as ram, monkeypatch.context() as patch:
            patch.setattr(Directory, "runs", lambda *a, **k: (walked.append(1) or run for run in runs(*a, **k)))
            used = store if tier == "disk" else ram
            reads = index_reads(monkeypatch, lambda: save_in_turns(used, chains, blocks))
            assert [kit.load(used, chain) for chain in chains] == [blocks] * 3
        return reads + len(walked)

    assert steps(640) < 5 * steps(160)
    kit.check_store(store.path)


def test_evicting_a_long_prompt_does_not_read_all_its_packs_for_each_save(store, monkeypatch):
    assert kit.save(store, kit.chain((1, 1600)))
    store.close()
    with kit.open_store(store.path, disk_size=kit.allocated(store.path)) as full:
        reads = index_reads(monkeypatch, lambda: all(kit.save(full, kit.chain((n, 2))) for n in range(2, 102)))
        assert 1200 < full.lookup(kit.chain((1, 1600))) < 1500
    assert reads < 100 * 800 / 10
