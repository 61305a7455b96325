"""A scheduler's copy of its workers' RAM directories, from which it answers lookups.

It may be a step behind. That can cost a hit or a failed load, and never wrong KV, since each load finds its blocks by
their keys in the worker's own directory.
"""

from collections.abc import Iterable

from kvoffload.keys import Chain
from kvoffload.tiers.ram.directory import RamChange
from kvoffload.tiers.ram.rules import Rules
from kvoffload.tiers.records import Source


class Mirror:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._sources: dict[tuple[str, int], dict[bytes, Source]] = {}  # by namespace and part, then by block

    def apply(self, changes: Iterable[RamChange]) -> None:
        for namespace, part, hashes, source in changes:
            sources = self._sources.setdefault((namespace, part), {})
            if source:
                self._rules.note(source)
                sources.update(dict.fromkeys(hashes, source))
            else:
                for block_hash in hashes:
                    sources.pop(block_hash, None)

    def reach(self, chain: Chain, part: int, start: int, stop: int) -> int:
        sources, checked = self._sources.get((chain.namespace.id, part), {}), None
        for position in range(start, stop):
            source = sources.get(chain.hashes[position])
            if source is None or (source is not checked and self._rules.is_purged(source)):
                return position
            checked = source
        return max(start, stop)
