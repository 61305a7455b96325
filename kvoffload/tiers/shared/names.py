"""Where things lie in the shared tier. A pack's name follows from its first key, so finding it takes no listing.

    packs/<namespace>/<hh>/<hash>.<depth>.<part>.pack   a run of blocks; if it is encrypted, <part>.<key id>.pack
    packs/<namespace>/<hh>/<hash>.<depth>.<span>.mark   a checkpoint lies within `span` blocks from here
    namespaces/<id>.json, tombstones/<id>.json          as in a local store
    keys/<namespace>.json                               the ids of the keys that it was lately written under
    purges                                              changes with every purge or control, so nodes need not list
    controls/<name>.json                                the fleet's mode, and whether the tier is encrypted
    id                                                  random, so that nodes notice a tier that was emptied
    nodes/<id>.json, hot/<id>                           each node's applied purges, and its hottest prefixes

A chain is divided into cells of `stride` blocks, and no pack crosses from one cell into the next. So a pack begins at
every cell's first block, and all cells of a prompt can be asked for at once.
"""

import re
from typing import NamedTuple

from kvoffload.format.header import KEY_ID_PATTERN, PACK_BLOCKS, PACK_BYTES, Header
from kvoffload.keys import Chain, Namespace, Part

PACKS, NAMESPACES, TOMBSTONES, NODES, HOT, INCOMING = "packs", "namespaces", "tombstones", "nodes", "hot", "incoming"
PURGES, KEYS, CONTROLS, TIER_ID = "purges", "keys", "controls", "id"
MARK_SPANS = (512, 64, 8)

_NAME = re.compile(
    rf"{PACKS}/([0-9a-f]{{32}})/[0-9a-f]{{2}}/[0-9a-f]{{64}}\.([0-9]+)\.[0-9]+\.(?:(?:({KEY_ID_PATTERN})\.)?pack|mark)"
)


class Parsed(NamedTuple):
    namespace: str
    depth: int
    key_id: str | None


def stride(part: Part) -> int:
    """Part of the format: every node must come to the same number."""
    most = PACK_BLOCKS if part.window is None else min(part.window, MARK_SPANS[-1])
    return max(1, min(most, PACK_BYTES // part.block_bytes))


def cells(part: Part, start: int, stop: int) -> list[tuple[int, int]]:
    """Blocks [start, stop), divided where cells meet."""
    step = stride(part)
    firsts = range(start - start % step, stop, step) if start < stop else ()
    return [(max(start, first), min(stop, first + step)) for first in firsts]


def marked_part(namespace: Namespace) -> int | None:
    """A hit needs the checkpoints of all parts, so marking those of the first is enough."""
    return next((index for index, part in enumerate(namespace.parts) if part.window is not None), None)


def pack_at(chain: Chain, part: int, depth: int, key_id: str | None = None) -> str:
    return _name(chain.namespace.id, chain.hashes[depth], depth, _ending(part, key_id))


def pack_of(header: Header) -> str:
    return _name(header.namespace, header.hash_at(0), header.depth, _ending(header.part, header.key_id))


def packs_within(header: Header) -> list[str]:
    """Where a local pack's blocks would begin objects: at its first, and at each cell's. For checkpoints, at any."""
    step = 1 if header.checkpoint else max(1, min(PACK_BLOCKS, PACK_BYTES // header.block_bytes))
    firsts = [at for at in range(header.blocks) if not at or (header.depth + at) % step == 0]
    return [
        _name(header.namespace, header.hash_at(at), header.depth + at, _ending(header.part, header.key_id))
        for at in firsts
    ]


def mark_over(chain: Chain, position: int, span: int) -> str:
    depth = position - position % span
    return _name(chain.namespace.id, chain.hashes[depth], depth, f"{span}.mark")


def record(folder: str, record_id: str) -> str:
    return f"{folder}/{record_id}.json"


def record_id(name: str) -> str | None:
    match = re.fullmatch(r"[a-z]+/([0-9a-f]{32})(\.json)?", name)
    return match[1] if match else None


def parse(name: str) -> Parsed | None:
    """Parse an object's name. Return None for what is neither a pack nor a mark, and so not ours to touch."""
    match = _NAME.fullmatch(name)
    return Parsed(match[1], int(match[2]), match[3]) if match else None


def is_key_id(text: str) -> bool:
    return bool(re.fullmatch(KEY_ID_PATTERN, text))


def _ending(part: int, key_id: str | None) -> str:
    """Return the end of a pack's name. It has the key id, so nodes with other keys never block an upload."""
    return f"{part}.{key_id}.pack" if key_id else f"{part}.pack"


def _name(namespace: str, block_hash: bytes, depth: int, ending: str) -> str:
    return f"{PACKS}/{namespace}/{block_hash[:1].hex()}/{block_hash.hex()}.{depth}.{ending}"
