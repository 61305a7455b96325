"""One segment's memory in this process. It is mapped until the last reference to it is gone."""

import ctypes
import fcntl
import functools
import mmap
import os
import weakref
from collections.abc import Callable

from kvoffload.threads import ThreadPool, forks
from kvoffload.transfer.host import HostBlocks
from kvoffload.transfer.pinning import Pinner

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23  # Linux 5.14

# Python's own mmap would keep a descriptor open for each segment, and a large tier has thousands.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def create_shared_memory(size: int) -> int:
    """Return the descriptor of new memory that has no name, and that nobody who is given it can cut short."""
    descriptor = os.memfd_create("kvoffload", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_allocated(descriptor: int) -> bool:
    """Whether Linux has given shared memory all its pages."""
    status = os.fstat(descriptor)
    return status.st_blocks * 512 >= status.st_size


@functools.cache
def memory_thread() -> ThreadPool:
    """The process's thread for pinning, unpinning and faulting in, which each take milliseconds for a segment."""
    return ThreadPool("memory", 1)


class Mapping:
    def __init__(self, size: int, descriptor: int = -1) -> None:
        """Map the memory behind `descriptor`, or new private memory."""
        flags = mmap.MAP_SHARED if descriptor >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        # Reading shared memory maps it for writing too, and sixteen pages at a time.
        self.size, self._populate = size, _MADV_POPULATE_READ if descriptor >= 0 else _MADV_POPULATE_WRITE
        self._is_faulted_in = False
        self.address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
        _libc.madvise(self.address, size, mmap.MADV_DONTFORK)  # a fork would copy every pinned page
        _libc.madvise(self.address, size, mmap.MADV_DONTDUMP)  # a core dump would put plain KV on disk
        _libc.madvise(self.address, size, mmap.MADV_HUGEPAGE)
        self._unpins: list[Callable[[], None]] = []
        weakref.finalize(self, _release, self.address, size, self._unpins, forks()).atexit = False

    def fault_in(self) -> None:
        """Fault in all pages with one call, which is several times quicker than a copy that meets them one by one."""
        _libc.madvise(self.address, self.size, self._populate)

    def fault_in_soon(self) -> None:
        """Have the memory thread do `fault_in`, unless it was asked to before."""
        if not self._is_faulted_in:
            self._is_faulted_in = True
            memory_thread().submit(self.fault_in)

    def pin(self, pinner: Pinner) -> None:
        self._unpins.append(pinner(HostBlocks(0, 1, self.size, self.address, None).rows(writable=True)[0]))


def _release(address: int, size: int, unpins: list[Callable[[], None]], mapped_at_fork: int) -> None:
    def unpin_and_unmap() -> None:
        for unpin in unpins:
            unpin()
        _libc.munmap(address, size)

    # A forked child never had the mapping, and may have put something else at its address.
    if mapped_at_fork == forks() and not (unpins and memory_thread().submit(unpin_and_unmap)):
        unpin_and_unmap()


os.register_at_fork(after_in_child=memory_thread.cache_clear)
