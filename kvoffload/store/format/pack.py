"""Turns blocks into a pack and a pack's bytes back into verified blocks. It touches no file."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from kvoffload import native
from kvoffload.keys import Chain
from kvoffload.store.format import codec
from kvoffload.store.format.buffers import Bytes
from kvoffload.store.format.header import PACK_BYTES, Header, encode_head, label


@dataclass(frozen=True)
class Pack:
    header: Header
    head: bytes
    payload: Bytes

    @property
    def size(self) -> int:
        return len(self.head) + self.payload.size


def build_pack(chain: Chain, part: int, start: int, blocks: Bytes, *, compress: bool, keep_tokens: bool) -> Pack:
    """A pack of the chain's blocks from `start` on, given as [count, block_bytes]."""
    namespace, stop = chain.namespace, start + len(blocks)
    dtype, hashes = namespace.parts[part].dtype, chain.hashes[start:stop]
    compressed = codec.compress(blocks, dtype) if compress and blocks.size <= PACK_BYTES else None
    payload, ends = compressed or (blocks.reshape(-1), ())
    tokens = (chain.block_tokens(start, stop) if keep_tokens and not chain.tenant else None) or b""
    header = Header(
        id=os.urandom(16).hex(),
        key_schema=namespace.key_schema,
        namespace=namespace.id,
        part=part,
        checkpoint=namespace.parts[part].window is not None,
        dtype=dtype,
        block_bytes=blocks.shape[1],
        block_tokens=namespace.block_tokens,
        depth=start,
        root=chain.hashes[0],
        parent=chain.hashes[start - 1] if start else None,
        hashes=b"".join(hashes),
        checksums=native.hash_blocks(blocks, _seeds(namespace.id, part, hashes)),
        payload_checksum=b"",
        codec="zstd" if ends else "raw",
        ends=ends,
        tenant=chain.tenant,
        adapter=label(chain.lora.name) if chain.lora else None,
        adapter_digest=label(chain.lora.digest) if chain.lora else None,
        has_tokens=bool(tokens),
        has_media=chain.has_media,
        origin=label(chain.origin),
        computed_at=chain.computed_at,
        created_at=time.time_ns(),
    )
    return Pack(header, encode_head(header, tokens), payload)


def valid_blocks(header: Header, first: int, stored: Bytes, out: Bytes | None = None) -> Bytes:
    """The leading blocks that pass their checksums, of stored bytes that begin at position `first` of the pack.

    Raw blocks stay where they are. Compressed ones are expanded into `out` if it is given.
    """
    skipped = header.payload_bytes(first)
    count = max(0, header.blocks_within(skipped + stored.size) - first)
    if header.codec == "raw":
        blocks = stored[: count * header.block_bytes].reshape(count, header.block_bytes)
    else:
        room = np.empty(count * header.block_bytes, np.uint8) if out is None else out[: count * header.block_bytes]
        ends = [end - skipped for end in header.ends[first : first + count]]
        blocks = codec.expand(stored, ends, header.dtype, room.reshape(count, header.block_bytes))
    found = native.hash_blocks(blocks, header_seeds(header, first, first + len(blocks)))
    return blocks[: matching_checksums(header, first, found)]


def header_seeds(header: Header, first: int, stop: int) -> list[int]:
    """The seeds of the checksums at these positions of a pack."""
    return _seeds(header.namespace, header.part, map(header.hash_at, range(first, stop)))


def matching_checksums(header: Header, first: int, found: bytes) -> int:
    """How many leading checksums, of blocks from position `first` on, are those of the header."""
    expected, count = header.checksums[8 * first :], len(found) // 8
    if expected.startswith(found):
        return count
    return next(at for at in range(count) if not expected.startswith(found[: 8 * at + 8]))


def _seeds(namespace: str, part: int, hashes: Iterable[bytes]) -> list[int]:
    """The seeds tie a checksum to the key and the part, so that valid bytes in the wrong place fail it too."""
    prefix = namespace.encode()
    return [xxhash.xxh3_64_intdigest(prefix + block_hash, part) for block_hash in hashes]
