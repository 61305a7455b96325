"""An engine's worker with no engine: a client of a real service, whose bytes follow from their keys."""

import os
import signal
import uuid
from pathlib import Path

import numpy as np

from kvoffload.client.engine import EngineId, WorkerStore
from kvoffload.service.loads import LoadRange
from kvoffload.service.saves import SaveRange
from kvoffload.transfer.host import FinishedCopy
from tests.tiers.kit import NS, kv_for, wait_for


class Into:
    """A load's target: an array."""

    def __init__(self, out, copy=FinishedCopy):
        self.out, self._copy = out, copy

    def start_copy(self, pieces, may_wait):
        for piece in pieces:
            self.out[piece.start : piece.stop] = piece.rows()
        return self._copy()


class Worker:
    def __init__(self, path, *, ram="4MiB", rank=0, engine=None, ns=NS, saves=True, **settings):
        from kvoffload.units import parse_size

        settings = {"store": path, "staging_size": "4MiB", "min_free": 0} | settings
        self.store = WorkerStore(settings, engine or EngineId(uuid.uuid4().hex), rank, parse_size(ram), saves=saves)
        self.store.attach(ns)

    @property
    def service_pid(self):
        return self.store.service.pid

    @property
    def counts(self):
        return self.store.counters.snapshot()

    def try_save(self, chain, part=0, start=0, copy=FinishedCopy, is_valid=None):
        """One step's save. Return the block up to which there was room."""
        right = kv_for(chain, part)

        def fill(pieces):
            for piece in pieces[0]:
                piece.rows(writable=True)[:] = right[piece.start : piece.stop]
            return copy()

        run = SaveRange(chain, part, start, len(chain), self.store.run_blocks(chain.namespace, part))
        return self.store.gather([run], fill, is_valid)[0]

    def save(self, chain, part=0, **options):
        """Over as many steps as it takes."""
        reached = [0]

        def step():
            reached[0] = self.try_save(chain, part, reached[0], **options)
            return reached[0] == len(chain)

        wait_for(step)

    def probe(self, chain, **options):
        return wait_for(lambda: (found := self.store.probe(chain, **options)) is not None and [found])[0]

    def start_load(self, chain, part=0, stop=None, copy=FinishedCopy):
        target = Into(np.zeros_like(kv_for(chain, part)), copy)
        stop = len(chain) if stop is None else stop
        return self.store.start_load(LoadRange(chain, part, 0, stop, stop), target), target.out

    def load(self, chain, part=0):
        """How many blocks load. No row may hold wrong bytes."""
        (load, out), right = self.start_load(chain, part), kv_for(chain, part)
        loaded, self.tiers = load.wait(), load.tiers
        assert np.array_equal(out[:loaded], right[:loaded])
        assert all(not row.any() or np.array_equal(row, good) for row, good in zip(out, right, strict=True))
        return loaded

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.store.close(10)


class HeldCopy:
    """A device's copy, which ends when the test says so."""

    def __init__(self, ended):
        self._ended = ended

    def has_ended(self):
        return self._ended.is_set()

    def wait(self):
        self._ended.wait()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_running(pid))
