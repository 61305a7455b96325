"""Purges the whole fleet: tombstones for every node to apply, and deletion from the shared tier itself."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from kvoffload.errors import DamageError
from kvoffload.maintenance import purge as local
from kvoffload.maintenance.purge import Match, Purge
from kvoffload.maintenance.shared import inventory
from kvoffload.store.admin import Entry, Link, Purges, Tombstone, hot, names
from kvoffload.store.admin import shared_records as records

_END_OF_TIME = 2**63 - 1


class NodeStatus(msgspec.Struct):
    id: str
    host: str
    store: str
    reported_at: datetime
    pending: list[str]  # the tombstones that it has yet to apply


def plan_purge(link: Link, matches: Sequence[Match]) -> Purge:
    """Its leftovers are marks, unreadable objects and uploads that never got their name."""
    selects = Purges(Tombstone(dict(match), _END_OF_TIME) for match in matches).cover
    namespaces = {match["namespace"] for match in matches} if all("namespace" in match for match in matches) else None
    leftovers: dict[Path, int] = {}

    def packs() -> Iterator[Entry]:
        for item, found in inventory.scan(link, namespaces):
            if isinstance(found, Entry):
                yield found
            elif isinstance(found, DamageError) or selects(found):
                leftovers[Path(item.name)] = item.size

    leftovers |= {Path(item.name): item.size for item, header in inventory.unfinished(link) if selects(header)}
    with inventory.mirror(link, packs()) as catalog:
        return Purge(local.plan_purge(catalog, matches).entries, leftovers=leftovers)


def apply_purge(link: Link, tombstones: Sequence[Tombstone], progress: Callable[[int, int], None]) -> Purge:
    """The tombstones go first, so that nothing purged is served if it is interrupted: then run it again."""
    matches = [tombstone.match for tombstone in tombstones]
    # Once they hear of it, nodes replace purged packs, and then nothing shows what was built on those.
    traced = plan_purge(link, matches) if any("origin" in match for match in matches) else Purge()
    records.add_tombstones(link, tombstones)
    _delete(link, traced, progress)
    _delete(link, purge := plan_purge(link, matches), progress)
    purge.entries += traced.entries
    purge.leftovers |= traced.leftovers
    purge.tombstones = list(tombstones)
    roots = {(entry.header.namespace, entry.header.root) for entry in purge.entries}
    for node, runs in hot.published(link) if roots else ():
        if len(kept := [run for run in runs if (run.namespace, run.root) not in roots]) < len(runs):
            hot.publish(link, node, kept)
    return purge


def _delete(link: Link, purge: Purge, progress: Callable[[int, int], None]) -> None:
    """The deepest go first, since after a kill only their parents lead to those that were built on an origin."""
    entries = sorted(purge.entries, key=lambda entry: -entry.header.depth)
    doomed = [*(names.pack_of(entry.header) for entry in entries), *map(str, purge.leftovers)]
    for done in inventory.delete(link, doomed):
        progress(done, len(doomed))


def node_statuses(link: Link) -> tuple[int, list[NodeStatus]]:
    """The number of tombstones, and the nodes that have reported, those that lag first."""
    tombstones, nodes = records.listed(link, names.TOMBSTONES).keys(), records.listed(link, names.NODES)
    statuses = []
    for node, data in link.stream(lambda node: records.read_whole(link, nodes[node].name), nodes):
        report = records.decoded(data, records.NodeReport) or records.NodeReport("?", "?", [])
        reported_at = datetime.fromtimestamp(nodes[node].created_at, UTC)
        statuses.append(NodeStatus(node, report.host, report.store, reported_at, sorted(tombstones - report.applied)))
    return len(tombstones), sorted(statuses, key=lambda status: (not status.pending, status.host, status.store))
