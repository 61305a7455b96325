"""What each node tells the shared tier of itself, by which `purge --status` knows that a purge has reached it."""

import contextlib
import socket
import time

import msgspec

from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.shared import names, records
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.node import Node, NodeState

_TURN_SECONDS = 1.0


class NodeReport(msgspec.Struct):
    host: str
    store: str
    applied: list[str]  # the tombstones whose KV is gone from its disk
    written_at: int = 0
    uploads: bool = True
    ttl: float = 0.0


def read(link: Link, node_id: str) -> NodeReport | None:
    """Return a node's report. A damaged one has applied nothing."""
    data = records.read_whole(link, names.record(names.NODES, node_id))
    return None if data is None else records.decoded(data, NodeReport) or NodeReport("?", "?", [])


def send(link: Link, catalog: Catalog, node: Node, applied: set[str], *, uploads: bool, ttl: float) -> bool:
    """Write this node's report, or return False while another process of the store is at it.

    They take turns, since a report that overtook a later one would look like a tier that was rolled back.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):  # an empty folder that is only read
            if not stack.enter_context(locks.turn_at(catalog.layout.namespaces, _TURN_SECONDS)):
                return False
        state, host = node.state(), socket.gethostname()
        now = max(time.time_ns(), state.reported[1] + 1 if state.reported else 0)
        report = NodeReport(host, str(catalog.layout.root), sorted(applied), now, uploads, ttl)
        link.replace(names.record(names.NODES, state.id), msgspec.json.encode(report))
        node.edit(lambda state: setattr(state, "reported", (host, now)))
    return True


def is_last_lost(link: Link, state: NodeState) -> bool:
    """Return whether the tier lacks this node's last report. Another host's is from a copy of the store's volume."""
    if state.reported is None:
        return False
    (host, written_at), found = state.reported, read(link, state.id)
    return found is None or (found.host == host and 0 < found.written_at < written_at)


def fleet_ttl(link: Link) -> float:
    """Return the longest `ttl` of the nodes that upload, or 0 if one of them keeps blocks for ever."""
    found = link.stream(lambda node_id: read(link, node_id), records.listed(link, names.NODES))
    ttls = [report.ttl for _, report in found if report and report.uploads]
    return max(ttls, default=0.0) if all(ttls) else 0.0
