"""What a local store remembers of its shared tier, in a file that all its processes keep together."""

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.tiers.records import MAX_RECORD_BYTES

if TYPE_CHECKING:
    from kvoffload.tiers.shared.link import Link

_FILE = "shared.json"


class NodeState(msgspec.Struct):
    url: str
    id: str = msgspec.field(default_factory=lambda: os.urandom(16).hex())
    mount: str | None = None
    applied: set[str] = set()
    published_at: float = 0.0


def read_state(layout: Layout) -> NodeState | None:
    with contextlib.suppress(OSError, DamageError, ValueError, msgspec.MsgspecError):
        return msgspec.json.decode(read_small_file(layout.root / _FILE, MAX_RECORD_BYTES), type=NodeState)
    return None


def remembered_mount(layout: Layout, url: str) -> str | None:
    return state.mount if (state := read_state(layout)) and state.url == url else None


def edit_state(catalog: Catalog, link: "Link", edit: Callable[[NodeState], object] = lambda state: None) -> NodeState:
    with catalog.write_lock.held():
        before, state = read_state(catalog.layout), read_state(catalog.layout)
        state = state if state and state.url == link.url else NodeState(link.url)
        state.mount = state.mount or link.mount
        edit(state)
        if state != before:
            catalog.layout.replace_file(catalog.layout.root / _FILE, msgspec.json.encode(state), durable=False)
        return state
