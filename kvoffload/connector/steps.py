"""Times an engine's steps, from which the cost model learns how fast it prefills."""

import time
from collections import deque
from collections.abc import Collection

from kvoffload.connector.cost_model import CostModel

DECODE_TOKENS = 8  # a request with drafts has a few in each step


class StepTimer:
    def __init__(self, model: CostModel, most_under_way: int) -> None:
        self._model = model
        # When each step under way was planned, its prompt tokens and their pairs, or None if it computes nothing.
        self._steps: deque[tuple[float, int, float] | None] = deque(maxlen=most_under_way)
        self._ended_at = 0.0
        self.last_seconds = 0.0

    def begin(self, prefills: Collection[tuple[int, int]] | None) -> None:
        """Note a planned step. `prefills` has each prompt's first token and token count, or is None for no work."""
        tokens = sum(count for _, count in prefills or ())
        pairs = sum(count * (start + count / 2) for start, count in prefills or ())
        self._steps.append(None if prefills is None else (time.monotonic(), tokens, pairs))

    def seconds_under_way(self) -> float:
        """Estimate the time until the steps that have been planned are done."""
        if not ((steps := [it for it in self._steps if it]) and (prefill := self._model.prefill.estimate())):
            return 0.0
        seconds = sum(prefill.step + tokens * prefill.token + pairs * prefill.pair for _, tokens, pairs in steps)
        return max(0.0, max(steps[0][0], self._ended_at) + seconds - time.monotonic())

    def end(self) -> None:
        """Time the oldest step under way. Steps may be planned ahead, so each counts from the end of the last."""
        if self._steps and (step := self._steps.popleft()):
            (planned_at, tokens, pairs), now = step, time.monotonic()
            self.last_seconds, self._ended_at = now - max(planned_at, self._ended_at), now
            self._model.prefill.add(tokens, pairs, self.last_seconds)
