"""Opens the store for a process of an engine. Wrong settings stop the engine; an unusable volume does not."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvoffload.errors import InputError, StoreError
from kvoffload.settings import resolve
from kvoffload.store.admin import read_boot_id
from kvoffload.store.store import SchedulerStore, WorkerStore
from kvoffload.units import format_size
from kvoffload_vllm.groups import UnsupportedError
from kvoffload_vllm.messages import Rank


def open_store(arguments: Mapping[str, Any], parallel: Any, rank: Rank | None) -> SchedulerStore | WorkerStore:
    """For the worker of this rank, or for the scheduler. The ranks that save share the RAM tier between them."""
    try:
        settings = resolve(arguments)
        if settings.store is None and settings.disk_size:
            raise InputError(
                'kvoffload needs a folder: set "store" in kv_connector_extra_config, or KVOFFLOAD_STORE, '
                'or set "disk_size" to 0 for RAM only'
            )
        ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        engines = max(1, parallel.data_parallel_size_local)
        check_memory(settings.ram_size * engines, settings.staging_size * ranks * engines, memory_limit())
        if rank is None:
            return SchedulerStore(arguments)
        share = settings.ram_size * rank.replicas // ranks if rank.saves else 0
        return WorkerStore(arguments, share, may_lead=rank.saves and rank.replicas > 1)
    except (StoreError, OSError) as error:
        raise UnsupportedError(str(error)) from error


def check_memory(ram_size: int, staging: int, limit: int) -> None:
    if ram_size + staging >= limit:
        raise InputError(
            f"kvoffload would take {format_size(ram_size)} for its RAM tier and {format_size(staging)} for staging, "
            f"but memory is limited to {format_size(limit)} here: lower ram_size or staging_size, or raise the limit"
        )


def memory_limit(root: Path = Path("/")) -> int:
    """The lowest of the machine's memory and the limits of this process's control groups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                if not controllers:
                    yield root / "sys/fs/cgroup" / folder / "memory.max"
                elif "memory" in controllers.split(","):
                    yield root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes"


def place_of(folder: Path | None) -> str:
    """Equal for two processes exactly when this path is the same folder of the same running system to both."""
    if folder is None:
        return ""
    status = folder.stat()
    return f"{read_boot_id() or socket.gethostname()}:{status.st_dev}:{status.st_ino}"


def log_through_vllm() -> None:
    """Our messages belong in the engine's log, unless the application has arranged otherwise."""
    ours, theirs = logging.getLogger("kvoffload"), logging.getLogger("vllm")
    if not ours.hasHandlers() and theirs.handlers:
        ours.handlers = list(theirs.handlers)
        ours.setLevel(theirs.getEffectiveLevel())
        ours.propagate = False
