"""Finds the tensor ranks that hold the same KV, as all do with MLA, so that one of them saves it for all."""

import itertools
import math
from typing import Any

import torch.distributed
from vllm.distributed import get_pp_group, get_tp_group

from kvoffload_vllm.messages import Rank


def own_rank(replicas: int, place: str) -> Rank:
    """Replicas are cut into runs that lie on one host, so that each host has their KV. Every rank must call it."""
    tensor, stages = get_tp_group(), get_pp_group()
    if replicas > 1:
        runs = (len(list(run)) for _, run in itertools.groupby(_from_all(tensor, place)))
        replicas = math.gcd(*_from_all(stages, math.gcd(replicas, *runs)))
    return Rank(stages.rank_in_group, tensor.rank_in_group, tensor.world_size, replicas)


def _from_all(group: Any, own: Any) -> list[Any]:
    values = [None] * group.world_size
    torch.distributed.all_gather_object(values, own, group=group.cpu_group)
    return values
