"""The `sglang.srt.plugins` entry point. A linker sees neither requests, nor steps, nor what the engine loads.

Each hook is called with SGLang's own function and its arguments. They are put in only once SGLang has published a
config that names `KVOffloadLinker`.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvoffload.warmup.engines import RECEIPT_FIELD
from kvoffload_sglang import versions
from kvoffload_sglang.identity import fields
from kvoffload_sglang.patching import Call, apply_hooks

if TYPE_CHECKING:
    from kvoffload_sglang.identity.model import Model
    from kvoffload_sglang.rank import Rank

LINKER_NAME = "KVOffloadLinker"

_SCHEDULER = "managers.scheduler.Scheduler"
_TREE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
_WRAPPER = "mem_cache.unified_cache.unified_cache_linker.UnifiedCacheLinkerWrapper"
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

# A scheduler's process has one of each.
model: "Model | None" = None
rank: "Rank | None" = None
_problem: str | None = None  # why the hooks are not at work
_has_tried = False
_embedding: Any = None  # the message of the embedding request that is being queued


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.runtime_context.publish", _publish, HookType.AROUND)


def why_unhooked() -> str:
    return _problem or "its plugin is not in place (if SGLANG_PLUGINS is set, add kvoffload to it)"


def our_settings(config: object) -> dict[str, Any] | None:
    """Return the settings in the value of --unified-cache-external-linker-config, if it names our linker."""
    is_ours = isinstance(config, dict) and config.get("linker") == LINKER_NAME
    return dict(config.get("linker_extra_config") or {}) if is_ours and isinstance(config, dict) else None


def _published_settings() -> dict[str, Any] | None:
    from sglang.srt.runtime_context import get_memory

    memory = get_memory()
    is_linked = memory.enable_unified_cache_external_linker
    return our_settings(memory.unified_cache_external_linker_config) if is_linked else None


def _publish(publish: Call, *args: Any, **kwargs: Any) -> Any:
    """The one hook in every engine. It reads the config, and does nothing more unless that names our linker."""
    global _problem, _has_tried
    context = publish(*args, **kwargs)
    try:
        if not _has_tried and kwargs.get("role") in ("scheduler", "tokenizer") and _published_settings() is not None:
            _has_tried = True
            if not versions.is_supported(version := versions.installed()):
                _problem = f"it needs SGLang {versions.OLDEST} or later, and this is {version}"
            elif missing := apply_hooks(_HOOKS):
                _problem = f"SGLang {version} lacks or has changed {', '.join(missing)}, which kvoffload must hook"
    except Exception as error:
        _problem = f"its hooks could not be put in: {error!r}"
    return context


@contextlib.contextmanager
def _or_uncached() -> Iterator[None]:
    """Keep a release of SGLang that has renamed something from stopping the engine."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        if rank:
            rank.fail(error)


def _load_model(load: Call, scheduler: Any) -> None:
    global model, _problem
    if not _problem and (settings := _published_settings()) is not None:
        try:
            from kvoffload_sglang.identity.model import Model

            model = Model(scheduler, settings)
        except ImportError as error:
            _problem = f"this engine is not as kvoffload expects: {error!r}"
    with model.loading() if model else contextlib.nullcontext():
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


def _receive(handle: Call, scheduler: Any, message: Any) -> Any:
    if model:
        model.note_message(type(message).__name__)
    return handle(scheduler, message)


