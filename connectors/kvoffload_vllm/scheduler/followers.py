"""Lets requests with one stored prefix load it once: the others wait, and then hit the engine's own cache."""

from vllm.v1.request import RequestStatus

from kvoffload.connector.cost_model import CostModel
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import RequestState

_LEAST_SHARE = 1 / 8  # of a load whose time is not known, that must be of use to a follower


class Followers:
    def __init__(self, queue: EngineQueue, model: CostModel, block_tokens: int, *, has_checkpoints: bool) -> None:
        self._queue, self._model = queue, model
        self._block_tokens, self._has_checkpoints = block_tokens, has_checkpoints
        self._offered: dict[RequestState, None] = {}

    def note_offer(self, state: RequestState) -> None:
        """The load has started if the engine has parked the request by the time of the next lookup."""
        self._offered[state] = None

    def forget(self, state: RequestState) -> None:
        self._offered.pop(state, None)

    def has_leader(self, state: RequestState) -> bool:
        """Whether a load under way will give this request blocks, soon enough to wait for."""
        local, leader = state.attempt.local, None
        if self._offered:
            self._offered = {
                it: None for it in self._offered if it.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            }
            leader = next((it for it in self._offered if state.may_follow and self._serves(it, state)), None)
        if state.followed_from is not None and local > state.followed_from:
            state.has_followed = True
        elif state.followed_from is not None and state.leader not in self._offered:
            state.may_follow, leader = False, None  # that load failed, or the engine did not cache it
        state.followed_from, state.leader = local if leader else None, leader
        return leader is not None

    def _serves(self, leader: RequestState, follower: RequestState) -> bool:
        if not (way := leader.attempt.way):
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
