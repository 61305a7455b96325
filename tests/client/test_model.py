"""Random histories against a model of what must and must not be there. Replay one with `-k "history and [SEED]"`."""

import os
import random

import pytest

from kvoffload.maintenance.gc import apply_gc, plan_gc
from kvoffload.maintenance.verify import repair, verify
from kvoffload.settings import Settings
from tests.tiers import kit
from tests.tiers.faults import Faults
from tests.tiers.kit import NS, TWO_RANKS, allocated, chain, check_store, load, open_store, save

LIMIT = 3 << 20
SAFE_BLOCKS = 150  # so many of the most recently used blocks fit the limit even as packs of one block
SEEDS = range(int(os.environ.get("MODEL_TEST_SEEDS", "6")))


class History:
    def __init__(self, path, seed, monkeypatch):
        self.path, self.rng, self.faults = path, random.Random(seed), Faults(monkeypatch)
        self.possible = {}  # key -> salt, of all that was saved and not purged
        self.recency = {}  # key -> parts, the most recent last; these may be there
        self.certain = set()  # these must be there
        self.evicted = self.hits = 0
        self.store = None
        self.reopen()

    def prompt(self):
        rng = self.rng
        salt, ns = rng.choice([None, None, "a", "b"]), rng.choice([NS, NS, TWO_RANKS])
        stretches = [(rng.randrange(2), rng.choice([3, 9, 20])) for _ in range(rng.randint(1, 3))]
        return chain(*stretches, ns=ns, cache_salt=salt), salt

    def used(self, prompt, blocks):
        for key in reversed(prompt.keys[:blocks]):
            self.recency.pop(key, None)
            self.recency[key] = len(prompt.namespace.parts)
        room, safe = SAFE_BLOCKS, set()
        for key, parts in reversed(self.recency.items()):
            if (room := room - parts) >= 0:
                safe.add(key)
        self.certain &= safe

    def maybe_fault(self, *calls):
        return self.rng.random() < 0.3 and self.faults.arm(self.rng, calls)

    def save(self):
        prompt, salt = self.prompt()
        self.possible |= dict.fromkeys(prompt.keys, salt)
        is_harmful = self.maybe_fault("pwritev", "pwrite", "rename", "unlink", "ftruncate")
        is_saved = all([save(self.store, prompt, part) for part in range(len(prompt.namespace.parts))])  # noqa: C419
        assert is_saved or is_harmful
        self.certain |= set(prompt.keys if is_saved else ())
        self.used(prompt, len(prompt))

    def load(self):
        prompt, _ = self.prompt()
        is_harmful = self.maybe_fault("preadv")
        loaded = load(self.store, prompt, self.rng.randrange(len(prompt.namespace.parts)))
        assert all(key in self.possible for key in prompt.keys[:loaded])
        if is_harmful:
            self.certain.clear()  # an unreadable pack is forgotten, with all that hangs on it
        assert not self.certain.intersection(prompt.keys[loaded:])
        self.hits += loaded
        self.store.flush()
        self.used(prompt, loaded)

    def purge(self):
        salt = self.rng.choice("ab")
        kit.purge_tenant(self.path, salt)
        self.possible = {key: owner for key, owner in self.possible.items() if owner != salt}
        self.certain &= self.possible.keys()
        assert not [entry for entry in kit.entries(self.path) if entry.header.tenant == chain(cache_salt=salt).tenant]

    def gc(self):
        with kit.catalog_of(self.path, writable=True) as catalog:
            apply_gc(catalog, plan_gc(catalog, Settings(), max_size=LIMIT - (500 << 10)))
        check_store(self.path)

    def damage(self):
        if entries := sorted(kit.entries(self.path), key=lambda entry: entry.key):
            entry = self.rng.choice(entries)
            kit.flip(kit.pack_path(self.path, entry), self.rng.randrange(entry.file_bytes()))
            with kit.catalog_of(self.path, writable=True) as catalog:
                findings = verify(catalog)
                assert len(findings.damage) == 1
                repair(catalog, findings)
            self.certain.clear()

    def reopen(self):
        if self.store:
            self.store.close()
            self.evicted += self.store.counters.snapshot()["evicted_blocks.size"]
        self.store = open_store(self.path, disk_size=LIMIT, eviction="lru", ram_size=self.rng.choice([0, "1MiB"]))


@pytest.mark.parametrize("seed", SEEDS)
def test_history(path, seed, monkeypatch):
    history = History(path, seed, monkeypatch)
    steps = {history.save: 40, history.load: 40, history.purge: 2, history.gc: 3, history.damage: 2, history.reopen: 4}
    try:
        for step in history.rng.choices(list(steps), list(steps.values()), k=200):
            step()
            history.faults.disarm()
            assert allocated(path) <= 1.1 * LIMIT + LIMIT / 16
        history.gc()
        history.reopen()
    finally:
        history.store.close()
    assert history.hits and history.evicted and len(history.faults.fired) >= 4
