"""The `vllm.general_plugins` entry point, which vLLM calls in each of its processes before a model loads.

It runs wherever kvoffload is installed, so it raises nothing, and wraps only three gates. Each passes its call on
untouched unless the engine's config names the connector.
"""

import contextlib
import inspect
import logging
from typing import Any

from kvoffload.errors import InputError
from kvoffload_vllm import hooks, multi_connector, versions
from kvoffload_vllm.hooks import Around
from kvoffload_vllm.multi_connector import CONNECTOR_NAME


def register() -> None:
    """Make the connector known by name. Its module is imported only by an engine that asks for it."""
    try:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        with contextlib.suppress(ValueError):  # it is known already
            KVConnectorFactory.register_connector(CONNECTOR_NAME, "kvoffload_vllm.connector", CONNECTOR_NAME)
        if versions.installed() >= versions.OLDEST:  # an older engine is refused only if it asks for the connector
            hooks.wrap("VllmConfig.__post_init__", _configure)
            hooks.wrap("WorkerWrapperBase.init_device", _start_worker)
            hooks.wrap("KVConnectorFactory.create_connector", _create_connector)
    except Exception:  # vLLM says that the name is unknown, if an engine asks for it
        logging.getLogger("kvoffload").debug("kvoffload could not register with this vLLM.", exc_info=True)


def _configure(finish: Around, config: Any, *args: Any, **kwargs: Any) -> Any:
    if _our_arguments(config) is not None and getattr(config.cache_config, "kv_offloading_size", None) is not None:
        raise InputError(
            f"--kv-offloading-size would put vLLM's own connector in place of {CONNECTOR_NAME}, and kvoffload would "
            'never run. Remove the flag, and give the size as "ram_size" in kv_connector_extra_config, as in "20GiB"'
        )
    result = finish(config, *args, **kwargs)
    if _our_arguments(config) is not None:
        hooks.wrap("EngineCoreClient.make_async_mp_client", _make_client)
        hooks.wrap("CoreEngineProcManager.__init__", _start_engines)
        hooks.wrap("CoreEngineProcManager.shutdown", _shut_down_in_time)
        hooks.check()
    return result


def _start_worker(init_device: Around, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if (arguments := _our_arguments(getattr(wrapper, "vllm_config", None))) is not None:
        with contextlib.suppress(Exception):  # the connector reports bad settings, and a worker that nothing watches
            from kvoffload_vllm.identity.watch import watch_worker

            watch_worker(wrapper.worker, arguments)
    return init_device(wrapper, *args, **kwargs)


def _create_connector(create: Around, *args: Any, **kwargs: Any) -> Any:
    """vLLM fails a request whose load fails, unless told otherwise in a config that a MultiConnector hides from us."""
    config = next((it for it in (*args, *kwargs.values()) if _our_arguments(it) is not None), None)
    if config is None:
        return create(*args, **kwargs)
    config.kv_transfer_config.kv_load_failure_policy = "recompute"
    hooks.wrap("Executor.get_kv_connector_handshake_metadata", _shake_hands)
    connector = create(*args, **kwargs)
    multi_connector.mark_member(config, connector.role)
    return connector


def _shake_hands(collect: Around, executor: Any, *args: Any, **kwargs: Any) -> Any:
    if _our_arguments(executor.vllm_config) is not None and (connector := multi_connector.newest("SCHEDULER")):
        connector.meet_executor(executor)
    return collect(executor, *args, **kwargs)


def _make_client(make: Around, *args: Any, **kwargs: Any) -> Any:
    """Patch vLLM's protocol only in a process that serves HTTP, since importing it is slow."""
    from kvoffload_vllm.beam_search import pass_mode_to_beams

    pass_mode_to_beams()
    hooks.check()
    return make(*args, **kwargs)


def _start_engines(start: Around, manager: Any, *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(TypeError, LookupError, AttributeError):
        config = inspect.signature(start).bind(manager, *args, **kwargs).arguments["vllm_config"]
        manager.kvoffload_needs_time = _our_arguments(config) is not None and not config.shutdown_timeout
    start(manager, *args, **kwargs)


def _shut_down_in_time(shut_down: Around, manager: Any, *args: Any, **kwargs: Any) -> Any:
    """Give the engine time for its last saves. Without --shutdown-timeout, vLLM sends SIGKILL right after SIGTERM."""
    from vllm import envs

    if getattr(manager, "kvoffload_needs_time", False) and [*args, *kwargs.values()] == [0]:
        return shut_down(manager, envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS)
    return shut_down(manager, *args, **kwargs)


def _our_arguments(config: Any) -> dict[str, Any] | None:
    with contextlib.suppress(Exception):
        return multi_connector.our_arguments(vars(config.kv_transfer_config))
    return None
