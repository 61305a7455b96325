"""What an engine's processes hold in place of a `Store`: clients of the node's service.

Unless its docstring says so, no call waits or does I/O. While no service answers, lookups miss and loads fail.
"""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from kvoffload.client.connection import Connection
from kvoffload.client.holding import Holding
from kvoffload.client.loads import Loads, RemotePrefetch
from kvoffload.client.lookups import Lookups
from kvoffload.client.membership import Membership
from kvoffload.client.saves import Fill, Saves
from kvoffload.client.segments import Segments
from kvoffload.format.comparison import Finding
from kvoffload.format.header import longest_pack
from kvoffload.keys import Chain, Lora, Namespace
from kvoffload.service import protocol
from kvoffload.service.audits import Computed
from kvoffload.service.fetch import Priority, trial_packs
from kvoffload.service.loads import LoadRange
from kvoffload.service.saves import SaveRange, blocks_per_save
from kvoffload.settings import MODES, Settings, resolve
from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.hosts import Host, write_ranks
from kvoffload.tiers.inventory import TierInventory
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.measured import Speeds, read_speeds
from kvoffload.tiers.rates import Sample
from kvoffload.tiers.tier import TIERS, Found, LocalHoldings
from kvoffload.transfer.host import Target

_RECEIPT_SECONDS = 0.25
_INVENTORY_SECONDS = 30.0
_MOST_SAMPLES = 64


class EngineId(NamedTuple):
    """Equal for the processes of one engine. Its data-parallel siblings have the same `group`."""

    group: str
    replica: int = 0


class _Parts(NamedTuple):
    lookups: Lookups
    loads: Loads
    saves: Saves
    holding: Holding


