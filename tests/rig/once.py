"""`once`, for what the rig builds or starts a single time."""

import functools
import threading


def once(function):
    """As `functools.cache`, which would run the function in each thread that asks before the first has returned."""
    cached, lock = functools.cache(function), threading.RLock()

    @functools.wraps(function)
    def locked(*args, **kwargs):
        with lock:
            return cached(*args, **kwargs)

    return locked
