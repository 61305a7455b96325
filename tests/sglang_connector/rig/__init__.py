"""A real SGLang for tests and benchmarks, on a free loopback port: on the CPU, or with RIG_DEVICE=cuda on a GPU.

It runs in an environment of its own, which `scripts/install-sglang` makes. $RIG_SGLANG_PYTHON names another.
"""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.rig.environment import ON_GPU, ROOT
from tests.rig.forks import scratch
from tests.rig.once import once
from tests.rig.server import free_port, wait_until

HERE = Path(__file__).parent
PYTHON = Path(os.environ.get("RIG_SGLANG_PYTHON") or ROOT / ".venv-sglang/bin/python")
BLOCK = 16
ROUNDING = 0.002
DEADLINE_SECONDS = 300
DEFAULTS = {
    "dtype": "float32",
    "attention_backend": "triton" if ON_GPU else "torch_native",
    "max_total_tokens": 8192,
    "context_length": 4096,
    "max_running_requests": 16,
    "mem_fraction_static": 0.3,
    "grammar_backend": "none",
    "skip_server_warmup": True,
    "admin_api_key": "admin",
    "sleep_on_idle": True,  # or each engine spins on a core
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
} | ({} if ON_GPU else {"device": "cpu"})


@dataclass(eq=False)
class Output:
    """Tokens alone are too coarse: a tiny model may repeat one, whatever its KV."""

    tokens: list[int]
    logprobs: list[float]

    def __eq__(self, other):
        gaps = (abs(ours - theirs) for ours, theirs in zip(self.logprobs, other.logprobs, strict=True))
        return self.tokens == other.tokens and max(gaps) < ROUNDING


class Answer(NamedTuple):
    cached: int  # by SGLang's own count
    output: Output


def environment():
    """The whole environment for a process that imports SGLang. It keeps that on loopback and quiet."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KVOFFLOAD_", "SGLANG_"))}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    # This checkout's code, even if SGLang's environment has another one installed.
    paths = [ROOT, ROOT / "connectors", ROOT / "migrations", *(() if ON_GPU else [HERE / "site"])]
    inherited["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    on_cpu = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    on_cpu |= {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "PYTORCH_JIT": "0"}
    return {
        **inherited,
        **({"NCCL_SOCKET_IFNAME": "lo", "TRITON_F32_DEFAULT": "ieee"} if ON_GPU else on_cpu),
        "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
        "TORCH_EXTENSIONS_DIR": str(PYTHON.parents[1] / "extensions"),
        "SGLANG_MAMBA_CONV_DTYPE": "float32",  # or a resumed state rounds differently, with any cache
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tempfile.mkdtemp(dir=scratch())}/rendezvous",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def linker_config(store, settings=None):
    """Loads are never declined, and hits never audited, unless `settings` say so."""
    ours = {"load": "always", "audit": 0, "ram_size": "64MiB", "staging_size": "64MiB"} | (settings or {})
    return {"linker": "KVOffloadLinker", "linker_module_path": "kvoffload_sglang"} | {
        "linker_extra_config": ours | ({"store": str(store)} if store else {})
    }


def hicache_arguments(folder):
    """SGLang's own HiCache with its `file` backend, set to wait for its reads."""
    return {
        "enable_hierarchical_cache": True,
        "hicache_storage_backend": "file",
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "page_first_direct",
        "hicache_storage_prefetch_policy": "wait_complete",
        "env": {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder)},
    }


def flags_of(arguments):
    flags = []
    for name, value in (DEFAULTS | arguments).items():
        values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        if value is not False and value is not None:
            flags += [f"--{name.replace('_', '-')}", *(() if value is True else map(str, values))]
    return flags


class Server:
    """A server with the linker on `store`, or with none. Other arguments become flags.

    `prelude` is Python that runs first, in the process that all of the engine's are forked from. It needs the CPU.
    """

    def __init__(self, model, store=None, *, settings=None, env=None, prelude="", **arguments):
        port, folder = free_port(), Path(tempfile.mkdtemp(dir=scratch()))
        self.url, self._log = f"http://127.0.0.1:{port}", folder / "log"
        headers = {"Authorization": f"Bearer {DEFAULTS['admin_api_key']}"}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=DEADLINE_SECONDS, trust_env=False)
        arguments |= {"model_path": model, "host": "127.0.0.1", "port": port, "enable_metrics": True}
        if store or settings:
            arguments = {
                "enable_unified_cache_external_linker": True,
                "unified_cache_external_linker_backend": "dynamic",
                "unified_cache_external_linker_config": linker_config(store, settings),
            } | arguments
        self._log.touch()
        variables = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"} | (env or {})
        order = {"arguments": flags_of(arguments), "variables": variables, "log": str(self._log), "prelude": prelude}
        print(json.dumps(order), file=_forks().stdin, flush=True)
        self._process = psutil.Process(int(_forks().stdout.readline()))
        try:
            wait_until(self._is_ready, DEADLINE_SECONDS)
        except BaseException:
            self.kill()
            raise

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def _is_ready(self):
        if not self._process.is_running():
            raise RuntimeError(f"SGLang exited:\n{self.log[-4000:]}")
        try:
            return self.client.get("/model_info").is_success
        except httpx.TransportError:
            return False

    def post(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.is_success, response.text
        return response

    def ask(self, tokens, max_tokens=8, *, params=None, **body):
        """A greedy completion. `params` are the request's `custom_params`."""
        sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "custom_params": params}
        reply = self.post("/generate", input_ids=tokens, sampling_params=sampling, return_logprob=True, **body).json()
        logprobs = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
        return Answer(reply["meta_info"]["cached_tokens"], Output(reply["output_ids"], logprobs))

    def flush(self):
        """Empty SGLang's own cache, which it does only when it is idle."""
        wait_until(lambda: self.client.post("/flush_cache").is_success)

    def from_store(self, tokens, *args, **kwargs):
        self.flush()
        return self.ask(tokens, *args, **kwargs)

    def await_metric(self, name, value, **labels):
        """Counts reach /metrics with the scheduler's next turn."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.metric(name, **labels) >= value, 10)
        assert self.metric(name, **labels) == value

    def metric(self, name, **labels):
        """One of ours, summed over the ranks."""
        families = text_string_to_metric_families(self.client.get("/metrics", follow_redirects=True).text)
        samples = [it for family in families for it in family.samples if it.name == f"sglang:kvoffload_{name}"]
        return sum(it.value for it in samples if labels.items() <= it.labels.items())

    def close(self):
        """SIGTERM, as an orchestrator would send it, then wait for the exit."""
        try:
            self._process.send_signal(signal.SIGTERM)
            wait_until(lambda: not self._process.is_running())
        finally:
            self.kill()

    def kill(self):
        """kill -9, for the server and all that it started."""
        if not self.client.is_closed:
            self.client.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        """It kills the server, since SGLang takes up to 5 s to notice SIGTERM."""
        if error:
            print(self.log[-6000:])
        self.kill()


@once
def _forks():
    with open(scratch() / "sglang-imports.log", "w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        process = subprocess.Popen([PYTHON, "-P", HERE / "forks.py"], **pipes, env=environment(), text=True)
    assert process.stdout.readline(), f"SGLang cannot be imported:\n{Path(log.name).read_text()[-4000:]}"
    atexit.register(process.wait)
    atexit.register(process.stdin.close)
    return process
