"""The service's own pauses: its writer steps aside for clients, and it collects cycles only once its heap has grown."""

import gc
import threading
import weakref

from kvoffload import right_of_way
from kvoffload.right_of_way import RightOfWay
from tests.rig.service import NodeService, this_service
from tests.service.node import Worker
from tests.tiers.kit import chain, wait_for

SMALL = {"ram_size": "2MiB", "staging_size": "2MiB", "min_free": 0}


def test_the_writer_waits_until_no_client_does(monkeypatch):
    monkeypatch.setattr(right_of_way, "_MOST_SECONDS", 600)
    looks, wanted = [], [True]
    right = RightOfWay(lambda: looks.append(1) or wanted[0])
    (writer := threading.Thread(target=right.give, daemon=True)).start()
    wait_for(lambda: looks)
    right.offer_back()
    writer.join(0.05)
    assert writer.is_alive()
    wanted[0] = False
    right.offer_back()
    writer.join(60)
    assert not writer.is_alive()


def test_a_lookup_that_hangs_holds_up_no_write(path):
    def hang_lookups():
        this_service().core.probes.pool.submit(threading.Event().wait)

    with NodeService(path, **SMALL) as service, Worker(path) as worker:
        service.call(hang_lookups)
        worker.store.expect(chain((1, 4)))
        wait_for(lambda: service.call(lambda: this_service()._has_work()))
        worker.save(chain((2, 40)))
        assert worker.store.flush(60) and service.metric("saved_total", "blocks") == 40


def test_cycles_are_collected_once_the_heap_has_grown(path):
    def make_cycle():
        cycle = threading.Event()
        cycle.itself = cycle
        this_service().cycle = weakref.ref(cycle)
        return gc.isenabled()

    def grow():
        this_service().ballast = [[] for _ in range(300_000)]

    with NodeService(path, disk_size=0, **SMALL) as service:
        assert not service.call(make_cycle)
        service.call(grow)
        wait_for(lambda: service.call(lambda: this_service().cycle() is None))
