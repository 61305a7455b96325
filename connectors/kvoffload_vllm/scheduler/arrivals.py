"""Reaches the engine's loop where no connector hook does: as a request arrives, and while the loop sleeps."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore, EngineCoreProc

_LISTENER = "kvoffload_on_arrival"
_INPUTS = "kvoffload_inputs"


def listen(manager: Any, on_arrival: Callable[[Any], None] | None) -> None:
    """Have it called with each new request of the engine that has this `KVCacheManager`, before the loop hears of it.

    It must not raise.
    """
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


def waker(manager: Any) -> Callable[[], None]:
    """A call for any thread, after which an idle engine asks the connector again whether it needs a step.

    It does nothing for an engine in its caller's process, which has no loop.
    """
    wait = EngineCoreProc._process_input_queue

    @functools.wraps(wait)
    def note_and_wait(core: Any) -> Any:
        if its_manager := getattr(core.scheduler, "kv_cache_manager", None):
            setattr(its_manager, _INPUTS, core.input_queue)
        return wait(core)

    def wake() -> None:
        if (inputs := getattr(manager, _INPUTS, None)) and inputs.empty():
            inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))

    if not hasattr(wait, _INPUTS):
        setattr(note_and_wait, _INPUTS, True)
        EngineCoreProc._process_input_queue = note_and_wait
    return wake
