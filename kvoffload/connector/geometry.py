"""The shape of a stored block, from the description of an engine's pages that its namespace holds."""

import math
from collections.abc import Mapping
from typing import Any

from kvoffload.format.comparison import BlockLayout, Layers
from kvoffload.format.values import true_dtype
from kvoffload.keys import Namespace
from kvoffload.keys.part import DTYPE_BYTES


def block_shape(pages: Mapping[str, Any], engine_blocks: int) -> tuple[tuple[int, ...], str]:
    """Return a block's shape and dtype: engine blocks, layers, then a page's axes. Mixed pages give plain bytes."""
    page, *unlike = pages["layout"]
    if unlike or page["dtype"] not in DTYPE_BYTES:
        return (engine_blocks, pages["page_bytes"]), "uint8"
    return (engine_blocks, page["layers"], *(page["shape"][axis] for axis in page["order"])), page["dtype"]


def block_layout(namespace: Namespace, pages: Mapping[str, Any]) -> BlockLayout:
    """Where an audit finds the layers of a group, from an entry of the `geometry` trait.

    A recurrent state mixes types in one page, and so may any page of plain bytes beside pages of another kind.
    """
    layers, offset = [], 0
    for page in pages["layout"] if pages["kind"] != "recurrent" else ():
        if page["dtype"] not in DTYPE_BYTES:
            break
        dtype = true_dtype(namespace, page["dtype"]) if len(pages["layout"]) == 1 else page["dtype"]
        layers.append(Layers(dtype, page["layers"], math.prod(page["shape"]) * DTYPE_BYTES[dtype], offset))
        offset += layers[-1].number * layers[-1].layer_bytes
    return BlockLayout(pages["page_bytes"], tuple(layers))
