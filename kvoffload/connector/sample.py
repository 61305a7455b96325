"""Digests that tie a `weights_id` to the parameters that were loaded: of a sample of each, and of all of it."""

from collections.abc import Iterable

import torch
from blake3 import blake3

from kvoffload.connector.tensor_digests import digest_tensors, plain_tensors
from kvoffload.keys.encoding import field
from kvoffload.keys.media import hash_media

_VALUES_PER_TENSOR = 4096
_STEP = 2_654_435_761  # a prime, so that the samples fall in no fixed column


def sample_digest(models: Iterable[torch.nn.Module], packed: Iterable[bytes] = ()) -> str:
    """Return the digest of the models' samples, and of `packed`, those of parameters that are no longer readable."""
    samples = [sample for model in models for sample in sample_parameters(model).values()]
    return blake3(b"".join([*samples, *packed]), derive_key_context="kvoffload weight sample 1").hexdigest()


def whole_digest(models: Iterable[torch.nn.Module], packed: Iterable[bytes] = ()) -> str:
    """As `sample_digest`, of every value."""
    digests = [digest for model in models for digest in digest_parameters(model).values()]
    return blake3(b"".join([*digests, *packed]), derive_key_context="kvoffload loaded weights 1").hexdigest()


def digest_parameters(model: torch.nn.Module) -> dict[str, bytes]:
    digests = digest_tensors(dict(model.named_parameters()))
    return {name: field(_label(name), digest or b"") for name, digest in digests.items()}


def sample_parameters(model: torch.nn.Module) -> dict[str, bytes]:
    samples = {}
    for name, parameter in model.named_parameters():
        samples[name] = b"".join(
            field(_label(name), str(tensor.dtype), str(tuple(tensor.shape)), hash_media(_sample(tensor)))
            for tensor in plain_tensors(parameter)
            if tensor.numel() and not tensor.is_meta
        )
    return samples


def _label(name: str) -> str:
    return name.replace(".base_layer.", ".")  # enabling LoRA wraps layers, and changes nothing else about them


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    tensor, count = tensor.as_subclass(torch.Tensor).detach(), tensor.numel()
    positions = torch.arange(min(count, _VALUES_PER_TENSOR), device="cpu") * _STEP % count
    # As bytes, since not every dtype can be indexed, and in place, since flattening a transposed tensor copies it.
    as_bytes = torch.atleast_1d(tensor).unsqueeze(-1).view(torch.uint8)
    index = torch.stack(torch.unravel_index(positions, as_bytes.shape[:-1])).to(tensor.device)
    sample: torch.Tensor = as_bytes[index.unbind()]
    return sample
