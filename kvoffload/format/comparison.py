"""Compares a stored block with the same block as an engine has just computed it.

A layer's error is the median difference over the median size of its values. A median ignores the few tokens that went
to another expert and the few channels that are huge, and needs no knowledge of how a kernel orders a page.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvoffload.format.values import Values, as_values
from kvoffload.keys.part import DTYPE_BYTES

# docs/benchmarks.md has the gaps that these lie in.
TOLERANCES = {"float64": 0.03, "float32": 0.03, "float16": 0.05, "bfloat16": 0.08} | {
    name: 0.1 for name in DTYPE_BYTES if name.startswith("float8")
}
_VALUES_PER_LAYER = 4096
_STEP = 2_654_435_761  # a prime, so that the samples fall in no fixed column


class Layers(NamedTuple):
    """A block is rows of equal length. In each, these layers lie back to back from `offset` on."""

    dtype: str
    number: int
    layer_bytes: int
    offset: int = 0


class BlockLayout(NamedTuple):
    """A row is an engine's block, or a token."""

    row_bytes: int
    layers: tuple[Layers, ...]

    @property
    def is_readable(self) -> bool:
        return any(layers.dtype in TOLERANCES for layers in self.layers)


class Gap(NamedTuple):
    """The difference between stored and computed KV, in the layer that is nearest to failing."""

    error: float
    tolerance: float
    layer: int

    @property
    def is_mismatch(self) -> bool:
        return self.error > self.tolerance

    def __str__(self) -> str:
        return f"layer {self.layer} is off by {self.error:.0%}, where rounding explains {self.tolerance:.0%}"


class Finding(NamedTuple):
    """What one comparison showed. With no `gap`, there was none."""

    gap: Gap | None = None
    origin: str = ""  # of the stored block, in words, after a mismatch

    @property
    def outcome(self) -> str:
        return "skipped" if self.gap is None else "failed" if self.gap.is_mismatch else "passed"


def compare(stored: NDArray[np.uint8], computed: NDArray[np.uint8], layout: BlockLayout) -> Gap | None:
    """Compare a stored block with a computed one. Return None if no layer can be read as numbers."""
    gaps, first = [], 0
    for layers in layout.layers:
        if tolerance := TOLERANCES.get(layers.dtype):
            errors = layer_errors(stored, computed, layout.row_bytes, layers)
            gaps += [Gap(error, tolerance, layer) for layer, error in enumerate(errors, first)]
        first += layers.number
    return worst(gaps)


def worst(gaps: Sequence[Gap | None]) -> Gap | None:
    return max(filter(None, gaps), key=lambda gap: gap.error / gap.tolerance, default=None)


def layer_errors(stored: NDArray[np.uint8], computed: NDArray[np.uint8], row_bytes: int, layers: Layers) -> list[float]:
    places = _sampled_bytes(stored.size // row_bytes, row_bytes, layers)
    old, new = (block.reshape(-1).take(places) for block in (stored, computed))
    if np.array_equal(old, new):
        return [0.0] * layers.number
    return _errors(as_values(old, layers.dtype), as_values(new, layers.dtype))


def _errors(old: Values, new: Values) -> list[float]:
    """Values that are zero in both are padding or unused, and do not count."""
    with np.errstate(all="ignore"):
        is_equal = (old == new) | (np.isnan(old) & np.isnan(new))
        differences = np.where(is_equal, 0, np.nan_to_num(np.abs(old - new), nan=np.inf))
        both = np.sort(np.stack([differences, np.nan_to_num(np.abs(new), nan=0, posinf=0)]))
    count = old.shape[-1]
    middles = np.minimum(count - 1, (count + (is_equal & (new == 0)).sum(axis=-1)) // 2)
    medians = both[:, np.arange(len(middles)), middles].T.tolist()
    return [difference / size if size else math.inf if difference else 0.0 for difference, size in medians]


@functools.lru_cache(maxsize=256)
def _sampled_bytes(rows: int, row_bytes: int, layers: Layers) -> NDArray[np.int64]:
    """Return where the bytes of some of each layer's values lie."""
    width = DTYPE_BYTES[layers.dtype]
    in_row = layers.layer_bytes // width
    row, column = np.divmod(np.arange(min(rows * in_row, _VALUES_PER_LAYER)) * _STEP % (rows * in_row), in_row)
    first_layer = (np.sort(row * row_bytes + column * width)[:, None] + np.arange(width)).reshape(-1)
    return np.asarray(layers.offset + layers.layer_bytes * np.arange(layers.number)[:, None] + first_layer, np.int64)
