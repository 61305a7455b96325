"""How KV lies in an engine's pages, and the parts that the workers' shares add up to."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvoffload.connector.geometry import block_shape
from kvoffload.connector.refusals import UnsupportedError
from kvoffload.keys import Part
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm.groups import Group
from kvoffload_vllm.messages import Handshake


def pages_of(specs: Mapping[str, Any], caches: Mapping[str, torch.Tensor], num_blocks: int) -> PagedKV:
    """Describe a group's pages. In some layouts, a growable cache's tensors span all blocks that it could grow to."""
    layers = []
    for name, spec in specs.items():
        layer = caches[name]
        if layer.nbytes > num_blocks * spec.page_size_bytes:
            if layer[0].nbytes != spec.page_size_bytes:
                raise UnsupportedError(
                    f"the KV tensor of {name} is larger than its {num_blocks} blocks, and where each lies is not known "
                    "(try --no-enable-extensible-kv-cache)"
                )
            layer = layer[:num_blocks]
        layers.append(layer)
    return PagedKV(layers, num_blocks)


def describe_pages(specs: Mapping[str, Any], pages: PagedKV) -> dict[str, Any]:
    """One rank's pages of one group. Heads and their sizes are listed by layer only where layers differ."""
    described: dict[str, Any] = {"layers": list(specs), "dtype": pages.dtype, "page_bytes": pages.block_bytes}
    for name, attribute in (("kv_heads", "num_kv_heads"), ("head_size", "head_size"), ("head_size_v", "head_size_v")):
        values = [getattr(spec, attribute, None) for spec in specs.values()]
        described[name] = values[0] if len(set(values)) == 1 else values
    return described | {"layout": pages.layout}


def parts_and_geometry(
    handshakes: Sequence[Handshake], groups: Sequence[Group]
) -> tuple[list[Part], dict[str, dict[str, Any]]]:
    """A part for each rank that saves and each of its groups, and the `geometry` trait that says what is in them."""
    parts, by_index = [], {group.index: group for group in groups}
    geometry: dict[str, dict[str, Any]] = {}
    for handshake in handshakes:
        for index, pages in handshake.geometry.items():
            group = by_index[index]
            described = pages | {
                "kind": group.kind,
                "engine_block_tokens": group.engine_tokens,
                "replicas": handshake.rank.replicas,
            }
            if geometry.setdefault(f"stage{handshake.rank.stage}_group{index}", described) != described:
                raise UnsupportedError(f"the tensor-parallel ranks lay out KV group {index} differently")
            if handshake.rank.saves:
                shape, dtype = block_shape(pages, group.kept)
                parts.append(
                    Part(rank=handshake.rank.stored, group=index, block_shape=shape, dtype=dtype, window=group.window)
                )
    # Full attention comes first, since the first part says which tiers a hit came from.
    return sorted(parts, key=lambda part: (part.window is not None, part.rank, part.group)), geometry
