"""The `vllm.general_plugins` entry point, which vLLM calls in each of its processes before a model loads."""

import functools
import inspect
import logging
from typing import Any

from kvoffload.settings import Settings, resolve
from kvoffload_vllm import multi_connector, versions
from kvoffload_vllm.multi_connector import CONNECTOR_NAME


def register() -> None:
    """Make the connector known by name. Its module is imported only by an engine that asks for it."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if CONNECTOR_NAME in KVConnectorFactory._registry:
        return
    KVConnectorFactory.register_connector(CONNECTOR_NAME, "kvoffload_vllm.connector", CONNECTOR_NAME)
    if versions.installed() >= versions.OLDEST:  # an older engine is refused only if it asks for the connector
        from kvoffload_vllm.identity.watch import watch_workers

        watch_workers(_settings_of)
        _watch_creation(KVConnectorFactory)
        multi_connector.shake_hands_apart()
        _watch_servers()
        _let_engines_close()


def _watch_creation(factory: Any) -> None:
    """vLLM fails a request whose load fails, unless told otherwise in a config that a MultiConnector hides from us."""
    create = factory.create_connector

    @functools.wraps(create)
    def create_connector(config: Any, *args: Any, **kwargs: Any) -> Any:
        if _our_arguments(config) is not None:
            config.kv_transfer_config.kv_load_failure_policy = "recompute"
        connector = create(config, *args, **kwargs)
        multi_connector.mark_member(config, connector.role)
        return connector

    factory.create_connector = staticmethod(create_connector)


def _watch_servers() -> None:
    """Patch vLLM's protocol only in a process that serves HTTP, since importing it is slow."""
    from vllm.v1.engine.core_client import EngineCoreClient

    make = EngineCoreClient.make_async_mp_client

    @functools.wraps(make)
    def make_client(vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        if _our_arguments(vllm_config) is not None:
            from kvoffload_vllm.beam_search import pass_mode_to_beams

            try:
                pass_mode_to_beams()
            except (ImportError, AttributeError) as error:  # a newer vLLM must still start
                logging.getLogger("kvoffload").warning("a beam search cannot turn kvoffload off: %r", error)
        return make(vllm_config, *args, **kwargs)

    EngineCoreClient.make_async_mp_client = staticmethod(make_client)


def _let_engines_close() -> None:
    """Give the engine time for its last saves. Without --shutdown-timeout, vLLM sends SIGKILL right after SIGTERM."""
    from vllm import envs
    from vllm.v1.engine.utils import CoreEngineProcManager

    start, shut_down = CoreEngineProcManager.__init__, CoreEngineProcManager.shutdown

    @functools.wraps(start)
    def start_and_note(manager: Any, *args: Any, **kwargs: Any) -> None:
        config = inspect.signature(start).bind(manager, *args, **kwargs).arguments["vllm_config"]
        manager.kvoffload_needs_time = _our_arguments(config) is not None and not config.shutdown_timeout
        start(manager, *args, **kwargs)

    @functools.wraps(shut_down)
    def shut_down_in_time(manager: Any, timeout: float | None = None) -> None:
        needs_time = timeout == 0 and getattr(manager, "kvoffload_needs_time", False)
        shut_down(manager, envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS if needs_time else timeout)

    CoreEngineProcManager.__init__, CoreEngineProcManager.shutdown = start_and_note, shut_down_in_time


def _settings_of(config: Any) -> Settings | None:
    return None if (arguments := _our_arguments(config)) is None else resolve(arguments)


def _our_arguments(config: Any) -> dict[str, Any] | None:
    return multi_connector.our_arguments(vars(config.kv_transfer_config)) if config.kv_transfer_config else None
