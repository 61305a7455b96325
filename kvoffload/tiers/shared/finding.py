"""How many blocks of a chain the local and the shared tier hold between them. Its cost goes by the chain alone."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from kvoffload.keys import Chain
from kvoffload.tiers.shared import names
from kvoffload.tiers.shared.link import REQUESTS_AT_ONCE
from kvoffload.tiers.shared.reading import Reader
from kvoffload.tiers.tier import Holdings, Searchable

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Cell = tuple[int, int, int]  # start, stop, part


class Finding:
    """One lookup. `blocks` only ever holds a proven hit, so it is the answer also when time runs out."""

    def __init__(self, tiers: Searchable, reader: Reader, chain: Chain, local: int, deadline: float) -> None:
        self.blocks = local
        self.has_heard = False  # from the shared tier, in time
        self._tiers, self._reader, self._chain, self._deadline = tiers, reader, chain, deadline
        self._parts = chain.namespace.parts
        self._marked = names.marked_part(chain.namespace)
        self._reaches: dict[_Cell, int] = {}
        self._marks: dict[str, bool] = {}

    def run(self) -> None:
        """Raises TimeoutError at the deadline."""
        most = self._full_attention()
        while self._marked is not None and most > self.blocks:
            # Most often the checkpoint lies at the very end. Otherwise the marks lead to the next candidate.
            if (allowed := self._windows_allow(most)) == most:
                self.blocks = most
            elif allowed > self.blocks:
                most = self._last_checkpoint(self._marked, allowed)
            else:
                return

    def _full_attention(self) -> int:
        """Asks for one cell first, since most lookups end there, and then for more and more at once."""
        most, tails = len(self._chain), self._chain.tails
        chained = {
            index: min(most, tails.get(part.group, 0))
            for index, part in enumerate(self._parts)
            if part.window is None or part.group in tails
        }
        held = self._local(lambda search: [search.first_missing(*start, most) for start in chained.items()])
        cells = sorted(
            (*cell, part)
            for part, start in zip(chained, held, strict=True)
            for cell in names.cells(self._parts[part], max(start, self.blocks), most)  # other hosts' ranks go that far
        )
        width = 1
        while cells:
            wave = cells[:width]
            for (_, stop, _), reached in zip(wave, self._reach(wave), strict=True):
                most = min(most, reached) if reached < stop else most
            cells = [(start, min(stop, most), part) for start, stop, part in cells[width:] if start < most]
            width = min(4 * width, REQUESTS_AT_ONCE)
            if self._marked is None:
                self.blocks = max(self.blocks, cells[0][0] if cells else most)
        return most

    def _windows_allow(self, blocks: int) -> int:
        """Return `blocks` if every window before it is whole, or else a missing block, at which a hit must end."""
        starts = {index: self._chain.first_read(index, blocks) for index, part in enumerate(self._parts) if part.window}
        held = self._local(lambda search: [search.first_missing(*start, blocks) for start in starts.items()])
        cells = [
            (*cell, part)
            for part, start in zip(starts, held, strict=True)
            for cell in reversed(names.cells(self._parts[part], start, blocks))
        ]
        for wave in (cells[:1], cells[1:]):
            ends = zip(wave, self._reach(wave), strict=True)
            if missing := [reached for (_, stop, _), reached in ends if reached < stop]:
                return min(missing)
        return blocks

    def _last_checkpoint(self, part: int, most: int) -> int:
        """The deepest end, up to `most`, of a run of this part."""
        local = self._local(lambda search: search.deepest_checkpoint(part, 1, most))
        return self._last_marked(part, names.MARK_SPANS, max(local, self.blocks), most) or local

    def _last_marked(self, part: int, spans: Sequence[int], start: int, stop: int) -> int:
        """The deepest end of a shared run that holds any of blocks [start, stop), or 0."""
        if not spans:
            depths = range(start - start % names.stride(self._parts[part]), stop)
            runs = self._each(functools.partial(self._reader.run_at, self._chain, part), depths)
            return max((min(run.stop, stop) for run in runs if run and run.stop > start), default=0)
        span = spans[0]
        marks = {
            first: names.mark_over(self._chain, first, span)
            for first in (range(start - start % span, stop, span) if start < stop else ())
        }
        unknown = [name for name in marks.values() if name not in self._marks]
        found = self._each(lambda name: self._reader.link.read(name, 0, 1) is not None, unknown)
        self._marks.update(zip(unknown, found, strict=True))
        for first, name in reversed(marks.items()):
            if self._marks[name] and (
                end := self._last_marked(part, spans[1:], max(start, first), min(stop, first + span))
            ):
                return end
        return 0

    def _reach(self, cells: Sequence[_Cell]) -> list[int]:
        unknown = [cell for cell in cells if cell not in self._reaches]
        found = self._each(lambda cell: self._reader.reach(self._chain, cell[2], cell[0], cell[1]), unknown)
        self._reaches.update(zip(unknown, found, strict=True))
        return [self._reaches[cell] for cell in cells]

    def _each(self, function: Callable[[_Item], _Result], items: Sequence[_Item]) -> Sequence[_Result]:
        results = self._reader.link.each(function, items, self._deadline)
        self.has_heard = self.has_heard or bool(items)
        return results

    def _local(self, query: Callable[[Holdings], _Result]) -> _Result:
        return self._tiers.search(self._chain, query)
