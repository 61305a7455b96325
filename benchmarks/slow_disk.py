"""A slower disk, made by pacing the store's own reads and writes. They share one rate, as on a real device."""

import functools
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from tests.tiers.faults import route_through_os

_real = {name: getattr(os, name) for name in ("preadv", "pwritev")}


def set_disk_rate(bytes_per_second: float | None) -> None:
    """For this process. None gives the disk its own speed back."""
    set_drive_rates({Path("/"): bytes_per_second} if bytes_per_second else {})


def set_drive_rates(rates: Mapping[Path, float]) -> None:
    """Make each of these folders a drive of its own, with that many bytes a second."""
    lock, free_at = threading.Lock(), dict.fromkeys(rates, 0.0)

    def paced(real, descriptor, *arguments):
        started = time.perf_counter()
        size, file = real(descriptor, *arguments), Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        for drive in filter(file.is_relative_to, rates):
            with lock:
                ends = free_at[drive] = max(free_at[drive], started) + size / rates[drive]
            time.sleep(max(0, ends - time.perf_counter()))
        return size

    route_through_os()
    for name, real in _real.items():
        setattr(os, name, functools.partial(paced, real) if rates else real)
