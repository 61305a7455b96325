"""The header of a pack: one file holding a run of consecutive blocks of one part of one chain.

    magic (8) | format (u32) | header length (u32) | tokens length (u32) | XXH3-64 of the next three (u64)
    header (MessagePack) | token ids, with keep_tokens | zeros up to a multiple of 4096
    the blocks, back to back, each raw or compressed on its own

In format 2 the token ids and each block are then encrypted, and followed by their tag.

Eviction cuts blocks off the end and leaves the header alone, so a file may hold fewer blocks than its header lists.
"""

import bisect
import struct
from typing import Annotated, Literal

import msgspec
import xxhash
from msgspec import Meta

from kvoffload.errors import DamageError
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.keys.namespace import MAX_PARTS
from kvoffload.keys.part import DTYPE_BYTES, Part
from kvoffload.units import GIB, KIB, MIB

PLAIN_FORMAT, ENCRYPTED_FORMAT = 1, 2
KEY_ID_BYTES, TAG_BYTES = 8, 16
KEY_ID_PATTERN = f"[0-9a-f]{{{2 * KEY_ID_BYTES}}}"
PAGE_BYTES = 4096
PACK_BYTES = 16 * MIB  # a pack is larger only when it holds a single block
PACK_BLOCKS = 256
MAX_BLOCK_BYTES = GIB
CHECKPOINT_PACK_BLOCKS = 32  # checkpoints are found by probing backwards, at most this far
MAX_LABEL_LENGTH = 1024
PREAMBLE = struct.Struct("<8sIIIQ")

_MAGIC = b"KVOPACK\n"
_MAX_HEADER_BYTES = 64 * KIB
_MAX_TOKEN_BYTES = 16 * MIB + TAG_BYTES

_Id = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
PackId = _Id
_Hash = Annotated[bytes, Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]
_Label = Annotated[str, Meta(max_length=MAX_LABEL_LENGTH)]
_Time = Annotated[int, Meta(ge=0, lt=2**63 - 1)]
_Size = Annotated[int, Meta(ge=1, lt=2**40)]


