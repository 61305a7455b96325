"""Kills and stops a service and its clients at random points: `python -m tests.stress.service_soak --faults 500`.

Clients save and load through copies that end late, as a device's do, and check every byte. A client that raises, or
that gets a wrong byte, fails the run. So does memory that is still taken once all of them have gone.
"""

import argparse
import contextlib
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from kvoffload.service import addresses, protocol
from kvoffload.service.loads import LoadRange
from kvoffload.service.saves import SaveRange
from tests.rig.service import NodeService
from tests.service.node import Worker
from tests.tiers import kit

CLIENTS = 3
NAMESPACES = (kit.NS, kit.namespace(3 * 4096 + 512, weights="cd"))
SETTINGS = {"ram_size": "3MiB", "staging_size": "3MiB", "disk_size": "16MiB", "min_free": 0}


class LateCopy:
    """It moves its bytes only as it ends, so a slot that was given away too early shows as wrong bytes."""

    def __init__(self, move, seconds):
        self._thread = threading.Timer(seconds, move)
        self._thread.start()

    def has_ended(self):
        return not self._thread.is_alive()

    def wait(self):
        self._thread.join()


def run_client(path, seed, tally):
    rng = random.Random(seed)
    namespace = NAMESPACES[seed % CLIENTS == 0]
    worker = Worker(path, ns=namespace, ram="1MiB", staging_size="1MiB", load_timeout=0.5)

    def late(move):
        return LateCopy(move, rng.choice([0, 0.001, 0.02]))

    while True:
        chain = kit.chain(
            *((rng.randrange(4), rng.choice([3, 11, 30])) for _ in range(rng.randint(1, 3))), ns=namespace
        )
        right, stored = kit.kv_for(chain), worker.probe(chain)
        out = np.zeros_like(right)

        class Target:
            def start_copy(self, pieces, may_wait, out=out):
                return late(lambda: [np.copyto(out[it.start : it.stop], it.rows()) for it in pieces])

        def fill(pieces, right=right):
            return late(lambda: [np.copyto(it.rows(writable=True), right[it.start : it.stop]) for it in pieces[0]])

        load = worker.store.start_load(LoadRange(chain, 0, 0, stored, stored), Target())
        if rng.random() < 0.1:
            load.abort()
        loaded = load.wait()
        assert np.array_equal(out[:loaded], right[:loaded]), "wrong bytes"
        assert all(not row.any() or np.array_equal(row, good) for row, good in zip(out, right, strict=True))
        worker.store.gather([SaveRange(chain, 0, loaded, len(chain), worker.store.run_blocks(namespace, 0))], fill)
        os.write(tally, b"h" if loaded else b"m")
        time.sleep(0.002)


def send_nonsense(path, rng):
    """A real conversation with a few bytes changed, in a namespace of its own, where it may save anything."""
    namespace = kit.namespace(weights="ee")
    wire = protocol.WireChain.of(kit.chain((1, 8), ns=namespace))
    opening = [protocol.Hello("nonsense", 0, True), protocol.Describe(namespace.to_dict())]
    messages = [
        protocol.Attach(namespace.id),
        protocol.Lookup(0, wire, None),
        protocol.Save(1, [wire], [protocol.SavedRun(0, 0, 0, [(rng.randrange(20), 0, 8)], 0)], False, 0, True, []),
        protocol.StartLoad(2, wire, 0, 0, 8, 8, 1.0),
        protocol.Landed(1, True),
        protocol.Release(0),
    ]
    frames = [len(body).to_bytes(4, "little") + body for body in map(msgspec.msgpack.encode, [*opening, *messages])]
    data = bytearray(b"".join(frames[2:]))
    for _ in range(rng.randrange(4)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    with addresses.connect_in_store(path) as link, contextlib.suppress(OSError):
        link.sendall(b"".join(frames[:2]) + data)
        time.sleep(0.02)


def soak(folder, faults, seed=0):
    rng, path, done = random.Random(seed), Path(folder) / "store", Counter()
    tally = os.open(Path(folder) / "tally", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    service = NodeService(path, **SETTINGS)
    clients = [kit.fork(run_client, path, CLIENTS * seed + number, tally) for number in range(CLIENTS)]

    def await_hits():
        before = (Path(folder) / "tally").read_bytes().count(b"h")
        kit.wait_for(lambda: (Path(folder) / "tally").read_bytes().count(b"h") > before + 5)

    try:
        for number in range(faults):
            await_hits()
            time.sleep(rng.random() / 20)
            victim = rng.randrange(CLIENTS)
            fault = ("service killed", "client killed", "service stopped", "client stopped", "nonsense")[number % 5]
            if fault == "service killed":
                assert "Traceback" not in service.log and service.process.poll() is None, service.log
                service.kill()
                service = NodeService(path, **SETTINGS)
            elif fault == "client killed":
                os.kill(clients[victim], signal.SIGKILL)
                assert kit.join(clients[victim]) == -signal.SIGKILL, "a client failed"
                clients[victim] = kit.fork(run_client, path, CLIENTS * rng.randrange(2**30) + victim, tally)
            elif fault == "nonsense":
                for _ in range(10):
                    send_nonsense(path, rng)
            else:
                os.kill(pid := service.process.pid if fault == "service stopped" else clients[victim], signal.SIGSTOP)
                time.sleep(rng.choice([0.05, 0.7])) if fault == "service stopped" else await_hits()
                os.kill(pid, signal.SIGCONT)
            done[fault] += 1
        await_hits()
    finally:
        for client in clients:
            os.kill(client, signal.SIGKILL)
        exits = [kit.join(client) for client in clients]
        with service:
            assert exits == [-signal.SIGKILL] * CLIENTS, "a client failed"
            kit.wait_for(lambda: service.metric("staging_bytes") == service.metric("leased_bytes") == 0)
            assert service.metric("mapped_bytes") <= 6 << 20 and service.stop() == 0
    kit.check_store(path, leftovers=True)
    outcomes = (Path(folder) / "tally").read_bytes()
    return done + Counter(hits=outcomes.count(b"h"), misses=outcomes.count(b"m"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(dict(soak(scratch, arguments.faults, arguments.seed)))
