"""A full RAM tier drops first what an engine holds, and gets it back with its date and origin. No engine runs here."""

import threading
import time
from dataclasses import replace

import pytest
import torch

from kvoffload.connector.held_blocks import HeldBlocks, LateRun
from kvoffload.service import protocol
from kvoffload.service.server import loop
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from tests.rig.service import NodeService, this_service
from tests.service.node import Worker
from tests.tiers import kit
from tests.tiers.kit import BLOCK_BYTES, NS, chain, kv_for, wait_for

LENGTH, FITTING = 32, 8  # blocks in a prompt, and prompts in RAM
SMALL = {"ram_size": "2MiB", "staging_size": "2MiB", "min_free": 0}
OLDEST, HELD = chain((1, LENGTH)), chain((2, LENGTH), cache_salt="acme")

_disk_works = threading.Event()  # in the service's process


class Holder(Worker):
    """A worker whose engine has one prompt in its pages."""

    def __init__(self, path, **settings):
        super().__init__(path, **settings)
        self.pages = PagedKV([torch.from_numpy(kv_for(HELD).copy())], LENGTH)
        self.held = HeldBlocks(self.store, Copier([self.pages]))

    def hold(self, prompt=HELD):
        self.save(prompt)
        self.held.hold(NS, 0, 0, prompt.hashes)

    def fill(self, count=FITTING - 1, first=10):
        for token in range(first, first + count):
            self.save(chain((token, LENGTH)))

    def notices(self):
        """Any answer comes after the notices of all that was sent before."""
        self.store.lookup(OLDEST)
        return self.held.follow()

    def dropped(self):
        self.notices()
        return len(self.held.dropped(0))

    def copy_late(self, **changes):
        late = replace(HELD, **{"computed_at": time.time_ns(), "last_used_at": time.time_ns()} | changes)
        run = LateRun(late, 0, 0, LENGTH, self.pages, list(range(LENGTH)))
        wait_for(lambda: [self.held.copy([run]), not self.dropped()][1])


@pytest.fixture(scope="module")
def _service(tmp_path_factory):
    with NodeService(tmp_path_factory.mktemp("held") / "store", disk_size=0, eviction="lru", **SMALL) as running:
        yield running


@pytest.fixture
def service(_service):
    """With RAM as it is at the start."""

    def start_afresh():
        loop.DEAD_CLIENT_SECONDS = 0  # for which the last test's workers would keep their slots
        wait_for(lambda: not (this_service().clients or this_service()._gone))
        ram = this_service().core.ram
        ram.release(HELD.tenant, "session")
        ram.clear()
        ram._in_engines._moved = 0

    _service.call(start_afresh)
    return _service


def in_ram(prompt):
    return [(it.source, len(it.blocks)) for it in this_service().core.ram.find(prompt, 0, 0, len(prompt))]


def test_what_an_engine_holds_goes_first_and_is_a_hit_for_that_engine_alone(service):
    imported = replace(HELD, computed_at=time.time_ns() - 10**9, origin="import")
    with Holder(service.store) as engine, Worker(service.store) as other:
        engine.save(OLDEST)
        engine.hold(imported)
        engine.fill(FITTING - 2)
        assert engine.dropped() == 0, "RAM has room"
        engine.fill(1, first=99)
        assert (engine.dropped(), engine.load(OLDEST)) == (LENGTH, LENGTH)
        assert (engine.probe(HELD), other.probe(HELD), other.load(HELD)) == (LENGTH, 0, 0)

        observed = service.call(lambda: this_service().core.ram.policy.reuse.observations)
        engine.copy_late()
        assert service.call(lambda: this_service().core.ram.policy.reuse.observations) == observed, "it is no use"
        assert {(it.computed_at, it.origin) for it, _ in service.call(in_ram, HELD)} == {
            (imported.computed_at, "import")
        }
        assert (other.load(HELD), engine.counts["late_copies.made"]) == (LENGTH, LENGTH)
        assert engine.counts["bytes.copied_late"] == LENGTH * BLOCK_BYTES


