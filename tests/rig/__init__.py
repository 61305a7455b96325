"""A real vLLM for tests and benchmarks: on the CPU, or with RIG_DEVICE=cuda on a GPU.

Importing this imports neither vLLM nor torch.
"""

from tests.rig.engine import Answer, Engine, Prompt, connector_config
from tests.rig.environment import BLOCK, ON_GPU, SMOLLM, engine_environment, has_real_kernels
from tests.rig.forks import run_forked
from tests.rig.models import random_tokens, tiny_adapter, tiny_model
from tests.rig.server import Server, wait_until

__all__ = [
    "BLOCK",
    "ON_GPU",
    "SMOLLM",
    "Answer",
    "Engine",
    "Prompt",
    "Server",
    "connector_config",
    "engine_environment",
    "has_real_kernels",
    "random_tokens",
    "run_forked",
    "tiny_adapter",
    "tiny_model",
    "wait_until",
]
