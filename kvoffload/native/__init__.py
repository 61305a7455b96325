"""The C routines that an install builds where it finds a compiler. Without them, the same results take longer."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvoffload.units import KIB, MIB

_SIGNATURES = {
    "copy": (c_void_p, c_void_p, c_size_t),
    "move_pages": (c_void_p, c_size_t, c_size_t, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    "hash_blocks": (c_void_p, c_void_p, c_size_t, c_size_t, c_void_p),
}
_XXH3_NAMES = ("XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed")  # the first picks the CPU's widest vectors


def _load(kind: type[ctypes.CDLL]) -> ctypes.CDLL | None:
    try:
        library = kind(str(Path(__file__).with_name("libroutines.so")))
        for name, arguments in _SIGNATURES.items():
            routine = getattr(library, name)
            routine.argtypes, routine.restype = arguments, None
    except (OSError, AttributeError):
        return None
    return library


def _find_xxh3() -> int | None:
    """The address of the function behind `xxhash.xxh3_64_digest`, if this build of the package exports it."""
    try:
        library = ctypes.CDLL(sys.modules["xxhash._xxhash"].__file__)
    except (OSError, KeyError, AttributeError):
        return None
    return next((ctypes.cast(getattr(library, n), c_void_p).value for n in _XXH3_NAMES if hasattr(library, n)), None)


_releasing_gil, _holding_gil, _xxh3 = _load(ctypes.CDLL), _load(ctypes.PyDLL), _find_xxh3()


def is_built() -> bool:
    return _releasing_gil is not None


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    """As `np.copyto`."""
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype) and not target.dtype.hasobject
    is_plain = target.flags.writeable and target.flags.c_contiguous and source.flags.c_contiguous
    if is_built() and is_alike and is_plain and not np.may_share_memory(target, source):
        _routines(target.nbytes).copy(target.ctypes.data, source.ctypes.data, target.nbytes)
    else:
        np.copyto(target, source)


def hash_blocks(blocks: NDArray[np.uint8], seeds: Sequence[int]) -> bytes:
    """The XXH3-64 digests of the rows, one after another."""
    if len(blocks) != len(seeds):
        raise ValueError(f"{len(blocks)} blocks cannot have {len(seeds)} seeds")
    if not (is_built() and _xxh3 and blocks.flags.c_contiguous):
        return b"".join(map(_hash_in_python, blocks, seeds))
    hashes = np.array(seeds, np.uint64)
    _routines(blocks.nbytes).hash_blocks(_xxh3, blocks.ctypes.data, len(blocks), blocks[:1].nbytes, hashes.ctypes.data)
    return hashes.astype(">u8").tobytes()


class HostPages(NamedTuple):
    """Contiguous pages in host memory, which the caller keeps alive. Sizes are in bytes. It needs `is_built`."""

    layers: NDArray[np.uintp]  # the address of each layer's first page
    num_blocks: int
    block_stride: int
    page_bytes: int
    packed_start: int
    packed_stride: int

    def move(self, block_ids: NDArray[np.int64], packed: NDArray[np.uint8], *, into_pages: bool) -> None:
        ids, layer_bytes = np.ascontiguousarray(block_ids, np.int64), len(self.layers) * self.page_bytes
        if not ids.size:
            return
        end = self.packed_start + (ids.size - 1) * self.packed_stride + layer_bytes
        if not (packed.flags.c_contiguous and end <= packed.nbytes and (into_pages or packed.flags.writeable)):
            raise ValueError(f"{ids.size} blocks need {end} bytes in a row")
        if not all(0 <= block < self.num_blocks for block in ids.ravel().tolist()):
            raise ValueError(f"a block lies outside the cache's {self.num_blocks}")
        pages = (self.layers.ctypes.data, len(self.layers), self.block_stride, self.page_bytes)
        slots = (packed.ctypes.data + self.packed_start, self.packed_stride)
        _routines(ids.size * layer_bytes).move_pages(*pages, ids.ctypes.data, ids.size, *slots, into_pages)


def _routines(nbytes: int) -> Any:
    """Beside a busy thread, getting the GIL back takes longer than a little work does."""
    return _releasing_gil if nbytes > MIB else _holding_gil


def _hash_in_python(block: NDArray[np.uint8], seed: int) -> bytes:
    view = np.ascontiguousarray(block).data
    if not 64 * KIB < len(view) <= MIB:
        return xxhash.xxh3_64_digest(view, seed)
    hasher = xxhash.xxh3_64(seed=seed)  # it lets go of the GIL above 64 KiB
    for offset in range(0, len(view), 64 * KIB):
        hasher.update(view[offset : offset + 64 * KIB])
    return hasher.digest()
