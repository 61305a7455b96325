"""A store's shared tier as its engines' lookups see it. Nothing is written, downloaded or repaired."""

import time

from kvoffload.inspection.stats import lasting_settings
from kvoffload.keys import Chain
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.shared import records
from kvoffload.tiers.shared.finding import Finding
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.purges import FleetPurges
from kvoffload.tiers.shared.reading import Reader
from kvoffload.tiers.shared.storage import SharedError

_SECONDS_PER_LOOKUP = 60.0


class SharedView:
    def __init__(self, catalog: Catalog, link: Link) -> None:
        self.namespaces = records.read_namespaces(link)
        purges = FleetPurges(catalog, link)
        purges.refresh()
        self.is_purged = purges.cover
        self._disk = DiskTier(catalog, settings := lasting_settings(catalog), Counters())
        self._reader = Reader(link, purges.cover, lambda: False, catalog.encryption.keyring, lambda: settings.ttl)
        self._disk.bars = purges.cover

    def hit(self, chain: Chain, local: int) -> int:
        """Return how many blocks hit in both tiers together, given the `local` ones that do."""
        finding = Finding(self._disk, self._reader, chain, local, time.monotonic() + _SECONDS_PER_LOOKUP)
        try:
            finding.run()
        except TimeoutError:
            raise SharedError(f"the shared tier {self._reader.link.url} does not answer") from None
        return finding.blocks
