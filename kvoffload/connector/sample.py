"""A digest of a few thousand values from every loaded tensor: quick at any model size, and moved by any training."""

from collections.abc import Iterable

import torch
from blake3 import blake3

from kvoffload.connector.tensor_digests import plain_tensors
from kvoffload.keys.encoding import field
from kvoffload.keys.media import hash_media

_VALUES_PER_TENSOR = 4096
_STEP = 2_654_435_761  # a prime, so that the samples fall in no fixed column


def sample_digest(models: Iterable[torch.nn.Module], packed: Iterable[bytes] = ()) -> str:
    """Return the digest of the models' samples, and of `packed`, those of parameters that are no longer readable."""
    samples = [sample for model in models for sample in sample_parameters(model).values()]
    return blake3(b"".join([*samples, *packed]), derive_key_context="kvoffload weight sample 1").hexdigest()


def sample_parameters(model: torch.nn.Module) -> dict[str, bytes]:
    samples = {}
    for name, parameter in model.named_parameters():
        label = name.replace(".base_layer.", ".")  # enabling LoRA wraps layers, and changes nothing else about them
        samples[name] = b"".join(
            field(label, str(tensor.dtype), str(tuple(tensor.shape)), hash_media(_sample(tensor)))
            for tensor in plain_tensors(parameter)
            if tensor.numel() and not tensor.is_meta
        )
    return samples


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    tensor, count = tensor.as_subclass(torch.Tensor).detach(), tensor.numel()
    positions = torch.arange(min(count, _VALUES_PER_TENSOR), device="cpu") * _STEP % count
    # As bytes, since not every dtype can be indexed, and in place, since flattening a transposed tensor copies it.
    as_bytes = torch.atleast_1d(tensor).unsqueeze(-1).view(torch.uint8)
    index = torch.stack(torch.unravel_index(positions, as_bytes.shape[:-1])).to(tensor.device)
    sample: torch.Tensor = as_bytes[index.unbind()]
    return sample
