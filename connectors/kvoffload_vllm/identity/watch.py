"""Hooks a worker before its model loads. No connector call reports what is loaded, or that it changed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvoffload_vllm.identity.worker import WorkerIdentity

_UPDATES = ("start_weight_update", "start_draft_weight_update", "update_weights")
_MAY_UPDATE = ("apply_model", "reset_weights")


def watch_workers(settings_of: Callable[[Any], Any]) -> None:
    """Watch each worker that starts in this process, unless `settings_of(vllm_config)` gives None for it."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device
    if getattr(init_device, "watched_by_kvoffload", False):
        return

    @functools.wraps(init_device)
    def watch_and_init_device(wrapper: Any) -> Any:
        settings = None
        with contextlib.suppress(Exception):  # the connector reports bad settings, with their cause
            settings = settings_of(wrapper.vllm_config)
        if settings is not None:
            from kvoffload_vllm.identity.worker import WorkerIdentity

            _watch(wrapper.worker, WorkerIdentity.begin(wrapper.worker, settings))
        return init_device(wrapper)

    watch_and_init_device.watched_by_kvoffload = True  # type: ignore[attr-defined]
    WorkerWrapperBase.init_device = watch_and_init_device


def _watch(worker: Any, identity: "WorkerIdentity") -> None:
    from kvoffload.transfer.on_device import set_staging_aside

    weights = identity.weights

    @contextlib.contextmanager
    def load_model(load_dummy_weights: bool = False, **_: Any) -> Iterator[None]:
        if identity.loaded:
            weights.changed("load_model")
        with weights.loading(load_dummy_weights):
            yield
        identity.note_loaded()
        if worker.device.type != "cpu":
            set_staging_aside(worker.device)  # the connector is built only once the KV cache has been sized
        # Trainers that share the process call this directly.
        for model in weights.models():
            _surround(model, "load_weights", load_weights)

    reloading = False

    @contextlib.contextmanager
    def load_weights(*_: Any, **__: Any) -> Iterator[None]:
        if not reloading:
            weights.changed("load_weights")
        yield

    @contextlib.contextmanager
    def reload_weights(weights_iterator: Any = None, *_: Any, **__: Any) -> Iterator[None]:
        nonlocal reloading
        if weights_iterator is not None:
            weights.changed("reload_weights")
        reloading = True
        try:
            with weights.reloading():
                yield
        except BaseException:
            weights.changed("a failed reload_weights")
            raise
        finally:
            reloading = False

    @contextlib.contextmanager
    def update_config(overrides: dict[str, Any]) -> Iterator[None]:
        if overrides.keys() - {"load_config"}:
            weights.changed("update_config")
        yield

    @contextlib.contextmanager
    def sleep(*_: Any, **__: Any) -> Iterator[None]:
        identity.page_losses += 1
        weights.fall_asleep()
        yield

    @contextlib.contextmanager
    def execute_model(*_: Any, **__: Any) -> Iterator[None]:
        try:
            yield
        except BaseException:
            identity.page_losses += 1
            raise

    @contextlib.contextmanager
    def discard(tags: tuple[str, ...]) -> Iterator[None]:
        identity.page_losses += 1
        if "weights" in tags:
            weights.fall_asleep()
        yield

    @contextlib.contextmanager
    def wake_up(tags: list[str] | None = None) -> Iterator[None]:
        yield
        if tags is None or "weights" in tags:
            weights.wake()

    @contextlib.contextmanager
    def announce(listener: Callable[[str], None], name: str, /, *_: Any, **__: Any) -> Iterator[None]:
        listener(name)
        yield

    for hook in (load_model, reload_weights, update_config, sleep, execute_model, discard, wake_up):
        _surround(worker, hook.__name__, hook)
    for name in _UPDATES:
        _surround(worker, name, functools.partial(announce, weights.changed, name))
    for name in (*_MAY_UPDATE, *_extension_methods(worker)):
        _surround(worker, name, functools.partial(announce, identity.suspect, name))


def _extension_methods(worker: Any) -> list[str]:
    """What `--worker-extension-cls` adds, which is how most training frameworks send their weights."""
    from vllm.utils.import_utils import resolve_obj_by_qualname

    if not (extension_name := worker.vllm_config.parallel_config.worker_extension_cls):
        return []
    extension = resolve_obj_by_qualname(extension_name)
    return [name for name in dir(extension) if not name.startswith("_") and callable(getattr(extension, name))]


def _surround(owner: Any, name: str, context: Callable[..., contextlib.AbstractContextManager[None]]) -> None:
    """Run the owner's method, if it has one, inside `context`, which is given the same arguments."""
    if (method := getattr(owner, name, None)) is None:
        return

    @functools.wraps(method)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs):
            return method(*args, **kwargs)

    setattr(owner, name, surrounded)
