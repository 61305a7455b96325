"""kvoffload for SGLang. Importing this imports neither SGLang nor torch; `KVOffloadLinker` brings both."""

from typing import Any

__all__ = ["KVOffloadLinker"]


def __getattr__(name: str) -> Any:
    if name != "KVOffloadLinker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvoffload_sglang.linker import KVOffloadLinker

    return KVOffloadLinker
