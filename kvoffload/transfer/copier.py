"""Moves runs of blocks between paged tensors and host arrays, in the right order with the engine's own work."""

import functools
import itertools
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvoffload.errors import InputError
from kvoffload.transfer.paged import WIDEST_WORD, PagedKV

Blocks = NDArray[np.uint8]
BlockIds = Sequence[int] | NDArray[np.int64]

STAGING_BYTES = 256 << 20
_CHUNKS_PER_STAGING = 16  # a chunk is as large as a pack
_LANES = 2  # while one scatters a chunk, the other keeps the bus busy

_set_aside: dict[torch.device, torch.Tensor] = {}


def set_staging_aside(device: torch.device) -> None:
    """Take the next `Copier`'s staging now, before an engine gives all free memory to its own cache."""
    with torch.inference_mode(False):
        staging = torch.empty(_with_lanes(STAGING_BYTES), dtype=torch.uint8, device=device)
    _set_aside[staging.device] = staging


class Copier:
    """Saves and loads for the KV groups of one device.

    An accelerator's blocks pass through `staging_bytes` of its memory for saves and an eighth of that for loads, all
    allocated here. Large blocks shift the shares, and need more only if three do not fit. Host tensors are copied
    directly. `backend` supplies streams and events, and defaults to torch's module for the device.
    """

    def __init__(self, groups: Sequence[PagedKV], staging_bytes: int = STAGING_BYTES, backend: Any = None) -> None:
        devices = {pages.device for pages in groups}
        if len(devices) != 1:
            raise InputError(f"KV groups must be on one device, got {sorted(map(str, devices))}.")
        device = devices.pop()
        self._path: _Direct | _Staged
        if backend is None and device.type == "cpu":
            self._path = _Direct()
        else:
            largest = max(pages.block_bytes for pages in groups)
            chunk_bytes = _aligned(max(staging_bytes // _CHUNKS_PER_STAGING, largest))
            ring_bytes = _aligned(max(_with_lanes(staging_bytes) - _LANES * chunk_bytes, chunk_bytes))
            self._path = _Staged(backend or torch.get_device_module(device), device, ring_bytes, chunk_bytes)

    def save(self, pages: PagedKV, block_ids: BlockIds, host: Blocks) -> Callable[[], None]:
        """Start copying blocks into `host`, and return a call that waits for them, from any thread.

        Call it on the engine's thread. The blocks are read after the work that the current stream holds and before
        any that is added later, so the engine may reuse them at once.
        """
        ids = pages.checked_ids(block_ids)
        _check_shape(host, len(ids), pages)
        if _is_plain(host) and host.flags.writeable:
            return self._path.save(pages, ids, _flat(host))
        plain = _plain_like(host)
        wait = self._path.save(pages, ids, _flat(plain))

        def wait_and_copy() -> None:
            wait()
            np.copyto(host, plain)

        return wait_and_copy

    def sink(self, pages: PagedKV, block_ids: BlockIds, start: int = 0) -> Callable[[int, Blocks], None]:
        """A function `(first_block, host)` that fills the engine blocks of stored blocks `start` and up.

        Call this on the engine's thread: the writes come after the work that the current stream holds now, which may
        still be using these blocks. Call the result from any thread. When it returns, the bytes are in place.
        """
        ids = pages.checked_ids(block_ids)
        after = self._path.mark()

        def fill(first_block: int, host: Blocks) -> None:
            if first_block < start:
                raise InputError(f"Block {first_block} lies before the load's first block, {start}.")
            run = ids[first_block - start :][: len(host)]
            _check_shape(host, len(run), pages)
            if not _is_plain(host):
                plain = _plain_like(host)
                np.copyto(plain, host)
                host = plain
            self._path.load(pages, run, _flat(_unlocked(host)), after)

        return fill

    def drain(self) -> None:
        """Wait for every copy started so far, and for nothing else on the device."""
        self._path.drain()


class _Direct:
    """For an engine on the CPU, where every operation has finished when it returns."""

    def save(self, pages: PagedKV, ids: NDArray[np.int64], host: torch.Tensor) -> Callable[[], None]:
        pages.move_on_host(ids, host, into_pages=False)
        return lambda: None

    def mark(self) -> Any:
        return None

    def load(self, pages: PagedKV, ids: NDArray[np.int64], host: torch.Tensor, after: Any) -> None:
        pages.move_on_host(ids, host, into_pages=True)

    def drain(self) -> None:
        pass


class _Lane(NamedTuple):
    """One stream runs its work in order, so its inbox is free again for whatever is queued next."""

    stream: Any
    inbox: torch.Tensor
    lock: threading.Lock


class _Staged:
    """For an accelerator: blocks are packed in its memory, and cross the bus on side streams."""

    def __init__(self, backend: Any, device: torch.device, ring_bytes: int, chunk_bytes: int) -> None:
        self._backend = backend
        self._device = device
        self._chunk_bytes = chunk_bytes
        self._save_stream = backend.Stream(device)
        size = ring_bytes + _LANES * chunk_bytes
        with torch.inference_mode(False):
            staging = _set_aside.pop(device, None)
            if staging is None or len(staging) < size:
                del staging
                staging = torch.empty(size, dtype=torch.uint8, device=device)
            self._ring, inboxes = staging[:ring_bytes], staging[ring_bytes:size].split(chunk_bytes)
        # A request waits for a load, so its streams go first.
        self._lanes = [_Lane(backend.Stream(device, priority=-1), inbox, threading.Lock()) for inbox in inboxes]
        self._turns = itertools.cycle(self._lanes)
        self._ring_head = 0  # counts on past the ring's end, as do the starts below
        self._leaving: deque[tuple[int, Any]] = deque()  # (start, event of its copy to the host), oldest first

    def save(self, pages: PagedKV, ids: NDArray[np.int64], host: torch.Tensor) -> Callable[[], None]:
        compute = self._backend.current_stream(self._device)
        copied = None
        try:
            for chunk_ids, chunk in self._chunks(pages, ids, host):
                start = self._claim(len(chunk), compute)
                staged = self._ring.narrow(0, start % len(self._ring), len(chunk))
                pages.gather(chunk_ids, staged)
                self._save_stream.wait_event(self._record(compute))
                with self._backend.stream(self._save_stream):
                    chunk.copy_(staged, non_blocking=True)
                copied = self._record(self._save_stream)
                self._leaving.append((start, copied))
        except BaseException:  # the caller will give `host` to another block, so nothing may land in it later
            self._save_stream.synchronize()
            raise
        return functools.partial(self._wait, copied) if copied else lambda: None

    def mark(self) -> Any:
        return self._record(self._backend.current_stream(self._device))

    def load(self, pages: PagedKV, ids: NDArray[np.int64], host: torch.Tensor, after: Any) -> None:
        # Waiting here and not on the stream keeps a long forward pass from holding up loads that began before it.
        self._wait(after)
        lane = next(self._turns)
        with self._backend.device(self._device), self._backend.stream(lane.stream):
            try:
                for chunk_ids, chunk in self._chunks(pages, ids, host):
                    staged = _slice(lane.inbox, 0, len(chunk))
                    scatter = pages.prepare_scatter(chunk_ids, staged)
                    with lane.lock:
                        staged.copy_(chunk, non_blocking=True)
                        scatter()
            finally:  # even after an error, nothing may land once the caller has moved on
                self._record(lane.stream).synchronize()

    def drain(self) -> None:
        self._save_stream.synchronize()
        for lane in self._lanes:
            lane.stream.synchronize()

    def _chunks(
        self, pages: PagedKV, ids: NDArray[np.int64], host: torch.Tensor
    ) -> Iterator[tuple[NDArray[np.int64], torch.Tensor]]:
        step = self._chunk_bytes // pages.block_bytes
        for first in range(0, len(ids), step):
            yield ids[first : first + step], _slice(host, first * pages.block_bytes, step * pages.block_bytes)

    def _claim(self, nbytes: int, compute: Any) -> int:
        """Take the ring's next bytes. If they still hold an earlier save, the stream waits for it, not the host."""
        size = len(self._ring)
        start = self._ring_head
        if start % size + nbytes > size:
            start += -start % size
        self._ring_head = _aligned(start + nbytes)
        copied = None
        while self._leaving and self._leaving[0][0] + size < start + nbytes:
            copied = self._leaving.popleft()[1]
        if copied:
            compute.wait_event(copied)
        return start

    def _wait(self, event: Any) -> None:
        # A new thread starts on device 0, where a call from another rank would create a context and take its memory.
        with self._backend.device(self._device):
            event.synchronize()

    def _record(self, stream: Any) -> Any:
        # Unless told to block, CUDA spins on a core while it waits.
        event = self._backend.Event(blocking=True) if self._device.type == "cuda" else self._backend.Event()
        event.record(stream)
        return event


def _with_lanes(staging_bytes: int) -> int:
    return staging_bytes + _LANES * staging_bytes // _CHUNKS_PER_STAGING


def _slice(flat: torch.Tensor, start: int, nbytes: int) -> torch.Tensor:
    """Each call into torch costs a turn of the GIL, and usually all of it is wanted."""
    return flat if not start and nbytes >= len(flat) else flat[start : start + nbytes]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % WIDEST_WORD


def _check_shape(host: Blocks, blocks: int, pages: PagedKV) -> None:
    if host.dtype != np.uint8 or host.shape != (blocks, pages.block_bytes):
        raise InputError(f"Expected uint8 {(blocks, pages.block_bytes)} in host memory, got {host.dtype} {host.shape}.")


def _is_plain(host: Blocks) -> bool:
    """Whether torch can use the array where it is."""
    return host.flags.c_contiguous and host.ctypes.data % WIDEST_WORD == 0


def _unlocked(host: Blocks) -> Blocks:
    """The same memory, only to be read. The RAM tier's arrays are read-only, and torch has no such tensors."""
    interface = host.__array_interface__ | {"data": (host.ctypes.data, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=host))


def _plain_like(host: Blocks) -> Blocks:
    return torch.empty(host.shape, dtype=torch.uint8).numpy()


def _flat(host: Blocks) -> torch.Tensor:
    return torch.from_numpy(host.reshape(-1))
