"""Hooks a worker before its model loads. No connector call reports what is loaded, or that memory is gone.

Calls that may change the model are seen from the scheduler's process, which asks for a digest before the next step.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from kvoffload.settings import resolve
from kvoffload.transfer.on_device import set_staging_aside
from kvoffload_vllm import hooks
from kvoffload_vllm.hooks import Around
from kvoffload_vllm.identity.worker import WorkerIdentity


def watch_worker(worker: Any, arguments: Mapping[str, Any]) -> None:
    identity = WorkerIdentity.begin(worker, resolve(arguments))
    weights = identity.weights
    unmapped: set[str] = set()  # a model may hold views of its KV cache too, so it is read only once all is back

    def load_model(load: Around, *args: Any, **kwargs: Any) -> Any:
        if identity.loaded:
            identity.note_write("load_model")
            return load(*args, **kwargs)
        with weights.loading(kwargs.get("load_dummy_weights", False)):
            result = load(*args, **kwargs)
        identity.note_loaded()
        if worker.device.type != "cpu":
            set_staging_aside(worker.device)  # the connector is built only once the KV cache has been sized
        for model in weights.models():
            if hasattr(model, "load_weights"):  # or no trainer can call it
                hooks.wrap("Model.load_weights", functools.partial(write, "load_weights"), model)
        return result

    def write(name: str, call: Around, /, *args: Any, **kwargs: Any) -> Any:
        identity.note_write(name)
        return call(*args, **kwargs)

    def update_config(update: Around, overrides: dict[str, Any]) -> Any:
        if overrides.keys() - {"load_config"}:
            weights.changed("update_config")
        return update(overrides)

    def execute_model(execute: Around, *args: Any, **kwargs: Any) -> Any:
        try:
            return execute(*args, **kwargs)
        except BaseException:
            identity.page_losses += 1
            raise

    def execute_dummy_batch(execute: Around, *args: Any, **kwargs: Any) -> Any:
        identity.check_for_peers()
        return execute(*args, **kwargs)

    def note_unmapping(tags: Iterable[str]) -> None:
        identity.page_losses += 1
        weights.fall_asleep()
        unmapped.update(tags)

    def sleep(call: Around, *args: Any, **kwargs: Any) -> Any:
        note_unmapping(("weights", "kv_cache"))
        return call(*args, **kwargs)

    def discard(call: Around, tags: tuple[str, ...]) -> Any:
        note_unmapping(tags)
        return call(tags)

    def wake_up(call: Around, tags: list[str] | None = None) -> Any:
        result = call(tags)
        unmapped.difference_update(list(unmapped) if tags is None else tags)
        if not unmapped:
            weights.wake()
        return result

    for hook in (load_model, update_config, execute_model, execute_dummy_batch, sleep, discard, wake_up):
        hooks.wrap(f"Worker.{hook.__name__}", hook, worker)
    for name in ("update_weights", "reload_weights"):
        hooks.wrap(f"Worker.{name}", functools.partial(write, name), worker)