@pytest.mark.parametrize("why", ["released", "retained", "too little", "gone", "moving"])
def test_ram_evicts_in_its_usual_order_where_dropping_would_not_pay(service, why):
    with Holder(service.store) as saver, Holder(service.store) as engine:
        saver.save(OLDEST)
        saver.notices()
        engine.save(HELD)
        engine.held.hold(NS, 0, 0, HELD.hashes[: LENGTH - (why == "too little")])
        if why == "released":
            engine.held.release(0, HELD.hashes)
        elif why == "retained":
            engine.store.retain("session", HELD, 60)
        elif why == "moving":
            engine.notices()
            assert saver.probe(HELD) == LENGTH
        engine.notices()
        if why == "gone":
            engine.store.close(10)
            wait_for(lambda: service.call(lambda: len(this_service().clients)) == 1)
        saver.fill()
        assert (saver.load(HELD), saver.load(OLDEST)) == (LENGTH, 0)


def test_a_purge_covers_what_only_the_engine_has(path):
    with NodeService(path, disk_size=0, **SMALL), Holder(path) as engine:
        engine.hold()
        engine.fill(FITTING)
        assert (engine.dropped(), engine.probe(HELD)) == (LENGTH, LENGTH)
        kit.purge_tenant(path, "acme")
        assert engine.probe(HELD) == 0
        engine.copy_late()  # by an engine that has not heard of it, and under a later date
        assert (engine.probe(HELD), engine.load(HELD)) == (0, 0)


def test_a_late_copy_does_not_outlive_the_ttl_of_its_last_use(path):
    with NodeService(path, disk_size=0, ttl="1h", **SMALL), Holder(path, ttl="1h") as engine:
        engine.hold()
        engine.fill(FITTING)
        assert engine.dropped() == LENGTH
        engine.copy_late(last_used_at=time.time_ns() - 3601 * 10**9)
        assert (engine.counts["late_copies.made"], engine.load(HELD)) == (LENGTH, 0)


def test_a_block_that_is_dropped_as_it_is_released_is_still_copied(service):
    with Holder(service.store) as engine:
        engine.hold()
        engine.fill(FITTING)
        engine.held.release_undropped(0, HELD.hashes)  # before it has looked at the notice
        assert engine.notices()[0] == {0: set(HELD.hashes)}
        engine.copy_late()
        assert engine.load(HELD) == LENGTH


def test_what_the_usual_order_evicts_of_an_engines_blocks_comes_back_too(service):
    with Holder(service.store) as engine, Worker(service.store) as other:
        engine.hold()
        assert engine.dropped() == 0 and other.probe(HELD) == LENGTH  # so none is dropped early
        engine.fill(FITTING)
        assert (engine.dropped(), other.load(HELD), engine.probe(HELD)) == (LENGTH, 0, LENGTH)


def _hold_up_the_disk():
    commit = DiskTier.commit
    DiskTier.commit = lambda *args: _disk_works.wait() and commit(*args)


def _let_the_disk_work():
    _disk_works.set()


def test_blocks_stay_until_the_disk_has_them_and_a_late_copy_is_not_written_again(path):
    with NodeService(path, disk_size="64MiB", **SMALL) as service, Holder(path) as engine:
        engine.fill()
        assert engine.store.flush()
        service.call(_hold_up_the_disk)
        engine.hold()
        engine.fill(1, first=98)
        assert engine.dropped() == 0
        service.call(_let_the_disk_work)
        assert engine.store.flush()
        engine.fill(1, first=99)
        assert engine.dropped() == LENGTH and engine.store.flush()
        queued = service.call(lambda: this_service().core.behind.queue.last_ticket)
        engine.copy_late()
        assert service.call(lambda: this_service().core.behind.queue.last_ticket) == queued
    assert sum(it.blocks for it in kit.entries(path)) == (FITTING + 2) * LENGTH


def shed_writes(sheds):
    this_service().core.behind.queue.is_full = lambda: sheds


def test_a_client_that_holds_a_part_that_is_not_there_is_dropped(service):
    with Holder(service.store) as engine:
        connection = engine.store._membership.connection
        connection.send(protocol.Holding(connection.name(NS), 1, 0, HELD.hashes, 0))
        wait_for(lambda: not connection.is_open)
        assert "holds blocks that it could not save" in service.log
