"""Streams that run nothing until somebody waits for it, so that every missing wait shows as wrong bytes."""

import contextlib
import ctypes
import functools
import threading
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

WRITES = {
    torch.ops.aten.copy_.default,
    torch.ops.aten.fill_.Scalar,
    torch.ops.aten.index_put_.default,
    torch.ops.aten.index.Tensor_out,
}

calls = Counter()  # of torch, of the driver, of events, and blocking waits
_running = threading.RLock()


class Stream:
    def __init__(self, device=None, priority=0):
        self.queue = []
        self.done = 0

    def run_until(self, position):
        with _running, torch._C._DisableTorchDispatch():
            while self.done < position:
                self.queue[self.done]()
                self.done += 1

    def synchronize(self):
        calls["wait"] += 1
        self.run_until(len(self.queue))

    def wait_event(self, event):
        self.queue.append(functools.partial(event.stream.run_until, event.position))


class Event:
    def __init__(self, enable_timing=False):
        pass

    def elapsed_time(self, end):
        return 0.0

    def record(self, stream):
        calls["event"] += 1
        self.stream, self.position = stream, len(stream.queue)

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        calls["wait"] += not self.query()
        self.stream.run_until(self.position)


class LateDevice(TorchDispatchMode):
    """Stands where `torch.cuda` would. While it is entered, writes to tensors join the current stream's queue."""

    Stream = Stream
    Event = Event
    device = contextlib.nullcontext

    def __init__(self):
        super().__init__()
        self.compute = Stream()
        self._local = threading.local()

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.compute)

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = previous

    def copy_in_one_call(self, targets, sources, sizes, stream):
        """As `batch_copy`, it stands for the driver's, which promises no order among the copies."""
        calls["driver"] += 1
        copies = list(zip(*(values.ravel().tolist() for values in (targets, sources, sizes)), strict=True))
        stream.queue.append(lambda: [ctypes.memmove(*copy) for copy in reversed(copies)])

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        calls["torch"] += 1
        kwargs = kwargs or {}
        if func not in WRITES:
            return func(*args, **kwargs)
        self.current_stream().queue.append(lambda: func(*args, **kwargs))
        return kwargs.get("out", args[0])
