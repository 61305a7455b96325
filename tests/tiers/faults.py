"""Faults injected beneath the unmodified store, at the system calls that it makes."""

import ctypes
import errno
import os
import random
import threading
import time
from collections import Counter

from kvoffload import native
from tests.tiers.kit import wait_for

CHANGING_CALLS = ("pwritev", "pwrite", "rename", "replace", "unlink", "ftruncate", "mkdir", "fchmod")


_Transfer = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_int, ctypes.c_long, use_errno=True
)


def _calling_os(name):
    def transfer(descriptor, vectors, count, offset):
        buffers = [memoryview((ctypes.c_char * vectors[2 * i + 1]).from_address(vectors[2 * i])) for i in range(count)]
        try:
            return getattr(os, name)(descriptor, [buffer.cast("B") for buffer in buffers], offset)
        except OSError as error:
            ctypes.set_errno(error.errno)
            return -1

    return _Transfer(transfer)


_CALLING_OS = {"read_at": _calling_os("preadv"), "write_at": _calling_os("pwritev")}


def route_through_os(patch=setattr):
    """Makes the C routines call `os.preadv` and `os.pwritev`, so that a patch of those reaches them too."""
    for name, function in _CALLING_OS.items() if native.is_built() else ():
        pointer = ctypes.c_void_p.in_dll(native.routines(may_take_long=True), name)
        patch(pointer, "value", ctypes.cast(function, ctypes.c_void_p).value)


class Hang:
    """Holds the first `calls` calls of a function until `wake`."""

    def __init__(self, monkeypatch, owner, name, calls=1000):
        self.entered, self.left, self._awake, real = [], [], threading.Event(), getattr(owner, name)

        def hanging(*arguments):
            if len(self.entered) >= calls:
                return real(*arguments)
            self.entered.append(name)
            self._awake.wait(120)
            try:
                return real(*arguments)
            finally:
                self.left.append(name)

        route_through_os(monkeypatch.setattr)
        monkeypatch.setattr(owner, name, hanging)

    def wake(self):
        self._awake.set()
        wait_for(lambda: len(self.left) == len(self.entered))


def before_each_change(patch, hook):
    """Calls `hook` before each system call that changes a file. LMDB's commit lies between two of them."""
    route_through_os(patch)
    for name in CHANGING_CALLS:
        real = getattr(os, name)
        patch(os, name, lambda *arguments, real=real, **more: hook() or real(*arguments, **more))


class Faults:
    """Once armed, the nth call of one kind from the store's threads goes wrong, so a seed replays exactly."""

    KINDS = (
        ("pwritev", "short"),
        ("pwritev", errno.ENOSPC),
        ("pwritev", errno.EIO),
        ("pwritev", "stall"),
        ("pwrite", errno.ENOSPC),
        ("preadv", "short"),
        ("preadv", errno.EIO),
        ("preadv", "stall"),
        ("rename", errno.ENOSPC),
        ("unlink", errno.EIO),
        ("ftruncate", errno.EIO),
    )

    def __init__(self, monkeypatch):
        self.fired, self._armed, self._lock = Counter(), None, threading.Lock()
        route_through_os(monkeypatch.setattr)
        for name in {name for name, _ in self.KINDS}:
            monkeypatch.setattr(os, name, self._wrap(name, getattr(os, name)))

    def arm(self, rng: random.Random, calls):
        """Returns whether the fault may cost blocks."""
        name, fault = rng.choice([kind for kind in self.KINDS if kind[0] in calls])
        self._armed = [name, fault, rng.choice([0, 0, 1, 2]) if name == "pwrite" else 0]
        return fault not in ("short", "stall")

    def disarm(self):
        self._armed = None

    def _wrap(self, name, real):
        def call(*arguments, **more):
            fault = self._due(name)
            if fault == "stall":
                time.sleep(0.02)
            elif fault == "short":
                descriptor, buffers, offset = arguments
                return real(descriptor, [buffers[0][:4096]], offset)
            elif fault:
                raise OSError(fault, os.strerror(fault))
            return real(*arguments, **more)

        return call

    def _due(self, name):
        with self._lock:
            if not self._armed or self._armed[0] != name or threading.current_thread() is threading.main_thread():
                return None
            self._armed[2] -= 1
            if self._armed[2] >= 0:
                return None
            fault, self._armed = self._armed[1], None
            self.fired[name, fault] += 1
            return fault
