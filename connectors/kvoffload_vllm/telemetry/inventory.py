"""The stored prefixes that routers have not heard of, the hottest first, as requests with the engine's own hashes.

Those hashes come from token ids, which the store has only with `keep_tokens`, and never of salted prompts.
"""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request

from kvoffload.client.engine import SchedulerStore
from kvoffload.keys import Chain, Lora, Namespace
from kvoffload_vllm import versions

TOKENS_PER_SECOND = 100_000  # which bounds the events, and the hashing beside the scheduler's thread
_MOST_ADAPTERS = 1024


class Inventory:
    """Lists the prefixes that were stored before the start. Only `note_request` is for the engine's thread."""

    def __init__(self, config: Any, manager: Any, namespace: Namespace, store: SchedulerStore) -> None:
        self._config, self._namespace, self._store = config, namespace, store
        self._hash_tokens = manager.block_pool.hash_block_size
        # An adapter's hashes cover its path, and its events its id, which only a request tells.
        self._adapters: dict[Lora, Any] = {}
        self._unlisted: deque[Lora | None] = deque()
        self._prefixes: Iterator[tuple[Any, Chain]] = iter(())
        self._next_at = 0.0

    @property
    def may_list(self) -> bool:
        return self._store.mode != "off"

    def note_request(self, request: Any, chain: Chain) -> None:
        if chain.lora and chain.lora not in self._adapters and len(self._adapters) < _MOST_ADAPTERS:
            self._adapters[chain.lora] = request.lora_request
            self._unlisted.append(chain.lora)

    def begin(self) -> None:
        """List everything, from the start."""
        self._unlisted, self._prefixes = deque([None, *self._adapters]), iter(())

    def due(self) -> Iterator[tuple[Any, Chain]]:
        """Yield as many stored prefixes as the rate of announcing allows now."""
        self._next_at = max(self._next_at, (now := time.monotonic()) - 0.1)
        while self._next_at <= now:
            if prefix := next(self._prefixes, None):
                self._next_at += prefix[0].num_tokens / TOKENS_PER_SECOND
                yield prefix
            elif self._unlisted:
                self._prefixes = self._list(self._unlisted.popleft())
            else:
                return

    def _list(self, lora: Lora | None) -> Iterator[tuple[Any, Chain]]:
        hasher, lookahead = (
            versions.block_hasher(self._config, self._hash_tokens),
            versions.lookahead_tokens(self._config),
        )
        for tokens in self._store.stored_prefixes(self._namespace, lora):
            request = Request(
                request_id="kvoffload-inventory",
                prompt_token_ids=tokens,
                sampling_params=SamplingParams(max_tokens=1),
                pooling_params=None,
                lora_request=self._adapters[lora] if lora else None,
                block_hasher=hasher,
            )
            yield request, self._namespace.chain(tokens, lora=lora, lookahead=lookahead)
