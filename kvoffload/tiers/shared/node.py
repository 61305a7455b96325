"""What a local store remembers of its shared tier, in a file that all its processes keep together."""

import contextlib
import copy
import os
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from blake3 import blake3

from kvoffload.errors import DamageError
from kvoffload.settings import Settings, parse_values
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.tiers.record_folder import MAX_RECORD_BYTES

if TYPE_CHECKING:
    from kvoffload.tiers.shared.link import Link

_FILE = "shared.json"


class Control(msgspec.Struct, frozen=True):
    """The value of a setting that the tier holds for all its nodes."""

    value: str
    set_at: int = 0  # the later one wins, so that nodes can put back what the tier has lost


class NodeState(msgspec.Struct):
    url: str
    id: str = msgspec.field(default_factory=lambda: os.urandom(16).hex())
    mount: str | None = None
    applied: set[str] = set()
    published_at: float = 0.0
    controls: dict[str, Control] = {}
    # By these a node notices that the tier was emptied or rolled back.
    tier_id: str | None = None
    reported: tuple[str, int] | None = None  # the host and the time in its last report
    lost: set[str] = set()  # tombstones whose loss it has already answered


def read_state(layout: Layout) -> NodeState | None:
    with contextlib.suppress(OSError, DamageError, ValueError, msgspec.MsgspecError):
        return msgspec.json.decode(read_small_file(layout.root / _FILE, MAX_RECORD_BYTES), type=NodeState)
    return None


def remembered(layout: Layout, url: str) -> NodeState | None:
    """Return the store's state if it has ever reached this tier."""
    return state if (state := read_state(layout)) and state.url == url else None


def tier_of(settings: Settings) -> str | None:
    """Return the URL of a command's shared tier: the given one, or that which the store's engines were given."""
    state = read_state(Layout(settings.store)) if settings.store else None
    return settings.shared or parse_values({"shared": state and state.url}).get("shared")


class Node:
    """The state of one store. A process that may not write the store keeps its changes in memory."""

    def __init__(self, catalog: Catalog, link: "Link") -> None:
        self._catalog, self._link, self._lock = catalog, link, threading.Lock()
        self._in_memory: NodeState | None = None

    def state(self) -> NodeState:
        layout, url = self._catalog.layout, self._link.url
        if state := copy.deepcopy(self._in_memory) or remembered(layout, url):
            return state
        if self._catalog.writable:
            return NodeState(url)
        return NodeState(url, blake3(os.fsencode(f"{socket.gethostname()}:{layout.root}")).hexdigest(length=16))

    def edit(self, edit: Callable[[NodeState], object] = lambda state: None) -> NodeState:
        catalog = self._catalog
        with catalog.write_lock.held() if catalog.writable else self._lock:
            state = self.state()
            state.mount = state.mount or self._link.mount
            edit(state)
            if not catalog.writable:
                self._in_memory = state
            elif state != read_state(catalog.layout):
                catalog.layout.replace_file(catalog.layout.root / _FILE, msgspec.json.encode(state))
            return state
