"""What the engine's thread does for a step's saves and for a load, counted on the simulated streams."""

import logging
import threading

import pytest
import torch

from kvoffload.errors import KVOffloadError
from kvoffload.service.loads import LoadRange
from kvoffload.service.saves import SaveRange
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from tests.service.node import Worker
from tests.tiers import kit
from tests.transfer import late
from tests.transfer.support import check_move, noise

BLOCKS, PACK = 256, 2


class Batching(late.LateDevice):
    batch_copy = late.LateDevice.copy_in_one_call


def counted(device, work, monkeypatch):
    """The calls on this thread. Others may wait for the device, but only afterwards."""
    here, over, synchronize = threading.current_thread(), threading.Event(), late.Event.synchronize
    with monkeypatch.context() as patch, device:
        patch.setattr(
            late.Event, "synchronize", lambda it: (threading.current_thread() is here or over.wait(), synchronize(it))
        )
        late.calls.clear()
        result, calls = work(), +late.calls
        over.set()
    return result, calls


@pytest.mark.parametrize(("page_bytes", "is_direct"), [(4096, False), (32768, True)])
def test_calls_do_not_grow_with_the_packs_and_none_waits(monkeypatch, page_bytes, is_direct):
    cache = noise(2 * BLOCKS * page_bytes).view(2, BLOCKS, page_bytes)
    pages, device, namespace = PagedKV(list(cache), BLOCKS), Batching(), kit.namespace(2 * page_bytes)
    with device:
        copier = Copier([pages], 32 << 20, backend=device)

    def save_and_load(store, blocks):
        chains = [kit.chain((blocks + token, blocks // 2), ns=namespace) for token in range(2)]
        wanted = [SaveRange(chain, 0, 0, len(chain), PACK) for chain in chains]

        def fill(pieces):
            return copier.gather(pages, range(blocks), [*pieces[0], *pieces[1]])

        reached, saving = counted(device, lambda: store.gather(wanted, fill), monkeypatch)
        assert reached == [blocks // 2] * 2 and store.flush()
        request, ids = LoadRange(chains[1], 0, 0, blocks // 2, 1), range(128, 128 + blocks // 2)

        def start_load():
            with store._membership.connection.lock:  # so that this thread is the one to take the delivery
                load = store.start_load(request, copier.sink(pages, ids))
                while not store.progress(load):
                    store.receive()
            return load

        load, loading = counted(device, start_load, monkeypatch)
        assert (load.wait(), load.tiers) == (blocks // 2, {"ram": blocks // 2})
        assert torch.equal(cache[:, ids], cache[:, blocks // 2 : blocks])
        return saving, loading

    with Worker(None, ram="64MiB", ns=namespace, disk_size=0, staging_size="64MiB") as worker:
        store = worker.store
        assert store.flush()
        (saving, loading), many = save_and_load(store, 2 * PACK), save_and_load(store, 64 * PACK)
    assert (saving, loading) == many
    assert (saving["driver"], loading["driver"], saving["wait"], loading["wait"]) == (1, 1, 0, 0)
    assert (loading["torch"] == 0) == is_direct


def scrambling(self, targets, sources, sizes, stream):
    self.copy_in_one_call(targets, sources.ravel()[::-1], sizes, stream)


def refusing(self, *arguments):
    raise KVOffloadError("CUDA error 801")


@pytest.mark.parametrize(("fault", "cause"), [(scrambling, "other bytes"), (refusing, "error 801")])
def test_a_batched_copy_that_fails_its_test_is_not_used(monkeypatch, caplog, fault, cause):
    monkeypatch.setattr(Batching, "batch_copy", fault)

    def make(num_blocks, seed):
        raw = noise(2 * num_blocks * 32768, seed)
        return [raw], list(raw.view(2, num_blocks, -1))

    class Eager(Batching):
        """Outside its `with`, torch's writes do not wait for the streams, so neither may the driver's."""

        def copy_in_one_call(self, *arguments):
            super().copy_in_one_call(*arguments)
            arguments[-1].synchronize()

    with caplog.at_level(logging.INFO, "kvoffload.transfer"):
        check_move(make, [3, 0, 1], [2, 5, 0], backend=Eager(), staging_bytes=1 << 20)
    assert cause in caplog.text
