"""The engine's work as the cost model needs it: how long steps take, and how long a request would queue anyway."""

import bisect
import itertools
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.v1.request import RequestStatus

from kvoffload.connector.cost_model import CostModel
from kvoffload.connector.request import Phase
from kvoffload.connector.steps import DECODE_TOKENS, StepTimer
from kvoffload_vllm import versions
from kvoffload_vllm.scheduler.request_state import RequestState

_MOST_EXAMINED, _MOST_WAITING = 1024, 32


class EngineQueue:
    def __init__(self, config: Any, manager: Any, requests: Mapping[str, RequestState], model: CostModel) -> None:
        """`requests` are in the order of their arrival."""
        self._manager, self._requests, self._model = manager, requests, model
        self._shares = bool(config.cache_config.enable_prefix_caching)
        self._unstarted: dict[RequestState, int] = {}
        self._unstarted_tokens = self._prefilling_tokens = 0
        self._may_run: OrderedDict[str, Any] = OrderedDict()  # all running requests, and some that are not
        self.steps = StepTimer(model, config.parallel_config.pipeline_parallel_size + 2)

    def add(self, state: RequestState) -> None:
        state.tokens_ahead = self._unstarted_tokens + self._prefilling_tokens
        self._unstarted[state] = state.request.num_tokens
        self._unstarted_tokens += self._unstarted[state]

    def remove(self, state: RequestState) -> None:
        """Take out a request that has started to run, or has ended."""
        self._unstarted_tokens -= self._unstarted.pop(state, 0)
        if state.request.status != RequestStatus.RUNNING:
            self._may_run.pop(state.request.request_id, None)

    def note_allocation(self, request: Any) -> None:
        """The engine has given a request blocks, as it does each time before it lets one run."""
        self._may_run[request.request_id] = request

    def begin_step(self, scheduled: Mapping[str, int]) -> None:
        prefills, self._prefilling_tokens = [], 0
        for request_id, count in scheduled.items():
            if count > DECODE_TOKENS:
                request = self._requests[request_id].request
                prefills.append((request.num_computed_tokens, count))
                self._prefilling_tokens += max(0, request.num_tokens - request.num_computed_tokens)
        self.steps.begin(prefills if scheduled else None)
        if not scheduled:  # a new fit takes most of a millisecond, which no lookup should wait for
            self._model.prefill.estimate()

    def is_stepping(self) -> bool:
        while self._may_run and next(iter(self._may_run.values())).status != RequestStatus.RUNNING:
            self._may_run.popitem(last=False)
        return bool(self._may_run)

    def slack(self, state: RequestState) -> float:
        """Seconds that a request can wait at no cost: it would without a cache, and the engine has other work."""
        if not (state.tokens_ahead and (prefill := self._model.prefill.estimate())):
            return 0.0
        each = prefill.seconds(0, state.request.num_tokens) / state.request.num_tokens
        due_in = state.tokens_ahead * each - (time.monotonic() - state.arrived_at)
        work, waiting = 0.0, 0
        for other in self._examined():
            if work >= due_in or waiting >= _MOST_WAITING:
                break
            if other is state or other.phase is Phase.WAITING:
                continue
            if not (start := other.request.num_computed_tokens):
                start = max(self.shared_tokens(other), self.common_tokens(other, state), other.tokens_in_ram)
                waiting += 1
            overlap = other.attempt.overlap  # whose back is no work for the engine
            work += prefill.seconds(start, min(other.request.num_tokens, overlap.meets_at if overlap else sys.maxsize))
        return max(0.0, min(due_in, work))

    def shared_tokens(self, state: RequestState) -> int:
        """The leading tokens of a waiting request that the engine's own cache has, or will have by its turn."""
        if state.shared_tokens is None:
            earlier = itertools.takewhile(lambda other: other is not state, self._unstarted)
            common = [self.common_tokens(state, other) for other in itertools.islice(earlier, _MOST_WAITING)]
            state.shared_tokens = max([versions.cached_tokens(self._manager, state.request), *common])
        return state.shared_tokens

    def common_tokens(self, one: RequestState, other: RequestState) -> int:
        """How far the engine's own cache could serve one request with the other's blocks."""
        ours, theirs = one.request.block_hashes, other.request.block_hashes
        if not self._shares or ours[:1] != theirs[:1]:
            return 0
        blocks = bisect.bisect(range(min(len(ours), len(theirs))), False, key=lambda at: ours[at] != theirs[at])
        return int(blocks * self._manager.block_pool.hash_block_size)

    def hashes_in(self, tokens: int) -> int:
        """How many of the engine's block hashes cover this many leading tokens."""
        return int(tokens // self._manager.block_pool.hash_block_size)

    def _examined(self) -> Iterator[RequestState]:
        return itertools.islice(self._requests.values(), _MOST_EXAMINED)