class LookupStore:
    """What any process of an engine asks of the tiers. None of it moves blocks."""

    def __init__(self, arguments: Mapping[str, object], engine: EngineId, hello: protocol.Hello | None = None) -> None:
        """Join the service, which waits. Raises as `Store` does."""
        hello = hello or protocol.Hello()
        hello.engine = f"{engine.group}/{engine.replica}"
        self.ranks: frozenset[int] | None = None  # those that lookups go by, if the others answer for themselves
        self.other_hosts_mode = "on"
        self._cost_rank = hello.rank or 0  # whose bytes the cost model counts
        self._attached: tuple[Connection, Namespace] | None = None
        self._branch: tuple[bytes, int] = (b"", 0)
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._landing, self._copying, self._arriving = (ThreadPool(name, 1) for name in ("land", "copy", "arrive"))
        self._membership = Membership(arguments, hello, engine.group, self._equip)

    @property
    def path(self) -> Path | None:
        return self.settings.store

    @property
    def settings(self) -> Settings:
        return self._membership.settings

    @property
    def mode(self) -> str:
        """The strictest of the engine's hosts."""
        return max(self.settings.mode, self.other_hosts_mode, key=MODES.index)

    @property
    def counters(self) -> Counters:
        return self._membership.counters

    @property
    def ram_size(self) -> int:
        """The size of the node's RAM tier, which all its engines and ranks share."""
        return self._membership.state.ram_size

    @property
    def is_up(self) -> bool:
        return self._membership.connection.is_up

    @property
    def barred_until(self) -> int:
        """The time up to which all KV is in doubt, since the node may have missed one of the fleet's purges."""
        return self._membership.state.barred_until

    @property
    def service_address(self) -> str:
        """Equal for the processes of one host and store that are joined to the same service."""
        return self._membership.address

    def rank_ram_size(self, namespace: Namespace) -> int:
        """How much of the RAM tier one rank of a namespace can count on."""
        return self.ram_size // len({part.rank for part in namespace.parts})

    @property
    def service(self) -> protocol.Greeting:
        return self._membership.connection.greeting

    def attach(self, namespace: Namespace) -> None:
        """Say which namespace is in use, so that workers get its memory. A scheduler says it for all its workers."""
        if self._attached != (attached := (connection := self._membership.connection, namespace)):
            self._attached = attached
            connection.send(protocol.Attach(connection.name(namespace)))

    def expect(self, chain: Chain) -> threading.Event | None:
        """Start a later `probe`. Return the event of its answer, if there is one to wait for."""
        if not self._may_ask(chain):
            return None
        self.attach(chain.namespace)
        return self._parts.lookups.expect(chain)

    def probe(self, chain: Chain, *, local: bool = False) -> int | None:
        """The number of leading blocks that are stored, with `local` on this node. None until the answer is in."""
        if not self._may_ask(chain):
            return 0
        if (found := self._parts.lookups.collect(chain, keeps=not local)) is None:
            return None
        self._branch = (chain.hashes[-1], found.branch)
        if not local and (blocks := self.probe_shared(chain, found.blocks)) is not None:
            self._parts.lookups.collect(chain)
            return blocks
        return found.blocks if local else None

    def probe_shared(self, chain: Chain, on_node: int) -> int | None:
        """As `probe`, given its answer for this node."""
        has_more = self.settings.shared and on_node < len(chain) and not chain.namespace.is_short_lived
        found = self._parts.lookups.collect(chain, on_node) if has_more and self._may_ask(chain) else Found(0, 0)
        return None if found is None else max(on_node, found.blocks)

    def lookup(self, chain: Chain, *, local: bool = False) -> int:
        """As `probe`, but it waits for the answer."""
        if not (chain.hashes and self.mode != "off"):
            return 0
        connection = self._membership.connection
        wire = connection.wire(chain)
        return int(connection.ask(lambda number: protocol.WaitingLookup(number, wire, local), None) or 0)

    def is_about_to_answer(self) -> bool:
        """Whether a chain that was expected a moment ago is still being looked up."""
        return self._parts.lookups.has_young_question()

    def branch_point(self, chain: Chain) -> int:
        """Right after `probe` has answered: where the chain leaves the stored ones, if that is beyond its hit."""
        return self._branch[1] if chain.hashes[-1:] == self._branch[:1] else 0

    def hit_in_ram(self, chain: Chain, start: int = 0, *, asks: bool = False) -> int:
        """The hit that RAM held at the last lookup or prefetch, for an engine that has the blocks before `start`.

        If it `asks`, it waits a moment for the service to say what RAM holds now.
        """
        if not (chain.hashes and self.mode != "off" and self.is_up):
            return 0
        if asks:
            self._parts.lookups.ask_now(chain, _RECEIPT_SECONDS)
        return LocalHoldings(chain, self._parts.lookups.ram, start=start).hit(self.ranks)

    def bytes_by_tier(self, chain: Chain, start: int, stop: int, on_node: int) -> dict[str, int]:
        """What one rank reads to load blocks [start, stop), of which this node has those up to `on_node`."""
        sizes = dict.fromkeys(TIERS, 0)
        for index, part in enumerate(chain.namespace.parts):
            if part.rank == self._cost_rank:
                first = start if part.window is None else max(start, chain.first_read(index, stop))
                edge = max(first, min(on_node, stop))
                for tier, low, high in (("disk", first, edge), ("shared", edge, stop)):
                    in_ram = self._parts.lookups.ram.count(chain, index, low, high)
                    sizes["ram"] += in_ram * part.block_bytes
                    sizes[tier] += (high - low - in_ram) * part.block_bytes
        return sizes

    def fetched_bytes(self, namespace: Namespace) -> int:
        """What backward prefetches have brought into RAM for one rank, since the service was joined."""
        blocks = self._parts.lookups.fetched_blocks
        own = ((index, part) for index, part in enumerate(namespace.parts) if part.rank == self._cost_rank)
        return sum(blocks[namespace.id, index] * part.block_bytes for index, part in own)

    def receive(self) -> None:
        """Take in what the service has sent, on the caller's thread."""
        self._membership.connection.receive()

    def trial_bytes(self, namespace: Namespace) -> int:
        """The size of a read that gets a tier's whole rate."""
        pack_bytes = max(longest_pack(part) * part.block_bytes for part in namespace.parts)
        return trial_packs(self._membership.state.pack_depth) * pack_bytes

    def measured_speeds(self, namespace: Namespace) -> Speeds | None:
        """What the last engine of this namespace measured. It reads a file."""
        return read_speeds(Layout(self.path)).get(namespace.id) if self.path else None

    def note_speeds(self, namespace: Namespace, speeds: Speeds) -> None:
        """Record the measured speeds. They reach the store's folder with the next counts."""
        if (connection := self._membership.connection).is_up:
            connection.send(protocol.NoteSpeeds(connection.name(namespace), speeds))

    def inventories(self) -> Iterator[TierInventory]:
        """Yield what the disk and then the shared tier hold, if they are in use. It waits for each."""
        for tier in TIERS[1 if self.settings.disk_size else 2 :]:
            if inventory := self._inventory(tier):
                yield inventory

    def preload(self, namespace: Namespace, ranks: Collection[int]) -> None:
        """Start to fill spare RAM with these ranks' parts of the namespace's pinned and hottest blocks."""
        parts = [index for index, part in enumerate(namespace.parts) if part.rank in ranks]
        connection = self._membership.connection
        connection.send(protocol.Preload(connection.name(namespace), parts))

    def open_host(
        self, namespace: Namespace, ranks: Collection[int], on_change: Callable[[], None] = lambda: None
    ) -> Host | None:
        """Return the link to an engine's other hosts, for one process of a host that has only these ranks."""

        def delete_purged() -> None:
            self._membership.connection.call(protocol.DeletePurged)

        if not self.path:
            return None
        layout, may_write = Layout(self.path), self._membership.may_write
        return Host(layout, self.counters, namespace.id, ranks, on_change, delete_purged if may_write else None)

    def close(self, timeout: float = 30.0) -> None:
        """Leave the service. If that then ends, wait at most this long for its last writes."""
        self._parts.saves.await_landings(timeout)
        self._membership.leave(timeout)
        self._landing.close()
        self._copying.close()
        self._arriving.close()

    @property
    def _parts(self) -> _Parts:
        return self._membership.parts

    def _equip(self, connection: Connection, counters: Counters) -> _Parts:
        segments = Segments(connection)
        if self._attached:
            self._attached = connection, self._attached[1]
            connection.send(protocol.Attach(connection.name(self._attached[1])))
        return _Parts(
            Lookups(connection, counters, lambda: self.ranks),
            Loads(connection, segments, self._copying, self._arriving, counters, self._samples),
            Saves(connection, segments, self._landing, counters),
            Holding(connection),
        )

    def _may_ask(self, chain: Chain) -> bool:
        if not chain.hashes or self.mode == "off":
            return False
        if not (is_up := self.is_up):
            self.counters.add("miss.no_service")
        return is_up

    def _inventory(self, tier: str) -> TierInventory | None:
        connection = self._membership.connection

        def size(namespace: Namespace) -> tuple[int, bool]:
            name = connection.name(namespace)
            found = connection.ask(lambda number: protocol.MeasureNamespace(number, tier, name), _INVENTORY_SECONDS)
            return (found[0], found[1]) if found else (0, False)

        if not (listed := connection.ask(lambda number: protocol.ListNamespaces(number, tier), _INVENTORY_SECONDS)):
            return None
        option, place, namespaces = listed
        return TierInventory(option, place, [Namespace.from_dict(it) for it in namespaces], size)


