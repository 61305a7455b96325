"""Joins the tensor ranks that hold the same KV, as all do with MLA, so that one reads it and keeps it for all."""

import itertools
import logging
import math
from typing import Any

import torch.distributed
from vllm.distributed import get_pp_group, get_tp_group

from kvoffload.client.engine import WorkerStore
from kvoffload.tiers.ram.replicas import Invitation
from kvoffload_vllm.messages import Rank

logger = logging.getLogger("kvoffload.vllm")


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


def join_replicas(store: WorkerStore | None, rank: Rank) -> None:
    """Every tensor rank must call it, also one that has no store, since they wait for each other."""
    if rank.replicas == 1:
        return
    invitation = store.lead(rank.replicas - 1) if store and rank.saves else None
    invitations: list[Invitation | None] = _from_all(get_tp_group(), invitation)
    if store and not rank.saves and (leaders := invitations[rank.tensor - rank.tensor % rank.replicas]):
        try:
            store.follow(leaders)
        except (OSError, EOFError) as error:
            logger.warning(
                "kvoffload cannot share host memory between tensor ranks (%s), so rank %d reads all its KV from disk.",
                error,
                rank.tensor,
            )
