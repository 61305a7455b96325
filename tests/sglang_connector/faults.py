"""Runs in an engine's cache service, and spoils the store's reads and writes as a file says."""

import errno
import os
import time
from pathlib import Path

from tests.tiers.faults import route_through_os


def follow(switch):
    def spoiled(real):
        def call(*arguments):
            while Path(switch).read_text() == f"hung {real.__name__}":
                time.sleep(0.01)
            fault = Path(switch).read_text()
            if fault == "full" and real.__name__ == "pwritev":
                raise OSError(errno.ENOSPC, "No space left on device")
            time.sleep(float(fault.removeprefix("slow ")) if fault.startswith("slow ") else 0)
            return real(*arguments)

        return call

    route_through_os()
    os.preadv, os.pwritev = spoiled(os.preadv), spoiled(os.pwritev)
