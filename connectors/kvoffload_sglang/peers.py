"""The tensor ranks of one engine. Each has a scheduler and a radix tree of its own, and they must stay alike.

So whatever changes a tree is agreed first, and every rank makes these calls at the same points, even after a fault.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed

_Value = TypeVar("_Value")


class Peers:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank: int = torch.distributed.get_rank(group)
        self.size: int = torch.distributed.get_world_size(group)

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value, group=self._group)
        return values

    def least(self, *numbers: int) -> list[int]:
        """Return the minimum of each number over the ranks."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN, self._group)
        return tensor.tolist()

    def exchange(self, news: Sequence[_Value]) -> list[_Value]:
        """Return every rank's news, in the same order on all. With no news it costs one small reduction."""
        (is_quiet,) = self.least(not news)
        return [] if is_quiet else [item for items in self.gather(list(news)) for item in items]
