"""A worker's promise to the RAM tier: it copies out again whatever RAM drops because the engine's own cache has it.

Which pages hold a block, and when the engine will reuse them, is each connector's own knowledge.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvoffload.client.engine import WorkerStore
from kvoffload.client.holding import Holding
from kvoffload.connector.saving import run_to_save, save_pages
from kvoffload.keys import Chain, Namespace
from kvoffload.service import protocol
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from kvoffload.units import NS_PER_SECOND

STALL_SECONDS = 1.0  # with no slot for this long, the copies that are due are given up, since requests wait for them
_HOTTEST_SECONDS = 4.0  # the longest that a reset or a shutdown copies what only the engine has
_RETRY_SECONDS = 0.002


class LateRun(NamedTuple):
    """Blocks [start, stop) of one part of a chain, and the engine's pages that hold them.

    If the chain has no `last_used_at`, their copy counts as a new save, and goes on to the disk.
    """

    chain: Chain
    part: int
    start: int
    stop: int
    pages: PagedKV
    page_ids: Sequence[int]

    @property
    def hashes(self) -> Sequence[bytes]:
        return self.chain.hashes[self.start : self.stop]

    @property
    def block_bytes(self) -> int:
        return self.chain.namespace.parts[self.part].block_bytes

    def between(self, start: int, stop: int) -> "LateRun":
        each = len(self.page_ids) // (self.stop - self.start)
        page_ids = self.page_ids[(start - self.start) * each : (stop - self.start) * each]
        return self._replace(start=start, stop=stop, page_ids=page_ids)


class HeldBlocks:
    """The blocks of one namespace that a worker answers for."""

    def __init__(self, store: WorkerStore, copier: Copier) -> None:
        self._store, self._copier = store, copier
        self._holding: Holding = store.holding
        self.step_bytes = 0  # the most that one step of the engine fills
        self._namespace_id = ""
        self._held: defaultdict[int, set[bytes]] = defaultdict(set)  # by part
        self._dropped: defaultdict[int, dict[bytes, protocol.Dropped]] = defaultdict(dict)

    @property
    def has_dropped(self) -> bool:
        """Whether the engine has the only copy in memory of any block."""
        return any(self._dropped.values())

    def held(self, part: int) -> Collection[bytes]:
        return self._held[part]

    def dropped(self, part: int) -> Collection[bytes]:
        return self._dropped[part]

    def hold(self, namespace: Namespace, part: int, start: int, hashes: Sequence[bytes]) -> None:
        """Let RAM drop these blocks first, which lie at depth `start` and on. Their saves must have been sent."""
        self._follow_service()
        if namespace.id != self._namespace_id:
            self.release_all()
            self._namespace_id = namespace.id
        held, stop = self._held[part], start
        for is_held, alike in itertools.groupby(hashes if self._store.mode == "on" else (), held.__contains__):
            start, stop = stop, stop + len(run := list(alike))
            if not is_held:
                held.update(run)
                self._holding.hold(namespace, part, start, run, self.step_bytes)

    def release(self, part: int, hashes: Collection[bytes]) -> None:
        """Stop answering for these blocks. Those that RAM has dropped are lost."""
        self._store.counters.add("late_copies.lost", len(self._dropped[part].keys() & hashes))
        self.note_stored(part, hashes)

    def release_undropped(self, part: int, hashes: Iterable[bytes]) -> None:
        self.note_stored(part, list(itertools.filterfalse(self._dropped[part].__contains__, hashes)))

    def note_stored(self, part: int, hashes: Collection[bytes]) -> None:
        """As `release`, for blocks that have just been saved or loaded, so that the tiers have them."""
        for block_hash in self._dropped[part].keys() & hashes:
            del self._dropped[part][block_hash]
        if held := self._held[part].intersection(hashes):
            self._held[part] -= held
            self._holding.release(self._namespace_id, part, list(held))

    def release_all(self) -> None:
        for part in {*self._held, *self._dropped}:
            self.release(part, {*self._held[part], *self._dropped[part]})

    def follow(self) -> tuple[dict[int, set[bytes]], list[protocol.Wanted]]:
        """Take in the service's notices.

        Return the blocks, by part, that RAM dropped just as they were released, which the caller must copy or release
        again, and the chains that the disk waits for.
        """
        self._follow_service()
        crossed, wanted = defaultdict[int, set[bytes]](set), []
        for notice in self._holding.take_notices():
            if isinstance(notice, protocol.Wanted):
                wanted += [notice] if notice.chain.namespace == self._namespace_id else []
            elif notice.namespace == self._namespace_id:
                self._dropped[notice.part].update(dict.fromkeys(notice.hashes, notice))
                crossed[notice.part] |= set(notice.hashes) - self._held[notice.part]
        return crossed, wanted

    def copy(self, runs: Iterable[LateRun], *, may_read_late: bool = False, may_shed: bool = True) -> bool:
        """Copy the dropped ones of these blocks out, as far as there are slots, and release those.

        Return whether any were. `may_read_late` is as in `Copier.gather`. `may_shed` gives up queued writes for slots.
        """
        store, by_part, made = self._store, defaultdict[int, list[LateRun]](list), 0
        for run in runs:
            by_part[run.part] += self._dropped_pieces(run)
        for part, pieces in by_part.items():
            if not (store.mode == "on" and store.is_up):
                self.release(part, [block_hash for piece in pieces for block_hash in piece.hashes])
            elif pieces:
                sources = [(run_to_save(store, it.chain, part, it.start, it.stop, self), it.page_ids) for it in pieces]
                ends = save_pages(
                    store, self._copier, pieces[0].pages, sources, None, may_shed=may_shed, may_read_late=may_read_late
                )
                copied = [block for it, end in zip(pieces, ends, strict=True) for block in it.hashes[: end - it.start]]
                self.note_stored(part, copied)
                store.counters.add("bytes.copied_late", len(copied) * pieces[0].block_bytes)
                made += len(copied)
        store.counters.add("late_copies.made", made)
        return made > 0

    def copy_hottest(self, hottest: Iterable[LateRun], *, is_final: bool, deadline: float) -> None:
        """Give back the first of these blocks, as many as RAM can hold, and release all. It waits for slots.

        The engine is about to empty its cache or, if this `is_final`, to shut down.
        """
        store, deadline = self._store, min(deadline, time.monotonic() + _HOTTEST_SECONDS)
        for part, held in self._held.items():
            self.release_undropped(part, held)
        store.receive()
        self.follow()
        runs = self._fitting(hottest, deadline) if self.has_dropped else []
        if is_final and (store.settings.disk_size or store.settings.shared):
            self._copy_until(deadline, self._for_disk(runs, deadline))
        elif store.service.is_standalone or not is_final:
            self._copy_until(deadline, runs)
        self.release_all()

    def _fitting(self, runs: Iterable[LateRun], deadline: float) -> list[LateRun]:
        """Weights that were never in files are about to be replaced, whenever their engine is reset or put to sleep."""
        fitting, nbytes, halfway = [], 0, (time.monotonic() + deadline) / 2
        for run in runs:
            room = (self._store.rank_ram_size(run.chain.namespace) - nbytes) // run.block_bytes
            if room <= 0 or run.chain.namespace.is_short_lived or time.monotonic() > halfway:
                break
            fitting.append(run.between(run.start, min(run.stop, run.start + room)))
            nbytes += (run.stop - run.start) * run.block_bytes
        return [piece for run in fitting for piece in self._dropped_pieces(run)]

    def _for_disk(self, runs: Iterable[LateRun], deadline: float) -> list[LateRun]:
        """Make new saves of the runs. RAM that ends with its engine needs none of what the disk has."""
        store, saves = self._store, []
        used_after = time.time_ns() - store.settings.ttl * NS_PER_SECOND if store.settings.ttl else 0
        for run in (it for it in runs if it.chain.last_used_at > used_after):
            asks = not store.service.is_standalone and time.monotonic() < deadline
            if not asks or store.lookup(run.chain.head(run.stop), local=True) < run.stop:
                saves.append(run._replace(chain=replace(run.chain, last_used_at=0)))
        return saves

    def _copy_until(self, deadline: float, runs: Sequence[LateRun]) -> None:
        """A copy that asked for more than staging would have the worker borrow slots from the RAM that it fills."""
        for run in runs:
            step = max(1, self._store.settings.staging_size // 4 // run.block_bytes)
            for start in range(run.start, run.stop, step):
                piece = run.between(start, min(start + step, run.stop))
                while self._dropped_pieces(piece) and time.monotonic() < deadline:
                    if not self.copy([piece], may_shed=False):
                        time.sleep(_RETRY_SECONDS)

    def _dropped_pieces(self, run: LateRun) -> list[LateRun]:
        """Each has the origin of the blocks that RAM dropped, and their date if the engine's own is not older."""
        pieces, stop = [], run.start
        notices = map(self._dropped[run.part].get, run.hashes)
        for provenance, alike in itertools.groupby(notices, lambda it: (it.computed_at, it.origin) if it else None):
            start, stop = stop, stop + len(list(alike))
            if provenance:
                computed_at, origin = provenance
                chain = replace(run.chain, computed_at=min(run.chain.computed_at, computed_at), origin=origin)
                pieces.append(run.between(start, stop)._replace(chain=chain))
        return pieces

    def _follow_service(self) -> None:
        if self._holding is not (holding := self._store.holding):
            self._holding = holding
            self._held.clear()
            self._dropped.clear()
