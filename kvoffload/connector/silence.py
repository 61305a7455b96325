"""Warns when an engine goes on computing prompts and none of them could be a hit if it came again."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from kvoffload.client.engine import LookupStore
from kvoffload.keys import Chain

logger = logging.getLogger("kvoffload")

PROMPTS = 8  # in a row, that make a warning
LEAST_TOKENS = 256  # that a prompt has computed. Shorter ones, such as health checks, say nothing.
SETTLE_SECONDS = 2.0  # for a prompt's saves to be found
REST_SECONDS = 600.0  # after a warning, or a check that found KV

_NO_CHECKPOINT = (
    "their attention KV is stored, but the engine gave no recurrent state or sliding window at which a hit could end. "
    "Please report the model and the engine's release"
)
_NOT_KEPT = (
    "their KV is in no tier. The metrics of dropped saves, evictions and bypasses say why, "
    "and `kvoffload doctor` checks the store"
)
_NO_KEYS = "they got no keys, for a reason that an earlier warning and the metric of bypasses give"


@dataclass
class _Prompt:
    chain: Chain | None
    why_no_hit: str | None  # None until the store has answered
    attention_blocks: int | None = None  # on this node, once that has answered


class SilenceWatch:
    """Looks up a few prompts after they were computed. Traffic that merely never repeats is found, and so is quiet."""

    def __init__(self, store: LookupStore, block_tokens: int, now: Callable[[], float] = time.monotonic) -> None:
        self._store, self._block_tokens, self._now = store, block_tokens, now
        self._prompts: list[_Prompt] = []
        self._check_at = self._rests_until = 0.0

    def wants(self, computed_tokens: int) -> bool:
        """Whether a prompt of which the engine computed this many tokens should be passed to `note_computed`."""
        return computed_tokens >= LEAST_TOKENS and len(self._prompts) < PROMPTS and self._now() >= self._rests_until

    def note_computed(self, chain: Chain | None, why_unsaved: str | None = None) -> None:
        """Note a prompt that was free to be saved. `why_unsaved` is a reason that the connector already knows."""
        if chain is None:
            why_unsaved = why_unsaved or _NO_KEYS
        elif not chain:
            why_unsaved = f"they are shorter than this model's block of {self._block_tokens} tokens"
        self._prompts.append(_Prompt(chain, why_unsaved))
        self._check_at = self._now() + SETTLE_SECONDS

    def note_hit(self) -> None:
        self._prompts = []

    def poll(self) -> None:
        """Call it often. It never waits."""
        if len(self._prompts) < PROMPTS or self._now() < self._check_at:
            return
        if not any(map(self._is_found, self._prompts)):
            reasons = Counter(prompt.why_no_hit for prompt in self._prompts)
            if None in reasons:
                return
            logger.warning(
                "kvoffload can serve none of %d prompts that this engine computed in a row: %s.",
                PROMPTS,
                reasons.most_common(1)[0][0],
            )
        self._prompts, self._rests_until = [], self._now() + REST_SECONDS

    def _is_found(self, prompt: _Prompt) -> bool:
        if prompt.why_no_hit or not (chain := prompt.chain):
            return False
        if prompt.attention_blocks is None:
            if (on_node := self._store.probe(chain, local=True)) is None:
                return False
            prompt.attention_blocks = self._store.branch_point(chain)
            if on_node:
                return True
        if (stored := self._store.probe_shared(chain, 0)) == 0:
            prompt.why_no_hit = _NO_CHECKPOINT if prompt.attention_blocks else _NOT_KEPT
        return bool(stored)
