"""The C routines that an install builds where it finds a compiler. Without them, the same results take longer."""

import array
import ctypes
import functools
import logging
import sys
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvoffload.units import KIB, MIB

_SIGNATURES = {  # the result, then the arguments
    "copy": (None, c_void_p, c_void_p, c_size_t),
    "move_pages": (None, c_void_p, c_size_t, c_size_t, c_size_t, c_void_p, c_void_p, c_size_t, c_size_t, c_int),
    "hash_blocks": (None, c_void_p, c_void_p, c_size_t, c_size_t, c_void_p),
    "pool_new": (c_void_p, c_int64),
    "pool_close": (None, c_void_p, c_int),
    "pool_start": (None, c_void_p, c_void_p, c_int64),
    "pool_cancel": (None, c_void_p, c_void_p, c_int64),
    "pool_wait": (c_int64, c_void_p, c_void_p, c_int64, c_int64),
    "pool_stuck_for": (c_int64, c_void_p),
}
_XXH3_NAMES = ("XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed")  # the first picks the CPU's widest vectors
_LIBRARY = Path(__file__).with_name("libroutines.so")
REMEDY = "install a release's wheel, or install again where there is a C compiler"


def _load(kind: type[ctypes.CDLL]) -> tuple[ctypes.CDLL | None, str | None]:
    """Return the library, or why there is none."""
    try:
        library = kind(str(_LIBRARY))
        for name, (result, *arguments) in _SIGNATURES.items():
            routine = getattr(library, name)
            routine.argtypes, routine.restype = arguments, result
    except (OSError, AttributeError) as error:
        return None, f"they cannot be loaded ({error})" if _LIBRARY.exists() else "it was installed without a compiler"
    return library, None


def _find_xxh3() -> int | None:
    """The address of the function behind `xxhash.xxh3_64_digest`, if this build of the package exports it."""
    try:
        library = ctypes.CDLL(sys.modules["xxhash._xxhash"].__file__)
    except (OSError, KeyError, AttributeError):
        return None
    return next((ctypes.cast(getattr(library, n), c_void_p).value for n in _XXH3_NAMES if hasattr(library, n)), None)


(_releasing_gil, _load_failure), (_holding_gil, _), _xxh3 = _load(ctypes.CDLL), _load(ctypes.PyDLL), _find_xxh3()


def is_built() -> bool:
    return _releasing_gil is not None


def can_hash() -> bool:
    return is_built() and bool(_xxh3)


def why_missing() -> str | None:
    """Why this install moves blocks without the C threads, or None if it has them."""
    return _load_failure or (None if _xxh3 else "this build of xxhash does not export the hash that they call")


@functools.cache
def warn_if_missing() -> None:
    """Say once in a process that it runs without the C routines."""
    if cause := why_missing():
        logging.getLogger("kvoffload").warning(
            "kvoffload runs without its C routines, since %s. Copies and disk I/O are slower, and slow the engine: %s.",
            cause,
            REMEDY,
        )


def routines(*, may_take_long: bool) -> Any:
    """The C library. Beside a busy thread, getting the GIL back takes longer than a little work does."""
    return _releasing_gil if may_take_long else _holding_gil


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copy one array into another, as `np.copyto` does."""
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype) and not target.dtype.hasobject
    is_plain = target.flags.writeable and target.flags.c_contiguous and source.flags.c_contiguous
    if is_built() and is_alike and is_plain and not np.may_share_memory(target, source):
        routines(may_take_long=target.nbytes > MIB).copy(target.ctypes.data, source.ctypes.data, target.nbytes)
    else:
        np.copyto(target, source)


def hash_blocks(blocks: NDArray[np.uint8], seeds: Sequence[int]) -> bytes:
    """The XXH3-64 digests of the rows, one after another."""
    if len(blocks) != len(seeds):
        raise ValueError(f"{len(blocks)} blocks cannot have {len(seeds)} seeds")
    if not (can_hash() and blocks.flags.c_contiguous):
        return b"".join(map(_hash_in_python, blocks, seeds))
    checksums = Checksums(blocks.ctypes.data, blocks[:1].nbytes, seeds)
    routines(may_take_long=blocks.nbytes > MIB).hash_blocks(*checksums.arguments())
    return checksums.found()


class Checksums:
    """The arguments of the C routine that hashes the blocks at an address, and then its results."""

    def __init__(self, address: int, block_bytes: int, seeds: Sequence[int]) -> None:
        self._address, self._block_bytes, self._sums = address, block_bytes, array.array("Q", seeds)

    def arguments(self) -> tuple[int, ...]:
        return _xxh3 or 0, self._address, len(self._sums), self._block_bytes, self._sums.buffer_info()[0]

    def found(self) -> bytes:
        return self._sums.tobytes()


def _hash_in_python(block: NDArray[np.uint8], seed: int) -> bytes:
    view = np.ascontiguousarray(block).data
    if not 64 * KIB < len(view) <= MIB:
        return xxhash.xxh3_64_digest(view, seed)
    hasher = xxhash.xxh3_64(seed=seed)  # it lets go of the GIL above 64 KiB
    for offset in range(0, len(view), 64 * KIB):
        hasher.update(view[offset : offset + 64 * KIB])
    return hasher.digest()
