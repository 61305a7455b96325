"""Runs a service in this process: for `kvoffload serve`, or for the engine that has started it."""

import contextlib
import functools
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from kvoffload.errors import KVOffloadError
from kvoffload.service import addresses
from kvoffload.service.core import Core, describe_tiers, open_core
from kvoffload.service.server.loop import Service
from kvoffload.service.server.reports import LogRelay
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.ram.arena import Segment
from kvoffload.tiers.ram.mapping import memory_thread

_FOLDER_SECONDS = 1.0
_log = logging.getLogger("kvoffload")


def open_service(arguments: Mapping[str, object], listener: socket.socket | None = None) -> Service:
    """Open the store and listen: at `listener` for an engine, and without one in the store's folder."""
    is_standalone = listener is None
    _log.addHandler(log := LogRelay(logging.WARNING if is_standalone else logging.INFO))
    _log.setLevel(logging.INFO)
    _tune_process()
    core = open_core(arguments, is_shared=True)
    try:
        if listener is None:
            assert core.catalog
            listener = addresses.listen_in_store(core.catalog.layout)
            core.ram.arena.on_new_segment = _allocate
    except BaseException:
        core.close(1.0)
        raise
    service = Service(core, listener, log, is_standalone=is_standalone)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: service.stop())
    if core.catalog and (folder := _identity(core.catalog.layout.root)):
        watch = functools.partial(_follow_folder, service, core.catalog.layout, folder, is_standalone=is_standalone)
        threading.Thread(target=watch, name="kvoffload-folder", daemon=True).start()
    return service


def describe(core: Core) -> str:
    """Say what a service has opened."""
    tiers = describe_tiers(core.settings, core.keyring.writing_id)
    return f"version {addresses.version()} serves {core.settings.store}: {tiers}"


def _allocate(segment: Segment) -> None:
    """Linux charges a page to the cgroup that allocates it, which would otherwise be that of some engine."""
    memory_thread().submit(lambda: os.posix_fallocate(segment.descriptor, 0, segment.size))
    segment.memory.fault_in_soon()  # or the first checksum of each slot would, page by page


def _tune_process() -> None:
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))  # one for each segment
    sys.setswitchinterval(0.0005)  # the longest that a lookup waits for the GIL, each time that it needs it


def _follow_folder(service: Service, layout: Layout, folder: tuple[int, int], *, is_standalone: bool) -> None:
    """End the service with its folder, whose purges and off switch could reach it no more. Mend a deleted socket."""
    while _identity(layout.root) == folder:
        if is_standalone and not os.path.lexists(layout.live / addresses.SOCKET_NAME):
            with contextlib.suppress(OSError, KVOffloadError):
                service.post(functools.partial(service.listen, addresses.listen_in_store(layout)))
        time.sleep(_FOLDER_SECONDS)
    _log.warning("the folder %s is gone or was replaced, so its service ends", layout.root)
    service.stop()


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        status = folder.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
