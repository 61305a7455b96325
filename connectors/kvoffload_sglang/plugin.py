"""The `sglang.srt.plugins` entry point. A linker sees neither requests, nor steps, nor what the engine loads.

Each hook is called with SGLang's own function and its arguments, and only passes them on in an engine that has no
`KVOffloadLinker`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kvoffload.warmup.engines import RECEIPT_FIELD
from kvoffload_sglang import versions

if TYPE_CHECKING:
    from kvoffload_sglang.identity.model import Model
    from kvoffload_sglang.rank import Rank

LINKER_NAME = "KVOffloadLinker"

_SCHEDULER = "managers.scheduler.Scheduler"
_TREE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
_WRAPPER = "mem_cache.unified_cache.unified_cache_linker.UnifiedCacheLinkerWrapper"
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_UPDATES = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")),
    *("begin_weight_update", "plugin_weight_update"),
)

Call = Callable[..., Any]

# A scheduler's process has one of each.
model: "Model | None" = None
rank: "Rank | None" = None


def register() -> None:
    if versions.is_supported(versions.installed()):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        for target, hook in _HOOKS.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def missing_hooks() -> list[str]:
    """Return the hooks that SGLang could not apply. It only logs them, and a weight update would go unseen."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    return [target for target in _HOOKS if f"sglang.srt.{target}" not in HookRegistry._patched]


def our_settings(config: object) -> dict[str, Any] | None:
    """Return the settings in the value of --unified-cache-external-linker-config, if it names our linker."""
    is_ours = isinstance(config, dict) and config.get("linker") == LINKER_NAME
    return dict(config.get("linker_extra_config") or {}) if is_ours and isinstance(config, dict) else None


def _load_model(load: Call, scheduler: Any) -> None:
    global model
    from sglang.srt.runtime_context import get_memory

    settings = our_settings(get_memory().unified_cache_external_linker_config)
    if settings is None or not get_memory().enable_unified_cache_external_linker:
        load(scheduler)
        return
    from kvoffload_sglang.identity.model import Model

    model = Model(scheduler, settings)
    with model.loading():
        load(scheduler)


def _size_pools(size: Call, scheduler: Any) -> None:
    if model and scheduler.tp_worker.model_runner.device != "cpu":
        import torch

        from kvoffload.transfer.on_device import set_staging_aside

        set_staging_aside(torch.device(scheduler.tp_worker.model_runner.device))
    size(scheduler)


def _find_weights(find: Call, *args: Any, **kwargs: Any) -> Any:
    found = find(*args, **kwargs)
    if model:
        model.note_files(found[0], found[1])
    return found


def _load_adapter(load: Call, manager: Any, adapter: Any) -> Any:
    return model.adapters.load(load, manager, adapter) if model else load(manager, adapter)


def _load_adapter_from_tensors(load: Call, manager: Any, lora_ref: Any, *args: Any, **kwargs: Any) -> Any:
    if model:
        model.adapters.note_tensors(lora_ref)
    return load(manager, lora_ref, *args, **kwargs)


def _update_weights(update: Call, *args: Any) -> Any:
    if model:
        model.changed(update.__name__)
    return update(*args)


def _check_weights(check: Call, *args: Any) -> Any:
    """Compare the weights before and after SGLang's checker, one of whose actions overwrites them."""
    if model:
        model.suspect("check_weights")
    result = check(*args)
    if rank:
        rank.exchange_news()  # before a request that is under way takes another step
    return result


def _release_memory(release: Call, updater: Any, request: Any) -> Any:
    if rank:
        rank.quiesce()  # SGLang unmaps the pools before it resets the linker
    if model:
        model.fall_asleep()
    return _resume_memory(release, updater, request)


def _resume_memory(resume: Call, updater: Any, request: Any) -> Any:
    result = resume(updater, request)
    if model and "weights" not in updater.offload_tags:
        model.wake()
    if rank:
        rank.exchange_news()
    return result


