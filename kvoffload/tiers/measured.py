"""What engines have measured and saved, kept in the store for commands and for the next engine."""

import contextlib
from collections.abc import Mapping

import msgspec

from kvoffload.errors import DamageError
from kvoffload.policy.speeds import Step
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.tiers.tier import TIERS
from kvoffload.units import MIB

PREFILL_SAVED, LOAD_WAIT = "prefill_saved_us", "load_wait_us"  # families of counters, by tier
_MOST_NAMESPACES = 32


class Speeds(msgspec.Struct):
    """One engine's, in tokens a second. A tier pays in an idle engine if it loads more than are prefilled."""

    steps: list[Step]
    break_even: float | None
    tiers: dict[str, float]


def read_speeds(layout: Layout) -> dict[str, Speeds]:
    """Return the measured speeds by namespace, the newest last. They are measured again if their file is lost."""
    with contextlib.suppress(OSError, DamageError, ValueError, msgspec.MsgspecError):
        return msgspec.json.decode(read_small_file(layout.speeds, MIB), type=dict[str, Speeds])
    return {}


def write_speeds(catalog: Catalog, new: Mapping[str, Speeds]) -> None:
    """Two engines that write at once may lose one update, which the next makes up for."""
    kept = [item for item in read_speeds(catalog.layout).items() if item[0] not in new]
    speeds = dict([*kept, *new.items()][-_MOST_NAMESPACES:])
    catalog.layout.replace_file(catalog.layout.speeds, msgspec.json.encode(speeds), durable=False)


def time_saved(counts: Mapping[str, int]) -> dict[str, float]:
    """Seconds of prefill that each tier's hits replaced, less the seconds that its loads took."""
    return {it: (counts.get(f"{PREFILL_SAVED}.{it}", 0) - counts.get(f"{LOAD_WAIT}.{it}", 0)) / 1e6 for it in TIERS}
