"""Saves runs of one KV group out of an engine's pages, with one gather."""

from collections.abc import Callable, Collection, Sequence

from kvoffload.store.store import Wanted, WorkerStore
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.host import Copy, HostBlocks
from kvoffload.transfer.paged import PagedKV


def save_pages(
    store: WorkerStore,
    copier: Copier,
    pages: PagedKV,
    runs: Sequence[tuple[Wanted, Sequence[int]]],
    is_valid: Callable[[], bool] | None,
    spared: Collection[object],
) -> list[int]:
    """Each run comes with the engine blocks that hold it. Return how far there was room for each."""

    def fill(pieces: list[list[HostBlocks]]) -> Copy:
        ids: list[int] = []
        for (run, block_ids), own in zip(runs, pieces, strict=True):
            if own:
                each = len(block_ids) // (run.stop - run.start)
                ids += block_ids[(own[0].start - run.start) * each : (own[-1].stop - run.start) * each]
        return copier.gather(pages, ids, [piece for own in pieces for piece in own])

    return store.gather([run for run, _ in runs], fill, is_valid, spared)
