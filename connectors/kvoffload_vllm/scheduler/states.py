"""Saves the recurrent states that the engine keeps outside a request's block table.

A prefill step exports the state at the prompt's last boundary into a block of its own. If that boundary lies inside a
block, the state is saved with the partly filled attention pages, under a partial block's key.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvoffload.connector.auditor import Auditor
from kvoffload.keys import Chain
from kvoffload_vllm.groups import Group
from kvoffload_vllm.messages import Run, Transfer
from kvoffload_vllm.scheduler.provenance import Producer, Provenance
from kvoffload_vllm.scheduler.request_state import Attempt, RequestState
from kvoffload_vllm.scheduler.saving import KEYS_SECONDS


class _Page(NamedTuple):
    """An engine block that nothing holds for us, and how to tell that it is still what it was."""

    group: int
    block: Any
    producer: Producer | None
    block_hash: bytes | None  # of a state, which loses it when the engine's cache is reset


class _Boundary(NamedTuple):
    state: RequestState
    attempt: Attempt
    tokens: int
    pages: list[_Page]
    deadline: float
    is_perishable: bool  # later steps write KV into its pages that must not be stored


class DetachedStates:
    def __init__(
        self,
        manager: Any,
        groups: Sequence[Group],
        provenance: Provenance,
        auditor: Auditor,
        *,
        saves_partial_blocks: bool,
    ) -> None:
        self._manager, self._provenance, self._auditor = manager, provenance, auditor
        self._groups, self._saves_partial_blocks = {group.index: group for group in groups}, saves_partial_blocks
        self._block_tokens = groups[0].engine_tokens * groups[0].span
        self._unsaved: list[_Boundary] = []
        self._perishing: list[int] = []

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def note(self, state: RequestState, offers: Iterable[tuple[int, int, int]]) -> None:
        """Hear of the states, as (group, block id, tokens), that the request's step is about to leave."""
        attempt, size = state.attempt, self._block_tokens
        if not attempt.producer:
            return
        tables = self._manager.get_blocks(state.request.request_id).blocks
        by_tokens: defaultdict[int, list[_Page]] = defaultdict(list)
        for group, block_id, tokens in offers:
            block = self._manager.block_pool.blocks[block_id]
            self._provenance.claim([block_id], attempt.producer)  # for requests that hit it in the engine's cache
            is_in_table = not tokens % size and any(it is block for it in tables[group])
            if group in attempt.cursors and block.block_hash_num_tokens == tokens and not is_in_table:
                by_tokens[tokens].append(self._page(group, block, block.block_hash))
        for tokens, pages in by_tokens.items():
            depth = (tokens - 1) // size
            if tokens <= attempt.first_token or depth < attempt.cursors[pages[0].group]:
                continue
            is_perishable = (depth + 1) * size > state.limits.saved_tokens
            if tokens % size and self._may_save_partly(state, depth):
                full = (group for group in self._groups.values() if group.window is None)
                pages += [self._page(group.index, tables[group.index][depth], None) for group in full]
            elif tokens % size or tokens > state.most_saved_tokens:
                continue
            self._unsaved.append(
                _Boundary(state, attempt, tokens, pages, time.monotonic() + KEYS_SECONDS, is_perishable)
            )

    def take_saves(self, wanted: bool) -> list[tuple[RequestState, Transfer]]:
        """Call it once in each step. A state whose keys are not known yet waits for them, unless it is lost first."""
        self._provenance.note_overwritten(self._perishing)
        unsaved, self._unsaved, self._perishing, saves = self._unsaved, [], [], []
        for boundary in unsaved if wanted else ():
            state, attempt = boundary.state, boundary.attempt
            if not (attempt.cursors and all(map(self._is_intact, boundary.pages))):
                continue
            if (chain := state.identity.chain_to(boundary.tokens, saving=True)) is None:
                may_get_keys = state.identity.is_hashing or not state.request.is_finished()
                if may_get_keys and not boundary.is_perishable and time.monotonic() < boundary.deadline:
                    self._unsaved.append(boundary)
            elif self._auditor.trusted(chain) is chain:
                saves.append((state, self._transfer(boundary, chain)))
        return saves

    def _transfer(self, boundary: _Boundary, chain: Chain) -> Transfer:
        state, attempt = boundary.state, boundary.attempt
        if boundary.is_perishable:
            self._perishing += [page.block.block_id for page in boundary.pages]
        if is_partial := bool(boundary.tokens % self._block_tokens):
            attempt.saved_partly = chain
        runs = [Run(page.group, len(chain) - 1, len(chain), [page.block.block_id]) for page in boundary.pages]
        chain = replace(chain, computed_at=attempt.computed_at, must_be_written=state.is_warmup)
        return Transfer(state.request.request_id, chain, state.identity.claim, runs, is_partial=is_partial)

    def _may_save_partly(self, state: RequestState, depth: int) -> bool:
        """The attention pages are stored whole, so all that they hold past the boundary must be free to store too."""
        request, attempt, size = state.request, state.attempt, self._block_tokens
        if not (self._saves_partial_blocks and depth):
            return False
        if attempt.copied_private_kv and attempt.first_token // size == depth:
            return False
        return bool(min((depth + 1) * size, request.num_tokens) <= state.limits.saved_tokens)

    def _page(self, group: int, block: Any, block_hash: bytes | None) -> _Page:
        return _Page(group, block, self._provenance.of(block.block_id), block_hash)

    def _is_intact(self, page: _Page) -> bool:
        is_same_producer = page.producer is not None and self._provenance.of(page.block.block_id) is page.producer
        return is_same_producer and page.block_hash in (None, page.block.block_hash)
