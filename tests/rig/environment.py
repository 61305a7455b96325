"""The variables and arguments that keep a test engine on its device, on loopback and quiet."""

import importlib.metadata
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMPANIONS = ROOT / ".venv/companions"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32
ON_GPU = os.environ.get("RIG_DEVICE") == "cuda"

ENGINE_DEFAULTS = {
    "enforce_eager": True,
    "dtype": "float32",
    "block_size": BLOCK,
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 2048,
    "max_num_seqs": 16,
} | ({"gpu_memory_utilization": 0.05} if ON_GPU else {})  # several engines share the device

_CPU_VARIABLES = {"TORCHDYNAMO_DISABLE": "1", "VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_GPU_VARIABLES = {
    "TRITON_F32_DEFAULT": "ieee",  # TF32's rounding would tip the tokens that the tests compare
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "NCCL_SOCKET_IFNAME": "lo",
}


def has_real_kernels():
    """Whether the engine has kernels of its own, as on a GPU and in the `vllm-cpu` build, and not our stand-ins."""
    return ON_GPU or any(importlib.metadata.distributions(name="vllm-cpu"))


def require_companions(names):
    """As `scripts/install-vllm-companions` names them. Without them a test is skipped, but fails in CI."""
    if names and not (COMPANIONS / "installed").exists():
        import pytest

        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs scripts/install-vllm-companions")


def engine_environment(companions=()):
    """The whole environment for a process that imports vLLM, or the release among these companions."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KVOFFLOAD_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    path = [
        str(ROOT / "tests/rig/site"),
        str(ROOT),
        *(str(COMPANIONS / name) for name in companions),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    return {
        **inherited,
        **(_GPU_VARIABLES if ON_GPU else _CPU_VARIABLES),
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "LMCACHE_TRACK_USAGE": "false",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
