"""A slower disk, made by pacing the store's own reads and writes. They share one rate, as on a real device."""

import functools
import os
import threading
import time

from tests.tiers.faults import route_through_os

_real = {name: getattr(os, name) for name in ("preadv", "pwritev")}


def set_disk_rate(bytes_per_second: float | None) -> None:
    """For this process. None gives the disk its own speed back."""
    lock, free_at = threading.Lock(), [0.0]

    def paced(real, *arguments):
        started = time.perf_counter()
        size = real(*arguments)
        with lock:
            ends = free_at[0] = max(free_at[0], started) + size / bytes_per_second
        time.sleep(max(0, ends - time.perf_counter()))
        return size

    route_through_os()
    for name, real in _real.items():
        setattr(os, name, functools.partial(paced, real) if bytes_per_second else real)
