"""Joins the tensor ranks that hold the same KV, as all do with MLA, so that one reads it and keeps it for all."""

import logging

import torch.distributed
from vllm.distributed import get_tp_group

from kvoffload.store.store import Invitation, WorkerStore
from kvoffload_vllm.messages import Rank

logger = logging.getLogger("kvoffload.vllm")


def join_replicas(store: WorkerStore | None, rank: Rank) -> None:
    """Every tensor rank must call it, also one that has no store, since they wait for each other."""
    if rank.replicas == 1:
        return
    invitation = store.lead(rank.replicas - 1) if store and rank.saves else None
    invitations: list[Invitation | None] = [None] * rank.tensor_size
    torch.distributed.all_gather_object(invitations, invitation, group=get_tp_group().cpu_group)
    if store and not rank.saves and (leaders := invitations[rank.tensor - rank.tensor % rank.replicas]):
        try:
            store.follow(leaders)
        except (OSError, EOFError) as error:
            logger.warning(
                "kvoffload cannot share host memory between tensor ranks (%s), so rank %d reads all its KV from disk.",
                error,
                rank.tensor,
            )
