"""Finds the service that an engine may join, or starts one for it."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import kvoffload
from kvoffload.errors import InputError, StoreError
from kvoffload.service import addresses
from kvoffload.service.protocol import Greeting
from kvoffload.settings import Settings

OPENING_SECONDS = 120.0  # a store is checked after a crash before it serves


def why_not_join(greeting: Greeting, settings: Settings, key_ids: list[str | None]) -> str | None:
    """Say how a running service would treat an engine's KV otherwise than the engine's settings ask."""
    if greeting.version != addresses.version():
        return f"it runs kvoffload {greeting.version}, and this engine {addresses.version()}"
    if greeting.key_ids != key_ids:
        return f"it has {_keys(greeting.key_ids)}, and this engine {_keys(key_ids)}"
    if greeting.shared != settings.shared:
        return f"its shared tier is {greeting.shared or 'none'}, and this engine's is {settings.shared or 'none'}"
    if greeting.uploads and settings.shared_mode != "on":
        return "it uploads to the shared tier, which this engine may only read"
    if settings.ttl and not 0 < greeting.ttl <= settings.ttl:
        return "it keeps blocks for longer than this engine's ttl"
    return None


def connect_or_start(address: str, arguments: Mapping[str, object], folder: str) -> socket.socket:
    """Connect to the service at a private address. If there is none, start it with these settings, in this folder."""
    deadline = time.monotonic() + OPENING_SECONDS
    while time.monotonic() < deadline:
        if link := addresses.connect_to(address):
            if addresses.is_same_user(link):
                return link
            link.close()
            raise StoreError("another user's process has taken the address of this engine's cache service")
        try:
            listener = addresses.listen_at(address)  # of engines that start together, one wins this
        except OSError:
            time.sleep(0.01)
            continue
        _start(listener, arguments, folder)
    raise StoreError("the cache service does not start")


def _start(listener: socket.socket, arguments: Mapping[str, object], folder: str) -> None:
    code = [os.environ.get("PYTHONPATH"), str(Path(kvoffload.__file__).parents[1])]
    with listener:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvoffload.service.server", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            cwd=folder if os.path.isdir(folder) else None,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, code)), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # a Ctrl-C is for the engine, which then tells the service
        )
    try:
        output, _ = process.communicate(json.dumps(dict(arguments), default=str).encode(), OPENING_SECONDS)
        outcome = json.loads(output.splitlines()[-1])
    except subprocess.TimeoutExpired:
        raise StoreError(f"the cache service has not opened the store in {OPENING_SECONDS:.0f} s") from None
    except (IndexError, ValueError):
        raise StoreError("the cache service ended as it started") from None
    if outcome:
        raise (InputError if outcome["is_bad_input"] else StoreError)(outcome["error"])


def _keys(ids: list[str | None]) -> str:
    return "no key" if ids == [None] else f"the keys {', '.join(map(str, ids))}"
