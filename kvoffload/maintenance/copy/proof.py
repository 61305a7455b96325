"""Compares blocks from the source, converted, with the same blocks as an engine computed them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from kvoffload.format.buffers import Bytes
from kvoffload.format.comparison import TOLERANCES, BlockLayout, Gap, Layers, compare
from kvoffload.format.values import true_dtype
from kvoffload.keys import Namespace, Part
from kvoffload.keys.part import DTYPE_BYTES
from kvoffload.maintenance.copy.block_table import BlockLocation, BlockTable, CopySide
from kvoffload.maintenance.copy.ends import Route, Source
from kvoffload.maintenance.copy.report import Proof

SAMPLE_BLOCKS = 128
_SLICED_BLOCKS = 8  # enough values in each slice that a few odd tokens do not move its median


class Prover:
    """Checks a conversion against blocks that an engine has computed in the target namespace."""

    def __init__(self, table: BlockTable, target: Source, tolerances: Mapping[str, float] = TOLERANCES) -> None:
        self._table, self._target, self._tolerances = table, target, tolerances
        self.witnesses: set[int] = set()  # the source's segments that a proof has read

    def prove(self, number: int, route: Route, source: Source, most: int = SAMPLE_BLOCKS) -> Proof:
        """Compare a sample of blocks. The result counts no blocks unless every conversion could be compared."""
        compared: set[bytes] = set()
        worst = Proof(0, 0.0, 0.0)
        for conversion in route.conversions:
            gaps = [
                _Comparison(route.target, route.target.parts[part], self._tolerances) for part in conversion.targets
            ]
            for block_hash in self._table.overlap(number, conversion, most):
                holders = self._table.holders(number, block_hash)
                places = [holders[CopySide.SOURCE, part] for part in conversion.sources]
                old = self._read(source, places)
                new = self._read(self._target, [holders[CopySide.TARGET, part] for part in conversion.targets])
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

    def _read(self, end: Source, places: Sequence[BlockLocation]) -> list[Bytes]:
        rows = [end.read(self._table.segment(at.segment), at.position, at.position + 1).blocks for at in places]
        return rows if all(len(row) for row in rows) else []


class _Comparison:
    """An audit's comparison, of each block as a whole and of each small slice of the part over the first few blocks.

    The first finds a block from other weights. The second finds one wrong head, or wrong V beside a far larger K.
    """

    def __init__(self, namespace: Namespace, part: Part, tolerances: Mapping[str, float]) -> None:
        self._dtype, self._shape = true_dtype(namespace, part.dtype), (1, *part.block_shape)[-2:]
        self.tolerance = tolerances.get(self._dtype, 0.0)
        self.blocks, self._worst_block = 0, 0.0
        self._sliced: list[tuple[Bytes, Bytes]] = []

    def add(self, converted: Bytes, computed: Bytes) -> None:
        self.blocks += 1
        if not np.array_equal(converted, computed):
            self._worst_block = max(self._worst_block, self._error(converted[None], computed[None]))
            if self.tolerance and len(self._sliced) < _SLICED_BLOCKS:
                self._sliced.append((self._slices(converted), self._slices(computed)))

    def error(self) -> float:
        by_slice = self._error(*map(np.stack, zip(*self._sliced, strict=True))) if self._sliced else 0.0
        return max(self._worst_block, by_slice)

    def _error(self, old: Bytes, new: Bytes) -> float:
        """Of the worst slice in [blocks, slices, bytes]. Bytes of unknown meaning can only be equal or not."""
        layout = BlockLayout(math.prod(old.shape[1:]), (Layers(self._dtype, *old.shape[1:]),))
        return (compare(old, new, layout) or Gap(1.0, 0.0, 0)).error

    def _slices(self, block: Bytes) -> Bytes:
        """The quarters of the last two axes, since backends put K and V in halves of either."""
        (rows, columns), width = self._shape, DTYPE_BYTES[self._dtype]
        down, across = (1 if size % 2 else 2 for size in self._shape)
        quarters = block.reshape(-1, down, rows // down, across, columns // across * width).swapaxes(2, 3)
        return quarters.copy().reshape(-1, rows * columns * width // (down * across))
