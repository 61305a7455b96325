"""A store on local disk as either end of a copy job."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kvoffload import settings
from kvoffload.errors import DamageError, InputError
from kvoffload.format.buffers import Bytes
from kvoffload.format.header import Header
from kvoffload.keys import Chain, Namespace
from kvoffload.maintenance.copy.ends import ReadResult, Segment
from kvoffload.maintenance.shared.catching_up import catch_up
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.enrolment import enrol
from kvoffload.tiers.disk.files import is_damage
from kvoffload.tiers.disk.returning import catch_up_drives
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.disk.transactions import Change
from kvoffload.tiers.disk.visibility import Visibility
from kvoffload.tiers.entry import Entry, Stretch
from kvoffload.tiers.opening import remember_drives
from kvoffload.tiers.shared.durability import sync_filesystem
from kvoffload.tiers.shared.node import tier_of
from kvoffload.units import KIB

_NOTHING = np.empty((0, 0), np.uint8)


class LocalTier:
    def __init__(self, catalog: Catalog, *, asks_fleet: bool = True) -> None:
        """Unless `asks_fleet` is false, the purges and the encryption of the store's shared tier hold here too."""
        layers = settings.layers({"store": catalog.layout.root})
        combined = settings.combine(layers)[0]
        # The store's own limits: a variable in the operator's shell must not delete anything.
        limits = {name: getattr(settings.Settings(**layers["file"]), name) for name in ("ttl", "tenant_share")}
        size = layers["file"].get("disk_size", combined.disk_size or settings.Settings.disk_size)
        self.catalog, self.settings = catalog, dataclasses.replace(combined, disk_size=size, **limits)
        if catalog.writable and self.settings.mode != "on":
            raise InputError(f"the store's mode is {self.settings.mode}, so nothing may be added to it")
        catalog.encryption.require_key()
        if catalog.writable:
            if "drives" not in layers["file"]:
                remember_drives(catalog, combined.drives)
            enrol(catalog.layout, catalog.drives)
            catch_up_drives(catalog)
        self._disk = DiskTier(catalog, self.settings, Counters())
        self._fleet_bars = catch_up(catalog, url) if asks_fleet and (url := tier_of(combined)) else None

    def namespaces(self) -> dict[str, Namespace]:
        return self.catalog.records.namespaces()

    def segments(self, *namespace_ids: str) -> Iterator[Segment]:
        visible, pins = (
            Visibility(self.catalog.records, self.settings.ttl, {}, self._distrusts),
            self.catalog.records.pins.summary(),
        )
        for entry in self.catalog.entries() if self.catalog.layout.packs.exists() else ():
            if entry.header.namespace in namespace_ids and (served := entry.cut(visible(entry))):
                stretches = served.split_at(pinned := pins.within(served))
                uses, hits = tuple((it.end, it.used_at) for it in stretches), tuple(it.hits for it in stretches)
                yield Segment(served.header, served.blocks, uses, served.payload_offset, hits=hits, pinned=pinned)

    def read(self, segment: Segment, first: int, stop: int) -> ReadResult:
        header, entry, blocks, tokens = segment.header, _entry(segment), _NOTHING, b""
        if self.bars(header):
            return ReadResult(_NOTHING, "purged")
        try:
            tokens = self.catalog.encryption.kept_tokens(header)
            blocks = self._disk.read(Run(entry, header.depth + first, header.depth + stop))
        except (OSError, DamageError) as error:
            if not is_damage(error):
                raise
        bad = first + len(blocks)
        is_evicted = bad < stop and not self.catalog.read(lambda tables: tables.holding(entry, bad))
        return ReadResult(blocks, "evicted" if is_evicted else "damaged", tokens)

    def room(self) -> int:
        # The index grows with what is carried. A fixed share for it keeps a second run from finding more room.
        for_index = self.settings.disk_size // 50 + 128 * KIB
        if not self.catalog.layout.packs.exists():
            return self.settings.disk_size - for_index
        used = self.catalog.read(lambda tables: tables.totals.disk_bytes)
        within_limit = self.settings.disk_size - used - max(self.catalog.overhead_bytes(), for_index)
        return min(within_limit, -space.free_space_shortfall(self.catalog, self.settings))

    def is_encrypted(self) -> bool:
        return bool(self._disk.keyring)

    def keeps_tokens(self) -> bool:
        return self.settings.keep_tokens

    def bars(self, header: Header) -> bool:
        is_purged_here = self.catalog.records.tombstones.summary().cover(header)
        return is_purged_here or bool(self._fleet_bars and self._fleet_bars(header))

    def put(self, chain: Chain, part: int, start: int, blocks: Bytes, wait_for_turn: Callable[[], None]) -> None:
        self._disk.put(chain, part, start, blocks, wait_for_turn)

    def touch(self, chain: Chain) -> None:
        self._disk.touch(chain, len(chain))

    def sweep(self) -> None:
        """Deletes what a killed run was writing."""
        self.catalog.files.abandoned(delete=True)

    def sync(self) -> None:
        for drive in self.catalog.drives.present():
            sync_filesystem(drive.packs)

    def delete(self, segments: Sequence[Segment]) -> None:
        self.sync()
        for start in range(0, len(segments), space.CUTS_PER_CHANGE):
            self.catalog.change(functools.partial(_delete, segments[start : start + space.CUTS_PER_CHANGE]))

    def _distrusts(self, header: Header) -> bool:
        return self.catalog.drives.is_away(header.id) or not self._disk.keyring.trusts(header)


def _entry(segment: Segment) -> Entry:
    return Entry(segment.header, segment.offset, (Stretch(segment.blocks, 0, 0),))


def _delete(segments: Sequence[Segment], change: Change) -> None:
    for segment in segments:
        if entry := change.tables.holding(_entry(segment), 0):
            change.cut(entry, 0)
