"""A `Store` for each process of an engine. Workers hold the RAM tier, and the scheduler a mirror of its directory."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future

from kvoffload.client.store import Store
from kvoffload.format.comparison import Finding
from kvoffload.format.header import longest_pack
from kvoffload.keys import Chain, Namespace
from kvoffload.service.audits import Computed
from kvoffload.service.loads import LoadRange
from kvoffload.service.prefetch import Prefetch
from kvoffload.service.saves import SaveRange
from kvoffload.settings import MODES, resolve
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.hosts import Host, write_ranks
from kvoffload.tiers.inventory import TierInventory, local_inventory, shared_inventory
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.measured import Speeds, read_speeds
from kvoffload.tiers.ram.directory import RamChange
from kvoffload.tiers.ram.mirror import Mirror
from kvoffload.tiers.ram.replicas import Follower, Invitation, Leader
from kvoffload.tiers.rates import Sample
from kvoffload.tiers.tier import TIERS, LocalHoldings
from kvoffload.transfer.host import Copy, HostBlocks, Target
from kvoffload.units import MIB


class LookupStore(Store):
    """What a scheduler asks of the tiers. None of it moves blocks."""

    _rank = 0  # whose reads stand for those of all

    def inventories(self) -> Iterator[TierInventory]:
        """Yield what the disk and then the shared tier hold, if they are in use. Each is read when it is asked for."""
        runtime = self._runtime
        if runtime.disk:
            yield local_inventory(runtime.disk.catalog)
        if runtime.shared and runtime.shared.is_up():
            yield shared_inventory(runtime.shared.link)

    def hit_in_ram(self, chain: Chain, start: int = 0) -> int:
        """The hit that every rank is known to hold in RAM, for an engine that has the blocks before `start`."""
        return 0 if self._runtime.refusal(chain) else self._runtime.local.hit_in_ram(chain, start) or 0

    def branch_point(self, chain: Chain) -> int:
        """Right after `probe` has answered: where the chain leaves the stored ones, if that is beyond its hit."""
        return max(self._runtime.probes.branch(chain), LocalHoldings(chain, self._runtime.local.ram).find().branch)

    def probe_shared(self, chain: Chain, on_node: int) -> int | None:
        """As `probe`, given its answer for this node."""
        shared = None if chain.namespace.is_short_lived else self._runtime.shared
        return shared.lookups.probe(chain, on_node) if shared and not self._runtime.refusal(chain) else on_node

    def bytes_by_tier(self, chain: Chain, start: int, stop: int, on_node: int) -> dict[str, int]:
        """What one rank reads to load blocks [start, stop), of which this node has those up to `on_node`."""
        sizes = dict.fromkeys(TIERS, 0)
        for index, part in enumerate(chain.namespace.parts):
            if part.rank == self._rank:
                first = start if part.window is None else max(start, chain.first_read(index, stop))
                in_ram = self._runtime.local.ram.reach(chain, index, first, stop)
                edges = (first, in_ram, max(in_ram, min(on_node, stop)), stop)
                for tier, (low, high) in zip(TIERS, itertools.pairwise(edges), strict=True):
                    sizes[tier] += (high - low) * part.block_bytes
        return sizes

    def trial_bytes(self, namespace: Namespace) -> int:
        """The size of a read that gets a tier's whole rate."""
        pack_bytes = max(longest_pack(part) * part.block_bytes for part in namespace.parts)
        return _trial_packs(self._runtime.depth) * pack_bytes

    def measured_speeds(self, namespace: Namespace) -> Speeds | None:
        """What the last engine of this namespace measured. It reads a file."""
        catalog = self._runtime.catalog
        return read_speeds(catalog.layout).get(namespace.id) if catalog else None

    def note_speeds(self, namespace: Namespace, speeds: Speeds) -> None:
        """Record the measured speeds. They reach the store's folder with the next counts."""
        if housekeeping := self._runtime.housekeeping:
            housekeeping.speeds[namespace.id] = speeds

    def is_about_to_answer(self) -> bool:
        """Whether the disk is still being asked about a chain that was expected a moment ago."""
        return self._runtime.probes.has_young_question()

    def expect(self, chain: Chain) -> threading.Event | None:
        """Start the disk's share of a later `probe`. Return the event of its answer, if there is one to wait for."""
        runtime = self._runtime
        if not (runtime.disk and chain.hashes) or runtime.refusal(chain):
            return None
        return None if runtime.local.hit_in_ram(chain) == len(chain) else runtime.probes.expect(chain)


