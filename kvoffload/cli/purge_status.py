"""`kvoffload purge --status`: whether the fleet's purges have reached every node, and the tier itself."""

import shlex
import time
from collections.abc import Sequence

import typer

from kvoffload.cli import common
from kvoffload.cli.selectors import places
from kvoffload.errors import InputError
from kvoffload.maintenance.selection import by_short_id
from kvoffload.maintenance.shared import inventory
from kvoffload.maintenance.shared.purge import is_near_a_purge, node_statuses, undeleted
from kvoffload.tiers.shared import names, records
from kvoffload.tiers.shared.link import Link

_POLL_SECONDS = 1.0
_CANNOT_KNOW = (
    "A store that never reported is not counted: a replica with read-only credentials, or a store on which no engine "
    "has run. It applies the purges before it serves with this tier. Bundles, recordings and backups are not reached."
)


def show(store: str | None, shared: str | None, wait_seconds: float, forgotten: Sequence[str], as_json: bool) -> None:
    """Print the status, once all nodes are done or the time is up. Exit with 1 unless all is confirmed."""
    if (url := places(store, shared)[1]) is None:
        raise InputError("--status is about the nodes of a shared tier: pass --shared URL, or set KVOFFLOAD_SHARED")
    deadline = time.monotonic() + wait_seconds
    with inventory.connected(url) as link:
        _forget(link, forgotten)
        while True:
            tombstones, nodes = node_statuses(link)
            done, left = sum(not node.pending for node in nodes), deadline - time.monotonic()
            if done == len(nodes) or left <= 0:
                break
            time.sleep(min(_POLL_SECONDS, left))
        objects = undeleted(link, inventory.objects(link))
        remedy = "gc" if all(map(is_near_a_purge(link), objects)) else "verify --repair"
    is_confirmed = done == len(nodes) and not objects
    if as_json:
        found = {"tombstones": tombstones, "nodes": nodes, "undeleted": len(objects)}
        common.print_json({**found, "confirmed": is_confirmed, "cannot_know": _CANNOT_KNOW})
    else:
        rows = [(common.short(n.id), n.host, n.store, common.format_age(n.reported_at), len(n.pending)) for n in nodes]
        common.print_table(("node", "host", "store", "silent for", "pending"), rows)
        print(f"{done:,} of {len(nodes):,} nodes that report have applied {common.counted(tombstones, 'tombstone')}.")
        if done < len(nodes):
            print("If a node's disk is gone for good, add --forget NODE.")
        if objects:
            held = common.counted(len(objects), "purged object")
            print(f"The tier still has {held}. To delete them: kvoffload {remedy} --shared {shlex.quote(url)}")
        print(_CANNOT_KNOW)
    if not is_confirmed:
        raise typer.Exit(common.EXIT_FAILED)


def _forget(link: Link, short_ids: Sequence[str]) -> None:
    if short_ids:
        known = records.listed(link, names.NODES)
        nodes = [by_short_id(short_id, known, "node") for short_id in short_ids]
        link.delete([name for node in nodes for name in (known[node].name, f"{names.HOT}/{node}")])
