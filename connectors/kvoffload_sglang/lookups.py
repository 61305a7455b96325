"""Takes queued requests from their arrival to the choice of a load.

SGLang gives a load its pages as soon as the lookup is answered. So in a long queue only the first hits are answered,
and the next ones are brought into RAM meanwhile.
"""

import functools
import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.choosing import Choice, Hit, choose_load, may_await_lookup, trial_start
from kvoffload.connector.cost_model import CostModel
from kvoffload.connector.request import Phase
from kvoffload.connector.stats import StatsTap
from kvoffload.service.unused import RAM_SHARE
from kvoffload_sglang.attempt import Attempt

if TYPE_CHECKING:
    from kvoffload_sglang.auditing import Auditing
    from kvoffload_sglang.late_copies import LateCopies

_STANDSTILL_SECONDS = 0.25
POOL_SHARE = 0.25  # of the engine's tokens, that requests which have not started may hold for their loads
# The index answers within this, and a request that has to be asked again loses a whole step.
FIRST_ANSWER_SECONDS = 0.002
_ABOUT_TO_LOAD = (Phase.OFFERED, Phase.LOADING)


class _Queued:
    """The requests that one pass over the queue has left behind."""

    def __init__(self, model: CostModel) -> None:
        self._model, self._seconds = model, 0.0
        self.uncounted: list[Attempt] = []

    def slack(self) -> float:
        """Estimate the seconds that the next request queues anyway, behind those that only wait for their turn."""
        while self.uncounted:
            if (other := self.uncounted.pop()).phase in (Phase.QUEUED, Phase.LOADED, Phase.NO_LOAD):
                has_loaded = other.phase is Phase.LOADED
                start = other.stop * other.chain.namespace.block_tokens if other.chain and has_loaded else 0
                self._seconds += self._model.computing_seconds(max(start, other.start), other.tokens) or 0.0
        return self._seconds