class SchedulerStore(LookupStore):
    """The store of a process that looks up for its workers, in a mirror of their RAM tiers."""

    other_hosts_mode = "on"

    def __init__(self, arguments: Mapping[str, object]) -> None:
        self.engine_ram_size = resolve(arguments).ram_size  # over all its workers
        self._open(arguments, {"ram_size": 0, "staging_size": MIB})
        self._runtime.local.ram = self._mirror = Mirror(self._runtime.ram.rules)
        self._runtime.probes.pool.start()

    @property
    def mode(self) -> str:
        """The strictest of the engine's hosts."""
        return max(self.settings.mode, self.other_hosts_mode, key=MODES.index)

    @property
    def catalog(self) -> Catalog | None:
        """The disk's, for reading on a thread that may wait."""
        return self._runtime.disk.catalog if self._runtime.disk else None

    def join_hosts(self, namespace: Namespace, ranks: Collection[int], on_change: Callable[[], None]) -> Host | None:
        """Note that this store has only these ranks, so that `probe` with `local` goes by them alone."""
        self._runtime.local.ranks = ranks
        return _open_host(self, namespace, ranks, on_change)

    def note_all_ranks(self, namespace: Namespace) -> None:
        """The engine's ranks all use this store, whatever an earlier engine's did. It may write a file."""
        if self._runtime.catalog:
            write_ranks(self._runtime.catalog, namespace.id, None)

    def apply_changes(self, changes: Iterable[RamChange]) -> None:
        """Take in what `WorkerStore.take_changes` gave, in each worker's order."""
        self._mirror.apply(changes)


