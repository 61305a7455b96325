"""Digests of the tensors that a model holds in memory.

Neither a model's files nor torch's version counters tell what it holds now: `weight.data += delta`, which is how PEFT
merges an adapter, touches neither. So each call takes a checksum of every tensor, which reads the weights once as a
decoding step does, and only a tensor whose checksum is new gets hashed.
"""

import torch
from xxhash import xxh3_128_digest

from kvoffload import hash_media
from kvoffload.connector.tensor_digests import cross_sums
from kvoffload_transformers.bypass import Bypass


class TensorDigests:
    """Remembers one digest for each name."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, str]] = {}

    def digest(self, tensors: dict[str, torch.Tensor]) -> str:
        data = {name: _as_bytes(name, tensor) for name, tensor in tensors.items()}
        # Every sum is queued on its accelerator before the first one is awaited.
        sums = {name: cross_sums(raw) for name, raw in data.items() if not raw.is_cpu}
        digests = {}
        for name, tensor in tensors.items():
            summary = sums[name].cpu() if name in sums else data[name]
            check = (tensor.dtype, tensor.shape, xxh3_128_digest(summary.numpy().data))
            known = self._known.get(name)
            if known is None or known[0] != check:
                known = self._known[name] = (check, hash_media(tensor))
            digests[name] = bytes.fromhex(known[1])
        return hash_media(digests)


def _as_bytes(name: str, tensor: torch.Tensor) -> torch.Tensor:
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        raise Bypass("weights", f"{name} is offloaded, sharded or packed, so its content is unknown; set weights_id")
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
