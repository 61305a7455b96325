"""Every attribute of vLLM that the connector wraps, since no connector call reports what they do.

All are wrapped as the engine starts. If one that guards identity is missing, the engine serves uncached.
"""

import contextlib
import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kvoffload.connector.refusals import Refusal
from kvoffload_vllm import versions

Around = Callable[..., Any]
"""A hook. It is called with the original and then the original's arguments."""


class Hook(NamedTuple):
    module: str | None  # of the class or function; None if another package supplies the class
    purpose: str
    guards_identity: bool = True
    since: tuple[int, int] = (0, 0)  # the first release that is known to have it


_WORKER = "vllm.v1.worker.gpu_worker"
_EXECUTOR = "vllm.v1.executor.abstract"
_LOADERS = "vllm.model_executor.model_loader"
_LORA = "vllm.lora.worker_manager"
_POOL = "vllm.v1.core.block_pool"
_MANAGER = "vllm.v1.core.kv_cache_manager"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_OVERLAP = "compute a prompt's front while its back loads"
_BEAMS = "keep a beam search out of the cache on request"
_LAST_SAVES = "give the engine time for its last saves"

HOOKS = {
    # The gates. Only these are wrapped in an engine that does not use kvoffload, where they look at the config alone.
    "VllmConfig.__post_init__": Hook("vllm.config.vllm", "set up the server's process", False),
    "WorkerWrapperBase.init_device": Hook("vllm.v1.worker.worker_base", "watch a worker"),
    "KVConnectorFactory.create_connector": Hook("vllm.distributed.kv_transfer.kv_connector.factory", "watch an engine"),
    # In each worker.
    "Worker.load_model": Hook(_WORKER, "see the model load"),
    "Worker.update_config": Hook(_WORKER, "see the config change"),
    "Worker.execute_model": Hook(_WORKER, "see a step fail"),
    "Worker.execute_dummy_batch": Hook(_WORKER, "tell other engines that this rank's experts changed"),
    "Worker.sleep": Hook(_WORKER, "see memory go"),
    "Worker.discard": Hook(_WORKER, "see memory go", since=(0, 36)),
    "Worker.wake_up": Hook(_WORKER, "see the weights return"),
    "Worker.update_weights": Hook(_WORKER, "see weights arrive"),
    "Worker.reload_weights": Hook(_WORKER, "see weights arrive"),
    "Model.load_weights": Hook(None, "see a trainer in a worker's process write weights"),
    "DefaultModelLoader._prepare_weights": Hook(_LOADERS, "learn which files hold the weights"),
    "RunaiModelStreamerLoader._prepare_weights": Hook(_LOADERS, "learn which files hold the weights"),
    "ShardedStateLoader._prepare_weights": Hook(_LOADERS, "learn which files hold the weights"),
    "process_weights_after_loading": Hook(f"{_LOADERS}.base_loader", "digest weights before the CPU packs them"),
    "PreTrainedTokenizerBase.__getattribute__": Hook("transformers", "see a model build on its tokenizer"),
    "WorkerLoRAManager._load_adapter": Hook(_LORA, "fingerprint an adapter"),
    "WorkerLoRAManager.set_active_adapters": Hook(_LORA, "see which adapter a name stands for"),
    # In the scheduler's process.
    "Executor.get_kv_connector_handshake_metadata": Hook(_EXECUTOR, "reach the workers between steps"),
    "Executor.collective_rpc": Hook(_EXECUTOR, "see calls that may change the model"),
    "KVCacheManager.reset_prefix_cache": Hook(_MANAGER, "check the model at a reset"),
    "BlockPool.get_new_blocks": Hook(_POOL, "see a block reused"),
    "BlockPool.reset_prefix_cache": Hook(_POOL, "see all blocks reused"),
    "ElasticAllocator.free": Hook(None, "see kvcached unmap a block"),
    "Scheduler.reset_prefix_cache": Hook(_SCHEDULER, "reset while steps are under way", False),
    "Scheduler.schedule": Hook(_SCHEDULER, _OVERLAP, False),
    "Scheduler._plan_encoder_inputs": Hook(_SCHEDULER, _OVERLAP, False, since=(0, 36)),
    "Scheduler._clip_prefill_chunk_end": Hook(_SCHEDULER, _OVERLAP, False, since=(0, 36)),
    "KVCacheManager.take_events": Hook(_MANAGER, "announce stored blocks again after a reset", False),
    "EngineCore.preprocess_add_request": Hook("vllm.v1.engine.core", "look a request up as it arrives", False),
    "EngineCoreProc._process_input_queue": Hook("vllm.v1.engine.core", "wake an idle engine", False),
    # In the server's process.
    "CoreEngineProcManager.__init__": Hook("vllm.v1.engine.utils", _LAST_SAVES, False),
    "CoreEngineProcManager.shutdown": Hook("vllm.v1.engine.utils", _LAST_SAVES, False),
    "EngineCoreClient.make_async_mp_client": Hook("vllm.v1.engine.core_client", _BEAMS, False),
    "BeamSearchOnlineMixin.beam_search": Hook("vllm.entrypoints.generate.beam_search.online", _BEAMS, False),
    "ChatCompletionRequest.to_beam_search_params": Hook(
        "vllm.entrypoints.openai.chat_completion.protocol", _BEAMS, False
    ),
    "CompletionRequest.to_beam_search_params": Hook("vllm.entrypoints.openai.completion.protocol", _BEAMS, False),
}

