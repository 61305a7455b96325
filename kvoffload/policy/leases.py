"""Prefixes that a client has asked the RAM tier to keep for a while."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvoffload.keys import Chain

LEASED_SHARE = 0.5  # of the tier, and of a tenant's share of it
_MOST_LEASES = 4096

_Block = tuple[str, bytes]


@dataclass
class _Lease:
    ends_at: float
    blocks: dict[_Block, int] = field(default_factory=dict)  # with their bytes


class Leases:
    """A lease's id belongs to its tenant, so no client can end another's."""

    def __init__(self) -> None:
        self.version = 0  # changes when a block stops being leased
        self._leases: dict[tuple[str | None, str], _Lease] = {}
        self._holders: Counter[_Block] = Counter()
        self._bytes_by: Counter[str | None] = Counter()  # by tenant, whose salt is in each of its keys

    def retain(self, lease_id: str, chain: Chain, block_bytes: int, ends_at: float, tier: int, share: float) -> int:
        """Add the chain's leading blocks to a lease, as far as there is room, and return how many it has."""
        if (key := (chain.tenant, lease_id)) not in self._leases and len(self._leases) >= _MOST_LEASES:
            return 0
        lease = self._leases.setdefault(key, _Lease(ends_at))
        lease.ends_at = max(lease.ends_at, ends_at)
        own_room = LEASED_SHARE * tier * (share if chain.tenant else 1) - self._bytes_by[chain.tenant]
        room = min(own_room, LEASED_SHARE * tier - self._bytes_by.total())
        for position, block_hash in enumerate(chain.hashes):
            if (block := (chain.namespace.id, block_hash)) not in self._holders:
                if (room := room - block_bytes) < 0:
                    return position
                self._bytes_by[chain.tenant] += block_bytes
            if block not in lease.blocks:
                lease.blocks[block] = block_bytes
                self._holders[block] += 1
        return len(chain)

    def release(self, tenant: str | None, lease_id: str) -> set[_Block]:
        """End a lease. Return its blocks that no other lease has, each as its namespace's id and its hash."""
        freed = set()
        if lease := self._leases.pop((tenant, lease_id), None):
            for block, nbytes in lease.blocks.items():
                self._holders[block] -= 1
                if not self._holders[block]:
                    del self._holders[block]
                    freed.add(block)
                    self._bytes_by[tenant] -= nbytes
            self._bytes_by, self.version = +self._bytes_by, self.version + 1
        return freed

    def expire(self, now: float) -> None:
        for key in [key for key, lease in self._leases.items() if lease.ends_at <= now]:
            self.release(*key)

    def leading(self, namespace_id: str, hashes: Sequence[bytes]) -> int:
        """How many of these blocks are leased in a row."""
        return next((at for at, it in enumerate(hashes) if (namespace_id, it) not in self._holders), len(hashes))
