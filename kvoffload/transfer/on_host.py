"""Copies for an engine on the CPU, whose own work has finished by the time its calls return."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvoffload import native
from kvoffload.native.workers import Kind
from kvoffload.transfer.host import Copy, FinishedCopy, HostBlocks, HostCopy, block_addresses, compute_workers
from kvoffload.transfer.paged import WIDEST_WORD, PagedKV, Region
from kvoffload.units import MIB

_TASK_BYTES = 8 * MIB


class _MoveIntoPages(NamedTuple):
    region: Region
    ids: NDArray[np.int64]
    slots: NDArray[np.int64]
    memory: object

    def arguments(self) -> tuple[int, ...]:
        return Kind.MOVE_PAGES, *self.region.move_arguments(self.ids, self.slots)


class OnHost:
    """Copies for pages in host memory. `ids` are engine blocks, and `pieces` hold one engine block for each."""

    def save(
        self, pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks], *, may_read_late: bool = False
    ) -> Copy:
        if not (native.is_built() and pages.is_contiguous):
            return _move_with_torch(pages, ids, pieces, into_pages=False)
        slots, routines = block_addresses(pieces), native.routines(may_take_long=len(ids) * pages.block_bytes > MIB)
        for region in pages.regions:
            routines.move_pages(*region.move_arguments(ids, slots), False)
        return FinishedCopy()

    def mark(self) -> Any:
        return None

    def load(
        self, pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks], after: Any, may_wait: bool
    ) -> Copy | None:
        if not (compute_workers().is_native and pages.is_contiguous):
            return _move_with_torch(pages, ids, pieces, into_pages=True) if may_wait else None
        slots, step = block_addresses(pieces), max(1, _TASK_BYTES // pages.engine_block_bytes)
        return HostCopy(
            [
                _MoveIntoPages(region, ids[first : first + step], slots[first : first + step], (pages, pieces))
                for first in range(0, len(ids), step)
                for region in pages.regions
            ]
        )

    def drain(self) -> None:
        pass


def _move_with_torch(pages: PagedKV, ids: NDArray[np.int64], pieces: Sequence[HostBlocks], *, into_pages: bool) -> Copy:
    first = 0
    for piece in pieces:
        flat = torch.from_numpy(piece.rows(writable=True).reshape(-1))
        aligned = flat.clone() if piece.address % WIDEST_WORD else flat
        (pages.scatter if into_pages else pages.gather)(ids[first : first + len(piece)], aligned)
        if aligned is not flat and not into_pages:
            flat.copy_(aligned)
        first += len(piece)
    return FinishedCopy()