class WorkerStore(Store):
    """The store of one rank. Once the constructor, `lead` and `follow` have returned, no call waits or does I/O."""

    def __init__(self, arguments: Mapping[str, object], ram_size: int, *, may_lead: bool = False) -> None:
        """`ram_size` is this rank's share."""
        self._leader: Leader | None = None
        self._follower: Follower | None = None
        self._open(arguments, {"ram_size": ram_size}, shares_ram=may_lead)
        self._runtime.ram.record_changes()
        self._runtime.loads.serves_engine, self._runtime.ram.may_warn = True, False
        self._trial: Load | None = None
        self._runtime.start_threads()

    def lead(self, followers: int) -> Invitation:
        """Pass every load on to this many ranks of the same host, which hold the same KV."""
        self._leader = Leader(self._runtime.ram.arena, followers)
        return self._leader.invitation

    def follow(self, invitation: Invitation) -> None:
        """Take every load from that rank. Raises OSError if it is out of reach."""
        self._follower = Follower(invitation)

    @property
    def is_following(self) -> bool:
        return self._follower is not None

    def find_only(self, ranks: Collection[int]) -> None:
        """From now on, `probe` with `local` goes by these ranks alone."""
        self._runtime.local.ranks = ranks

    def start_probe(self, chain: Chain) -> None:
        """Ask the disk now, for a later `probe`."""
        self._runtime.probes.expect(chain)

    def open_host(self, namespace: Namespace, ranks: Collection[int]) -> Host | None:
        """Return the link to the other hosts, for one worker of a host that has only these ranks."""
        return _open_host(self, namespace, ranks, lambda: None)

    def note_step(self, *, goes_on: bool) -> None:
        """While steps follow each other, writes wait a little and go in groups, which takes less from the engine."""
        if behind := self._runtime.behind:
            behind.queue.note_step(goes_on=goes_on)

    def take_changes(self) -> list[RamChange]:
        return self._runtime.ram.take_changes()

    def take_samples(self) -> list[Sample]:
        samples = self._runtime.loads.samples
        return [samples.popleft() for _ in range(len(samples))]

    def start_prefetch(self, hit: Chain, parts: Collection[int], start: int) -> Prefetch:
        """As `prefetch`, for this rank's parts of a known hit, from block `start` on."""
        return self._runtime.prefetcher.start(hit, parts, start, len)

    def start_trial(self, hit: Chain, part: int, start: int) -> None:
        """Read enough of a hit, from block `start` on, to measure the tier that has it. Nobody waits for that."""
        runtime, spec = self._runtime, hit.namespace.parts[part]
        if self._trial is None or self._trial.poll() is not None:
            start = start if spec.window is None else max(start, hit.first_read(part, len(hit)))
            stop = min(len(hit), start + _trial_packs(runtime.depth) * longest_pack(spec))
            self._trial = runtime.loads.fetch(LoadRange(hit, part, start, stop, 0), runtime.refusal(hit))

    def progress(self, load: Load) -> int:
        """The blocks of a load whose copies have started."""
        return load._handed_over

    def use(self, chain: Chain, hits: int) -> None:
        """As `touch`. Only one rank should count the hit."""
        self._runtime.use(chain, len(chain), hits)

    def retain(self, lease_id: str, chain: Chain, part: int, seconds: float) -> None:
        """Keep this rank's share of the chain in RAM, as far as leases have room. `part` is any of this rank's."""
        self._runtime.ram.retain(lease_id, chain, part, seconds)

    def release(self, lease_id: str, tenant: str | None, *, evicts: bool = False) -> None:
        """End a lease. With `evicts`, its blocks leave RAM, but for those that a pin or another lease keeps."""
        self._runtime.ram.release(tenant, lease_id, evicts=evicts)

    def supersede(self, namespace_id: str) -> None:
        """The engine's weights have moved on, so this namespace's blocks are the first to leave RAM."""
        self._runtime.ram.demote(namespace_id)

    def start_load(self, load_id: object, request: LoadRange, target: Target) -> Load:
        """Ranks that hold the same KV give one `load_id` to this call or to `skip_load`, once each."""
        runtime, leader = self._runtime, self._leader
        if self._follower:
            load = Load(request.start, request.stop, target, self.settings.load_timeout, lambda load: None)
            self._follower.follow(load_id, load)
            return load
        if not leader:
            return runtime.loads.submit(request, target, runtime.refusal(request.chain))

        def tell_followers(load: Load) -> None:
            leader.end(load_id, load._reached, load.shortfall)

        return runtime.loads.submit(
            request, leader.sharing(load_id, target), runtime.refusal(request.chain), tell_followers
        )

    def skip_load(self, load_id: object) -> None:
        if self._follower:
            self._follower.follow(load_id, None)
        elif self._leader:
            self._leader.end(load_id, 0, None)

    def gather(
        self,
        wanted: Sequence[SaveRange],
        fill: Callable[[list[list[HostBlocks]]], Copy],
        is_valid: Callable[[], bool] | None = None,
        spared: Collection[object] = (),
    ) -> list[int]:
        """Save runs with one copy, as `Saves.gather` describes. Return how far there was room for each."""
        if self.mode == "on":
            return self._runtime.saves.gather(wanted, fill, is_valid, spared)
        self._runtime.saves.drops.add("mode")
        return [run.start for run in wanted]

    def close(self, timeout: float = 30.0) -> None:
        super().close(timeout)
        if replica := self._leader or self._follower:
            replica.close()


def _open_host(
    store: Store, namespace: Namespace, ranks: Collection[int], on_change: Callable[[], None]
) -> Host | None:
    catalog = store._runtime.catalog
    return Host(catalog, store.counters, namespace.id, ranks, on_change) if catalog else None


def _trial_packs(depth: int) -> int:
    """Return how many packs a trial read takes: as many as are read at once."""
    return depth or 16


def start_audit(store: Store, chain: Chain, parts: Sequence[Computed]) -> Future[Finding]:
    """Compare the chain's last block, as the engine has just computed it, with the stored one. It does not wait."""
    return store._runtime.audits.start(chain, parts)
