"""Carries a namespace across an engine upgrade, a change of layout, or another tensor- or pipeline-parallel size."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import msgspec

from kvoffload.errors import InputError
from kvoffload.keys import KEY_SCHEMA, Namespace
from kvoffload.maintenance.copy.block_table import BlockTable, CopySide
from kvoffload.maintenance.copy.ends import Progress, Tier
from kvoffload.maintenance.copy.job import CopyJob
from kvoffload.maintenance.copy.local import LocalTier
from kvoffload.maintenance.copy.proof import Prover
from kvoffload.maintenance.copy.report import CopyReport
from kvoffload.maintenance.migrations import Assessment
from kvoffload.maintenance.selection import by_short_id
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.tables import Tables
from kvoffload.units import GIB, MIB
from kvoffload_migrations.compatibility import route_between

ORIGIN = "rehome"

_SEGMENTS_PER_DELETE = 4096
_ROUNDS_OF_DELETING = 32


def assess(catalog: Catalog) -> Iterator[Assessment]:
    """Yield a finding for each pair of namespaces with the same weights or name. The later is taken for the new one."""
    filled = {row.namespace for row in catalog.read(Tables.usage) if row.key_schema == KEY_SCHEMA}
    namespaces = [namespace for namespace in catalog.records.namespaces().values() if namespace.id in filled]
    namespaces.sort(key=lambda namespace: (catalog.layout.namespaces / f"{namespace.id}.json").stat().st_mtime_ns)
    pairs = [(a, b) for a, b in itertools.combinations(namespaces, 2) if a.weights == b.weights or a.model == b.model]
    for old, new in pairs:
        names = f"{old.id[:12]} to {new.id[:12]} ({new.model})"
        try:
            yield Assessment(ORIGIN, True, f"{names}: they differ in arrangement alone", command(old, new))
        except InputError as error:
            yield Assessment(ORIGIN, False, f"{names}: {error}")
    if not pairs:
        why = "no two namespaces are of one model: start the new engine on this store, and warm one cached prompt"
        yield Assessment(ORIGIN, False, why)


def command(old: Namespace, new: Namespace) -> str:
    """Return the command that rehomes `old` to `new`. Raises `InputError` with the reason if none can."""
    route_between(old, new)
    return f"kvoffload migrate rehome {old.id[:12]} {new.id[:12]}"


@contextlib.contextmanager
def plan(
    tier: Tier, old_id: str, new_id: str, *, hottest: int | None = None, delete_source: bool = False
) -> Iterator["Rehoming"]:
    namespaces = tier.namespaces()
    old, new = (namespaces[by_short_id(short_id, namespaces)] for short_id in (old_id, new_id))
    with contextlib.closing(BlockTable()) as table:
        try:
            rehoming = Rehoming(table, tier, old, new, hottest, delete_source)
        except InputError as error:
            raise InputError(f"cannot rehome {old.id[:12]} to {new.id[:12]}: {error}") from None
        yield rehoming


class Rehoming:
    def __init__(
        self, table: BlockTable, tier: Tier, old: Namespace, new: Namespace, hottest: int | None, delete_source: bool
    ) -> None:
        self._table, self._tier, self._old, self._new, self._moves = table, tier, old, new, delete_source
        route = route_between(old, new)
        self._source_bytes = 0
        for segment in tier.segments(old.id, new.id):
            is_old = segment.header.namespace == old.id
            table.add(0, CopySide.SOURCE if is_old else CopySide.TARGET, segment)
            self._source_bytes += is_old * segment.header.payload_bytes(segment.blocks)

        prover = Prover(table, tier)
        self._proof, self._witnesses = prover.prove(0, route, tier), prover.witnesses
        if self._proof.blocks and not self._proof.holds:
            raise InputError(
                f"blocks that both hold disagree after conversion ({self._proof}). A backend may order a page in a way "
                "that it does not declare: compute the KV again with `kvoffload warm`"
            )
        freed_bytes = self._source_bytes if delete_source else 0
        self._carriage = CopyJob(table, [route], tier, tier, origin=ORIGIN, hottest=hottest, freed_bytes=freed_bytes)
        self._deleted_up_to = -1
        held = tier.catalog.records.pins.all().values() if isinstance(tier, LocalTier) else ()
        self._pins = sum(pin.namespace == old.id for pin in held)
        if not self._proof.blocks and self._source_bytes:
            raise InputError(
                "there is no proof, since the new engine has computed no block that the old one holds too: "
                "send it one cached prompt, as with `kvoffload warm`, and run this again"
            )

    def report(self) -> CopyReport:
        report = self._carriage.report()
        report.proof = self._proof if self._proof.blocks else None
        report.pins = self._pins
        report.deleted_bytes = self._source_bytes if self._moves else 0
        return report

    def apply(self, progress: Progress) -> None:
        if isinstance(self._tier, LocalTier):
            self._tier.sweep()
            self._carry_pins(self._tier.catalog)
        if not self._moves:
            self._carriage.apply(progress)
            return
        # Deleting on the way is what lets a full store move within its limit.
        self._delete_up_to(0)
        batch_bytes = min(GIB, max(MIB, self._source_bytes // _ROUNDS_OF_DELETING))
        self._carriage.apply(progress, self._delete_up_to, batch_bytes)
        self._delete_up_to(2**62)
        self._delete(self._witnesses)  # last, since a run that resumes must prove again

    def _carry_pins(self, catalog: Catalog) -> None:
        pins = catalog.records.pins.all()
        for pin in pins.values():
            if pin.namespace == self._old.id:
                if (copy := msgspec.structs.replace(pin, namespace=self._new.id)).id not in pins:
                    catalog.records.pins.add(copy)
                if self._moves:
                    catalog.records.pins.remove(pin.id)

    def _delete_up_to(self, piece: int) -> None:
        numbers = self._table.source_segments(self._deleted_up_to, piece)
        self._delete(number for number in numbers if number not in self._witnesses)
        self._deleted_up_to = piece

    def _delete(self, numbers: Iterable[int]) -> None:
        segments = map(self._table.segment, numbers)
        while batch := list(itertools.islice(segments, _SEGMENTS_PER_DELETE)):
            self._tier.delete(batch)