class Header(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: PackId  # random, never used twice
    key_schema: Annotated[int, Meta(ge=1, lt=2**32)]
    namespace: _Id
    part: Annotated[int, Meta(ge=0, lt=MAX_PARTS)]
    checkpoint: bool = False  # the part has a window
    dtype: str
    block_bytes: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
    block_tokens: _Size
    depth: Annotated[int, Meta(ge=0, lt=2**32)]  # of the first block in its chain
    root: _Hash  # the first block of the chain
    parent: _Hash | None = None
    hashes: bytes
    checksums: bytes  # eight bytes a block, and none if it is encrypted
    payload_checksum: bytes  # not read, but a required field of formats 1 and 2, and under an encrypted header's tag
    codec: Literal["raw", "zstd"] = "raw"
    ends: tuple[_Size, ...] = ()  # where each compressed block ends in the payload
    tenant: _Id | None = None
    adapter: _Label | None = None
    adapter_digest: _Label | None = None
    has_tokens: bool = False
    has_media: bool = False
    origin: _Label
    computed_at: _Time
    created_at: _Time
    key_id: Annotated[str, Meta(pattern=rf"^{KEY_ID_PATTERN}\Z")] | None = None  # if it is encrypted
    tag: bytes = b""  # which then authenticates all other fields

    def __post_init__(self) -> None:
        blocks, rest = divmod(len(self.hashes), HASH_BYTES)
        if rest or not 0 < blocks <= PACK_BLOCKS or len(self.checksums) != (0 if self.key_id else 8 * blocks):
            raise ValueError("its keys and checksums do not pair up")
        if len(self.tag) != self.tag_bytes:
            raise ValueError("its encryption key and its tag do not pair up")
        if self.dtype not in DTYPE_BYTES or self.block_bytes % DTYPE_BYTES[self.dtype]:
            raise ValueError("its blocks are of no known dtype")
        if blocks * self.block_bytes > PACK_BYTES and (blocks > 1 or self.codec != "raw"):
            raise ValueError("it claims more bytes than a pack holds")
        if len(self.ends) != (0 if self.codec == "raw" else blocks):
            raise ValueError("its frames and keys do not pair up")
        if self.ends and (self.ends[-1] > blocks * self.block_bytes or list(self.ends) != sorted(set(self.ends))):
            raise ValueError("its frames are out of order or too long")

    @property
    def blocks(self) -> int:
        return len(self.hashes) // HASH_BYTES

    def hash_at(self, position: int) -> bytes:
        return self.hashes[position * HASH_BYTES : (position + 1) * HASH_BYTES]

    @property
    def tag_bytes(self) -> int:
        """What encryption adds to each block, and to the token ids."""
        return TAG_BYTES if self.key_id else 0

    @property
    def is_verbatim(self) -> bool:
        """Whether the stored bytes are the KV itself."""
        return self.codec == "raw" and not self.key_id

    def plain_bytes(self, blocks: int) -> int:
        """The length of the first `blocks` blocks after any compression, and before any encryption."""
        return self.ends[blocks - 1] if self.ends and blocks else blocks * self.block_bytes

    def payload_bytes(self, blocks: int) -> int:
        """The stored length of the first `blocks` blocks."""
        return self.plain_bytes(blocks) + blocks * self.tag_bytes

    def blocks_within(self, payload_bytes: int) -> int:
        if self.ends:
            return bisect.bisect_right(range(1, self.blocks + 1), payload_bytes, key=self.payload_bytes)
        return max(0, min(self.blocks, payload_bytes // (self.block_bytes + self.tag_bytes)))


def label(text: str) -> str:
    """A name as a header holds it."""
    return text[:MAX_LABEL_LENGTH].encode(errors="replace").decode()


def longest_pack(part: Part, pack_bytes: int = PACK_BYTES) -> int:
    """The most blocks of this part that one pack holds."""
    most = PACK_BLOCKS if part.window is None else CHECKPOINT_PACK_BLOCKS
    return max(1, min(most, pack_bytes // part.block_bytes))


def round_up(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


def encode_head(header: Header, tokens: bytes) -> bytes:
    """Everything before the payload."""
    encoded = msgspec.msgpack.encode(header)
    body = (encoded + tokens).ljust(round_up(PREAMBLE.size + len(encoded) + len(tokens)) - PREAMBLE.size, b"\0")
    return PREAMBLE.pack(_MAGIC, _format_of(header), len(encoded), len(tokens), xxhash.xxh3_64_intdigest(body)) + body


def head_length(start: bytes) -> int:
    """Where the payload begins, from the first bytes of a pack."""
    if len(start) < PREAMBLE.size or not start.startswith(_MAGIC):
        raise DamageError("it does not begin like a pack")
    _, version, header_bytes, token_bytes, _ = PREAMBLE.unpack_from(start)
    if version not in (PLAIN_FORMAT, ENCRYPTED_FORMAT):
        raise DamageError(f"it claims format {version}")
    if header_bytes > _MAX_HEADER_BYTES or token_bytes > _MAX_TOKEN_BYTES:
        raise DamageError("its header claims an absurd size")
    return round_up(PREAMBLE.size + header_bytes + token_bytes)


def decode_head(head: bytes) -> tuple[Header, bytes]:
    """The header, and the packed token ids as they are stored."""
    body = head[PREAMBLE.size : head_length(head)]
    _, version, header_bytes, token_bytes, checksum = PREAMBLE.unpack_from(head)
    if xxhash.xxh3_64_intdigest(body) != checksum:
        raise DamageError("its header fails its checksum")
    try:
        header = _DECODER.decode(body[:header_bytes])
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise DamageError(f"its header is malformed: {error}") from None
    if version != _format_of(header):
        raise DamageError(f"it claims format {version}")
    if token_bytes != (4 * header.blocks * header.block_tokens + header.tag_bytes if header.has_tokens else 0):
        raise DamageError("its tokens and keys do not pair up")
    return header, body[header_bytes : header_bytes + token_bytes]


def _format_of(header: Header) -> int:
    return ENCRYPTED_FORMAT if header.key_id else PLAIN_FORMAT


_DECODER = msgspec.msgpack.Decoder(Header)