def _pause(pause: Call, scheduler: Any, request: Any) -> Any:
    """End the lookups at a pause. A paused engine polls none, and refuses every flush while one is open."""
    result = pause(scheduler, request)
    if rank:
        rank.end_lookups()
    return result


def _attach(attach: Call, tree: Any, linker: Any) -> None:
    if type(linker).__name__ == LINKER_NAME:
        linker.attach(tree, attach)
    else:
        attach(tree, linker)


def _enqueue(prefetch: Call, wrapper: Any, request: Any) -> None:
    if rank:
        rank.admit(request)
        prefetch(wrapper, request)
        rank.note_match(request)
    elif model:  # which is served uncached, and need not hash its prompts
        wrapper.cache_linker.count_bypass()
    else:
        prefetch(wrapper, request)


def _check_turn(is_ready: Call, wrapper: Any, handle: Any) -> Any:
    """Hold back a request that needs a second lookup. SGLang looks it up only as it joins the queue."""
    return is_ready(wrapper, handle) and not (rank and rank.wants_retry(handle))


def _release(release: Call, wrapper: Any, handle: Any) -> None:
    if rank:
        rank.release(handle)
    release(wrapper, handle)


def _poll(poll: Call, tree: Any) -> None:
    if rank:
        rank.poll()
    poll(tree)


def _insert(insert: Call, tree: Any, request: Any, **kwargs: Any) -> None:
    before = request.kv.cache_protected_len
    insert(tree, request, **kwargs)
    if rank:
        rank.note_insert(request, before)


def _run_step(run: Call, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if rank:
        rank.begin_step(batch)
    return run(scheduler, batch, *args, **kwargs)


def _end_step(process: Call, *args: Any, **kwargs: Any) -> Any:
    result = process(*args, **kwargs)
    if rank:
        rank.end_step()
    return result


def _sleep(sleep: Call, scheduler: Any) -> None:
    """Skip --sleep-on-idle's sleep while the cache has work, or the next poll would come a second later."""
    if not (rank and rank.has_work):
        sleep(scheduler)


def _reply_metadata(build: Call, meta_info: dict[str, Any]) -> Any:
    """Pass a warm-up's receipt on to the OpenAI routes, which would drop it. This runs in the HTTP server."""
    receipts = meta_info.get(RECEIPT_FIELD)
    return build(meta_info) | ({RECEIPT_FIELD: receipts[0]} if receipts else {})


_HOOKS: dict[str, Call] = {
    f"{_SCHEDULER}.init_model_worker": _load_model,
    f"{_SCHEDULER}.init_memory_pools": _size_pools,
    "model_loader.loader.DefaultModelLoader._prepare_weights": _find_weights,
    "lora.lora_manager.LoRAManager._load_lora_adapter": _load_adapter,
    "lora.lora_manager.LoRAManager._load_lora_adapter_from_tensors": _load_adapter_from_tensors,
    **{f"{_UPDATER}.{name}": _update_weights for name in _UPDATES},
    f"{_UPDATER}.check_weights": _check_weights,
    f"{_UPDATER}.release_memory_occupation": _release_memory,
    f"{_UPDATER}.resume_memory_occupation": _resume_memory,
    f"{_TREE}.init_cache_linker": _attach,
    f"{_TREE}.check_hicache_events": _poll,
    f"{_TREE}.checkpoint_into_tree": _insert,
    f"{_WRAPPER}.prefetch": _enqueue,
    f"{_WRAPPER}.check_prefetch_progress": _check_turn,
    f"{_WRAPPER}.release_request": _release,
    f"{_SCHEDULER}.pause_generation": _pause,
    f"{_SCHEDULER}.run_batch": _run_step,
    f"{_SCHEDULER}.process_batch_result": _end_step,
    f"{_SCHEDULER}.maybe_sleep_on_idle": _sleep,
    "utils.weight_versions.build_endpoint_weight_version_metadata": _reply_metadata,
}
