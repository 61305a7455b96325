"""Moves the KV of a batch between a model's cache and the store."""

import time
from collections.abc import Sequence

import torch

from kvoffload import Chain, Store
from kvoffload.format.buffers import Bytes
from kvoffload_transformers.auditing import Auditing
from kvoffload_transformers.layout import BLOCK_TOKENS, Layout
from kvoffload_transformers.weight_versions import WeightVersions

_POLL_SECONDS = 0.002
_SAVE_GRACE_SECONDS = 1.0


class Exchange:
    def __init__(self, store: Store) -> None:
        self._store, self.auditing, self.versions = store, Auditing(store), WeightVersions(store)
        self._last_saves: tuple[Sequence[Chain], float] = ((), 0.0)  # and until when they are worth waiting for

    def present(self, chain: Chain) -> int:
        """Return how many leading blocks are stored, waiting briefly for a save of them that is under way."""
        saved, deadline = self._last_saves
        expected = max((_shared_blocks(chain, other) for other in saved), default=0)
        while (blocks := self._store.probe(chain)) is None or (blocks < expected and time.monotonic() < deadline):
            time.sleep(_POLL_SECONDS)  # a probe gives up by itself
        return blocks

    def load(self, layout: Layout, chains: Sequence[Chain], blocks: int) -> tuple[torch.Tensor, list[int]]:
        """Host bytes `[batch, tokens, token_bytes]`, and how many leading blocks of each row are verified."""
        rows = torch.empty(len(chains), blocks * BLOCK_TOKENS, layout.token_bytes, dtype=torch.uint8)
        targets = rows.numpy().reshape(len(chains), blocks, -1)
        loads = {}
        try:
            for chain, places in _rows_of(chains).items():

                def sink(first: int, data: Bytes, places: list[int] = places) -> None:
                    for place in places:
                        targets[place, first : first + len(data)] = data

                loads[chain] = self._store.submit_load(chain, 0, 0, blocks, sink)
            return rows, [loads[chain].wait() or 0 for chain in chains]
        finally:
            for load in loads.values():
                load.cancel()

    def save(
        self, layout: Layout, chains: Sequence[Chain], starts: Sequence[int], states: list[torch.Tensor], *, wait: bool
    ) -> None:
        """Saves each row from its block in `starts`. Unless told to `wait`, a full queue drops what is left."""
        saved = []
        for chain, (row, *_) in _rows_of(chains).items():
            step = self._store.run_blocks(chain.namespace, 0)
            for start in range(starts[row], len(chain), step):
                blocks = min(step, len(chain) - start)
                token = start * BLOCK_TOKENS
                if wait:
                    out = torch.empty(blocks * BLOCK_TOKENS, layout.token_bytes, dtype=torch.uint8)
                    layout.pack(states, row, token, out)
                    self._store.save(chain.head(start + blocks), out.numpy().data, start=start)
                elif buffer := self._store.reserve(chain.namespace, 0, blocks):
                    layout.pack(states, row, token, torch.from_numpy(buffer.array).view(-1, layout.token_bytes))
                    self._store.submit_save(chain, 0, start, buffer)
                else:
                    break
                saved.append(chain.head(start + blocks))
        self._last_saves = (saved, time.monotonic() + _SAVE_GRACE_SECONDS)


def _rows_of(chains: Sequence[Chain]) -> dict[Chain, list[int]]:
    """Return the batch rows of each distinct chain, so that a prompt that beams repeat is moved once."""
    rows: dict[Chain, list[int]] = {}
    for row, chain in enumerate(chains):
        rows.setdefault(chain, []).append(row)
    return rows


def _shared_blocks(one: Chain, other: Chain) -> int:
    same = one.namespace == other.namespace
    return sum(a == b for a, b in zip(one.hashes, other.hashes, strict=False)) if same else 0
