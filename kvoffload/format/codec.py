"""Lossless compression of KV. Only the exponents of floats have any redundancy, so only they go through zstd.

A compressed block is a zstd frame of each value's top byte, followed by the other bytes as they are. bfloat16 and
float32 are first rotated left by one bit, which makes that byte exactly the exponent.
"""

import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from kvoffload.format.buffers import Bytes, aligned_bytes
from kvoffload.keys.part import DTYPE_BYTES
from kvoffload.units import MIB

_ROTATED = ("bfloat16", "float32")
# Exponents are skewed but do not repeat in runs, so the search for matches is turned down as far as it goes.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, search_log=1, min_match=7
)


def compress(blocks: Bytes, dtype: str) -> tuple[Bytes, tuple[int, ...]] | None:
    """The payload and where each block ends in it, or None when that saves nothing."""
    compressor, step = zstandard.ZstdCompressor(compression_params=_PARAMETERS), _blocks_at_once(blocks)
    pieces: list[tuple[Bytes, ...]] = []
    for start in range(0, len(blocks), step):
        tops, *rest = _split(blocks[start : start + step], dtype)
        frames = compressor.multi_compress_to_buffer([top.data for top in tops])
        pieces += [(_as_bytes(frames[i]), *(plane[i] for plane in rest)) for i in range(len(tops))]
    ends = tuple(itertools.accumulate(sum(piece.size for piece in block) for block in pieces))
    if ends[-1] >= blocks.size:
        return None
    return _joined([piece for block in pieces for piece in block]), ends


def expand(stored: Bytes, ends: Sequence[int], dtype: str, out: Bytes) -> Bytes:
    """Fills the rows of `out`, and returns them up to the first block that does not decode."""
    values = out.shape[1] // DTYPE_BYTES[dtype]
    rest_bytes = out.shape[1] - values
    frames: list[Bytes] = []
    for start, end in zip((0, *ends), ends, strict=False):
        frame = stored[start : max(start, end - rest_bytes)]
        if _content_size(frame) != values:
            break
        frames.append(frame)
    tops, step = _decompress(frames), _blocks_at_once(out)
    for start in range(0, len(tops), step):
        stop = min(start + step, len(tops))
        top = _joined(tops[start:stop]).reshape(stop - start, values)
        rest = _joined([stored[end - rest_bytes : end] for end in ends[start:stop]]).reshape(stop - start, rest_bytes)
        _merge(top, rest, dtype, out[start:stop])
    return out[: len(tops)]


class Trial(NamedTuple):
    saved_bytes: int
    seconds: float  # to expand


def try_on(blocks: Bytes, dtype: str) -> Trial | None:
    """Time the codec on these blocks, or return None if they do not compress. A busy CPU counts as a slow codec."""
    if (compressed := compress(blocks, dtype)) is None:
        return None
    out, started = blocks.copy(), time.perf_counter()
    expand(*compressed, dtype, out)
    return Trial(blocks.size - compressed[0].size, max(time.perf_counter() - started, 1e-6))


def _blocks_at_once(blocks: Bytes) -> int:
    """Many, since each numpy call lets go of the GIL, but few enough that the scratch stays small and in the cache."""
    return max(1, 4 * MIB // int(blocks.shape[1]))


def _split(blocks: Bytes, dtype: str) -> list[Bytes]:
    """Pwords with a row per block: the top bytes, the bytes below them, and any lower ones."""
    if DTYPE_BYTES[dtype] == 1:
        return [blocks]
    words = _words(blocks, dtype)
    high = words[..., -1]
    if dtype in _ROTATED:
        high = (high << 1) | (high >> 15)
    lower = np.ascontiguousarray(words[..., :-1]).reshape(len(blocks), -1).view(np.uint8)
    return [(high >> 8).astype(np.uint8), high.astype(np.uint8), lower]


def _merge(top: Bytes, rest: Bytes, dtype: str, out: Bytes) -> None:
    if DTYPE_BYTES[dtype] == 1:
        out[:] = top
        return
    words = _words(out, dtype)
    high, second = words[..., -1], rest[:, : top.shape[1]]
    if dtype in _ROTATED:
        np.multiply(second, 0x8000, out=high, dtype=np.uint16)
        high |= second >> 1
        high |= np.multiply(top, 0x80, dtype=np.uint16)
    else:
        np.multiply(top, 0x100, out=high, dtype=np.uint16)
        high |= second
    if words.shape[-1] > 1:
        words[..., :-1] = rest[:, top.shape[1] :].view("<u2").reshape(*top.shape, -1)


def _joined(pieces: Sequence[Bytes]) -> Bytes:
    """Through a memoryview, which keeps the GIL where numpy would let go of it for each piece."""
    joined, start = aligned_bytes(sum(piece.size for piece in pieces)), 0
    view = joined.data
    for piece in pieces:
        view[start : start + piece.size] = piece.data
        start += piece.size
    return joined


def _words(data: Bytes, dtype: str) -> NDArray[Any]:
    """Return each value as 16-bit words, the most significant last."""
    return data.view("<u2").reshape(*data.shape[:-1], -1, DTYPE_BYTES[dtype] // 2)


def _as_bytes(segment: Any) -> Bytes:
    return np.frombuffer(segment, np.uint8)


def _content_size(frame: Bytes) -> int:
    """Checked before decoding, since the decoder allocates whatever a frame claims."""
    try:
        return zstandard.frame_content_size(frame.data)
    except zstandard.ZstdError:
        return -1


def _decompress(frames: Sequence[Bytes]) -> list[Bytes]:
    """Expand all frames in one call, which lets go of the GIL once. After a failure, return those before it."""
    if not frames:
        return []
    try:
        decoded = zstandard.ZstdDecompressor().multi_decompress_to_buffer([frame.data for frame in frames])
    except (zstandard.ZstdError, ValueError):
        if len(frames) == 1:
            return []
        half = len(frames) // 2
        leading = _decompress(frames[:half])
        return leading + _decompress(frames[half:]) if len(leading) == half else leading
    return [_as_bytes(decoded[i]) for i in range(len(frames))]
