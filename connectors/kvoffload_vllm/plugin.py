"""The `vllm.general_plugins` entry point, which vLLM calls in each of its processes before a model loads."""

import functools
import inspect
from typing import Any

from kvoffload.settings import Settings, resolve
from kvoffload_vllm import versions

CONNECTOR_NAME = "KVOffloadConnector"


def register() -> None:
    """Make the connector known by name. Its module is imported only by an engine that asks for it."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if CONNECTOR_NAME in KVConnectorFactory._registry:
        return
    KVConnectorFactory.register_connector(CONNECTOR_NAME, "kvoffload_vllm.connector", CONNECTOR_NAME)
    if versions.installed() >= versions.OLDEST:  # an older engine is refused only if it asks for the connector
        from kvoffload_vllm.identity.watch import watch_workers

        watch_workers(_settings_of)
        _recompute_failed_loads(KVConnectorFactory)
        _let_engines_close()


def _recompute_failed_loads(factory: Any) -> None:
    """vLLM fails a request whose load fails, unless told otherwise in a config that a MultiConnector hides from us."""
    create = factory.create_connector

    @functools.wraps(create)
    def create_connector(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.kv_transfer_config and _our_arguments(vars(config.kv_transfer_config)) is not None:
            config.kv_transfer_config.kv_load_failure_policy = "recompute"
        return create(config, *args, **kwargs)

    factory.create_connector = staticmethod(create_connector)


def _let_engines_close() -> None:
    """Without --shutdown-timeout, vLLM sends its engine SIGKILL right after SIGTERM, and the last saves are lost."""
    from vllm import envs
    from vllm.v1.engine.utils import CoreEngineProcManager

    start, shut_down = CoreEngineProcManager.__init__, CoreEngineProcManager.shutdown

    @functools.wraps(start)
    def start_and_note(manager: Any, *args: Any, **kwargs: Any) -> None:
        config = inspect.signature(start).bind(manager, *args, **kwargs).arguments["vllm_config"]
        is_ours = config.kv_transfer_config and _our_arguments(vars(config.kv_transfer_config)) is not None
        manager.kvoffload_needs_time = is_ours and not config.shutdown_timeout
        start(manager, *args, **kwargs)

    @functools.wraps(shut_down)
    def shut_down_in_time(manager: Any, timeout: float | None = None) -> None:
        needs_time = timeout == 0 and getattr(manager, "kvoffload_needs_time", False)
        shut_down(manager, envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS if needs_time else timeout)

    CoreEngineProcManager.__init__, CoreEngineProcManager.shutdown = start_and_note, shut_down_in_time


def _settings_of(config: Any) -> Settings | None:
    arguments = _our_arguments(vars(config.kv_transfer_config)) if config.kv_transfer_config else None
    return None if arguments is None else resolve(arguments)


def _our_arguments(transfer: dict[str, Any]) -> dict[str, Any] | None:
    """The connector's extra config, wherever among MultiConnectors it is."""
    extra: dict[str, Any] = transfer.get("kv_connector_extra_config") or {}
    if transfer.get("kv_connector") == CONNECTOR_NAME:
        return extra
    children = extra.get("connectors", ()) if transfer.get("kv_connector") == "MultiConnector" else ()
    return next((found for found in map(_our_arguments, children) if found is not None), None)
