"""Reaches the engine's loop where no connector hook does: as a request arrives, and while the loop sleeps."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from kvoffload_vllm import hooks
from kvoffload_vllm.hooks import Around

_LISTENER = "kvoffload_on_arrival"
_INPUTS = "kvoffload_inputs"


def listen(manager: Any, on_arrival: Callable[[Any], None] | None) -> None:
    """Have it called with each new request of the engine that has this `KVCacheManager`, before the loop hears of it.

    It must not raise.
    """
    setattr(manager, _LISTENER, on_arrival)
    hooks.wrap("EngineCore.preprocess_add_request", _preprocess_and_tell)


def waker(manager: Any) -> Callable[[], None]:
    """A call for any thread, after which an idle engine asks the connector again whether it needs a step.

    It does nothing for an engine in its caller's process, which has no loop.
    """

    def wake() -> None:
        if (inputs := getattr(manager, _INPUTS, None)) and inputs.empty():
            inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))

    hooks.wrap("EngineCoreProc._process_input_queue", _note_and_wait)
    return wake


def _preprocess_and_tell(preprocess: Around, core: Any, *args: Any, **kwargs: Any) -> Any:
    result = preprocess(core, *args, **kwargs)
    if listener := getattr(getattr(core.scheduler, "kv_cache_manager", None), _LISTENER, None):
        listener(result[0])
    return result


def _note_and_wait(wait: Around, core: Any, *args: Any, **kwargs: Any) -> Any:
    if manager := getattr(core.scheduler, "kv_cache_manager", None):
        setattr(manager, _INPUTS, core.input_queue)
    return wait(core, *args, **kwargs)
