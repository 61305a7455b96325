"""Asks the store how much of a request it has, and never waits for the answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.auditor import Auditor
from kvoffload.keys import Chain
from kvoffload.tiers.records import labels_of
from kvoffload_vllm.groups import Group
from kvoffload_vllm.scheduler import partial_hits
from kvoffload_vllm.scheduler.hosts import OtherHosts
from kvoffload_vllm.scheduler.request_state import Probed, RequestState

ANSWER_LASTS_NS = 10**9


class _OnNode(NamedTuple):
    blocks: int
    branch: int
    is_cut: bool  # short of what the disk has, which the request may not read


class Lookups:
    def __init__(
        self,
        store: SchedulerStore,
        auditor: Auditor,
        groups: Sequence[Group],
        hosts: OtherHosts | None,
        partial_unit: int | None,
    ) -> None:
        self._partial_unit = partial_unit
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
        most = min(self._most_tokens(state) // self._block_tokens, state.first_bad or len(chain))
        return chain if len(chain) <= most else chain.head(most)

    def longest_hit(self, state: RequestState, chain: Chain) -> int:
        """The tokens of the longest hit that the request's chain allows."""
        return max(len(chain) * self._block_tokens, *self._partial_ends(state, chain, len(chain))[-1:], 0)

    def expect(self, state: RequestState) -> None:
        """Have the disk's answer ready for when the engine asks, which would otherwise cost the request a step."""
        if not state.identity.pending and (chain := self.chain(state)):
            self._store.expect(chain)

    def probe(self, state: RequestState, chain: Chain, now: int) -> Probed:
        """A request at the head of a full engine's queue is looked up in every step, so answers are kept a while."""
        known = state.probed
        if not (known and known.last_hash == chain.hashes[-1] and 0 <= now - known.began_at < ANSWER_LASTS_NS):
            known = Probed(chain.hashes[-1], now)
        if known.on_node is None and (found := self._probe_node(state, chain)):
            known = Probed(known.last_hash, now, found.blocks, None, found.branch, is_cut=found.is_cut)
        if known.on_node is not None and known.whole_blocks is None:
            asks_shared = state.limits.reads_shared and not known.is_cut
            blocks = self._store.probe_shared(chain, known.on_node) if asks_shared else known.on_node
            known = known._replace(whole_blocks=blocks)
        if known.whole_blocks is not None and known.stored is None:
            known = self._with_partial_hit(state, chain, known, known.whole_blocks)
        state.probed = known
        return known

    def _most_tokens(self, state: RequestState) -> int:
        own = state.attempt.local * self._block_tokens
        return int(min(state.request.num_tokens - 1, own + state.limits.loaded_tokens))

    def _probe_node(self, state: RequestState, chain: Chain) -> _OnNode | None:
        if self.hosts:
            found = self.hosts.probe(chain)
        elif (blocks := self._store.probe(chain, local=True)) is None:
            found = None
        else:
            found = blocks, self._store.branch_point(chain) if self._has_checkpoints else 0
        if found is None:
            return None
        allowed = found[0] if state.limits.reads_disk else self._store.hit_in_ram(chain, state.attempt.local)
        return _OnNode(min(found[0], allowed), found[1], allowed < found[0])

    def _partial_ends(self, state: RequestState, chain: Chain, whole_blocks: int) -> range:
        """The token counts past these blocks at which a hit could end. After any trouble, only whole blocks count."""
        if not (unit := self._partial_unit) or state.first_bad is not None or state.is_barred:
            return range(0)
        last = min(self._most_tokens(state), (len(chain) + 1) * self._block_tokens - 1)
        return range(max(whole_blocks, state.attempt.local) * self._block_tokens + unit, last + 1, unit)

    def _with_partial_hit(self, state: RequestState, chain: Chain, known: Probed, whole_blocks: int) -> Probed:
        if not (ends := self._partial_ends(state, chain, whole_blocks)):
            return known._replace(stored=whole_blocks)

        def on_node(chain: Chain) -> int | None:
            return found.blocks if (found := self._probe_node(state, chain)) else None

        # Where the disk may not be read, the blocks before a shared partial one could lie there all the same.
        asks_shared = self._store.settings.shared and state.limits.reads_shared and state.limits.reads_disk
        tiers = partial_hits.Tiers(on_node, self._store.probe_shared if asks_shared else None)
        search = known.search or partial_hits.search(chain, state.identity.chain_to, ends, known.branch, tiers)
        try:
            next(search)
        except StopIteration as ended:
            if not (partial := ended.value):
                return known._replace(stored=whole_blocks, search=None)
            blocks = len(partial.chain)
            near = blocks if partial.is_on_node else known.on_node
            return known._replace(on_node=near, stored=blocks, partial=partial, search=None)
        return known._replace(search=search)
