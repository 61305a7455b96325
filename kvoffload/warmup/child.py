"""Runs an engine's server as a child, which ends with all its workers when the process that started it is gone."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvoffload.warmup.clock import Clock
from kvoffload.warmup.engines import EngineError

_SHUTDOWN_SECONDS = 60.0
_STANDARD_ERROR = 2


@contextlib.contextmanager
def running(module: str, arguments: Sequence[str], store: Path, clock: Clock) -> Iterator["subprocess.Popen[bytes]"]:
    """Run an engine as `python -m module arguments`, and stop it when the context ends."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _run; _run({module!r})", *arguments],
        stdin=subprocess.PIPE,
        stdout=_STANDARD_ERROR,
        env=os.environ | {"KVOFFLOAD_STORE": str(store)},
        start_new_session=True,
    ) as child:
        try:
            yield child
        finally:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(min(_SHUTDOWN_SECONDS, clock.remaining + 1))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # no worker may keep the GPU from the engine that starts next


def check_running(engine: str, child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is not None:
        raise EngineError(f"{engine} exited with code {child.returncode}; its log above says why")


def _run(module: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    runpy.run_module(module, run_name="__main__")


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