class Lookups:
    def __init__(
        self,
        store: WorkerStore,
        model: CostModel,
        auditing: "Auditing",
        late_copies: "LateCopies",
        tap: StatsTap,
        parts: list[int],
        pool_tokens: int,
    ) -> None:
        """`parts` are those that this rank reads itself."""
        self._store, self._model, self._auditing, self._tap, self._parts = store, model, auditing, tap, parts
        self._late_copies = late_copies
        self._most_tokens = POOL_SHARE * pool_tokens
        self._queue: dict[object, Attempt] = {}  # that have not started, in the order of their arrival
        self._probing: list[Attempt] = []
        self._newest_answer: functools.partial[bool] | None = None
        self._has_unanswered = False
        self._moved_at = 0.0
        self.is_stepping = False

    @property
    def has_work(self) -> bool:
        return bool(self._probing)

    def add(self, attempt: Attempt) -> None:
        self._queue[attempt.handle] = attempt
        if attempt.chain is not None:
            self._probing.append(attempt)
            if answered := self._store.expect(attempt.wanted):
                self._newest_answer = functools.partial(answered.wait, FIRST_ANSWER_SECONDS)

    def await_answer(self, attempt: Attempt) -> None:
        """Create the attempt's `answer`. SGLang holds the request back until that is done."""
        attempt.begin_lookup()
        attempt.answer, self._has_unanswered = Future(), True

    def remove(self, handle: object) -> None:
        """Forget a request that has started or gone, and run the cost model's trial if its choice asked for one."""
        if (attempt := self._queue.pop(handle, None)) is None:
            return
        self._answer(attempt, 0)
        if attempt.prefetch:
            attempt.prefetch.cancel()
        if attempt.choice and attempt.hit:
            if attempt.choice.measures_prefill:
                self._model.note_prefill_trial()
            if attempt.choice.declined and self._parts:
                start = trial_start(self._store, self._model, attempt.hit, attempt.choice.declined)
                if start is not None:
                    self._store.start_trial(attempt.hit.chain, self._parts[0], start)

    def poll(self) -> None:
        if self._newest_answer and self._has_unanswered:
            self._newest_answer()
        self._newest_answer = None
        self._probing = [attempt for attempt in self._probing if not self._probe(attempt)]
        if self.is_stepping or not self._has_unanswered:
            self._moved_at = time.monotonic()
        if self._has_unanswered:
            self._answer_in_order()

    def answer_all(self) -> None:
        """Answer every open lookup with a miss."""
        for attempt in self._queue.values():
            self._answer(attempt, 0)

    def slack(self, attempt: Attempt) -> float:
        ahead = _Queued(self._model)
        ahead.uncounted += itertools.takewhile(lambda other: other is not attempt, self._queue.values())
        return ahead.slack()

    def _probe(self, attempt: Attempt) -> bool:
        """Ask the store how much of the attempt's chain it has. Return whether it has answered."""
        chain = attempt.wanted
        if attempt.on_node is None and (on_node := self._store.probe(chain, local=True)) is not None:
            attempt.on_node = attempt.saved_to = on_node
            if any(part.window for part in chain.namespace.parts):
                attempt.saved_to = max(on_node, self._store.branch_point(chain))
        if attempt.on_node is not None:
            attempt.stored = self._store.probe_shared(chain, attempt.on_node) if attempt.is_awaited else attempt.on_node
        return attempt.stored is not None

    def _answer_in_order(self) -> None:
        """Answer lookups by arrival, while their loads fit the pool's share. Requests with one hit share a load."""
        self._has_unanswered, tokens, pinned, prefetched = False, 0, 0, 0
        # SGLang locks the engine's own hit of a request that waits, which may be what an earlier one lacks to start.
        may_wait = self._parts and time.monotonic() < self._moved_at + _STANDSTILL_SECONDS
        loads: dict[bytes, Attempt] = {}  # by the last block of their hits
        ahead = _Queued(self._model)
        for attempt in list(self._queue.values()):
            if attempt.is_gone:  # however it went, it must not hold up the others
                self.remove(attempt.handle)
                continue
            if (hit := attempt.hit or self._hit_of(attempt, ahead.slack)) and attempt.is_awaited:
                leader = loads.get(hit.chain.hashes[-1])
                if leader and leader.phase is Phase.LOADED and leader.stop == len(hit.chain):
                    attempt.is_hit = True  # SGLang matches each request again as it starts
                    self._answer(attempt, 0)
                elif leader and leader.phase in _ABOUT_TO_LOAD:
                    attempt.move_to(Phase.WAITING)
                elif may_wait and attempt.may_wait and self._lacks_room(attempt, tokens, pinned):
                    attempt.move_to(Phase.WAITING)
                    prefetched, pinned = self._prefetch(attempt, hit, prefetched), pinned + attempt.start
                    tokens = int(self._most_tokens) + 1  # so that no later one overtakes it
                else:
                    self._choose(attempt, hit, ahead.slack)
            if hit and attempt.phase in (*_ABOUT_TO_LOAD, Phase.LOADED):
                tokens += attempt.stop * hit.chain.namespace.block_tokens - attempt.start
                self._moved_at = time.monotonic() if attempt.phase in _ABOUT_TO_LOAD else self._moved_at
                loads.setdefault(hit.chain.hashes[-1], attempt)
            self._has_unanswered |= attempt.is_awaited
            ahead.uncounted.append(attempt)

    def _lacks_room(self, attempt: Attempt, loaded: int, pinned: int) -> bool:
        """Return whether a load must wait, as earlier ones hold `loaded` tokens and waiting hits lock `pinned`."""
        is_over = loaded and loaded + attempt.tokens - attempt.start > self._most_tokens
        return bool(is_over) and pinned + attempt.start <= self._most_tokens

    def _hit_of(self, attempt: Attempt, slack: Callable[[], float]) -> Hit | None:
        """Return the attempt's hit beyond the engine's own, or None while there is none. A miss is answered here."""
        if attempt.chain is None or not attempt.is_awaited:
            return None
        size, stored = attempt.chain.namespace.block_tokens, attempt.stored
        if stored is None:
            tokens, waited = range(attempt.start, attempt.loadable * size), time.monotonic() - attempt.arrived_at
            if may_await_lookup(self._store, self._model, tokens, waited, slack):
                return None
            stored = attempt.on_node or self._store.hit_in_ram(attempt.wanted)
            attempt.miss_reason = None if stored * size > attempt.start else "miss.slow_lookup"
        self._tap.observe("lookup", time.monotonic() - attempt.arrived_at)
        if stored * size <= attempt.start:
            self._answer(attempt, 0)
            return None
        on_node = stored if attempt.on_node is None else attempt.on_node
        attempt.hit = Hit(attempt.chain.head(stored), attempt.start // size, on_node)
        return attempt.hit

    def _prefetch(self, attempt: Attempt, hit: Hit, nbytes: int) -> int:
        """Start bringing a waiting hit into RAM if it fits beside `nbytes` of earlier ones. Return the new total."""
        if nbytes <= (most := RAM_SHARE * self._store.rank_ram_size(hit.chain.namespace)):
            attempt.hit_bytes = attempt.hit_bytes or sum(hit.way(self._store, len(hit.chain)).nbytes.values())
            nbytes += attempt.hit_bytes
            if nbytes <= most and not attempt.prefetch:
                chain = hit.chain if self._store.mode == "on" else hit.chain.head(hit.on_node)
                attempt.prefetched_bytes = {**hit.way(self._store, max(hit.local, len(chain))).nbytes, "ram": 0}
                attempt.prefetch = self._store.start_prefetch(chain, self._parts, hit.local)
        return nbytes

    def _choose(self, attempt: Attempt, hit: Hit, slack: Callable[[], float]) -> None:
        if attempt.choice is None:
            attempt.choice = (
                choose_load(
                    self._store,
                    self._model,
                    hit,
                    slack,
                    is_stepping=self.is_stepping,
                    job=attempt,
                    only_ram=attempt.was_late,
                )
                if self._parts
                else Choice(hit.way(self._store, len(hit.chain)))  # it takes what its leader reads
            )
        stop = attempt.choice.way.stop // hit.chain.namespace.block_tokens if attempt.choice.way else 0
        if stop and not self._late_copies.is_ready_for(hit.chain.head(stop), hit.local):
            attempt.move_to(Phase.WAITING)
        elif not stop or self._auditing.consider(attempt, hit, stop):
            self._answer(attempt, stop)

    def _answer(self, attempt: Attempt, stop: int) -> None:
        if attempt.is_awaited and attempt.answer:
            attempt.stop = stop
            attempt.answer.set_result(attempt)
            attempt.move_to(Phase.OFFERED if stop else Phase.NO_LOAD)
