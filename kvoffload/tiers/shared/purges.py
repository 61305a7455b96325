"""Brings the fleet's purges and controls to this node, and bars what the node cannot vouch for."""

import time
from collections.abc import Callable, Mapping, Sequence

from kvoffload.errors import KVOffloadError
from kvoffload.format.header import Header
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.purging import delete_purged
from kvoffload.tiers.records import Purges, Tombstone
from kvoffload.tiers.shared import controls, names, records, reports
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.node import Node, NodeState
from kvoffload.tiers.shared.tombstones import SharedTombstones

TRUST_SECONDS = 600.0  # for which a node that is cut off goes on serving what it has


class FleetPurges(SharedTombstones):
    def __init__(self, catalog: Catalog, link: Link) -> None:
        super().__init__(link)
        self._catalog, self.node = catalog, Node(catalog, link)
        self.controls = self.node.state().controls
        self.lost: dict[str, Tombstone] = {}  # those that this node knows, and the last listing lacked
        self.loss_noticed_at = 0  # when this process last found that the tier had lost records
        self._trust_ends_at, self._cut_off_at = time.monotonic() + TRUST_SECONDS, time.time_ns()
        self._in_force: tuple[Purges, int, Purges] = (self.summary, 0, self.summary)

    def refresh(self, *, may_stamp: bool = False) -> list[Tombstone]:
        began = time.monotonic()
        new = super().refresh(may_stamp=may_stamp)
        self._trust_ends_at, self._cut_off_at = began + TRUST_SECONDS, 0
        return new

    @property
    def barred_until(self) -> int:
        """The time up to which all KV is in doubt, since this node may have missed a purge. 0 if none is."""
        return max(self._cut_off_at, self.loss_noticed_at)

    def in_force(self) -> Purges:
        """Return what this node may not serve, without I/O. It is the same object until that changes.

        A node that may have missed a purge acts as if everything had been purged: at its start, and again after each
        `TRUST_SECONDS`, until it reaches the tier.
        """
        if (now := time.monotonic()) >= self._trust_ends_at:
            self._cut_off_at, self._trust_ends_at = time.time_ns(), now + TRUST_SECONDS
        summary, barred_until = self.summary, self.barred_until
        if not barred_until:
            return summary
        if (cached := self._in_force)[:2] != (summary, barred_until):
            merged = Purges.of({**self.tombstones, "": Tombstone({}, barred_until)}, self.seen_ahead)
            cached = self._in_force = (summary, barred_until, merged)
        return cached[2]

    def bars(self, header: Header) -> bool:
        """Return whether a local pack may be purged."""
        return self.in_force().cover(header)

    def cover(self, header: Header) -> bool:
        """Return whether a pack is purged for good, by the fleet or by this node."""
        is_doubtful = header.computed_at < self.loss_noticed_at
        return is_doubtful or self.summary.cover(header) or self._catalog.records.tombstones.summary().cover(header)

    def write_tombstones(self, tombstones: Sequence[Tombstone], *, were_served: bool) -> None:
        """Copies tombstones into the local store.

        If this node was serving until it heard of them, its engine may hold purged KV that it loaded after the purge,
        and would save that again under the later date. So here such a purge also counts from now.
        """
        local, now = self._catalog.records.tombstones, time.time_ns()
        held = local.all()
        new = [it for it in tombstones if it.id not in held and it.match]
        local.note_ahead({it.id: self.seen_ahead[it.id] for it in new if it.id in self.seen_ahead})
        for tombstone in new:
            if were_served:
                local.add(Tombstone(tombstone.match, now))
            local.add(tombstone)

    def catch_up(self) -> None:
        """For a command that adds KV: bring the fleet's purges to the store, and refuse plain KV if it encrypts."""
        new = self.refresh_if_due()
        controls.require_key(self.controls, self._catalog.encryption.keyring, self._link.url)
        if new and self._catalog.writable:
            self.write_tombstones(new, were_served=False)

    def sweep(self, take_back: Callable[[list[Entry]], None]) -> list[Entry]:
        return delete_purged(self._catalog, self.tombstones.values(), self.cover, take_back)

    def _list(self, may_stamp: bool) -> list[Tombstone]:
        # The state comes first, since the tier must have all that any process of the store had seen by then.
        link, state, held = self._link, self.node.state(), self._held_elsewhere()
        tier_id = records.read_token(link, names.TIER_ID, may_create=may_stamp)
        has_lost_records = state.tier_id not in (None, tier_id) or reports.is_last_lost(link, state)
        self.controls = controls.latest({**self.controls, **state.controls}, controls.read(link))
        new = super()._list(may_stamp)
        known = {**self.tombstones, **{name: held[name] for name in state.applied & held.keys()}}
        self.lost = {name: it for name, it in known.items() if name not in self.listed and it.id == name}
        if has_lost_records := has_lost_records or bool(self.lost.keys() - state.lost):
            self.loss_noticed_at = time.time_ns()
            link.counters.warn(
                "errors.shared_rolled_back",
                f"the shared tier {link.url} was emptied or rolled back, and may have lost a purge: "
                "this node drops all KV that was computed until now",
            )

        def remember(state: NodeState) -> None:
            state.tier_id, state.lost = tier_id, set(self.lost)
            state.controls = controls.latest(state.controls, self.controls)
            state.reported = None if has_lost_records else state.reported

        try:
            if has_lost_records and self._catalog.writable:
                self._catalog.records.tombstones.add(Tombstone({}, self.loss_noticed_at))
            self.node.edit(remember)
        except (OSError, KVOffloadError) as error:  # what was read holds all the same
            link.counters.warn("errors.purge", f"cannot note the state of the shared tier in the store: {error}")
        return new

    def _held_elsewhere(self) -> Mapping[str, Tombstone]:
        return self._catalog.records.tombstones.all()
