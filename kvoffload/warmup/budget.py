"""How much a job may warm."""

import contextlib
import math
import re
from typing import NamedTuple

from kvoffload.errors import InputError
from kvoffload.units import parse_duration, parse_size


class Budget(NamedTuple):
    bytes: float = math.inf
    seconds: float = math.inf


def parse_budget(value: int | str) -> Budget:
    """Parse a budget, which is a size or a time. `10m` is minutes and `10M` megabytes, as in Kubernetes."""
    if not re.fullmatch(r"[\s0-9.]+m\s*", str(value)):
        with contextlib.suppress(InputError):
            return Budget(bytes=parse_size(value))
    with contextlib.suppress(InputError):
        return Budget(seconds=parse_duration(value))
    raise InputError(f"{value!r} is not a budget: write a size such as 20GiB, or a time such as 90s or 5m")
