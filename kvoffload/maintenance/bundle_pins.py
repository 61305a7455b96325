"""Pins in a bundle.

They travel as one more entry in its list of namespaces: one of a key schema that nothing has, with no packs. So a
release that knows no pins still imports the bundle.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from kvoffload.errors import InputError
from kvoffload.keys import Namespace
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.tiers.admin import Catalog, Pin
from kvoffload.units import MIB

_SCHEMA_OF_PINS = 2**31 - 1
_MAX_PIN_BYTES = 8 * MIB  # of hashes, so that its record can be read back
_ROOM_BYTES = 32 * MIB  # half of what the list may take


def fitting(pins: Iterable[Pin]) -> list[Pin]:
    """Return the latest pins that a bundle has room for."""
    latest = sorted((pin for pin in pins if len(pin.hashes) <= _MAX_PIN_BYTES), key=lambda it: (-it.pinned_at, it.id))
    totals = itertools.accumulate(len(json.dumps(msgspec.to_builtins(pin))) for pin in latest)
    return [pin for pin, total in zip(latest, totals, strict=True) if total <= _ROOM_BYTES]


def as_namespaces(pins: Sequence[Pin]) -> list[Namespace]:
    """Return the entry that carries these pins, or none if there are none."""
    traits = {"pins": msgspec.to_builtins(pins)}
    return [Namespace("pins", "00", 1, (1,), "uint8", traits, key_schema=_SCHEMA_OF_PINS)] if pins else []


def pins_among(namespaces: Mapping[str, Namespace]) -> list[Pin]:
    """Return the pins in a bundle's list of namespaces. Raises `ValueError` if they are damaged."""
    entries = (it.traits.get("pins") for it in namespaces.values() if it.key_schema == _SCHEMA_OF_PINS)
    pins = [pin for entry in entries for pin in msgspec.convert(entry, list[Pin])]
    for pin in pins:
        if pin.namespace not in namespaces or len(pin.hashes) % HASH_BYTES or not 0 < len(pin.hashes) <= _MAX_PIN_BYTES:
            raise InputError("a pin names no prefix of its namespaces")
    return pins


def admitted(catalog: Catalog, pins: Iterable[Pin], now: int, is_purged: Callable[[Pin], bool]) -> list[Pin]:
    """Return the pins that a store should take: unexpired, not purged there, and outlasting any that it has."""
    held, tombstones = catalog.records.pins.all(), catalog.records.tombstones.all().values()

    def is_wanted(pin: Pin) -> bool:
        ends_at = (known.expires_at if (known := held.get(pin.id)) else now) or float("inf")
        names = {"namespace": pin.namespace, "root": pin.hashes[:HASH_BYTES].hex()}.items()
        was_removed = any(it.match.items() <= names and it.purged_at >= pin.pinned_at for it in tombstones)
        return (pin.expires_at or float("inf")) > ends_at and not was_removed and not is_purged(pin)

    return list(filter(is_wanted, pins))
