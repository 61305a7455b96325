"""The key of a block that a prefix fills only in part, for engines that keep a recurrent state inside a block."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from blake3 import blake3

from kvoffload.errors import InputError
from kvoffload.keys.encoding import field
from kvoffload.keys.hashing import pack_tokens
from kvoffload.keys.namespace import Chain
from kvoffload.keys.tags import Media


def with_partial_block(chain: Chain, tokens: Sequence[int], media: Iterable[Media] = (), lookahead: int = 0) -> Chain:
    """Return the chain with one more block, which holds `tokens` but for the last `lookahead` of them.

    The block is stored at full size. Its parent's hash stands for the adapter and the salt. The result has no token
    ids, since those of a stored block must fill it.
    """
    size = chain.namespace.block_tokens
    if not (chain.hashes and 0 < len(tokens) - lookahead < size):
        raise InputError(f"a partial block follows a full one, and holds from 1 to {size - 1} tokens")
    start = len(chain) * size
    tags = [
        field("mm", item.content_id, item.offset - start, item.length)
        for item in sorted(media, key=lambda item: (item.offset, item.length, item.content_id))
        if item.offset < start + len(tokens) and item.offset + item.length > start
    ]
    own = field("partial_block", chain.hashes[-1], lookahead, pack_tokens(tokens))
    hashes = (*chain.hashes, blake3(b"".join((own, *tags))).digest())
    return replace(chain, hashes=hashes, tokens=None, has_media=chain.has_media or bool(tags))
