"""What a connector checks and sets up as its engine starts."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvoffload import native
from kvoffload.client.engine import LookupStore
from kvoffload.errors import InputError, KVOffloadError
from kvoffload.keys import Namespace
from kvoffload.service.core import describe_tiers
from kvoffload.settings import Settings, resolve
from kvoffload.tiers.disk.layout import Layout
from kvoffload.units import format_size

SHUTDOWN_SECONDS = 20.0  # for queued saves, within the 30 that Kubernetes allows by default

logger = logging.getLogger("kvoffload")


def engine_settings(arguments: Mapping[str, Any], field: str) -> Settings:
    """Resolve the settings given in the engine's config `field`, and require a folder unless they are RAM only."""
    settings = resolve(arguments)
    if settings.store is None and settings.disk_size:
        raise InputError(
            f'kvoffload needs a folder: set "store" in {field}, or KVOFFLOAD_STORE, '
            'or set "disk_size" to 0 for RAM only'
        )
    return settings


def log_namespace(store: LookupStore, namespace: Namespace) -> None:
    """Say which tiers, service and key are in use."""
    settings, greeting = store.settings, store.service
    tiers = describe_tiers(replace(settings, ram_size=store.ram_size), greeting.key_ids[0])
    place = f" at {store.path}" if store.path else ""
    logger.info("kvoffload keeps KV%s, through %s: %s. Its namespace is %s.", place, greeting, tiers, namespace.id)
    native.warn_if_missing()


def log_uncached(cause: str) -> None:
    logger.warning("kvoffload is off and this engine serves uncached: %s.", cause.rstrip("."))


def check_memory(ram_size: int, staging: int, limit: int, engines: int = 1) -> None:
    """Refuse sizes that do not fit the limit, if this many engines on the host each take them."""
    if engines * (ram_size + staging) >= limit:
        each = f" in each of {engines} data-parallel engines" if engines > 1 else ""
        raise InputError(
            f"kvoffload would take {format_size(ram_size)} for its RAM tier and {format_size(staging)} for staging"
            f"{each}, but memory is limited to {format_size(limit)} here: "
            "lower ram_size or staging_size, or raise the limit"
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


def fingerprint_memos(settings: Settings) -> Path | None:
    """Return the store's folder for remembered fingerprints, and create the store if the engine will save."""
    if settings.store is None:
        return None
    with contextlib.suppress(KVOffloadError, OSError):
        layout = Layout(settings.store)
        if not layout.holds_store() and settings.mode == "on":
            layout.create()
        if layout.holds_store():
            return layout.root / "fingerprints"
    return None
