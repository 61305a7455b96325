"""One transaction for any number of saves and uses, in their order, with the evictions that they call for."""

from collections.abc import Callable, MutableSet, Sequence
from typing import NamedTuple

from kvoffload.format.pack import Pack
from kvoffload.keys import Chain
from kvoffload.policy.verdict import LRU, Verdict
from kvoffload.tiers.disk.search import Search
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.uses import new_entry, record_use, stamp_use
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.records import Purges

BlockKey = tuple[str, int, bytes]  # namespace, part and hash


class SaveDroppedError(Exception):
    """A save that is not made, for an expected reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Save(NamedTuple):
    """Blocks [start, stop), of which those that were missing lie in `incoming` as `pack`."""

    chain: Chain
    part: int
    start: int
    stop: int
    pack: Pack | None
    verdict: Verdict = LRU


class Use(NamedTuple):
    """A hit on a chain's first `blocks` blocks, which renews their time and rank and adds `hits` to their count."""

    chain: Chain
    blocks: int
    hits: int
    verdict: Verdict = LRU


class Result(NamedTuple):
    """The outcome of a save or a use. `missing` is where each part runs out now, if that is too early."""

    missing: dict[int, int]
    is_added: bool = False
    error: Exception | None = None


def block_key(chain: Chain, part: int, position: int) -> BlockKey:
    return chain.namespace.id, part, chain.hashes[position]


class Commit:
    """Applies saves and uses to one transaction.

    `beyond_failures` has the last blocks of packs that failed to be written, and of the packs after those. Their
    children are indexed although no lookup reaches them, so that one save of the gap restores the whole chain.
    """

    def __init__(
        self, change: Change, visible: Callable[[Entry], int], purges: Purges, beyond_failures: MutableSet[BlockKey]
    ) -> None:
        self._change, self._tables = change, change.tables
        self._visible, self._purges, self._beyond_failures = visible, purges, beyond_failures
        self._saved_at: list[int] = []

    def apply(self, items: Sequence[Save | Use]) -> list[Result]:
        """Apply leading items, up to one whose blocks have yet to be written, since the next may be their children."""
        results = []
        for item in items:
            results.append(result := self._use(item) if isinstance(item, Use) else self._save(item))
            if result.missing and (isinstance(item, Use) or not item.pack or result.missing[item.part] >= item.start):
                break
        return results

    def saving_since(self) -> int | None:
        """Return the earliest time of use of the prompts that it has saved, and of those with more saves to come."""
        unfinished = (use.used_at for use in self._tables.totals.open_uses if use.is_saving)
        return min([*self._saved_at, *unfinished], default=None)

    def _use(self, use: Use) -> Result:
        chain, search = use.chain, Search(self._tables, use.chain, self._visible)
        starts = (chain.first_read(part, use.blocks) for part in range(len(chain.namespace.parts)))
        ends = [search.first_missing(part, start, use.blocks) for part, start in enumerate(starts)]
        record_use(
            self._tables, search.needed(use.blocks), stamp_use(self._tables, chain, use.blocks, use.verdict), use.hits
        )
        return Result({part: end for part, end in enumerate(ends) if end < use.blocks})

    def _save(self, save: Save) -> Result:
        chain, part, start, stop, pack, verdict = save
        # Under the lock, which a purge takes after it has written its tombstone.
        if pack and self._purges.cover(pack.header):
            return Result({}, error=SaveDroppedError("purged"))
        search = Search(self._tables, chain, self._visible)
        stamp = stamp_use(self._tables, chain, stop, verdict, start)
        self._saved_at.append(stamp.used_at)
        if stamp.goes_on:  # the packs of that use need no second look
            search.skip_used(stamp.used_at, stamp.ranks, start, stop - start)
        missing = search.first_missing(part, start, stop)
        is_orphan = missing < start and block_key(chain, part, start - 1) in self._beyond_failures
        record_use(self._tables, runs := search.needed(stop), stamp)
        if is_orphan:
            self._beyond_failures.add(block_key(chain, part, stop - 1))
            self._tables.totals.open_uses = []
        if pack and pack.header.depth == (start if is_orphan else missing):
            self._change.add(new_entry(pack.header, len(pack.head), stamp, runs))
            return Result({part: missing} if is_orphan else {}, is_added=True)
        return Result({part: missing} if missing < stop and not is_orphan else {})