def _make_request(make: Call, scheduler: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
    request = make(scheduler, message, *args, **kwargs)
    if rank:
        with _or_uncached():
            fields.note_message(request, message)
    return request


def _embed(handle: Call, scheduler: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep the message for `_enqueue`, since SGLang makes and queues an embedding request in one go."""
    global _embedding
    _embedding = message
    try:
        return handle(scheduler, message, *args, **kwargs)
    finally:
        _embedding = None


def _release_memory(release: Call, updater: Any, request: Any) -> Any:
    if rank:
        rank.give_up_pages()  # SGLang unmaps the pools before it resets the linker
    if model:
        model.note_message("a release of memory")
        model.fall_asleep()
    return _resume_memory(release, updater, request)


def _resume_memory(resume: Call, updater: Any, request: Any) -> Any:
    result = resume(updater, request)
    with _or_uncached():
        if model and "weights" not in updater.offload_tags:
            model.wake()
    return result


def _pause(pause: Call, scheduler: Any, request: Any) -> Any:
    """End the lookups at a pause. A paused engine polls none, and refuses every flush while one is open."""
    result = pause(scheduler, request)
    if rank:
        with _or_uncached():
            rank.end_lookups()
    return result


def _attach(attach: Call, tree: Any, linker: Any) -> None:
    if type(linker).__name__ == LINKER_NAME:
        linker.attach(tree, attach)
    else:
        attach(tree, linker)


def _enqueue(prefetch: Call, wrapper: Any, request: Any) -> None:
    if rank:
        with _or_uncached():
            if _embedding is not None and not fields.is_noted(request):
                fields.note_message(request, _embedding)
            rank.admit(request)
        prefetch(wrapper, request)
        with _or_uncached():
            rank.note_match(request)
    elif model:  # which is served uncached, and need not hash its prompts
        wrapper.cache_linker.count_bypass()
    else:
        prefetch(wrapper, request)


def _check_turn(is_ready: Call, wrapper: Any, handle: Any) -> Any:
    """Hold back a request that needs a second lookup. SGLang looks it up only as it joins the queue."""
    if (result := is_ready(wrapper, handle)) and rank:
        with _or_uncached():
            return not rank.wants_retry(handle)
    return result


def _release(release: Call, wrapper: Any, handle: Any) -> None:
    if rank:
        rank.release(handle)
    release(wrapper, handle)


def _poll(poll: Call, tree: Any) -> None:
    if rank:
        with _or_uncached():
            rank.poll()
    poll(tree)


def _insert(insert: Call, tree: Any, request: Any, **kwargs: Any) -> None:
    before = 0
    with _or_uncached():
        before = request.kv.cache_protected_len
    insert(tree, request, **kwargs)
    if rank:
        with _or_uncached():
            rank.note_insert(request, before)


def _evict_leaf(evict: Call, tree: Any, node_id: Any, tracker: Any) -> Any:
    if rank:
        rank.note_eviction(node_id)
    return evict(tree, node_id, tracker)


def _evict_from_pool(walk: Call, tree: Any, component: Any, *args: Any, **kwargs: Any) -> Any:
    evict = functools.partial(walk, tree, component, *args, **kwargs)
    return rank.evict(component, evict) if rank else evict()


def _run_step(run: Call, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if rank:
        with _or_uncached():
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
    f"{_SCHEDULER}._process_input_request": _receive,
    f"{_SCHEDULER}._create_generation_req": _make_request,
    f"{_SCHEDULER}.handle_embedding_request": _embed,
    f"{_UPDATER}.release_memory_occupation": _release_memory,
    f"{_UPDATER}.resume_memory_occupation": _resume_memory,
    f"{_TREE}.init_cache_linker": _attach,
    f"{_TREE}.check_hicache_events": _poll,
    f"{_TREE}.checkpoint_into_tree": _insert,
    f"{_TREE}._evict_device_leaf": _evict_leaf,
    f"{_TREE}._evict_device_walk": _evict_from_pool,
    f"{_WRAPPER}.prefetch": _enqueue,
    f"{_WRAPPER}.check_prefetch_progress": _check_turn,
    f"{_WRAPPER}.release_request": _release,
    f"{_SCHEDULER}.pause_generation": _pause,
    f"{_SCHEDULER}.run_batch": _run_step,
    f"{_SCHEDULER}.process_batch_result": _end_step,
    f"{_SCHEDULER}.maybe_sleep_on_idle": _sleep,
    "utils.weight_versions.build_endpoint_weight_version_metadata": _reply_metadata,
}
