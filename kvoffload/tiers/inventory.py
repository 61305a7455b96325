"""Which namespaces a tier holds, and how much of each, for an engine that is starting."""

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from kvoffload.errors import KVOffloadError
from kvoffload.keys import Namespace
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.live import all_usage

if TYPE_CHECKING:
    from kvoffload.tiers.shared.link import Link

_SHARED_SECONDS = 5.0


class TierInventory(NamedTuple):
    option: str  # by which commands name the tier
    place: str
    namespaces: list[Namespace]
    size: Callable[[Namespace], tuple[int, bool]]  # its bytes, and whether all were counted


def local_inventory(catalog: Catalog) -> TierInventory:
    def size(namespace: Namespace) -> tuple[int, bool]:
        return sum(row.disk_bytes for row in all_usage(catalog) if row.namespace == namespace.id), True

    return TierInventory("--store", str(catalog.layout.root), list(catalog.records.namespaces().values()), size)


def shared_inventory(link: "Link") -> TierInventory:
    """Return what the shared tier holds, or an empty stock if it does not answer in time."""
    from kvoffload.tiers.shared import names, records

    def size(namespace: Namespace) -> tuple[int, bool]:
        nbytes, deadline = 0, time.monotonic() + _SHARED_SECONDS

        def count(folder: str) -> bool:
            nonlocal nbytes
            for item in link.list(folder):
                nbytes += item.size
                if time.monotonic() > deadline:
                    return False
            return True

        is_whole = False
        with contextlib.suppress(KVOffloadError, TimeoutError):
            (is_whole,) = link.each(count, [f"{names.PACKS}/{namespace.id}"], deadline)
        return nbytes, is_whole

    namespaces: dict[str, Namespace] = {}
    with contextlib.suppress(KVOffloadError, TimeoutError):
        (namespaces,) = link.each(records.read_namespaces, [link], time.monotonic() + _SHARED_SECONDS)
    return TierInventory("--shared", link.url, list(namespaces.values()), size)
