"""One worker's saves: the empty slots that it holds ahead of its steps, and the blocks that it has put into them."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from kvoffload.format.header import PACK_BYTES, longest_pack
from kvoffload.keys import Chain, Namespace
from kvoffload.service import protocol
from kvoffload.service.core import Core
from kvoffload.service.protocol import ProtocolError
from kvoffload.service.server.session import Session
from kvoffload.tiers.ram.arena import Pool, slots_by_pool
from kvoffload.tiers.ram.directory import PendingCopy
from kvoffload.tiers.ram.slots import SlotRun, SlotSet
from kvoffload.tiers.records import Source
from kvoffload.transfer.host import ScatteredBlocks

_SHARES_UNLANDED = 4  # a worker whose copies do not end gets no more slots beyond this many times its share
_WINDOW_SECONDS = 30.0
_EAGER_SECONDS = 1.0  # after a save, for which a worker that is short of slots is refilled as soon as possible


class _Packs(NamedTuple):
    """Consecutive packs of a chain. The tiers and their policies take them as one save."""

    chain: Chain
    part: int
    owner: int
    packs: list[ScatteredBlocks]

    @property
    def blocks(self) -> ScatteredBlocks:
        return ScatteredBlocks([piece for pack in self.packs for piece in pack.pieces])

    def is_followed_by(self, chain: Chain, run: protocol.SavedRun) -> bool:
        return chain is self.chain and (run.part, run.owner, run.start) == (self.part, self.owner, self.packs[-1].stop)


class WorkerSaves:
    def __init__(self, core: Core, session: Session) -> None:
        self._core, self._session = core, session
        self.share = 0  # the bytes of empty slots that it should hold
        self._largest_steps, self._window_ends_at = [0, 0], 0.0  # bytes, in the window before and in this one
        self._lacked_slots = False  # in its last save
        self._held: dict[Pool, SlotSet] = {}
        self._unlanded: dict[int, tuple[PendingCopy, list[_Packs]]] = {}
        self._unlanded_bytes = 0
        self._saved_at, self._may_shed, self._spared = -_EAGER_SECONDS, False, frozenset[int]()
        self._wanted: dict[Pool, int] = {}  # slots, as of this namespace and share
        self._planned_for: tuple[Namespace | None, int] = (None, 0)
        self._is_short = False

    @property
    def largest_step(self) -> int:
        """The most bytes that it has lately wanted to save at once."""
        return max(self._largest_steps)

    def forget_old_steps(self) -> None:
        """Or one burst would keep a part of the tier empty for good."""
        if (now := time.monotonic()) >= self._window_ends_at:
            self._largest_steps, self._window_ends_at = [self._largest_steps[1], 0], now + _WINDOW_SECONDS

    @property
    def held_bytes(self) -> int:
        """The bytes of its empty slots, or of its share if that is more, and of the copies that have not landed."""
        empty = sum(pool.block_bytes * held.count for pool, held in self._held.items())
        return max(self.share, empty) + self._unlanded_bytes

    @property
    def is_eager(self) -> bool:
        return self._is_short and time.monotonic() < self._saved_at + _EAGER_SECONDS

    def holds_slots_of(self, segment: int) -> bool:
        return any(held.has_segment(segment) for held in self._held.values())

    def save(self, message: protocol.Save) -> None:
        core, session = self._core, self._session
        self._largest_steps[1], self._saved_at = max(self._largest_steps[1], message.wanted_bytes), time.monotonic()
        self._may_shed, self._spared = message.may_shed, frozenset(message.spared)
        if message.number in self._unlanded:
            raise ProtocolError("a save has another's number")
        chains, saved = [session.chain(wire) for wire in message.chains], list[_Packs]()
        # Entered first, so that slots which a bad message has named stay leased like all the others.
        self._unlanded[message.number] = pending, _ = PendingCopy(session.hello.engine), saved
        unlanded_before = self._unlanded_bytes
        for run in message.runs:
            pack, chain = self._claim(chains, run), chains[run.chain]
            if saved and saved[-1].is_followed_by(chain, run):
                saved[-1].packs.append(pack)
            else:
                saved.append(_Packs(chain, run.part, run.owner, [pack]))
            self._unlanded_bytes += pack.nbytes
        self._lacked_slots = self._unlanded_bytes - unlanded_before < message.wanted_bytes
        if message.has_landed:
            pending.end(has_failed=False)
        for it in saved if core.settings.mode == "on" else ():
            core.ram.add(it.chain, it.part, it.blocks, Source.of_chain(it.chain), pending, is_new=True)
        if message.has_landed:
            self.land(protocol.Landed(message.number, is_valid=True))

    def land(self, message: protocol.Landed) -> None:
        if message.number not in self._unlanded:
            raise ProtocolError("a copy has landed that was never started")
        core, (pending, saved) = self._core, self._unlanded.pop(message.number)
        pending.end(has_failed=not message.is_valid)
        for chain, part, owner, packs in saved:
            start, stop = packs[0].start, packs[-1].stop
            self._unlanded_bytes -= (stop - start) * packs[0].block_bytes
            if not message.is_valid:
                core.ram.find(chain, part, start, stop)  # which drops them
            elif core.settings.mode != "on":
                core.saves.drops.add("mode")
            elif self._session.hello.uses_disk or not core.disk:
                core.saves.pass_on(chain, part, packs, is_new=True, owner=owner)

    def take(self, pool: Pool, runs: Iterable[SlotRun], start: int) -> ScatteredBlocks:
        """Make slots that the worker held the memory of blocks from `start` on."""
        taken: list[SlotRun] = []
        for run in runs:
            if pool not in self._held or not self._held[pool].remove(run):
                for earlier in taken:
                    self._held[pool].add(earlier)
                raise ProtocolError("slots were named that the worker does not hold")
            taken.append(run)
        return self._core.ram.arena.blocks_in(taken, start)

    def give_back(self, message: protocol.GiveBack) -> None:
        for run in message.slots:
            if not any(held.remove(run) for held in self._held.values()):
                raise ProtocolError("slots were given back that the worker does not hold")
            self._core.ram.arena.give_back([run])
        self._held = {pool: held for pool, held in self._held.items() if held.count}

    def refill(self, most_staging: int) -> None:
        """Top up the worker's empty slots to its share, as far as staging allows."""
        session, granted = self._session, list[SlotRun]()
        if self._planned_for != (session.namespace, self.share):
            self._plan()
        self._is_short = False
        if session.channel.is_mute or self._unlanded_bytes > _SHARES_UNLANDED * self.share:
            return
        for pool, wanted in self._wanted.items():
            held = self._held.setdefault(pool, SlotSet())
            # Small refills would cost a message for each save, and leave no neighbouring slots.
            least = 1 if self._lacked_slots else min(PACK_BYTES, max(1, wanted * pool.block_bytes // 8))
            if (wanted - held.count) * pool.block_bytes >= least:
                try:
                    for run in self._more_slots(pool, wanted, held.count, most_staging):
                        held.add(run)
                        granted.append(run)
                except OSError as error:
                    self._core.counters.warn("errors.service", f"no memory could be mapped: {error}")
                self._is_short |= held.count < wanted
        if granted and session.namespace:
            segments = {self._core.ram.arena.segments[run.segment] for run in granted}
            session.send_with_segments(protocol.EmptySlots(session.namespace.id, granted), segments)

    def fail_unlanded(self) -> None:
        for pending, saved in self._unlanded.values():
            pending.end(has_failed=True)
            for chain, part, _, packs in saved:
                self._core.ram.find(chain, part, packs[0].start, packs[-1].stop)

    def release_all(self) -> None:
        """No copy of the worker's can be under way any more."""
        self._unlanded.clear()
        for held in self._held.values():
            self._core.ram.arena.give_back(held.take(held.count))

    def _plan(self) -> None:
        session = self._session
        namespace, share = self._planned_for = session.namespace, self.share
        before = self._wanted
        if namespace and share:
            self._wanted = slots_by_pool(namespace, session.hello.rank, share)
        for pool, wanted in self._wanted.items():
            if wanted < before.get(pool, 0):
                session.send(protocol.TooManySlots(pool, wanted))

    def _more_slots(self, pool: Pool, wanted: int, held: int, most_staging: int) -> list[SlotRun]:
        ram = self._core.ram
        while (room := ram.staging_room(most_staging) // pool.block_bytes) + held < (wanted + 1) // 2:
            if not self._core.saves.make_room(may_shed=self._may_shed, spared=self._spared):
                break
        if wanted == 1:  # with one block the worker can go on, however large that is beside its share
            return ram.take_slots(pool, 1, ram.staging_size) or []
        count = min(wanted - held, room)
        while count > 0:
            if runs := ram.take_slots(pool, count, most_staging):
                return runs
            count = count // 2 if 2 * held < wanted else 0  # the rest may be on its way from another pool
        return []

    def _claim(self, chains: list[Chain], run: protocol.SavedRun) -> ScatteredBlocks:
        if run.chain >= len(chains) or run.part >= len((chain := chains[run.chain]).namespace.parts):
            raise ProtocolError("a save names a chain or a part that is not there")
        count = sum(slots.stop - slots.start for slots in run.slots)
        if run.start + count > len(chain) or count > longest_pack(chain.namespace.parts[run.part]):
            raise ProtocolError("a save goes beyond its chain or its pack")
        return self.take(Pool.of(chain.namespace, run.part), run.slots, run.start)
