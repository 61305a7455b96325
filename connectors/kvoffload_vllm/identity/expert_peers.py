"""The data-parallel ranks of a mixture of experts. Each holds other experts, and the KV of all depends on them all.

They meet in torch's key-value store. A collective would hang on a rank that has no connector, or takes no step.
"""

import datetime
from typing import Any

import torch
from blake3 import blake3

_START_TIMEOUT = datetime.timedelta(seconds=60)


class ExpertPeers:
    def __init__(self, group: Any) -> None:
        self._board = torch.distributed.distributed_c10d._get_default_store()
        self._ranks, self._own_rank = group.ranks, group.ranks[group.rank_in_group]
        self._have_all_posted = False

    @classmethod
    def of(cls, parallel: Any) -> "ExpertPeers | None":
        """None for an engine that computes alone, or whose peers come and go."""
        from vllm.distributed import get_dp_group

        if parallel.data_parallel_size == 1 or parallel.enable_elastic_ep or get_dp_group().world_size == 1:
            return None
        return cls(get_dp_group())

    def agree(self, topic: str, own: str) -> str:
        """Wait for every rank's digest of what it loaded, and return one that stands for them all."""
        self._board.set(f"kvoffload/{topic}/{self._own_rank}", own)
        try:
            self._board.wait(self._names(topic), _START_TIMEOUT)
        except torch.distributed.DistError:
            return own
        digests = self._board.multi_get(self._names(topic))
        return own if len(set(digests)) == 1 else blake3(b"".join(digests)).hexdigest()

    def post(self, state: str) -> None:
        self._board.set(f"kvoffload/state/{self._own_rank}", state)

    def states(self) -> list[str]:
        """What each rank posted last, in order. A rank that is still starting has posted nothing."""
        names = self._names("state")
        self._have_all_posted = self._have_all_posted or self._board.check(names)
        posted = names if self._have_all_posted else [name for name in names if self._board.check([name])]
        return [state.decode() for state in self._board.multi_get(posted)]

    def _names(self, topic: str) -> list[str]:
        return [f"kvoffload/{topic}/{rank}" for rank in self._ranks]
