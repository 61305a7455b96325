"""Asks the store how much of a request it has, and never waits for the answer."""

from typing import Any

from kvoffload.audit.auditor import Auditor
from kvoffload.connector.purges import labels_of
from kvoffload.keys import Chain
from kvoffload.store.store import SchedulerStore
from kvoffload_vllm.scheduler.request_state import Probed, RequestState

ANSWER_LASTS_NS = 10**9


class Lookups:
    def __init__(self, store: SchedulerStore, auditor: Auditor, block_tokens: int, *, has_checkpoints: bool) -> None:
        self._auditor = auditor
        self._store, self._block_tokens, self._has_checkpoints = store, block_tokens, has_checkpoints

    def loadable(self, chain: Chain, request: Any) -> Chain:
        """The last token is always computed, since its logits are wanted."""
        blocks = (request.num_tokens - 1) // self._block_tokens
        return chain if len(chain) <= blocks else chain.head(blocks)

    def chain(self, state: RequestState) -> Chain | None:
        """What the request may load, once its identity is not pending."""
        if not (chain := state.identity.chain(state.request.num_tokens)):
            return None
        state.labels = state.labels or labels_of(chain)
        trusted = self._auditor.trusted(chain)
        chain, state.is_barred = self.loadable(trusted, state.request), trusted is not chain
        return chain if state.first_bad is None else chain.head(state.first_bad)

    def expect(self, state: RequestState) -> None:
        """Have the disk's answer ready for when the engine asks, which would otherwise cost the request a step."""
        if not state.identity.pending and (chain := self.chain(state)):
            self._store.expect(chain)

    def probe(self, state: RequestState, chain: Chain, now: int) -> Probed:
        """A request at the head of a full engine's queue is looked up in every step, so answers are kept a while."""
        known = state.probed
        if not (known and known.last_hash == chain.hashes[-1] and 0 <= now - known.began_at < ANSWER_LASTS_NS):
            known = Probed(chain.hashes[-1], now)
        if known.on_node is None and (on_node := self._store.probe(chain, local=True)) is not None:
            branch = self._store.branch_point(chain) if self._has_checkpoints else 0
            known = Probed(known.last_hash, now, on_node, None, branch)
        if known.on_node is not None and known.stored is None:
            known = known._replace(stored=self._store.probe_shared(chain, known.on_node))
        state.probed = known
        return known
