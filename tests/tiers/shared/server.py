"""What the tests' servers share: a process on loopback that ends with its parent, and can be frozen."""

import contextlib
import ctypes
import signal
import socket
import subprocess
import time
from pathlib import Path

TOOLS = Path(__file__).parents[3] / ".venv-tools"
NO_PROXY = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "VALKEY_", "REDIS_", "SERVICE_ACCOUNT")  # that clients read
_PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self, folder, command, ready, environment=None):
        """`ready` is called until it raises nothing."""
        self.folder, libc = Path(folder), ctypes.CDLL(None)
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env={"HOME": str(self.folder), **(environment or {})},
                stdout=log,
                stderr=log,
                preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        try:
            self._wait_until(ready)
        except BaseException:
            self.kill()
            raise

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @property
    def is_running(self):
        return self._process.poll() is None

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()

    def _wait_until(self, ready):
        deadline = time.monotonic() + 120
        while True:
            try:
                ready()
                return
            except Exception as error:
                if not self.is_running or time.monotonic() > deadline:
                    log = (self.folder / "log").read_text()[-3000:]
                    raise RuntimeError(f"{type(self).__name__} did not start:\n{log}") from error
                time.sleep(0.05)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
