"""Reclaims space in the shared tier, from a listing. It goes by creation, since reads leave no trace."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kvoffload.keys import KEY_SCHEMA
from kvoffload.maintenance.shared import inventory
from kvoffload.maintenance.shared.purge import is_near_a_purge, undeleted
from kvoffload.tiers.shared import names, records, reports
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.storage import Listed

UPLOAD_SECONDS = 3600  # what has lain in `incoming` for longer belongs to a dead writer
SILENT_NODE_SECONDS = 30 * 86400


@dataclass(frozen=True)
class GcPlan:
    """The objects that `gc` will delete from the shared tier. A listing does not tell their number of blocks."""

    doomed: dict[str, list[Listed]]  # by reason

    def totals(self) -> dict[str, int]:
        items = [item for items in self.doomed.values() for item in items]
        return {"packs": sum(it.name.endswith(".pack") for it in items), "bytes": sum(it.size for it in items)}

    def by_reason(self) -> dict[str, dict[str, int]]:
        return {reason: GcPlan({reason: items}).totals() for reason, items in self.doomed.items()}


def plan_gc(
    link: Link,
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    namespaces: Collection[str] | None = None,
    stale: bool = False,
) -> GcPlan:
    """Without `older_than`, the `namespaces` go whole. So does what has outlived the `ttl` of all nodes that upload.

    Tombstones and files that are not ours always stay.
    """
    plan: defaultdict[str, list[Listed]] = defaultdict(list)
    now, ttl = time.time(), reports.fleet_ttl(link)
    described = records.read_namespaces(link).values() if stale else ()
    stale_ids = {namespace.id for namespace in described if namespace.key_schema != KEY_SCHEMA}
    kept: list[tuple[int, int, Listed]] = []
    objects = list(inventory.objects(link))
    purged = set(undeleted(link, filter(is_near_a_purge(link), objects)))
    for item in objects:
        parsed = names.parse(item.name)
        assert parsed is not None
        is_chosen = namespaces is None or parsed.namespace in namespaces
        ages = [*([ttl] if ttl else []), *([older_than] if is_chosen and older_than is not None else [])]
        if item in purged:
            plan["purged"].append(item)
        elif parsed.namespace in stale_ids:
            plan["stale"].append(item)
        elif ages and item.created_at <= now - min(ages):
            plan["expired"].append(item)
        elif is_chosen and older_than is None and namespaces is not None:
            plan["namespace"].append(item)
        elif max_size is not None:
            kept.append((math.floor(item.created_at), -parsed.depth, item))
    excess = sum(item.size for _, _, item in kept) - (max_size or 0)
    for _, _, item in sorted(kept):  # of those written within a second, tails go before heads
        if excess <= 0:
            break
        plan["size"].append(item)
        excess -= item.size
    for reason, folder, seconds in (
        ("leftover", names.INCOMING, UPLOAD_SECONDS),
        ("silent_node", names.NODES, SILENT_NODE_SECONDS),
        ("silent_node", names.HOT, SILENT_NODE_SECONDS),
    ):
        plan[reason] += [item for item in records.listed(link, folder).values() if item.created_at < now - seconds]
    return GcPlan({reason: items for reason, items in plan.items() if items})


def apply_gc(link: Link, plan: GcPlan, progress: Callable[[int, int], None]) -> None:
    doomed = [item.name for items in plan.doomed.values() for item in items]
    for done in inventory.delete(link, doomed):
        progress(done, len(doomed))
