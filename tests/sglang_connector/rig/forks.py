"""Runs in .venv-sglang, and forks a server for each line that it reads.

On the CPU it imports SGLang once for all of them. On a GPU it does not, since CUDA does not survive a fork.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import sys
import traceback

ON_CPU = bool(os.environ.get("SGLANG_USE_CPU_ENGINE"))
PRELOADED = (
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.mem_cache.unified_radix_cache",
)


def serve(arguments, variables, log, prelude):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(variables)
    if ON_CPU:  # its own processes are forks too
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    exec(prelude, {})
    sys.argv = ["sglang", *arguments]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def main():
    answers, children = os.fdopen(os.dup(1), "w", buffering=1), []
    os.dup2(2, 1)
    if ON_CPU:
        for module in PRELOADED:
            importlib.import_module(module)
        importlib.import_module("stand_in_kernels").install()
        importlib.import_module("sglang.srt.models.registry")  # which imports every model
    gc.freeze()
    print("ready", file=answers)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.setsid()  # so that a signal to the tests leaves this process to end their servers
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            try:
                answers.close()
                serve(**json.loads(line))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        children.append(pid)
        print(pid, file=answers)
    for pid in children:
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if os.waitpid(pid, os.WNOHANG) == (0, 0):
                os.killpg(pid, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
