"""Saves runs of one KV group out of an engine's pages, with one gather."""

from collections.abc import Callable, Collection, Sequence

from kvoffload.client.engine import WorkerStore
from kvoffload.keys import Chain
from kvoffload.service.saves import SaveRange
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.host import Copy, HostBlocks
from kvoffload.transfer.paged import PagedKV

_WARMUP = object()  # owns every warm-up's runs, so that no later save sheds their writes


def run_to_save(store: WorkerStore, chain: Chain, part: int, start: int, stop: int, request: object) -> SaveRange:
    """Describe blocks [start, stop) of one part for `save_pages`. `request` is any value that names their request."""
    step = store.run_blocks(chain.namespace, part)
    return SaveRange(chain, part, start, stop, step, _WARMUP if chain.must_be_written else request)


def save_pages(
    store: WorkerStore,
    copier: Copier,
    pages: PagedKV,
    runs: Sequence[tuple[SaveRange, Sequence[int]]],
    is_valid: Callable[[], bool] | None,
    spared: Collection[object] = (),
    *,
    may_shed: bool = True,
    may_read_late: bool = False,
) -> list[int]:
    """Copy each run out of the engine blocks that come with it. Return the block up to which each found room.

    `may_shed` gives up queued writes to make that room, but not those of the requests in `spared`.
    `may_read_late` is as in `Copier.gather`.
    """

    def fill(pieces: list[list[HostBlocks]]) -> Copy:
        ids: list[int] = []
        for (run, block_ids), own in zip(runs, pieces, strict=True):
            if own:
                each = len(block_ids) // (run.stop - run.start)
                ids += block_ids[(own[0].start - run.start) * each : (own[-1].stop - run.start) * each]
        return copier.gather(pages, ids, [piece for own in pieces for piece in own], may_read_late=may_read_late)

    return store.gather([run for run, _ in runs], fill, is_valid, {_WARMUP, *spared}, may_shed=may_shed)
