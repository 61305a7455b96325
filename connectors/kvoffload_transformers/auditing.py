"""Audits of a `CachedModel`'s hits. Its saves follow the forward pass at once, so it waits for each comparison."""

import threading

import torch

from kvoffload import Chain, Store
from kvoffload.client.store import start_audit
from kvoffload.connector.auditor import Auditor, Suspect
from kvoffload.format.comparison import BlockLayout, Finding, Layers
from kvoffload.keys.part import dtype_name
from kvoffload.service.audits import Computed
from kvoffload.settings import tier_options
from kvoffload.transfer.host import Copy, FinishedCopy, HostBlocks
from kvoffload_transformers.bypass import Bypass
from kvoffload_transformers.layout import BLOCK_TOKENS, Layout


class Auditing:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._auditor = Auditor(lambda: store.settings.audit, store.counters.add, tier_options(store.settings))

    def check(self, chains: list[Chain]) -> None:
        """Raise `Bypass` if a failed audit rules out caching these chains."""
        with self._lock:
            if self._auditor.has_stopped or any(self._auditor.trusted(chain) is not chain for chain in chains):
                raise Bypass("audit_failed", "stored KV is not what this model computes")

    def block_to_audit(self, blocks: int, can_stop_short: bool) -> int | None:
        """Return which block of a hit to compute and compare, if an audit is due. Call it once for each hit."""
        with self._lock:
            is_due = self._auditor.take_turn()
        if is_due and not can_stop_short:
            self.skip()
        return blocks - 1 if is_due and can_stop_short else None

    def skip(self) -> None:
        self._store.counters.add("audits.skipped")

    def compare(self, chain: Chain, layout: Layout, states: list[torch.Tensor], row: int) -> None:
        """Compare the last block of `chain`, as the model computed it, with the stored one."""

        def fill(block: HostBlocks) -> Copy:
            out = torch.from_numpy(block.rows(writable=True)).view(-1, layout.token_bytes)
            layout.pack(states, row, block.start * BLOCK_TOKENS, out)
            return FinishedCopy()

        future = start_audit(self._store, chain, [Computed(0, block_layout(layout), fill)])
        try:
            finding = future.result(2 * self._store.settings.load_timeout)
        except TimeoutError:
            finding = Finding()
        with self._lock:
            self._auditor.note(chain, Suspect(0, chain.hashes[0]), finding)


def block_layout(layout: Layout) -> BlockLayout:
    """Return a block's layers for an audit. Keys and values are compared as one, unless their types differ."""
    layers, offset = [], 0
    for keys, values in zip(layout.slots[::2], layout.slots[1::2], strict=True):
        for slots in [(keys, values)] if keys.dtype == values.dtype else [(keys,), (values,)]:
            size = sum(slot.token_bytes for slot in slots)
            layers.append(Layers(dtype_name(slots[0].dtype), 1, size, offset))
            offset += size
    return BlockLayout(layout.token_bytes, tuple(layers))
