"""Turns blocks into a pack and a pack's bytes back into verified blocks. It touches no file."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import xxhash

from kvoffload import native
from kvoffload.format import codec
from kvoffload.format.buffers import Bytes, aligned_bytes
from kvoffload.format.header import PACK_BYTES, TAG_BYTES, Header, encode_head, label
from kvoffload.format.keyring import NO_KEYS, Keyring
from kvoffload.keys import Chain
from kvoffload.keys.hashing import HASH_BYTES, TOKEN_BYTES


@dataclass(frozen=True)
class Pack:
    header: Header
    head: bytes
    payload: Bytes

    @property
    def size(self) -> int:
        return len(self.head) + self.payload.size


def build_pack(
    chain: Chain,
    part: int,
    start: int,
    blocks: Bytes,
    *,
    compress: bool,
    keep_tokens: bool,
    keyring: Keyring = NO_KEYS,
    id_prefix: str = "",
) -> Pack:
    """A pack of the chain's blocks from `start` on, given as [count, block_bytes]. `id_prefix` names its drive."""
    namespace, stop = chain.namespace, start + len(blocks)
    tokens = (chain.block_tokens(start, stop) if keep_tokens and not chain.tenant else None) or b""
    fields = {
        "id": _new_id(id_prefix),
        "key_schema": namespace.key_schema,
        "namespace": namespace.id,
        "part": part,
        "checkpoint": namespace.parts[part].window is not None,
        "dtype": namespace.parts[part].dtype,
        "block_bytes": blocks.shape[1],
        "block_tokens": namespace.block_tokens,
        "depth": start,
        "root": chain.hashes[0],
        "parent": chain.hashes[start - 1] if start else None,
        "hashes": b"".join(chain.hashes[start:stop]),
        "tenant": chain.tenant,
        "adapter": label(chain.lora.name) if chain.lora else None,
        "adapter_digest": label(chain.lora.digest) if chain.lora else None,
        "has_media": chain.has_media,
        "origin": label(chain.origin),
        "computed_at": chain.computed_at,
        "created_at": time.time_ns(),
    }
    return _assemble(fields, blocks, tokens, compress, keyring)


def repack(header: Header, blocks: Bytes, tokens: bytes, keyring: Keyring, id_prefix: str = "") -> Pack:
    """The leading blocks of a pack under the keyring's first key. Its owner, origin and times stay."""
    fields = msgspec.structs.asdict(header) | {
        "id": _new_id(id_prefix),
        "hashes": header.hashes[: len(blocks) * HASH_BYTES],
    }
    tokens = tokens[: len(blocks) * header.block_tokens * TOKEN_BYTES]
    return _assemble(fields, blocks, tokens, header.codec != "raw", keyring)


def _new_id(prefix: str) -> str:
    return prefix + os.urandom(16).hex()[len(prefix) :]


def _assemble(fields: Mapping[str, Any], blocks: Bytes, tokens: bytes, compress: bool, keyring: Keyring) -> Pack:
    compressed = codec.compress(blocks, fields["dtype"]) if compress and blocks.size <= PACK_BYTES else None
    payload, ends = compressed or (blocks.reshape(-1), ())
    hashes = (fields["hashes"][at : at + HASH_BYTES] for at in range(0, len(fields["hashes"]), HASH_BYTES))
    of_the_bytes = {
        # A checksum of the plain bytes would confirm a guess of them, and the tags do its job.
        "checksums": b""
        if keyring
        else native.hash_blocks(blocks, _seeds(fields["namespace"], fields["part"], hashes)),
        "payload_checksum": b"",
        "codec": "zstd" if ends else "raw",
        "ends": ends,
        "has_tokens": bool(tokens),
        "key_id": keyring.writing_id,
        "tag": bytes(TAG_BYTES if keyring else 0),
    }
    header = Header(**{**fields, **of_the_bytes})
    if cipher := keyring.cipher(header):
        plain, payload = np.ascontiguousarray(payload), aligned_bytes(header.payload_bytes(header.blocks))
        cipher.encrypt_blocks(plain.data, payload.data)
        tokens = tokens and cipher.encrypt_tokens(tokens)
        header = msgspec.structs.replace(header, tag=cipher.header_tag())
    return Pack(header, encode_head(header, tokens), payload)


def valid_blocks(
    header: Header, first: int, stored: Bytes, out: Bytes | None = None, keyring: Keyring = NO_KEYS
) -> Bytes:
    """The leading blocks that pass their checksums or tags, of stored bytes that begin at position `first` of the pack.

    Verbatim blocks stay where they are. Others are decrypted and expanded into `out` if it is given.
    """
    cipher, size = keyring.cipher(header), header.block_bytes
    count = max(0, header.blocks_within(header.payload_bytes(first) + stored.size) - first)
    if cipher and not cipher.is_authentic():
        count = 0
    if not count:
        return np.empty((0, size), np.uint8)
    room = stored if header.is_verbatim else np.empty(count * size, np.uint8) if out is None else out
    ends = [end - header.plain_bytes(first) for end in header.ends[first : first + count]]
    if cipher:
        plain = np.empty(ends[-1], np.uint8) if ends else room
        count, stored = cipher.decrypt_blocks(first, count, stored.data, plain.data), plain
    blocks = room[: count * size].reshape(count, size)
    if ends and count:
        blocks = codec.expand(stored, ends[:count], header.dtype, blocks)
    if cipher:
        return blocks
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
