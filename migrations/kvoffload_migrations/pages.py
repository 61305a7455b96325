"""Which layers, heads and tokens lie where in a block's bytes, and how to deal them out anew.

Axes: E engine blocks, L layers, H heads, T kernel blocks, N tokens in one, S halves of a head's values (K and V, in
most backends), D values in a half.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kvoffload.errors import InputError
from kvoffload.format.buffers import Bytes, aligned_bytes
from kvoffload.keys import Namespace
from kvoffload.keys.part import DTYPE_BYTES
from kvoffload.maintenance.copy.ends import Conversion

_AXES = "ELHTNSD"
_PAGE_AXES = ("T", "H", "N", "SD")  # of vLLM's view of a layer


@dataclass(frozen=True)
class Share:
    """Some heads of some layers, at `offset` in each block of a part."""

    part: int
    layers: tuple[str, ...]  # the L axis may have unused room after them
    heads: range
    order: str  # all axes, the outermost in memory first
    sizes: Mapping[str, int]
    item_bytes: int
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes.values()) * self.item_bytes

    def view(self, blocks: Bytes, other: "Share") -> NDArray[Any]:
        """Return this share of some blocks as [blocks, E, L, H, ...], in the same shape as the other share's view."""
        small, large = sorted((self.sizes["N"], other.sizes["N"]))
        values = blocks[:, self.offset : self.offset + self.nbytes].view(f"u{self.item_bytes}")
        stored = values.reshape(len(blocks), *(self.sizes[axis] for axis in self.order))
        view = stored.transpose(0, *(1 + self.order.index(axis) for axis in _AXES))
        return view.reshape(*view.shape[:4], -1, large // small, small, *view.shape[-2:])

    def is_laid_out_as(self, other: "Share") -> bool:
        def long_axes(share: Share) -> list[tuple[str, int]]:
            return [(axis, share.sizes[axis]) for axis in share.order if share.sizes[axis] > 1]

        return (self.layers, self.heads, long_axes(self)) == (other.layers, other.heads, long_axes(other))

    def overlaps(self, other: "Share") -> bool:
        return bool(set(self.layers) & set(other.layers) and set(self.heads) & set(other.heads))


def shares_of(namespace: Namespace, group: int) -> list[Share]:
    """The parts of a KV group, from the `geometry` trait of a vLLM namespace."""
    parts = sorted((part.rank, index) for index, part in enumerate(namespace.parts) if part.group == group)
    try:
        geometry, ranks = namespace.traits["geometry"], namespace.traits["parallel"]["tensor_parallel_size"]
        names = sorted((name for name in geometry if name.endswith(f"_group{group}")), key=lambda n: (len(n), n))
        places = [(geometry[name], shard) for name in names for shard in range(ranks // geometry[name]["replicas"])]
        shares = [_share(index, *place) for (_, index), place in zip(parts, places, strict=True)]
    except (KeyError, TypeError, ValueError, IndexError, ArithmeticError):
        shares = []
    if not shares or any(share.nbytes != namespace.parts[share.part].block_bytes for share in shares):
        raise InputError(
            f"KV group {group} of {namespace.id[:12]} is not described as pages of attention heads, all alike, "
            "so it cannot be rearranged"
        )
    return shares


def conversions_between(sources: Sequence[Share], targets: Sequence[Share]) -> list[Conversion]:
    """The smallest sets of parts that can be converted on their own."""
    _require_same_content(sources, targets)
    groups: list[tuple[set[int], list[Share]]] = []
    for target in targets:
        needed, members = {source.part for source in sources if source.overlaps(target)}, [target]
        for group in [group for group in groups if group[0] & needed]:
            groups.remove(group)
            needed, members = needed | group[0], group[1] + members
        groups.append((needed, members))
    return [
        Conversion(
            tuple(sorted(needed)),
            tuple(member.part for member in members),
            _Conversion([source for source in sources if source.part in needed], members),
        )
        for needed, members in groups
    ]


def _share(part: int, pages: Mapping[str, Any], shard: int) -> Share:
    (layout,) = pages["layout"]
    kernel_blocks, heads, tokens, values = layout["shape"]
    if pages["kind"] == "recurrent" or layout["layers"] != len(pages["layers"]):
        raise ValueError("not one page of heads a layer")
    halves = 1 if values % 2 else 2
    short = "".join(axis for number, axis in enumerate(_PAGE_AXES) if number not in layout["order"])
    sizes = {"L": layout["layers"], "T": kernel_blocks, "H": heads, "N": tokens, "S": halves, "D": values // halves}
    item_bytes = DTYPE_BYTES[layout["dtype"]]
    return Share(
        part,
        tuple(pages["layers"]),
        range(shard * heads, (shard + 1) * heads),
        "EL" + short + "".join(_PAGE_AXES[axis] for axis in layout["order"]),
        {"E": pages["page_bytes"] // (math.prod(sizes.values()) * item_bytes), **sizes},
        item_bytes,
    )


def _require_same_content(sources: Sequence[Share], targets: Sequence[Share]) -> None:
    def heads(shares: Sequence[Share]) -> set[tuple[str, int]]:
        return {head for share in shares for head in itertools.product(share.layers, share.heads)}

    if heads(sources) != heads(targets):
        raise InputError("the two hold different layers or heads")
    shapes = {(s.sizes["E"], s.sizes["T"] * s.sizes["N"], s.sizes["S"], s.sizes["D"], s.item_bytes) for s in sources}
    shapes |= {(s.sizes["E"], s.sizes["T"] * s.sizes["N"], s.sizes["S"], s.sizes["D"], s.item_bytes) for s in targets}
    kernel_blocks = sorted({share.sizes["N"] for share in (*sources, *targets)})
    if len(shapes) > 1 or any(large % small for small, large in itertools.pairwise(kernel_blocks)):
        raise InputError("the two hold pages of different shapes")


class _Conversion:
    def __init__(self, sources: Sequence[Share], targets: Sequence[Share]) -> None:
        self._parts = sorted({source.part for source in sources})
        self._plans = [(target, [source for source in sources if source.overlaps(target)]) for target in targets]

    def __call__(self, blocks: Sequence[Bytes]) -> list[Bytes]:
        by_part = dict(zip(self._parts, blocks, strict=True))
        return [_assemble(target, sources, by_part) for target, sources in self._plans]


def _assemble(target: Share, sources: Sequence[Share], by_part: Mapping[int, Bytes]) -> Bytes:
    first = by_part[sources[0].part]
    if first.shape[1] == target.nbytes and first.flags.c_contiguous and sources[0].is_laid_out_as(target):
        return first
    out = aligned_bytes(len(first) * target.nbytes).reshape(len(first), target.nbytes)
    for source in sources:
        low, high = max(source.heads.start, target.heads.start), min(source.heads.stop, target.heads.stop)
        old = source.view(by_part[source.part], target)[:, :, :, low - source.heads.start : high - source.heads.start]
        new = target.view(out, source)[:, :, :, low - target.heads.start : high - target.heads.start]
        for old_layers, new_layers in _common_runs(source.layers, target.layers):
            new[:, :, new_layers] = old[:, :, old_layers]
    return out


def _common_runs(old: Sequence[str], new: Sequence[str]) -> list[tuple[slice, slice]]:
    places = {name: place for place, name in enumerate(old)}
    pairs = [(places[name], place) for place, name in enumerate(new) if name in places]
    grouped = itertools.groupby(enumerate(pairs), lambda item: (item[1][0] - item[0], item[1][1] - item[0]))
    runs = [[pair for _, pair in run] for _, run in grouped]
    return [(slice(run[0][0], run[-1][0] + 1), slice(run[0][1], run[-1][1] + 1)) for run in runs]
