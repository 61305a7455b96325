"""Asks the store how much of a request it has, and never waits for the answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.auditor import Auditor
from kvoffload.connector.purges import labels_of
from kvoffload.keys import Chain
from kvoffload_vllm.groups import Group
from kvoffload_vllm.scheduler.hosts import OtherHosts
from kvoffload_vllm.scheduler.request_state import Probed, RequestState

ANSWER_LASTS_NS = 10**9


class Lookups:
    def __init__(
        self, store: SchedulerStore, auditor: Auditor, groups: Sequence[Group], hosts: OtherHosts | None
    ) -> None:
        self._store, self._auditor, self.hosts = store, auditor, hosts
        self._block_tokens = groups[0].engine_tokens * groups[0].span
        self._has_checkpoints = any(group.window for group in groups)
        self._tails = [group for group in groups if group.kind == "tail"]

    def loadable(self, chain: Chain, request: Any) -> Chain:
        """The last token is always computed, since its logits are wanted."""
        blocks = (request.num_tokens - 1) // self._block_tokens
        if self._tails:
            chain = replace(chain, tails={it.index: it.first_read(request.num_tokens) for it in self._tails})
        return chain if len(chain) <= blocks else chain.head(blocks)

    def chain(self, state: RequestState) -> Chain | None:
        """What the request may load, once its identity is not pending."""
        if not (chain := state.identity.chain(state.request.num_tokens)):
            return None
        state.labels = state.labels or labels_of(chain)
        trusted = self._auditor.trusted(chain)
        chain, state.is_barred = self.loadable(trusted, state.request), trusted is not chain
        if state.is_warmup:  # so that what is only in RAM reaches the disk
            chain = replace(chain, must_be_written=True)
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
        if known.on_node is None and (found := self.hosts.probe(chain) if self.hosts else self._probe_node(chain)):
            known = Probed(known.last_hash, now, found[0], None, found[1])
        if known.on_node is not None and known.stored is None:
            known = known._replace(stored=self._store.probe_shared(chain, known.on_node))
        state.probed = known
        return known

    def _probe_node(self, chain: Chain) -> tuple[int, int] | None:
        if (on_node := self._store.probe(chain, local=True)) is None:
            return None
        return on_node, self._store.branch_point(chain) if self._has_checkpoints else 0
