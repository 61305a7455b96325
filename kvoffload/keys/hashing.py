"""The chained hash of a prompt's blocks. It knows nothing of namespaces, so it is the same in all of them."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from blake3 import blake3

from kvoffload.errors import InputError
from kvoffload.keys.encoding import checked_digest, field
from kvoffload.keys.media import hash_media
from kvoffload.keys.tags import Lora, Media

HASH_BYTES = 32
TOKEN_BYTES = 4


def pack_tokens(tokens: Any) -> bytes:
    """Token ids as little-endian 32-bit words."""
    if getattr(tokens, "ndim", 1) != 1:
        raise InputError(f"tokens must be one sequence of ids, not an array of shape {tuple(tokens.shape)}")
    if isinstance(tokens, str | bytes | bytearray) or not (isinstance(tokens, Sequence) or hasattr(tokens, "tolist")):
        raise InputError(f"tokens must be a sequence of integer ids, not {type(tokens).__name__}")
    ids = tokens if isinstance(tokens, Sequence | array) else tokens.tolist()
    try:
        words = array("I", ids)
    except (TypeError, OverflowError):
        position, bad = next((i, t) for i, t in enumerate(ids) if not (hasattr(t, "__index__") and _fits(t)))
        raise InputError(
            f"token id {bad!r} at position {position} must be a non-negative integer below 2**32"
        ) from None
    if sys.byteorder == "big":
        words.byteswap()
    return words.tobytes()


def unpack_tokens(packed: bytes) -> list[int]:
    words = array("I", packed)
    if sys.byteorder == "big":
        words.byteswap()
    return words.tolist()


def hash_blocks(
    tokens: bytes,
    block_tokens: int,
    key_schema: int,
    *,
    lora: Lora | None,
    cache_salt: str | None,
    media: Sequence[Media],
    prompt_embeds: Any,
    lookahead: int,
    known: Sequence[bytes],
    extra_key: str | None = None,
) -> tuple[bytes, ...]:
    """One hash per full block, going on from the `known` leading ones."""
    token_count = len(tokens) // TOKEN_BYTES
    blocks = range(len(known), max(0, token_count - lookahead) // block_tokens)
    seen_tokens = block_tokens + lookahead

    tags: defaultdict[int, bytes] = defaultdict(bytes)
    for item in sorted(media, key=lambda item: (item.offset, item.length, item.content_id)):
        first = max(blocks.start, (item.offset - lookahead) // block_tokens)
        for block in range(first, min(blocks.stop, -(-(item.offset + item.length) // block_tokens))):
            tags[block] += field("mm", item.content_id, item.offset - block * block_tokens, item.length)
    if cache_salt:
        tags[0] += field("cache_salt", cache_salt)
    if extra_key:
        tags[0] += field("extra_key", extra_key)
    if prompt_embeds is not None:
        for block, digest in _embedding_digests(prompt_embeds, token_count, blocks, block_tokens, seen_tokens):
            tags[block] += field("prompt_embeds", digest)

    # Fields of constant length are framed once, since this loop runs for every block of every request.
    step, width = block_tokens * TOKEN_BYTES, seen_tokens * TOKEN_BYTES
    before_parent = field("parent", bytes(HASH_BYTES))[:-HASH_BYTES]
    before_tokens = field("tokens", lookahead, bytes(width))[:-width]
    adapter = field("lora", lora.name, lora.digest) if lora else b""
    hashes = list(known)
    parent = known[-1] if known else blake3(field("key_schema", key_schema)).digest()
    for block in blocks:
        own = tokens[block * step : block * step + width]
        parent = blake3(b"".join((before_parent, parent, before_tokens, own, adapter, tags.get(block, b"")))).digest()
        hashes.append(parent)
    return tuple(hashes[: blocks.stop])


def _fits(token: Any) -> bool:
    try:
        array("I", [token])
    except (TypeError, OverflowError):
        return False
    return True


def _embedding_digests(
    embeds: Any, token_count: int, blocks: range, block_tokens: int, seen_tokens: int
) -> list[tuple[int, str]]:
    if hasattr(embeds, "shape"):
        if len(embeds.shape) != 2 or embeds.shape[0] != token_count:
            raise InputError(f"prompt_embeds must have shape [{token_count}, hidden size], not {tuple(embeds.shape)}")
        return [(b, hash_media(embeds[b * block_tokens : b * block_tokens + seen_tokens])) for b in blocks]
    if not isinstance(embeds, list | tuple) or len(embeds) < blocks.stop:
        raise InputError(f"prompt_embeds must be an array, or a digest or None for each of the {blocks.stop} blocks")
    return [(b, checked_digest("a block of prompt_embeds", embeds[b])) for b in blocks if embeds[b] is not None]
