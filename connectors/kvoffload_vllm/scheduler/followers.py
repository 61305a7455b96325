"""Lets requests with one stored prefix load it once: the others wait, and then hit the engine's own cache."""

import bisect
import itertools
from collections.abc import Iterator

from vllm.v1.request import RequestStatus

from kvoffload.connector.cost_model import CostModel, LoadPlan
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import RequestState

_LEAST_SHARE = 1 / 8  # of a load whose time is not known, that must be of use to a follower
_NEIGHBOURS = 4  # loads that are considered on each side of a prompt

_Prefix = tuple[tuple[bytes, ...], int]  # the engine's hashes up to a load's end, and a number that breaks ties


class Followers:
    def __init__(self, queue: EngineQueue, model: CostModel, block_tokens: int, *, has_checkpoints: bool) -> None:
        self._queue, self._model = queue, model
        self._block_tokens, self._has_checkpoints = block_tokens, has_checkpoints
        self._offered: dict[RequestState, _Prefix] = {}
        # The same, sorted, so that the loads with the most in common with a prompt lie next to its place.
        self._sorted: list[RequestState] = []

    def note_offer(self, state: RequestState) -> None:
        """The load has started if the engine has parked the request by the time of the next lookup."""
        self.forget(state)
        if way := self._way_of(state):
            hashes = tuple(state.request.block_hashes[: self._queue.hashes_in(way.stop)])
            self._offered[state] = (hashes, id(state))
            bisect.insort(self._sorted, state, key=self._offered.__getitem__)

    def forget(self, state: RequestState) -> None:
        if state in self._offered:
            del self._sorted[self._place_of(self._offered[state])], self._offered[state]

    def has_leader(self, state: RequestState) -> bool:
        """Whether a load under way will give this request blocks, soon enough to wait for."""
        local, leader = state.attempt.local, None
        self.forget(state)
        is_led = self._is_loading(state.leader)
        if self._offered and state.may_follow:
            candidates = itertools.chain([state.leader] if state.leader and is_led else [], self._nearest(state))
            leader = next((it for it in candidates if self._serves(it, state)), None)
        if state.followed_from is not None and local > state.followed_from:
            state.has_followed = True
        elif state.followed_from is not None and not is_led:
            state.may_follow, leader = False, None  # that load failed, or the engine did not cache it
        state.followed_from, state.leader = local if leader else None, leader
        return leader is not None

    def _is_loading(self, state: RequestState | None) -> bool:
        if state not in self._offered:
            return False
        request = state.request
        is_overlapping = state.attempt.overlap and (request.status == RequestStatus.RUNNING or state.attempt.loaded)
        return bool(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS or is_overlapping)

    def _way_of(self, state: RequestState) -> LoadPlan | None:
        """A request that computes its front while its back is read supplies both."""
        return overlap.way if (overlap := state.attempt.overlap) else state.attempt.way

    def _place_of(self, prefix: _Prefix) -> int:
        return bisect.bisect_left(self._sorted, prefix, key=self._offered.__getitem__)

    def _nearest(self, state: RequestState) -> Iterator[RequestState]:
        """Yield the loads under way that have the most in common with this prompt, the best first."""
        prompt = (tuple(state.request.block_hashes), 0)
        while True:
            place = self._place_of(prompt)
            nearby = self._sorted[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
            if not (ended := [it for it in nearby if not self._is_loading(it)]):
                break
            for other in ended:
                self.forget(other)
        yield from sorted(nearby, key=lambda it: -self._queue.common_tokens(it, state))

    def _serves(self, leader: RequestState, follower: RequestState) -> bool:
        if not (way := self._way_of(leader)):
            return False
        start, size = follower.attempt.local * self._block_tokens, self._block_tokens
        stop = min(self._queue.common_tokens(leader, follower), follower.request.num_tokens - 1) // size * size
        if (stop := min(stop, way.stop)) <= start or (self._has_checkpoints and stop < way.stop):
            return False
        loaded_from = leader.attempt.local * size
        if stop < way.stop and follower.leader is not leader:
            if not self._model.can_judge(way):
                is_soon = stop - start >= _LEAST_SHARE * (way.stop - loaded_from)
            else:
                worth = (self._model.computing_seconds(start, stop) or 0.0) + self._queue.slack(follower)
                is_soon = self._model.loading_seconds(way, leader.request.request_id) <= worth
            if not is_soon:
                return False
        # The engine caches a window or a state only where it expects another request to resume.
        if self._has_checkpoints and leader.request.shared_prefix_boundary <= way.stop:
            leader.request.shared_prefix_boundary = way.stop
        return not self._has_checkpoints or bool(leader.request.shared_prefix_boundary == way.stop)
