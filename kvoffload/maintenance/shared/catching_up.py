"""Brings a store up to date with its shared tier, before a command adds KV to it."""

import contextlib
import os
from collections.abc import Callable

from kvoffload.errors import StoreError
from kvoffload.format.header import Header
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.node import remembered
from kvoffload.tiers.shared.purges import FleetPurges
from kvoffload.tiers.shared.storage import SharedError


def catch_up(catalog: Catalog, url: str) -> Callable[[Header], bool]:
    """Copy the tier's tombstones to the store, if it is writable. Return a test of whether a pack is purged."""
    state = remembered(catalog.layout, url)
    if state is None and url.startswith("file://") and not os.path.lexists(url.removeprefix("file://")):
        return lambda header: False  # the first engine will create it
    with contextlib.closing(Link(url, mount=state.mount if state else None)) as link:
        purges = FleetPurges(catalog, link)
        try:
            purges.catch_up()
        except SharedError as error:
            raise StoreError(f"nothing is added, since the purges of {url} cannot be read: {error}") from None
    return purges.cover
