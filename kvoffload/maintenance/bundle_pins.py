"""Which pins a bundle carries, and which of them a store takes."""

import itertools
import json
from collections.abc import Callable, Container, Iterable

import msgspec

from kvoffload.errors import InputError
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.records import Pin
from kvoffload.units import MIB

_MAX_PIN_BYTES = 8 * MIB  # of hashes, so that its record can be read back
_ROOM_BYTES = 32 * MIB  # half of what the manifest may take


def that_fit(pins: Iterable[Pin]) -> list[Pin]:
    """Return the latest pins that a bundle has room for."""
    latest = sorted((pin for pin in pins if len(pin.hashes) <= _MAX_PIN_BYTES), key=lambda it: (-it.pinned_at, it.id))
    totals = itertools.accumulate(len(json.dumps(msgspec.to_builtins(pin))) for pin in latest)
    return [pin for pin, total in zip(latest, totals, strict=True) if total <= _ROOM_BYTES]


def check(pins: Iterable[Pin], namespace_ids: Container[str]) -> None:
    for pin in pins:
        is_prefix = 0 < len(pin.hashes) <= _MAX_PIN_BYTES and len(pin.hashes) % HASH_BYTES == 0
        if not is_prefix or pin.namespace not in namespace_ids:
            raise InputError("a pin names no prefix of its namespaces")


def to_import(catalog: Catalog, pins: Iterable[Pin], now: int, is_purged: Callable[[Pin], bool]) -> list[Pin]:
    """Return the pins that a store should take: unexpired, not purged there, and outlasting any that it has."""
    held, purges = catalog.records.pins.all(), catalog.records.tombstones.summary()

    def is_wanted(pin: Pin) -> bool:
        ends_at = (known.expires_at if (known := held.get(pin.id)) else now) or float("inf")
        was_removed = (purged_at := purges.last_purge(pin.labels)) is not None and purged_at >= pin.pinned_at
        return (pin.expires_at or float("inf")) > ends_at and not was_removed and not is_purged(pin)

    return list(filter(is_wanted, pins))