class SchedulerStore(LookupStore):
    """What a process asks that looks up for all ranks of an engine, and copies for none."""

    def stored_prefixes(self, namespace: Namespace, lora: Lora | None) -> Iterator[list[int]]:
        """Yield the tokens of the prefixes on disk that have no salt or media, the hottest first. It waits."""
        for page in itertools.count() if self.settings.disk_size else ():
            ask = functools.partial(protocol.ListPrefixes, namespace=namespace.id, lora=lora, is_first=page == 0)
            if not (prefixes := self._membership.connection.ask(ask, None)):
                return
            yield from prefixes

    def note_all_ranks(self, namespace: Namespace) -> None:
        """The engine's ranks all use this store, whatever an earlier engine's did. It may write a file."""
        if self.path and self._membership.may_write:
            write_ranks(Layout(self.path), namespace.id, None)


class WorkerStore(LookupStore):
    """What the process of one rank asks of the tiers."""

    def __init__(
        self, arguments: Mapping[str, object], engine: EngineId, rank: int, ram_size: int, *, saves: bool = True
    ) -> None:
        """`rank` is that of its parts. `ram_size` is its share of what the engine brings to a service of its own."""
        staging_size = resolve(arguments).staging_size if saves else 0
        super().__init__(arguments, engine, protocol.Hello(None, rank, saves, True, ram_size, staging_size))
        self._landing.start()  # now, since starting a thread waits for it
        self._copying.start()
        self._arriving.start()

    @property
    def holding(self) -> Holding:
        """Another object once the engine has joined another service."""
        return self._parts.holding

    def run_blocks(self, namespace: Namespace, part: int) -> int:
        """The most blocks that are saved as one piece."""
        settings = self.settings
        return blocks_per_save(namespace.parts[part], settings.disk_size or self.ram_size, settings.staging_size)

    def gather(
        self,
        wanted: Sequence[SaveRange],
        fill: Fill,
        is_valid: Callable[[], bool] | None = None,
        spared: Collection[object] = (),
        *,
        may_shed: bool = True,
    ) -> list[int]:
        """Save runs with one copy, as `Saves.gather` describes. Return how far there was room for each."""
        if self.mode != "on":
            self.counters.add("dropped_saves.mode")
        elif wanted and self.is_up:
            saves, namespace = self._parts.saves, wanted[-1].chain.namespace
            reached = saves.gather(wanted, fill, is_valid, spared, self.ram_size, self.settings.keep_tokens, may_shed)
            if saves.namespace_id != namespace.id:
                self._attached = None
            self.attach(namespace)
            return reached
        return [run.start for run in wanted]

    def start_load(self, request: LoadRange, target: Target) -> Load:
        refusal = "mode" if self.mode == "off" else None if self.is_up else "no_service"
        return self._parts.loads.start(request, target, self.settings.load_timeout, refusal)

    def progress(self, load: Load) -> int:
        """The blocks of a load whose copies have started."""
        return load._handed_over

    def start_prefetch(
        self, hit: Chain, parts: Collection[int], start: int, priority: Priority = Priority.FORWARD
    ) -> RemotePrefetch:
        """Bring these parts of a known hit into RAM, from block `start` on."""
        if not (parts and hit.hashes and self.is_up):
            return RemotePrefetch(None)
        return self._parts.loads.start_prefetch(hit, parts, start, priority)

    def start_trial(self, hit: Chain, part: int, start: int) -> None:
        """Read enough of a hit, from block `start` on, to measure the tier that has it. Nobody waits for that."""
        self.start_prefetch(hit, [part], start, Priority.TRIAL)

    def take_samples(self) -> list[Sample]:
        return [self._samples.popleft() for _ in range(len(self._samples))]

    def start_audit(self, chain: Chain, parts: Sequence[Computed]) -> Future[Finding]:
        """Compare the chain's last block, as the engine has just computed it, with the stored one."""
        return self._parts.saves.start_audit(chain, parts if self.is_up else ())

    def use(self, chain: Chain, hits: int) -> None:
        """Count a use of blocks that the engine's own cache served. Only one rank should count the hit."""
        if chain.hashes and (connection := self._membership.connection).is_up:
            connection.send(protocol.Use(connection.wire(chain), hits))

    def retain(self, hint_id: str, chain: Chain, seconds: float) -> None:
        """Keep the chain in RAM, as far as there is room for such hints."""
        if chain.hashes and (connection := self._membership.connection).is_up:
            connection.send(protocol.Retain(hint_id, connection.wire(chain), min(seconds, 1e9)))

    def release(self, hint_id: str, tenant: str | None, *, evicts: bool = False) -> None:
        """End a `retain`. With `evicts`, its blocks leave RAM, but for those that a pin or another hint keeps."""
        self._membership.connection.send(protocol.EndRetain(hint_id, tenant, evicts))

    def supersede(self, namespace_id: str) -> None:
        """The engine's weights have moved on, so this namespace's blocks are the first to leave RAM."""
        self._membership.connection.send(protocol.Supersede(namespace_id))

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until this rank's saves are written and indexed, as `Store.flush` does."""
        connection = self._membership.connection
        self._membership.send_counts(connection)
        has_landed = self._parts.saves.await_landings(timeout)
        return has_landed and bool(connection.ask(lambda number: protocol.Flush(number, timeout), None))
