"""Purges the whole fleet: tombstones for every node to apply, and deletion from the shared tier itself."""

import bisect
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from kvoffload.errors import DamageError
from kvoffload.format.header import Header
from kvoffload.maintenance.purge import Match, PurgePlan
from kvoffload.maintenance.shared import inventory
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.purging import deepest_first, find_purged, of_any_date
from kvoffload.tiers.records import Purges, Tombstone, horizon
from kvoffload.tiers.shared import hot, names, records, reports
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.storage import Listed
from kvoffload.tiers.shared.tombstones import LATE_UPLOAD_NS, SharedTombstones
from kvoffload.units import NS_PER_SECOND

_CLOCK_AHEAD_NS = 60 * NS_PER_SECOND
_log = logging.getLogger("kvoffload")


class NodeStatus(msgspec.Struct):
    id: str
    host: str
    store: str
    reported_at: datetime
    pending: list[str]  # the tombstones that it has yet to apply


def plan_purge(link: Link, matches: Sequence[Match]) -> PurgePlan:
    """Find what the matches select. Marks, unreadable objects and unfinished uploads count as leftovers."""
    tombstones = of_any_date(matches)
    selects = Purges(tombstones).cover
    namespaces = {match["namespace"] for match in matches} if all("namespace" in match for match in matches) else None
    leftovers: dict[Path, int] = {}

    def packs() -> Iterator[Entry]:
        for item, found in inventory.scan(link, namespaces):
            if isinstance(found, Entry):
                yield found
            elif isinstance(found, DamageError) or selects(found):
                leftovers[Path(item.name)] = item.size

    leftovers |= {Path(item.name): item.size for item, header in inventory.unfinished(link) if selects(header)}
    covered, descendants = find_purged(packs, tombstones, selects)
    return PurgePlan(covered + descendants, leftovers=leftovers)


def apply_purge(link: Link, tombstones: Sequence[Tombstone], progress: Callable[[int, int], None]) -> PurgePlan:
    """The tombstones go first, so that nothing purged is served if it is interrupted: then run it again.

    They are dated by this machine's clock, and go into the tier by the tier's.
    """
    matches, correction = [tombstone.match for tombstone in tombstones], _clock_correction(link)
    tombstones = [Tombstone(tombstone.match, tombstone.purged_at + correction) for tombstone in tombstones]
    # Once they hear of it, nodes replace purged packs, and then nothing shows what was built on those.
    traced = plan_purge(link, matches) if any("origin" in match for match in matches) else PurgePlan()
    records.add_tombstones(link, tombstones)
    _delete(link, traced, progress)
    purge = plan_purge(link, matches)
    # Other disks may hold KV from a node whose clock is ahead.
    newest = max((entry.header.computed_at for entry in purge.entries + traced.entries), default=0)
    if newest > horizon() + correction:
        records.add_tombstones(link, [Tombstone(match, newest) for match in matches])
    _delete(link, purge, progress)
    purge.entries += traced.entries
    purge.leftovers |= traced.leftovers
    purge.tombstones = list(tombstones)
    roots = {(entry.header.namespace, entry.header.root) for entry in purge.entries}
    for node, runs in hot.published(link) if roots else ():
        if len(kept := [run for run in runs if (run.namespace, run.root) not in roots]) < len(runs):
            hot.publish(link, node, kept)
    link.storage.make_durable()  # last, so that a server's snapshot no longer holds the packs
    for hazard in link.storage.hazards():
        _log.warning("the shared tier %s: %s; %s", link.url, *hazard)
    return purge


def _clock_correction(link: Link) -> int:
    """Return what to add to a purge's date. A slightly late one costs misses, and an early one lets KV through."""
    least, most = records.clock_offset(link)
    if least <= 0 and most >= -_CLOCK_AHEAD_NS:
        return 0
    if abs(most) > _CLOCK_AHEAD_NS:
        way = "behind" if most > 0 else "ahead of"
        _log.warning(
            "this machine's clock is %d s %s the tier's, which dates the purge", abs(most) // NS_PER_SECOND, way
        )
    return most


def is_near_a_purge(link: Link) -> Callable[[Listed], bool]:
    """Return a test of whether a node may have uploaded an object after a purge had deleted, and before it heard."""
    times = sorted(item.created_at for item in records.listed(link, names.TOMBSTONES).values())

    def is_near(item: Listed) -> bool:
        after = bisect.bisect_left(times, item.created_at - LATE_UPLOAD_NS / NS_PER_SECOND)
        return after < len(times) and times[after] <= item.created_at + 60

    return is_near


def undeleted(link: Link, objects: Iterable[Listed]) -> list[Listed]:
    """Return those of the objects that a purge covers. If there was any purge, that takes a small read for each."""
    if not (tombstones := SharedTombstones(link)).refresh():
        return []
    headers = ((item, getattr(found, "header", found)) for item, found in inventory.read_heads(link, objects))
    return [item for item, header in headers if isinstance(header, Header) and tombstones.cover_now(header)]


def _delete(link: Link, purge: PurgePlan, progress: Callable[[int, int], None]) -> None:
    doomed = [*(names.pack_of(entry.header) for entry in deepest_first(purge.entries)), *map(str, purge.leftovers)]
    for done in inventory.delete(link, doomed):
        progress(done, len(doomed))


def node_statuses(link: Link) -> tuple[int, list[NodeStatus]]:
    """The number of tombstones, and the nodes that have reported, those that lag first."""
    tombstones, nodes = records.listed(link, names.TOMBSTONES).keys(), records.listed(link, names.NODES)
    statuses = []
    for node, report in link.stream(lambda node: reports.read(link, node), nodes):
        if report is None:
            continue
        reported_at = datetime.fromtimestamp(nodes[node].created_at, UTC)
        statuses.append(NodeStatus(node, report.host, report.store, reported_at, sorted(tombstones - report.applied)))
    return len(tombstones), sorted(statuses, key=lambda status: (not status.pending, status.host, status.store))