_log = logging.getLogger("vllm.kvoffload")  # before any connector has joined our logger to vLLM's
_MARK = "kvoffload_hook"
_missing: dict[str, bool] = {}  # of this process, and whether each has been logged


def owner_of(name: str) -> Any:
    """Import the class or module that has a hook's attribute."""
    module, (owner, _, _) = importlib.import_module(HOOKS[name].module or ""), name.rpartition(".")
    return getattr(module, owner) if owner else module


def wrap(name: str, hook: Around, owner: Any = None) -> None:
    """Put a hook around an attribute of one object or else, once, of its class. A failure is noted and not raised."""
    attribute, since = name.rpartition(".")[2], HOOKS[name].since
    try:
        is_shared, owner = owner is None, owner_of(name) if owner is None else owner
        original = getattr(owner, attribute)
        if is_shared and getattr(original, _MARK, None) == name:
            return
        found = inspect.getattr_static(owner, attribute) if is_shared else None
        original = found.__func__ if isinstance(found, classmethod) else original

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(hooked, _MARK, name)
        setattr(owner, attribute, type(found)(hooked) if isinstance(found, staticmethod | classmethod) else hooked)
    except Exception:
        if versions.installed() >= since:
            note_missing(name)


def unwrap(*objects: Any) -> None:
    """Take off the hooks that were put on these objects themselves."""
    for owner in objects:
        for attribute, value in list(vars(owner).items()):
            if inspect.isfunction(value) and hasattr(value, _MARK):
                setattr(owner, attribute, inspect.unwrap(value, stop=lambda it: not hasattr(it, _MARK)))


@contextlib.contextmanager
def wrapped(name: str, hook: Around) -> Iterator[None]:
    """As `wrap`, for a class or module, and only for a while."""
    attribute = name.rpartition(".")[2]
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(Exception):  # which `wrap` meets too, and notes
            owner = owner_of(name)
            if attribute in vars(owner):
                undo.callback(setattr, owner, attribute, vars(owner)[attribute])
            elif hasattr(owner, attribute):
                undo.callback(delattr, owner, attribute)
        wrap(name, hook)
        yield


def note_missing(name: str) -> None:
    _missing.setdefault(name, False)


def check() -> Refusal | None:
    """Return a refusal if a hook that guards identity is missing in this process, and warn once of each other one."""
    for name, was_logged in _missing.items():
        if not (was_logged or HOOKS[name].guards_identity):
            _missing[name] = True
            _log.warning("kvoffload cannot %s: this vLLM has no %s.", HOOKS[name].purpose, name)
    causes = [f"{name}, by which to {HOOKS[name].purpose}" for name in _missing if HOOKS[name].guards_identity]
    return Refusal("hook_missing", f"this vLLM has no {', and no '.join(causes)}") if causes else None
