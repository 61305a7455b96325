"""A digest of a few thousand values from every loaded tensor: quick at any model size, and moved by any training."""

import datetime
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from blake3 import blake3

from kvoffload.keys.encoding import field
from kvoffload.keys.media import hash_media

_VALUES_PER_TENSOR = 4096
_OTHER_RANKS_TIMEOUT = datetime.timedelta(seconds=60)
_STEP = 2_654_435_761  # a prime, so that the samples fall in no fixed column


def sample_digest(models: Iterable[torch.nn.Module], packed: Iterable[bytes] = ()) -> str:
    """`packed` are the samples of parameters that can be read no more."""
    samples = [sample for model in models for sample in sample_parameters(model).values()]
    return blake3(b"".join([*samples, *packed]), derive_key_context="kvoffload weight sample 1").hexdigest()


def shared_sample(own: str, parallel: Any) -> str:
    """Data-parallel ranks of a mixture of experts hold other experts each, so they go by the samples of them all.

    They meet in torch's key-value store. A collective would hang on a rank that has no connector.
    """
    from vllm.distributed import get_dp_group

    if parallel.data_parallel_size == 1 or parallel.enable_elastic_ep or (group := get_dp_group()).world_size == 1:
        return own
    board = torch.distributed.distributed_c10d._get_default_store()
    names = [f"kvoffload/sample/{rank}" for rank in group.ranks]
    board.set(names[group.rank_in_group], own)
    try:
        board.wait(names, _OTHER_RANKS_TIMEOUT)
    except torch.distributed.DistError:
        return own
    samples = [board.get(name) for name in names]
    return own if len(set(samples)) == 1 else blake3(b"".join(samples)).hexdigest()


def sample_parameters(model: torch.nn.Module) -> dict[str, bytes]:
    samples = {}
    for name, parameter in model.named_parameters():
        label = name.replace(".base_layer.", ".")  # enabling LoRA wraps layers, and changes nothing else about them
        samples[name] = b"".join(
            field(label, str(tensor.dtype), str(tuple(tensor.shape)), hash_media(_sample(tensor)))
            for tensor in _plain_tensors(parameter)
        )
    return samples


def _plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Quantized and shared parameters keep their values in inner tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(tensor, name))
    elif hasattr(tensor, "partitions"):
        for inner in tensor.partitions.values():
            yield from _plain_tensors(inner)
    elif tensor.numel() and not tensor.is_meta:
        yield tensor.as_subclass(torch.Tensor).detach()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel()
    positions = torch.arange(min(count, _VALUES_PER_TENSOR), device="cpu") * _STEP % count
    # As bytes, since not every dtype can be indexed, and in place, since flattening a transposed tensor copies it.
    as_bytes = torch.atleast_1d(tensor).unsqueeze(-1).view(torch.uint8)
    index = torch.stack(torch.unravel_index(positions, as_bytes.shape[:-1])).to(tensor.device)
    sample: torch.Tensor = as_bytes[index.unbind()]
    return sample
