"""Reads the files of vLLM's filesystem tier as blocks for a namespace.

A file is a row of host memory: a slot for each rank, padded to whole pages at the end. Nothing says how a slot is
ordered, so the orders that vLLM has used are tried against what the engine computes.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvoffload.errors import InputError
from kvoffload.format.buffers import Bytes, aligned_bytes
from kvoffload.format.header import PACK_BLOCKS, PAGE_BYTES, round_up
from kvoffload.keys import Namespace
from kvoffload.maintenance.copy.ends import ReadResult, Route, Segment
from kvoffload.tiers.disk.files import is_damage
from kvoffload_migrations.pages import Share, conversions_between, shares_of
from kvoffload_migrations.vllm_folder import Folder, Group

# With the axes of `pages`, and F for the blocks of one file. The last three keep K and V apart, as older backends did.
ORDERS = ("LFTHNSD", "LFTNHSD", "FLTHNSD", "FLTNHSD", "LHFTNSD", "FHLTNSD", "LFTSNHD", "LFTSHND", "LSFTNHD")


class Rows:
    """The source of an import. Its parts are the folder's KV groups, and a segment's `name` lists its files' hashes."""

    def __init__(self, folder: Folder, target: Namespace, order: str = ORDERS[0]) -> None:
        """Raises `InputError` if the folder cannot hold this namespace's KV."""
        if folder.obstacle or folder.config is None:
            raise InputError(folder.obstacle)
        config = self.config = folder.config
        groups = config.kv_cache_groups or (Group(config.tokens_per_hash),)
        if (sizes := {group.tokens_per_block for group in groups}) != {target.block_tokens}:
            raise InputError(f"its blocks have {max(sizes)} tokens and the engine's {target.block_tokens}")
        if target.block_tokens % config.tokens_per_hash or config.blocks_per_file > PACK_BLOCKS:
            raise InputError(f"its files do not hold from 1 to {PACK_BLOCKS} whole blocks")
        if target.traits.get("lookahead"):
            raise InputError("the engine's draft model has KV that depends on later tokens")
        if config.blocks_per_file > 1 and any(part.window for part in target.parts):
            raise InputError("its files hold several blocks, of which a sliding window may have skipped some")
        self.folder, self._order = folder, order
        self._targets = _matching_groups(groups, target)
        self._slot_layers = max(len(layers) for layers, _ in self._targets)
        self._sources = [self._shares(number, *group) for number, group in enumerate(self._targets)]
        pairs = zip(self._sources, self._targets, strict=True)
        self.route = Route(
            target, tuple(conversion for old, (_, new) in pairs for conversion in conversions_between(old, new))
        )
        self.block_bytes = self._sources[0][0].nbytes * config.tp_size
        self.file_bytes = self.block_bytes * config.blocks_per_file
        if {shares[0].nbytes * config.tp_size for shares in self._sources} != {self.block_bytes}:
            raise InputError("the engine's KV groups have pages of different sizes")

    def is_chained(self, group: int) -> bool:
        return self.route.target.parts[self._targets[group][1][0].part].window is None

    @property
    def groups(self) -> range:
        return range(len(self._targets))

    def paths(self, segment: Segment) -> list[str]:
        width = len(segment.name) * self.config.blocks_per_file // segment.blocks
        starts = range(0, len(segment.name), width)
        return [self.folder.path(segment.header.part, segment.name[start : start + width]) for start in starts]

    def read(self, segment: Segment, first: int, stop: int) -> ReadResult:
        per_file, group = self.config.blocks_per_file, segment.header.part
        paths = self.paths(segment)[first // per_file : -(-stop // per_file)]
        files = aligned_bytes(len(paths) * self.file_bytes).reshape(len(paths), self.file_bytes)
        faults = (self._read_file(path, file, group) for path, file in zip(paths, files, strict=True))
        valid, fault = next(((at, fault) for at, fault in enumerate(faults) if fault), (len(paths), "damaged"))
        # Blocks of one file are interleaved wherever F is not the outermost axis of a rank's slot.
        sizes = self._sources[group][0].sizes
        outer = self.config.tp_size * math.prod(sizes[axis] for axis in self._order.partition("F")[0])
        blocks = files[:valid].reshape(valid, outer, per_file, self.block_bytes // outer).swapaxes(1, 2)
        rows = blocks.reshape(valid * per_file, self.block_bytes)[first % per_file :][: stop - first]
        return ReadResult(rows, fault, segment.tokens)

    def _read_file(self, path: str, into: Bytes, group: int) -> str | None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                size, count = os.fstat(descriptor).st_size, os.readv(descriptor, [into.data])
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            return "evicted"
        except OSError as error:
            if isinstance(error, PermissionError) or not is_damage(error):
                raise
            return "damaged"
        # A canonical row keeps room for every rank's copy of a shared head, and uses the first.
        if count < len(into) or (size > round_up(len(into)) and not self.config.canonical_format):
            return "damaged"
        # vLLM does not sync, so a loss of power leaves pages of zeros.
        is_full = len(self._targets[group][0]) == self._slot_layers
        pages = into[: len(into) - len(into) % PAGE_BYTES].view(np.uint64).reshape(-1, PAGE_BYTES // 8)
        suspects = pages[pages[:, 0] == 0]
        is_blank = not suspects.any(axis=1).all() if is_full else not into.any()
        return "damaged" if is_blank else None

    def _shares(self, group: int, layers: tuple[str, ...], targets: Sequence[Share]) -> list[Share]:
        ranks, heads = self.config.tp_size, max(target.heads.stop for target in targets)
        if heads % ranks and ranks % heads:
            raise InputError(f"its {ranks} ranks cannot have shared the engine's {heads} KV heads")
        each, copies = max(1, heads // ranks), max(1, ranks // heads)
        sizes = {**targets[0].sizes, "E": 1, "L": self._slot_layers, "H": each}
        slot = Share(group, layers, range(each), "E" + self._order.replace("F", ""), sizes, targets[0].item_bytes)
        return [
            replace(slot, heads=range(shard * each, (shard + 1) * each), offset=shard * copies * slot.nbytes)
            for shard in range(ranks // copies)
        ]


def _matching_groups(groups: Sequence[Group], target: Namespace) -> list[tuple[tuple[str, ...], list[Share]]]:
    """For each of the folder's groups, its layers in order and the namespace's shares of them."""
    by_layers = {}
    for number in sorted({part.group for part in target.parts}):
        shares = shares_of(target, number)
        layers = tuple(dict.fromkeys(layer for share in shares for layer in share.layers))
        by_layers[frozenset(layers)] = (layers, shares)
    if len(groups) == len(by_layers) == 1 and not by_layers.keys() & {frozenset(groups[0].layer_names)}:
        ((layers, shares),) = by_layers.values()
        if len(groups[0].layer_names) in (0, len(layers)):  # releases rename layers
            return [(layers, shares)]
    if [frozenset(group.layer_names) in by_layers for group in groups] != [True] * len(by_layers):
        raise InputError("its layers are not the engine's")
    return [(group.layer_names, by_layers[frozenset(group.layer_names)][1]) for group in groups]
