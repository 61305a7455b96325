"""The scheduler's view of ranks whose store it cannot read, as those on other hosts. It asks them through the steps.

What the first host lacks is known without them.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from kvoffload.client.engine import SchedulerStore
from kvoffload.keys import Chain, Namespace
from kvoffload.settings import MODES
from kvoffload.tiers.records import Tombstone
from kvoffload_vllm.messages import Handshake, HostOrders, HostUpdate

_NEWS_LASTS_SECONDS = 0.5
_LONGEST_HOLD_SECONDS = 1.0
_ANSWER_LASTS_SECONDS = 2.0
_FORGET_SECONDS = 60.0


@dataclass
class _Lookup:
    blocks: int  # that no host is known to lack
    branch: int | None = None
    awaited: int = 0  # ranks that have yet to answer
    is_agreed: bool = False
    is_shortened: bool = False  # in this round of answers
    changed_at: float = field(default_factory=time.monotonic)


class OtherHosts:
    def __init__(
        self, store: SchedulerStore, namespace: Namespace, hosts: Sequence[Sequence[int]], wake: Callable[[], None]
    ) -> None:
        """`hosts` has the stored ranks of each."""
        self._store, self._namespace, self._hosts = store, namespace, hosts
        elsewhere = {rank for ranks in hosts for rank in ranks}
        self._rank_count = len(elsewhere)
        store.ranks = frozenset({part.rank for part in namespace.parts} - elsewhere)
        self._host = store.open_host(namespace, store.ranks, wake)
        self._has_checkpoints = any(part.window for part in namespace.parts)
        self._lookups: dict[bytes, _Lookup] = {}
        self._asked: dict[int, _Lookup] = {}
        self._unsent: dict[int, Chain] = {}
        self._numbers = itertools.count()
        self._modes: dict[int, str] = {}
        self._is_introduced = False
        self._heard_at = self._purged_at = -_FORGET_SECONDS

    @staticmethod
    def among(handshakes: Iterable[Handshake], place: str) -> list[list[int]]:
        """The stored ranks of each place but this one."""
        hosts: dict[str, list[int]] = {}
        for handshake in handshakes:
            if handshake.place != place and handshake.rank.saves:
                hosts.setdefault(handshake.place, []).append(handshake.rank.stored)
        return list(hosts.values())

    @property
    def is_current(self) -> bool:
        """An idle engine hears nothing of a purge or an off switch over there, so it must step before it serves."""
        now = time.monotonic()
        is_adopting = self._host and self._host.is_adopting and now < self._purged_at + _LONGEST_HOLD_SECONDS
        return now < self._heard_at + _NEWS_LASTS_SECONDS and not is_adopting

    @property
    def needs_steps(self) -> bool:
        return bool(self._host and self._host.has_changes)

    def probe(self, chain: Chain) -> tuple[int, int] | None:
        """The hit that every rank has in RAM or on disk, and `branch_point`. None while that is not known."""
        key = chain.hashes[-1]
        lookup = self._lookups.get(key)
        if lookup is None or (not lookup.awaited and time.monotonic() > lookup.changed_at + _ANSWER_LASTS_SECONDS):
            lookup = self._lookups[key] = _Lookup(len(chain))
        if not (lookup.is_agreed or lookup.awaited):
            self._ask(lookup, chain.head(lookup.blocks))
        if not lookup.is_agreed:
            return None
        del self._lookups[key]
        return lookup.blocks, lookup.branch or 0

    def take_orders(self) -> HostOrders | None:
        purges, pins = (self._host.take_purges(), self._host.take_pins()) if self._host else ([], None)
        if self._is_introduced and not (self._unsent or purges or pins is not None):
            return None
        questions, self._unsent, self._is_introduced = self._unsent, {}, True
        oldest = time.monotonic() - _FORGET_SECONDS
        self._lookups = {key: it for key, it in self._lookups.items() if it.changed_at > oldest}
        self._asked = {number: it for number, it in self._asked.items() if it.changed_at > oldest}
        return HostOrders(self._namespace, self._hosts, questions, purges, pins)

    def apply(self, news: Iterable[HostUpdate]) -> list[Tombstone]:
        """Return the purges that are new to this host."""
        purges = []
        for rank, answers, mode, its_purges in news:
            for number, blocks in answers.items():
                self._note_answer(number, blocks)
            if mode:
                self._modes[rank] = mode
                self._store.other_hosts_mode = max(self._modes.values(), key=MODES.index)
            purges += self._host.adopt(its_purges) if self._host else its_purges
        if purges:
            self._purged_at = time.monotonic()
        return purges

    def end_step(self) -> None:
        self._heard_at = time.monotonic()

    def close(self) -> None:
        if self._host:
            self._host.close()

    def _ask(self, lookup: _Lookup, chain: Chain) -> None:
        if (here := self._store.probe(chain, local=True)) is None:
            return
        if lookup.branch is None:
            lookup.branch = self._store.branch_point(chain) if self._has_checkpoints else 0
        lookup.blocks, lookup.changed_at, hit = here, time.monotonic(), chain.head(here)
        lookup.is_agreed = not here
        if not lookup.is_agreed:
            number = next(self._numbers)
            lookup.awaited, lookup.is_shortened = self._rank_count, False
            self._asked[number], self._unsent[number] = lookup, replace(hit, tokens=None)

    def _note_answer(self, number: int, blocks: int) -> None:
        if lookup := self._asked.get(number):
            lookup.is_shortened |= blocks < lookup.blocks
            lookup.blocks, lookup.changed_at = min(lookup.blocks, blocks), time.monotonic()
            lookup.awaited -= 1
            if not lookup.awaited:
                del self._asked[number]
                # One host's checkpoint need not be another's, so a shorter hit is put to all of them again.
                lookup.is_agreed = not (lookup.is_shortened and self._has_checkpoints and lookup.blocks)
