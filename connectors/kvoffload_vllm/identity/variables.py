"""The environment variables that decide an engine's KV.

Two files beside this one list all that releases from 0.32 on read. One in neither list decides if vLLM reads it.
"""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from blake3 import blake3

from kvoffload_vllm import versions

_OLDEST_LISTED = (0, 32)
_READ = re.compile(
    rb"""(?:environ(?:\.get\(|\.setdefault\(|\[)|getenv\()\s*["']([A-Z][A-Z0-9_]+)["']|["'](VLLM_[A-Z0-9_]+)["']"""
)
# These values say nothing: they are defaults, or vLLM sets them by itself for some checkpoints.
_DEFAULTS = {
    "VLLM_USE_DEEP_GEMM_E8M0": "1",
    "AITER_BF16_FP8_MOE_BOUND": "0",
    "VLLM_FLOAT32_MATMUL_PRECISION": "highest",
}


def _listed(kind: str) -> frozenset[str]:
    return frozenset(re.sub("#.*", "", Path(__file__).with_name(f"{kind}_variables.txt").read_text()).split())


DECIDING, HARMLESS = _listed("deciding"), _listed("harmless")


def deciding_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """One that is in neither list may be a secret, so a digest stands for its value."""
    return {
        name: value if name in DECIDING else _digest(value)
        for name, value in environment.items()
        if _decides(name) and value != _DEFAULTS.get(name)
    }


def by_todays_lists(stored: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """Stored variables, for comparing with ours. Those that their release did not list are digests."""
    same = {name: value for name, value in ours.items() if stored.get(name) in (value, _digest(value))}
    return deciding_variables(stored) | same


@functools.cache
def read_by_vllm() -> frozenset[str]:
    """Return the variables that the installed vLLM declares or names in its source, all of which this reads."""
    import vllm.envs

    sources = (path.read_bytes() for path in Path(vllm.__file__).parent.rglob("*.py"))
    found = (pair for text in sources if b"environ" in text or b"getenv" in text for pair in _READ.findall(text))
    return frozenset({b"".join(pair).decode() for pair in found} | vllm.envs.environment_variables.keys())


def _digest(value: str) -> str:
    return blake3(os.fsencode(value)).hexdigest(16)


def _decides(name: str) -> bool:
    if name in DECIDING or name in HARMLESS:
        return name in DECIDING
    is_listed = _OLDEST_LISTED <= versions.installed() <= versions.NEWEST
    return (name.startswith("VLLM_") or not is_listed) and name in read_by_vllm()
