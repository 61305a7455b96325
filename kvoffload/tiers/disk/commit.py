"""One transaction for any number of saves and uses, in their order, with the evictions that they call for."""

from collections.abc import Callable, MutableSet, Sequence
from typing import NamedTuple

from kvoffload.format.pack import Pack
from kvoffload.keys import Chain
from kvoffload.policy.verdict import LRU, Verdict
from kvoffload.right_of_way import give_way, giving_way
from kvoffload.tiers.disk.search import Run, Search
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.uses import UseStamp, new_entry, record_use, stamp_use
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
        results: list[Result] = []
        while len(results) < len(items):
            give_way()
            item = items[len(results)]
            results += (
                [self._use(item)]
                if isinstance(item, Use)
                else self._save(_consecutive(item, items[len(results) + 1 :]))
            )
            missing = results[-1].missing
            if missing and (isinstance(item, Use) or not item.pack or missing[item.part] >= item.start):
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

    def _save(self, saves: Sequence[Save]) -> list[Result]:
        """Apply the first of consecutive saves. If its pack is added, the others need no search of their own."""
        (chain, part, start, stop, pack, verdict), last_stop = saves[0], saves[-1].stop
        # Under the lock, which a purge takes after it has written its tombstone.
        if pack and self._purges.cover(pack.header):
            return [Result({}, error=SaveDroppedError("purged"))]
        search = Search(self._tables, chain, self._visible)
        stamp = stamp_use(self._tables, chain, last_stop, verdict, start)
        self._saved_at.append(stamp.used_at)
        if stamp.goes_on:  # the packs of that use need no second look
            search.skip_used(stamp.used_at, stamp.ranks, start, stop - start)
        missing = search.first_missing(part, start, stop)
        is_orphan = missing < start and block_key(chain, part, start - 1) in self._beyond_failures
        record_use(self._tables, runs := search.needed(last_stop), stamp)
        if is_orphan:
            self._beyond_failures.add(block_key(chain, part, stop - 1))
            self._tables.totals.open_uses = []
        if not (pack and pack.header.depth == (start if is_orphan else missing)):
            return [Result({part: missing} if missing < stop and not is_orphan else {})]
        self._add(pack, stamp, runs)
        if is_orphan:
            return [Result({part: missing}, is_added=True)]
        added = 1
        for save in giving_way(saves[1:]):
            if not save.pack or search.run_end(part, save.start) > save.start:
                break
            self._add(save.pack, stamp, runs)
            added += 1
        return [Result({}, is_added=True)] * added

    def _add(self, pack: Pack, stamp: UseStamp, runs: Sequence[Run]) -> None:
        start, stop = pack.header.depth, pack.header.depth + pack.header.blocks
        beside = [it for it in runs if it.stop > start and it.start < stop]
        self._change.add(new_entry(pack.header, len(pack.head), stamp, beside))


def _consecutive(first: Save, later: Sequence[Save | Use]) -> list[Save]:
    """Return a save, with the leading ones of `later` whose packs go on from it without a gap."""
    saves = [first]
    for it in later if first.pack and not first.pack.header.checkpoint else ():
        if not (isinstance(it, Save) and it.pack and it.chain is first.chain):
            break
        if (it.part, it.verdict) != (first.part, first.verdict) or not saves[
            -1
        ].stop == it.start == it.pack.header.depth:
            break
        saves.append(it)
    return saves
