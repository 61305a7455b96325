"""Compares blocks from the source, converted, with the same blocks as an engine computed them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvoffload.audit.values import Values, as_values, true_dtype
from kvoffload.keys import Namespace, Part
from kvoffload.maintenance.copy.block_table import BlockTable, Place, Side
from kvoffload.maintenance.copy.ends import Route, Source
from kvoffload.maintenance.copy.report import Proof
from kvoffload.store.format.buffers import Bytes

SAMPLE_BLOCKS = 128
# What other kernels, batch shapes and orders of summation can explain. Unrelated values are 1.4 apart.
_TOLERANCES = {"float64": 0.002, "float32": 0.002, "float16": 0.02, "bfloat16": 0.05}
_FLOAT8_TOLERANCE = 0.15
_SLICE_LENIENCY = 2  # one head of one layer is noisier than a whole block


class Prover:
    def __init__(self, table: BlockTable, target: Source) -> None:
        self._table, self._target = table, target
        self.witnesses: set[int] = set()  # the source's segments that a proof has read

    def prove(self, number: int, route: Route, source: Source, most: int = SAMPLE_BLOCKS) -> Proof:
        """It has no blocks unless every conversion could be compared."""
        compared: set[bytes] = set()
        worst = Proof(0, 0.0, 0.0)
        for conversion in route.conversions:
            gaps = [_Gap(route.target, route.target.parts[part]) for part in conversion.targets]
            for block_hash in self._table.overlap(number, conversion, most):
                holders = self._table.holders(number, block_hash)
                places = [holders[Side.SOURCE, part] for part in conversion.sources]
                old = self._read(source, places)
                new = self._read(self._target, [holders[Side.TARGET, part] for part in conversion.targets])
                # Zeros agree in every layout.
                if old and new and all(block.any() for block in new):
                    for gap, converted, computed in zip(gaps, conversion.convert(old), new, strict=True):
                        gap.add(converted, computed)
                    compared.add(block_hash)
                    self.witnesses.update(place.segment for place in places)
            if not gaps[0].blocks:
                return Proof(0, 0.0, 0.0)
            proofs = (worst, *(Proof(0, gap.error(), gap.tolerance) for gap in gaps))
            worst = max(proofs, key=lambda proof: (proof.error > proof.tolerance, proof.error, proof.tolerance))
        return Proof(len(compared), worst.error, worst.tolerance)

    def _read(self, end: Source, places: Sequence[Place]) -> list[Bytes]:
        rows = [end.read(self._table.segment(at.segment), at.position, at.position + 1).blocks for at in places]
        return rows if all(len(row) for row in rows) else []


class _Gap:
    """The worst relative error of any block, and of any small slice of the part taken over all blocks.

    The first finds a block from other weights. The second finds one wrong head, or wrong V beside a far larger K.
    """

    def __init__(self, namespace: Namespace, part: Part) -> None:
        self._dtype, self._shape = true_dtype(namespace, part.dtype), (1, *part.block_shape)[-2:]
        self.tolerance = _FLOAT8_TOLERANCE if self._dtype.startswith("float8") else _TOLERANCES.get(self._dtype, 0.0)
        self.blocks, self._worst_block = 0, 0.0
        self._squares: Any = 0.0

    def add(self, converted: Bytes, computed: Bytes) -> None:
        self.blocks += 1
        if np.array_equal(converted, computed):
            return
        with np.errstate(all="ignore"):
            old, new = as_values(converted, self._dtype), as_values(computed, self._dtype)
            squares = np.stack([self._by_slice(old - new), self._by_slice(new)])
            self._squares = self._squares + squares
            error = _relative(squares.sum(axis=1, keepdims=True))
            # Bytes of unknown meaning can only be equal or not.
            self._worst_block = max(self._worst_block, error if self.tolerance else max(error, 1.0))

    def error(self) -> float:
        by_slice = _relative(self._squares) if np.ndim(self._squares) else 0.0
        return max(self._worst_block, by_slice / _SLICE_LENIENCY)

    def _by_slice(self, values: Values) -> Values:
        """Sums of squares over the quarters of the last two axes, since backends put K and V in halves of either."""
        squares = np.square(values, dtype=np.float64).reshape(-1, *self._shape)
        quarters = [quarter for half in np.array_split(squares, 2, 1) for quarter in np.array_split(half, 2, 2)]
        return np.concatenate([quarter.sum(axis=(1, 2)) for quarter in quarters])


def _relative(squares: Values) -> float:
    with np.errstate(all="ignore"):
        worst = float(np.where(squares[0] == 0, 0, squares[0] / squares[1]).max())
    return math.sqrt(worst) if math.isfinite(worst) else math.inf
