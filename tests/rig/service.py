"""A cache service in a process of its own, and a way for tests to run code there, such as a fault of the disk."""

import contextlib
import functools
import gc
import os
import pickle
import pydoc
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import urllib.request
from multiprocessing.connection import Client, Listener
from pathlib import Path

from tests.rig.environment import engine_environment

SETUP = "RIG_SERVICE_SETUP"  # names a function that a service calls before it opens its store
_KEY = b"kvoffload's tests"


def _address(pid):
    return f"\0kvoffload-rig-{os.geteuid()}-{os.stat('/proc/self/ns/pid').st_ino}-{pid}"


def obey_tests():
    def obey(listener):
        while True:
            threading.Thread(target=answer, args=(listener.accept(),), daemon=True).start()

    def answer(connection):
        try:
            connection.send((pickle.loads(connection.recv_bytes())(), None))
        except Exception:
            connection.send((None, traceback.format_exc()))

    if os.environ.get(SETUP):
        pydoc.locate(os.environ[SETUP])()
    threading.Thread(target=obey, args=(Listener(_address(os.getpid()), authkey=_KEY),), daemon=True).start()


def in_service(pid, function, *args, **kwargs):
    """Call a function in the service with this pid."""
    import cloudpickle

    with Client(_address(pid), authkey=_KEY) as connection:
        connection.send_bytes(cloudpickle.dumps(functools.partial(function, *args, **kwargs)))
        result, failure = connection.recv()
    assert not failure, failure
    return result


@functools.cache
def this_service():
    """For a function that runs in a service: its `Service`."""
    from kvoffload.service.server.loop import Service

    gc.unfreeze()
    return next(it for it in gc.get_objects() if type(it) is Service)


class NodeService:
    """`kvoffload serve`, with these settings as its flags."""

    def __init__(self, store, env=None, prefix=(), **settings):
        self.store = Path(store)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "kvoffload", "serve", "--store", str(store), "--port", "0", *flags],
            env=engine_environment() | (env or {}),
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        while "/health are at " not in self.log:
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise RuntimeError(f"the service exited with {self.process.wait(0.01)}:\n{self.log}")
        self.url = self.log.partition("/health are at ")[2].split()[0]

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def call(self, function, *args, **kwargs):
        return in_service(self.process.pid, function, *args, **kwargs)

    def get(self, path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path, timeout=30) as reply:
            return reply.read().decode()

    def metric(self, name, kind=None):
        """The value of `kvoffload_service_NAME`, or 0 if it has none yet."""
        lines = (it for it in self.get("/metrics").splitlines() if it.startswith(f"kvoffload_service_{name}{{"))
        return sum(float(line.rpartition(" ")[2]) for line in lines if kind is None or f'kind="{kind}"' in line)

    def signal(self, number):
        self.process.send_signal(number)

    def stop(self):
        """SIGTERM, and wait. Return the exit code."""
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error:
            print(self.log[-4000:])
        self.kill()
        self._log.close()
