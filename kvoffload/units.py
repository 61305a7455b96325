"""Sizes and durations as people write them."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

from kvoffload.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30
NS_PER_SECOND = 10**9

# As in Kubernetes: G and GB are powers of 1000, Gi and GiB powers of 1024.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"": Decimal(1), "ms": Decimal("0.001")} | {
    name: Decimal(seconds)
    for seconds, names in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    )
    for name in names.split()
}
_QUANTITY = re.compile(r"\s*([0-9]{1,19}(?:\.[0-9]+)?|\.[0-9]+)\s*([a-z]*)\s*")


def parse_size(value: object) -> int:
    """Bytes from a number or from text such as `200GiB` or `1.5 TB`."""
    size = _quantity(value, _BYTES)
    if size is None or size >= 2**63 or 0 < size < 1:  # half a gigabyte with no unit must not become 0, which is off
        raise InputError(f"{value!r} is not a size: write bytes, or a number with a unit such as 512MiB or 200GB")
    return int(size)


def parse_duration(value: object) -> float:
    """Seconds from a number or from text such as `500ms`, `90s` or `7d`."""
    seconds = _quantity(value, _SECONDS)
    if seconds is None or seconds >= 2**32:
        raise InputError(f"{value!r} is not a duration: write seconds, or a number with a unit such as 90s, 12h or 7d")
    return float(seconds)


def format_size(size: float) -> str:
    """A size rounded for reading."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def _quantity(value: object, units: Mapping[str, int | Decimal]) -> Decimal | None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Decimal(value) if 0 <= value < math.inf else None
    match = _QUANTITY.fullmatch(value.lower()) if isinstance(value, str) else None
    return Decimal(match[1]) * units[match[2]] if match and match[2] in units else None
