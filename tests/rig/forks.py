"""A server that imports vLLM once and forks a process for each case, so that a restart costs seconds."""

import atexit
import contextlib
import functools
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from tests.rig.environment import ON_GPU, engine_environment, require_companions
from tests.rig.once import once

DEADLINE_SECONDS = 500
PRELOADED = (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.worker.gpu_worker" if ON_GPU else "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.transformers",
    "transformers.models.llama.modeling_llama",
    "compressed_tensors",
    "kvoffload.client.engine",  # but not the connector, whose import is under test
)


class Fork:
    """A process with vLLM imported, in a process group of its own, that runs the functions it is sent."""

    def __init__(self, env=None, companions=()):
        require_companions(companions)
        ours, theirs = socket.socketpair()
        descriptor, name = tempfile.mkstemp(suffix=".log", dir=scratch())
        self._log_path = Path(name)
        with theirs:
            socket.send_fds(_server(companions), [b"f"], [theirs.fileno(), descriptor])
        os.close(descriptor)
        self._connection = Connection(ours.detach())
        self.pid = self._receive()
        self.call(_set_environment, env or {})

    @property
    def log(self):
        """Everything that the process and its children have printed."""
        return self._log_path.read_text(errors="replace")

    def start(self, function, *args, **kwargs):
        self._connection.send_bytes(cloudpickle.dumps(functools.partial(function, *args, **kwargs)))

    def call(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self._receive()

    def _receive(self):
        if not self._connection.poll(DEADLINE_SECONDS):
            raise TimeoutError(f"the forked process did not answer:\n{self.log[-6000:]}")
        try:
            result, failure = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise RuntimeError(f"the forked process died:\n{self.log[-6000:]}") from None
        if failure:
            raise RuntimeError(f"{self.log[-6000:]}\nthe forked process raised:\n{failure}")
        return result

    def kill(self):
        """kill -9, for the process and all that it started."""
        if not self._connection.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._connection.close()


def run_forked(function, *args, **kwargs):
    """Call a function in a new process that has vLLM imported, and return its result."""
    fork = Fork()
    try:
        return fork.call(function, *args, **kwargs)
    finally:
        fork.kill()


@once
def scratch():
    """A folder that lasts as long as this process."""
    folder = tempfile.TemporaryDirectory(prefix="kvoffload-rig-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return Path(folder.name)


@once
def _server(companions):
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import _serve; _serve({theirs.fileno()})"],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            env=engine_environment(companions),
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _set_environment(variables):
    os.environ.update(variables)


def _serve(descriptor):
    import gc

    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for module in PRELOADED:
        importlib.import_module(module)
    get_checkpoint_conversion_mapping("llama")  # whose first call compiles a thousand patterns
    gc.freeze()
    gc.unfreeze = lambda: None  # or each shutdown spends a second walking the imported modules
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=descriptor)
    children = []
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if (pid := os.fork()) == 0:
            control.close()
            _obey(*descriptors)
        children = [*filter(_is_running, children), pid]
        for received in descriptors:
            os.close(received)
    for pid in filter(_is_running, children):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def _is_running(child):
    try:
        return os.waitpid(child, os.WNOHANG) == (0, 0)
    except ChildProcessError:
        return False


def _obey(descriptor, log):
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(log, 1)
        os.dup2(log, 2)
        connection = Connection(descriptor)
        connection.send_bytes(pickle.dumps((os.getpid(), None)))
        while True:
            message = connection.recv_bytes()
            try:
                reply = cloudpickle.dumps((pickle.loads(message)(), None))
            except Exception:
                reply = pickle.dumps((None, traceback.format_exc()))
            connection.send_bytes(reply)
    finally:
        os._exit(0)
