"""Joins the node's service for a process of an engine. Wrong settings stop the engine; an unusable volume does not."""

import contextlib
import logging
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvoffload.client.engine import EngineId, LookupStore, SchedulerStore, WorkerStore
from kvoffload.connector.refusals import UnsupportedError
from kvoffload.connector.startup import check_memory, engine_settings, memory_limit
from kvoffload.errors import StoreError
from kvoffload.tiers.disk.index import read_boot_id
from kvoffload_vllm.messages import Rank


def open_store(arguments: Mapping[str, Any], config: Any, rank: Rank | None) -> SchedulerStore | WorkerStore:
    """Open the store for this rank's worker, or for the scheduler. The ranks that save share `ram_size`."""
    try:
        parallel = config.parallel_config
        engine = EngineId(config.instance_id, parallel.data_parallel_index)
        settings = engine_settings(arguments, "kv_connector_extra_config")
        ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        # The engines of a dense model are each told that they are alone, but keep their place among the host's.
        engines = max(1, parallel.data_parallel_size_local, (parallel.data_parallel_rank_local or 0) + 1)
        here = max(1, ranks // parallel.nnodes_within_dp)
        check_memory(settings.ram_size * here // ranks, settings.staging_size * here, memory_limit(), engines)
        if rank is None:
            return SchedulerStore(arguments, engine)
        share = settings.ram_size * rank.replicas // ranks if rank.saves else 0
        return WorkerStore(arguments, engine, rank.stored, share, saves=rank.saves)
    except (StoreError, OSError) as error:
        raise UnsupportedError(str(error)) from error


def place_of(folder: Path | None) -> str:
    """Equal for two processes exactly when this path is the same folder of the same running system to both."""
    system = read_boot_id() or socket.gethostname()
    with contextlib.suppress(OSError):
        if folder and (status := folder.stat()):
            return f"{system}:{status.st_dev}:{status.st_ino}"
    return system


def service_of(store: LookupStore) -> str:
    """Equal for two processes exactly when one's lookups see what the other has saved."""
    return f"{place_of(store.path)}:{store.service_address}"


def log_through_vllm() -> None:
    """Our messages belong in the engine's log, unless the application has arranged otherwise."""
    ours, theirs = logging.getLogger("kvoffload"), logging.getLogger("vllm")
    if not ours.hasHandlers() and theirs.handlers:
        ours.handlers = list(theirs.handlers)
        ours.setLevel(theirs.getEffectiveLevel())
        ours.propagate = False
