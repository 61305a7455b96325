"""Tells commands what the RAM tier holds. None of it counts as a use of a block."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from kvoffload.keys import Chain
from kvoffload.service.core import Core
from kvoffload.service.protocol import ListedRun, MatchedBlocks
from kvoffload.tiers.purging import Match, of_any_date
from kvoffload.tiers.records import Purges
from kvoffload.tiers.tier import RamRuns

_RUNS_AT_ONCE = 1024


class RamContents:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._listing: Iterator[ListedRun] = iter(())

    def find(self, chain: Chain) -> RamRuns:
        self._core.watch.refresh()
        return self._core.ram.runs_of(chain.head(0) if self._core.refusal(chain) else chain, None)

    def next_runs(self, *, is_first: bool) -> list[ListedRun]:
        if is_first:
            self._listing = self._runs()
        return list(itertools.islice(self._listing, _RUNS_AT_ONCE))

    def match(self, matches: Sequence[Match]) -> list[MatchedBlocks]:
        """Free all that has been purged, and count what a purge of these matches would take of the rest."""
        ram, purges, blocks = self._core.ram, Purges(of_any_date(matches)), Counter[tuple[str, bytes, int, int]]()
        self._core.watch.refresh()
        for span in ram.spans():
            if ram.rules.covers(purges, span.source):
                blocks[span.namespace.id, span.source.root, span.part, span.block_bytes] += len(span.hashes)
        return [MatchedBlocks(name, root, part, n, n * size) for (name, root, part, size), n in blocks.items()]

    def _runs(self) -> Iterator[ListedRun]:
        self._core.watch.refresh()
        usage = sorted(self._core.ram.describe()[0].usage, key=lambda row: (row.checkpoint, row.part), reverse=True)
        leads = {row.namespace: row.part for row in usage}
        for span in self._core.ram.spans():
            if span.part == leads.get(span.namespace.id):
                hashes, size = b"".join(span.hashes), span.namespace.block_tokens
                yield ListedRun(span.source, size, span.start, span.parent, hashes, span.used_at)
