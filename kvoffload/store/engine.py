"""A `Store` for each process of an engine. Workers hold the RAM tier, and the scheduler a mirror of its directory."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from kvoffload.keys import Chain
from kvoffload.store.api import Store
from kvoffload.store.loads import Load
from kvoffload.store.pipeline.loads import Request
from kvoffload.store.pipeline.saves import Wanted
from kvoffload.store.ram.directory import RamChange
from kvoffload.store.ram.mirror import Mirror
from kvoffload.store.ram.replicas import Follower, Invitation, Leader
from kvoffload.transfer.host import Copy, HostBlocks, Target
from kvoffload.units import MIB


class SchedulerStore(Store):
    """It looks up and moves no blocks."""

    def __init__(self, arguments: Mapping[str, object]) -> None:
        self._open(arguments, {"ram_size": 0, "staging_size": MIB})
        self._runtime.local.ram = self._mirror = Mirror(self._runtime.ram.rules)
        self._runtime.probes.pool.start()

    def apply_changes(self, changes: Iterable[RamChange]) -> None:
        """Take in what `WorkerStore.take_changes` gave, in each worker's order."""
        self._mirror.apply(changes)

    def hit_in_ram(self, chain: Chain) -> int:
        """The leading blocks that every rank is known to hold in RAM."""
        return 0 if self._runtime.refusal(chain) else self._runtime.local.hit_in_ram(chain) or 0

    def is_about_to_answer(self) -> bool:
        """Whether the disk is still being asked about a chain that was expected a moment ago."""
        return self._runtime.probes.has_young_question()

    def expect(self, chain: Chain) -> threading.Event | None:
        """Start the disk's share of a later `probe`. Return the event of its answer, if there is one to wait for."""
        runtime = self._runtime
        if not (runtime.disk and chain.hashes) or runtime.refusal(chain):
            return None
        return None if runtime.local.hit_in_ram(chain) == len(chain) else runtime.probes.expect(chain)


class WorkerStore(Store):
    """None of its own calls waits or does I/O, once the constructor, `lead` and `follow` have returned."""

    def __init__(self, arguments: Mapping[str, object], ram_size: int, *, may_lead: bool = False) -> None:
        """`ram_size` is this rank's share."""
        self._leader: Leader | None = None
        self._follower: Follower | None = None
        self._open(arguments, {"ram_size": ram_size}, shares_ram=may_lead)
        self._runtime.ram.record_changes()
        self._runtime.loads.serves_engine = True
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

    def note_step(self, *, goes_on: bool) -> None:
        """While steps follow each other, writes wait a little and go in groups, which takes less from the engine."""
        if behind := self._runtime.behind:
            behind.queue.note_step(goes_on=goes_on)

    def take_changes(self) -> list[RamChange]:
        return self._runtime.ram.take_changes()

    def use(self, chain: Chain, hits: int) -> None:
        """As `touch`. Only one rank should count the hit."""
        self._runtime.use(chain, len(chain), hits)

    def start_load(self, load_id: object, request: Request, target: Target) -> Load:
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
        wanted: Sequence[Wanted],
        fill: Callable[[list[list[HostBlocks]]], Copy],
        is_valid: Callable[[], bool] | None = None,
    ) -> list[int]:
        """Save runs with one copy, as `Saves.gather` describes. Return how far there was room for each."""
        if self.mode == "on":
            return self._runtime.saves.gather(wanted, fill, is_valid)
        self._runtime.saves.drops.add("mode")
        return [run.start for run in wanted]

    def close(self, timeout: float = 30.0) -> None:
        super().close(timeout)
        if replica := self._leader or self._follower:
            replica.close()
