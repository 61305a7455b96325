"""Hears of a request on the thread that receives it, before the engine's loop does. No connector hook tells that."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore

_LISTENER = "kvoffload_on_arrival"


def listen(manager: Any, on_arrival: Callable[[Any], None] | None) -> None:
    """Have it called with each new request of the engine that has this `KVCacheManager`. It must not raise."""
    setattr(manager, _LISTENER, on_arrival)
    preprocess = EngineCore.preprocess_add_request
    if hasattr(preprocess, _LISTENER):
        return

    @functools.wraps(preprocess)
    def preprocess_and_tell(core: Any, *args: Any, **kwargs: Any) -> Any:
        result = preprocess(core, *args, **kwargs)
        if listener := getattr(getattr(core.scheduler, "kv_cache_manager", None), _LISTENER, None):
            listener(result[0])
        return result

    setattr(preprocess_and_tell, _LISTENER, True)
    EngineCore.preprocess_add_request = preprocess_and_tell
