"""The prefixes of a stored namespace as candidates for a warmup, the hottest first."""

from collections.abc import Iterator

from kvoffload.maintenance.selection import select_namespaces
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.hottest import StoredPrefixes
from kvoffload.warmup.prefixes import Candidate
from kvoffload.warmup.prompt import Prompt


class Hottest:
    def __init__(self, catalog: Catalog, name: str, ttl: float) -> None:
        """`name` begins a namespace's id."""
        (self.namespace_id,) = select_namespaces(catalog, [name])
        self._stored = StoredPrefixes(catalog, self.namespace_id, ttl)

    def ranked(self) -> Iterator[Candidate | str]:
        """Yield the pinned prefixes, then the most hit. In place of one that cannot be recomputed comes the reason."""
        for end in self._stored.ends:
            header = end.entry.header
            found = "salted" if header.tenant else "media" if header.has_media else self._stored.tokens(end)
            if isinstance(found, str):
                yield found
            else:
                where = f"prefix {end.last_hash.hex()[:12]}"
                yield Candidate(Prompt(where=where, token_ids=found, adapter=header.adapter), end.hits)
