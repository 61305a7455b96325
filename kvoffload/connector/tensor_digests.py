"""Digests of whole tensors, taken on the device that holds them."""

from collections.abc import Iterator, Mapping

import torch
from blake3 import blake3

from kvoffload.keys.encoding import field

# Primes, so that rows line up with no dimension of a model, and one table's columns with none of the other's.
_ROW_WORDS, _OTHER_ROW_WORDS = 4093, 1021


def digest_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, bytes | None]:
    """Return a digest of each tensor's type, shape and every byte, or None for one whose values cannot be read."""
    # Every sum is queued on its accelerator before the first one is awaited.
    sums = {name: [_summary(it) for it in plain_tensors(tensor)] for name, tensor in tensors.items()}
    digests: dict[str, bytes | None] = {}
    for name, summaries in sums.items():
        fields = [field(it[0], it[1].cpu().numpy().tobytes()) for it in summaries if it]
        digests[name] = blake3(b"".join(fields)).digest() if len(fields) == len(summaries) else None
    return digests


def plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that hold a tensor's values: quantized and shared parameters keep them in inner ones."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(tensor, name))
    elif hasattr(tensor, "partitions"):
        for inner in tensor.partitions.values():
            yield from plain_tensors(inner)
    else:
        yield tensor


def cross_sums(raw: torch.Tensor) -> torch.Tensor:
    """Lay bytes out as a table of 64-bit words, and sum its rows and columns, and the columns of a narrower table.

    A word that changes or moves shows, and so do changes that cancel out within the rows and columns of one table.
    """
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = len(raw) - len(raw) % (8 * _ROW_WORDS)
    if not whole:
        return raw
    words = raw[:whole].view(torch.int64)
    table, narrow = words.view(-1, _ROW_WORDS), len(words) - len(words) % _OTHER_ROW_WORDS
    sums = torch.cat([table.sum(0), table.sum(1), words[:narrow].view(-1, _OTHER_ROW_WORDS).sum(0), words[narrow:]])
    return torch.cat([sums.view(torch.uint8), raw[whole:]])


def _summary(tensor: torch.Tensor) -> tuple[str, torch.Tensor] | None:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        return None
    tensor = tensor.as_subclass(torch.Tensor).detach()
    if tensor.numel() and not tensor.untyped_storage().nbytes():  # an offloader has freed it
        return None
    # In the order of its memory, since making a transposed weight contiguous would copy it.
    order = [] if tensor.is_contiguous() else sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    dense = (tensor.permute(order) if order else tensor).contiguous()
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return f"{tensor.dtype} {tuple(tensor.shape)} {order}", cross_sums(raw)
